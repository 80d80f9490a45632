"""The types of value that a setting can hold. A bad value raises BadValue, which says what to write."""

import ipaddress
import json
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ds4ctl.config.toml_file import parse_value
from ds4ctl.errors import BadValue
from ds4ctl.text import without_passwords
from ds4ctl.units import GIB, KIB, MIB, TIB, parse_duration, parse_size

# The server reads its numeric flags into a C int.
LARGEST_INT = 2**31 - 1
MOST_PATCHES = 100

_WHOLE = re.compile(r"[+-]?(\d{1,18}|\d{1,3}(_\d{3}){1,5})", re.ASCII)
_DECIMAL = re.compile(r"\d{1,12}(\.\d{1,12})?", re.ASCII)
_CONTROL = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")
_NAME_AT_ID = re.compile(r".+@[0-9a-f]{12}")
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_HOME_VARIABLE = re.compile(r"^\$(HOME|\{HOME\})(?=/|$)")
# Git's own rule: a colon before the first slash makes an address, with or without a scheme.
_REMOTE = re.compile(r"[^/]+:")


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class ValueType:
    check: Callable[[Any, Path], Any]
    """Turns a TOML value, given the config's folder, into the value in Config."""
    from_word: Callable[[str], Any] = _unchanged
    """Turns a word on the command line into a TOML value."""
    to_toml: Callable[[Any], Any] = _unchanged
    """Turns the value in Config into a TOML value that means the same."""
    choices: tuple[str, ...] = ()
    is_path: bool = False


def _quote(value: Any) -> str:
    text = without_passwords(json.dumps(value, ensure_ascii=False, default=str))
    return text if len(text) <= 60 else text[:57] + "..."


def _line(value: Any) -> str:
    if not isinstance(value, str):
        raise BadValue(f"{_quote(value)} is not text", "write one value in double quotes")
    if _CONTROL.search(value):
        raise BadValue(f"{_quote(value)} holds a control character or an invalid byte", "remove it")
    return value.strip()


def _non_empty(value: Any) -> str:
    if not (text := _line(value)):
        raise BadValue("it is empty", "give it a value")
    return text


def _word(value: Any) -> str:
    """An argument or a variable's value, which reaches the process as it stands."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadValue(f"{_quote(value)} is not text", "write it in double quotes")
    if "\0" in str(value):
        raise BadValue(f"{_quote(value)} holds a NUL character", "remove it")
    return str(value)


def optional(inner: ValueType) -> ValueType:
    """Empty text means that the setting is not set."""

    def check(value: Any, folder: Path) -> Any:
        return None if isinstance(value, str) and not value.strip() else inner.check(value, folder)

    return replace(inner, check=check, from_word=lambda text: inner.from_word(text) if text.strip() else "")


def choice(*choices: str) -> ValueType:
    def check(value: Any, _folder: Path) -> str:
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise BadValue(f"{_quote(value)} is not a choice", f"write one of {', '.join(choices)}")
        return value.strip().lower()

    return ValueType(check, choices=choices)


def _switch(value: Any, _folder: Path) -> bool:
    switch = _switch_from_word(value) if isinstance(value, str) else value
    if not isinstance(switch, bool):
        raise BadValue(f"{_quote(value)} will not do", "write true or false")
    return switch


def _switch_from_word(text: str) -> bool | str:
    return {"true": True, "false": False}.get(text.strip().lower(), text)


def _number_from_word(text: str) -> int | float | str:
    if _WHOLE.fullmatch(text.strip()):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text.strip()) else text


def _whole(value: Any, least: int, most: int) -> int:
    # "100.000" is refused, because half the world reads it as a hundred thousand.
    number = int(value) if isinstance(value, str) and _WHOLE.fullmatch(value.strip()) else value
    if type(number) is not int or not least <= number <= most:
        raise BadValue(f"{_quote(value)} will not do", f"write a whole number from {least} to {most}")
    return number


def whole(least: int, most: int = LARGEST_INT) -> ValueType:
    return ValueType(lambda value, _folder: _whole(value, least, most), _number_from_word)


def seconds(*, may_be_zero: bool) -> ValueType:
    def check(value: Any, _folder: Path) -> float:
        number = _number_from_word(value) if isinstance(value, str) else value
        if isinstance(number, str):
            # No setting lasts for months, so "5M" is minutes here.
            number = parse_duration(number[:-1] + "m" if number.endswith("M") else number)
        if type(number) not in (int, float) or not 0 <= number <= LARGEST_INT or not (number or may_be_zero):
            least = "0 or more" if may_be_zero else "more than 0"
            raise BadValue(f"{_quote(value)} will not do", f"write a number of seconds, {least}")
        return float(number) if number % 1 else int(number)

    return ValueType(check, _number_from_word)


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
            raise BadValue(f"{_quote(value)} is too small", f'write at least "{exact_size(least)}"')
        if amount > LARGEST_INT * MIB:
            raise BadValue(f"{_quote(value)} is more than the server can count", "check the unit")
        return amount

    return ValueType(check, to_toml=exact_size)


def absolute_path(value: Any, folder: Path) -> Path:
    """Links are left in place, and so is `..`, whose meaning depends on them."""
    text = os.path.expanduser(_HOME_VARIABLE.sub("~", _non_empty(value)))
    if text.startswith("~"):
        raise BadValue(f"{_quote(value)} names no known user", 'start it with "~/" or "/"')
    return folder / text


def _path_from_word(text: str) -> str:
    """On the command line a path is relative to the current folder, not to the config's."""
    return text if not text.strip() or text.startswith(("~", "$HOME", "${HOME}")) else os.path.abspath(text)


def _repository(value: Any, folder: Path) -> str:
    text = _non_empty(value)
    return text if _REMOTE.match(text) else str(absolute_path(text, folder))


def _host(value: Any, _folder: Path) -> str:
    text = _non_empty(value).lower()
    try:
        return text if text == "localhost" else str(ipaddress.IPv4Address(text))
    except ValueError:
        raise BadValue(
            f"{_quote(value)} is not an IPv4 address",
            'write "127.0.0.1" for this machine alone, or "0.0.0.0" for every network',
        ) from None


def _address(value: Any, _folder: Path) -> tuple[str, int]:
    host, _, port = _non_empty(value).rpartition(":")
    if not re.fullmatch(r"[\w.-]+|\[[0-9A-Fa-f:.]+\]", host, re.ASCII):
        raise BadValue(f"{_quote(value)} is not a host and port", 'write it like "127.0.0.1:9184"')
    return host.strip("[]"), _whole(port, 1, 65535)


def _address_text(address: tuple[str, int]) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def matching(pattern: str, example: str) -> ValueType:
    def check(value: Any, _folder: Path) -> str:
        if not re.fullmatch(pattern, text := _non_empty(value)):
            raise BadValue(f"{_quote(value)} will not do", f'write it like "{example}"')
        return text

    return ValueType(check)


def _words(value: Any, _folder: Path) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise BadValue(f"{_quote(value)} is not a list", 'write each word apart, like ["--flag", "value"]')
    return tuple(map(_word, value))


def _words_from_word(text: str) -> Any:
    if text.lstrip().startswith("["):
        return parse_value(text)
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadValue(str(error), "quote the words as a shell would") from None


def _list_matching(pattern: str, example: str) -> ValueType:
    """Case and a closing slash or dot mean nothing in an address, and people paste them."""

    def check(value: Any, folder: Path) -> tuple[str, ...]:
        words = _words([value] if isinstance(value, str) else value, folder)
        items = (part.lower().rstrip("/.") for word in words for part in word.replace(",", " ").split())
        return tuple(matching(pattern, example).check(item, folder) for item in items)

    return ValueType(check, _words_from_word, list)


def _variables(value: Any, _folder: Path) -> dict[str, str]:
    if not isinstance(value, dict):
        raise BadValue(f"{_quote(value)} is not a table", 'write it like { NAME = "value" }')
    for name in value:
        if not _VARIABLE.fullmatch(name):
            raise BadValue(f"{_quote(name)} is not a variable's name", "use letters, digits and underscores")
        # 13.10 and 13.1 are one number, but two versions.
        if isinstance(value[name], float):
            raise BadValue(f"the value of {name} is not text", "write it in double quotes")
    return {name: _word(content) for name, content in value.items()}


def _windows(value: Any, _folder: Path) -> tuple[int, ...]:
    if not isinstance(value, list) or not value:
        raise BadValue(f"{_quote(value)} is not a list of window sizes", "write it like [0, 4096]")
    return tuple(_whole(window, 0, LARGEST_INT) for window in value)


def _patches(value: Any, folder: Path) -> tuple[str, ...]:
    entries = tuple(map(_line, _words(value, folder)))
    if len(entries) > MOST_PATCHES:
        raise BadValue(f"there are more than {MOST_PATCHES} patches, the limit", "remove some")
    for entry in entries:
        if not _NAME_AT_ID.fullmatch(entry):
            raise BadValue(
                f"{_quote(entry)} is not fixed at its content",
                "remove it, and add it with `ds4ctl patch add`",
            )
    if len({entry.rpartition("@")[0] for entry in entries}) < len(entries):
        raise BadValue("a patch is listed twice", "remove one of the two")
    return entries


def _program(value: Any, folder: Path) -> str:
    """A bare name is a program of the build. Anything with a slash is a path."""
    text = _non_empty(value)
    return str(absolute_path(text, folder)) if "/" in text else text


PATCHES = ValueType(_patches, _words_from_word, list)
PROGRAM = ValueType(_program, lambda text: _path_from_word(text) if "/" in text else text)
TEXT = ValueType(lambda value, _folder: _non_empty(value))
PATH = ValueType(absolute_path, _path_from_word, str, is_path=True)
REPOSITORY = ValueType(_repository, lambda text: text if _REMOTE.match(text) else _path_from_word(text))
SWITCH = ValueType(_switch, _switch_from_word, choices=("true", "false"))
HOST = ValueType(_host)
ADDRESS = ValueType(_address, to_toml=_address_text)
WORDS = ValueType(_words, _words_from_word, list)
HOST_NAMES = _list_matching(r"[a-z0-9_*][a-z0-9_.*-]*", "box.example.com")
ORIGINS = _list_matching(r"\*|null|[a-z][a-z0-9+.-]*://[a-z0-9_.*:\[\]-]+", "https://chat.example.com")
VARIABLES = ValueType(_variables, parse_value, dict)
WINDOWS = ValueType(_windows, parse_value, list)
