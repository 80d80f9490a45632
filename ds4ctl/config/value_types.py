"""The kinds of value that a setting can hold. A bad value raises ValueError, which says what to write."""

import ipaddress
import json
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds4ctl.config.toml_file import parse_value
from ds4ctl.units import GIB, KIB, MIB, TIB, parse_duration, parse_size

# The server reads its numeric flags into a C int.
LARGEST_INT = 2**31 - 1

_WHOLE = re.compile(r"[+-]?(\d{1,18}|\d{1,3}(_\d{3}){1,5})", re.ASCII)
_DECIMAL = re.compile(r"\d{1,12}(\.\d{1,12})?", re.ASCII)
_CONTROL = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_HOME_VARIABLE = re.compile(r"^\$(HOME|\{HOME\})(?=/|$)")
# Git's own rule: a colon before the first slash makes an address, with or without a scheme.
_REMOTE = re.compile(r"[^/]+:")


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class ValueType:
    # From the TOML value, and the config's folder, to the value in Config.
    check: Callable[[Any, Path], Any]
    # From a word on the command line to the TOML value.
    typed: Callable[[str], Any] = _unchanged
    # From the value in Config to a TOML value that means the same.
    written: Callable[[Any], Any] = _unchanged
    choices: tuple[str, ...] = ()


def _quote(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


def _line(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{_quote(value)} is not text; write one value in double quotes")
    if _CONTROL.search(value):
        raise ValueError(f"{_quote(value)} holds a control character or an invalid byte; remove it")
    return value.strip()


def _filled(value: Any) -> str:
    if not (text := _line(value)):
        raise ValueError("it is empty; give it a value")
    return text


def _word(value: Any) -> str:
    """An argument or a variable's value, which reaches the process as it stands."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"{_quote(value)} is not text; write it in double quotes")
    if "\0" in str(value):
        raise ValueError(f"{_quote(value)} holds a NUL character; remove it")
    return str(value)


def optional(kind: ValueType) -> ValueType:
    """Empty text means that the setting is not set."""

    def check(value: Any, folder: Path) -> Any:
        return None if isinstance(value, str) and not value.strip() else kind.check(value, folder)

    return ValueType(check, lambda text: kind.typed(text) if text.strip() else "", kind.written)


def choice(*choices: str) -> ValueType:
    def check(value: Any, _folder: Path) -> str:
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise ValueError(f"{_quote(value)} is not a choice; write one of {', '.join(choices)}")
        return value.strip().lower()

    return ValueType(check, choices=choices)


def _typed_number(text: str) -> int | float | str:
    if _WHOLE.fullmatch(text.strip()):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text.strip()) else text


def _whole(value: Any, least: int, most: int) -> int:
    # Not "100.000", which half the world reads as a hundred thousand.
    number = int(value) if isinstance(value, str) and _WHOLE.fullmatch(value.strip()) else value
    if type(number) is not int or not least <= number <= most:
        raise ValueError(f"{_quote(value)} will not do; write a whole number from {least} to {most}")
    return number


def whole(least: int, most: int = LARGEST_INT) -> ValueType:
    return ValueType(lambda value, _folder: _whole(value, least, most), _typed_number)


def seconds(*, may_be_zero: bool) -> ValueType:
    def check(value: Any, _folder: Path) -> float:
        number = _typed_number(value) if isinstance(value, str) else value
        if isinstance(number, str):
            number = parse_duration(number)
        if type(number) not in (int, float) or not 0 <= number <= LARGEST_INT or not (number or may_be_zero):
            least = "0 or more" if may_be_zero else "more than 0"
            raise ValueError(f"{_quote(value)} will not do; write a number of seconds, {least}")
        return float(number) if number % 1 else int(number)

    return ValueType(check, _typed_number)


def exact_size(size: int) -> str:
    for name, unit in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B" if size else "0"


def size(least: int) -> ValueType:
    def check(value: Any, _folder: Path) -> int:
        # A size pasted from a web page often has a no-break space before its unit.
        amount = parse_size(" ".join(value.split()) if isinstance(value, str) else _quote(value))
        if amount < least:
            raise ValueError(f'{_quote(value)} is too small; write at least "{exact_size(least)}"')
        if amount > LARGEST_INT * MIB:
            raise ValueError(f"{_quote(value)} is more than the server can count; check the unit")
        return amount

    return ValueType(check, written=exact_size)


def absolute_path(value: Any, folder: Path) -> Path:
    """Links are left in place, and so is `..`, whose meaning depends on them."""
    text = os.path.expanduser(_HOME_VARIABLE.sub("~", _filled(value)))
    if text.startswith("~"):
        raise ValueError(f'{_quote(value)} names no known user; start it with "~/" or "/"')
    return folder / text


def _typed_path(text: str) -> str:
    """On the command line a path is relative to the current folder, not to the config's."""
    return text if not text.strip() or text.startswith(("~", "$HOME", "${HOME}")) else os.path.abspath(text)


def _repository(value: Any, folder: Path) -> str:
    text = _filled(value)
    return text if _REMOTE.match(text) else str(absolute_path(text, folder))


def _host(value: Any, _folder: Path) -> str:
    text = _filled(value).lower()
    try:
        return text if text == "localhost" else str(ipaddress.IPv4Address(text))
    except ValueError:
        raise ValueError(
            f'{_quote(value)} is not an IPv4 address; write "127.0.0.1" for this machine alone, '
            'or "0.0.0.0" for every network'
        ) from None


def _address(value: Any, _folder: Path) -> tuple[str, int]:
    host, _, port = _filled(value).rpartition(":")
    if not re.fullmatch(r"[\w.-]+|\[[0-9A-Fa-f:.]+\]", host, re.ASCII):
        raise ValueError(f'{_quote(value)} is not a host and port; write it like "127.0.0.1:9184"')
    return host.strip("[]"), _whole(port, 1, 65535)


def _written_address(address: tuple[str, int]) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def matching(pattern: str, example: str) -> ValueType:
    def check(value: Any, _folder: Path) -> str:
        if not re.fullmatch(pattern, text := _filled(value)):
            raise ValueError(f'{_quote(value)} will not do; write it like "{example}"')
        return text

    return ValueType(check)


def _words(value: Any, _folder: Path) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise ValueError(f'{_quote(value)} is not a list; write each word apart, like ["--flag", "value"]')
    return tuple(map(_word, value))


def _typed_words(text: str) -> Any:
    return parse_value(text) if text.lstrip().startswith("[") else shlex.split(text)


def _variables(value: Any, _folder: Path) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError(f'{_quote(value)} is not a table; write it like {{ NAME = "value" }}')
    for name in value:
        if not _VARIABLE.fullmatch(name):
            raise ValueError(f"{_quote(name)} is not a variable's name; use letters, digits and underscores")
        # 13.10 and 13.1 are one number, but two versions.
        if isinstance(value[name], float):
            raise ValueError(f"the value of {name} is not text; write it in double quotes")
    return {name: _word(content) for name, content in value.items()}


def _windows(value: Any, _folder: Path) -> tuple[int, ...]:
    if not isinstance(value, list) or not value:
        raise ValueError(f"{_quote(value)} is not a list of window sizes; write it like [0, 4096]")
    return tuple(_whole(window, 0, LARGEST_INT) for window in value)


TEXT = ValueType(lambda value, _folder: _filled(value))
PATH = ValueType(absolute_path, _typed_path, str)
REPOSITORY = ValueType(_repository, lambda text: text if _REMOTE.match(text) else _typed_path(text))
HOST = ValueType(_host)
ADDRESS = ValueType(_address, written=_written_address)
WORDS = ValueType(_words, _typed_words, list)
VARIABLES = ValueType(_variables, parse_value, dict)
WINDOWS = ValueType(_windows, parse_value, list)
