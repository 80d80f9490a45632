"""Sizes and durations, as people write and read them."""

import re

from ds4ctl.errors import BadValue

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,18})?)\s*(?:([kmgt])(?:i?b|i)?|(b))?", re.IGNORECASE | re.ASCII)
_SIZE_UNITS = {"k": KIB, "m": MIB, "g": GIB, "t": TIB}
_DURATION = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)\s*(s|m|min|h|d|w)", re.IGNORECASE | re.ASCII)
_DURATION_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_size(text: str) -> int:
    """Bytes. G and GB mean GiB, as they do to the server. Only zero may go without a unit."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise BadValue(f"{text!r} is not a size", 'write it like "32 GiB" or "512 MiB"')
    number, unit, plain_bytes = match.groups()
    if not (unit or plain_bytes) and float(number):
        raise BadValue(f"{text!r} has no unit", f'write "{number} GiB" or "{number} MiB"')
    return round(float(number) * (_SIZE_UNITS[unit.lower()] if unit else 1))


def parse_duration(text: str) -> float:
    """Seconds."""
    match = _DURATION.fullmatch(text.strip())
    if not match:
        raise BadValue(f"{text!r} is not a duration", 'write it like "90s", "30m", "12h" or "7d"')
    if match[2] == "M":
        raise BadValue(f"{text!r} could be minutes or months", "use s, m (minutes), h, d or w, as in 30d")
    return float(match[1]) * _DURATION_UNITS[match[2].lower()]


def format_size(size: float | None) -> str:
    if size is None:
        return "n/a"
    if abs(size) < GIB:
        return f"{size / MIB:.1f} MiB"
    return f"{size / GIB:.1f} GiB"


def abbreviated(amount: float) -> str:
    for unit in ("", "k", "M"):
        if amount < 999.5:
            return f"{amount:.1f}{unit}" if unit and amount < 9.95 else f"{amount:.0f}{unit}"
        amount /= 1000
    return f"{amount:.1f}G"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "n/a"
    if seconds < 10:
        return f"{max(seconds, 0):.1f}s"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d {hour}h"
    if hours:
        return f"{hours}h {minute:02}m"
    return f"{minutes}m {second:02}s" if minutes else f"{second}s"


def format_share(part: float, whole: float) -> str:
    """Only all of it is 100%."""
    if not whole:
        return "n/a"
    return f"{min(part / whole, 0.99) if part < whole else part / whole:.0%}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def short_commit(commit: str | None) -> str:
    return commit[:10] if commit else "none"
