"""A message of a request, whichever API it came by."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ds4ctl.errors import BadInput
from ds4ctl.prompt.rawjson import Reader, minified, pairs

_LITERALS = {True: "true", False: "false", None: "null"}

# A request has thousands of these, and a plain tuple is much quicker to make than a named one.
Argument = tuple[str, str, bool]
"""Its name, its value, and whether that is a string."""
Call = tuple[str, list[Argument]]
"""The tool's name, and its arguments."""
Passage = tuple[str, bool]
"""A text, and whether it is a tool's result."""


@dataclass(slots=True)
class Message:
    number: int | None
    """Its place in `messages` or `input`, from 0. None for the top-level `system` or `instructions`."""
    role: str
    text: str
    is_whole: bool = True
    reasoning: str = ""
    calls: Sequence[Call] = ()
    passages: Sequence[Passage] = ()
    """The parts of `text`, if any of them is a tool's result."""


def read_arguments(source: str) -> list[Argument]:
    members = pairs(source)
    return (flat_arguments(members) if members else None) or spelled_arguments(source)


def flat_arguments(members: Iterable[tuple[str, Any]]) -> list[Argument] | None:
    """The usual case, which needs no second reading for its spelling. None if one is a list or an object."""
    arguments = []
    for key, value in members:
        if type(value) is str:
            arguments.append((key, c_string(value), True))
        elif type(value) is bytes:
            arguments.append((key, value.decode(), False))
        elif type(value) is bool or value is None:
            arguments.append((key, _LITERALS[value], False))
        else:
            return None
    return arguments


def spelled_arguments(source: str) -> list[Argument]:
    """What is not a JSON object becomes one string argument."""
    reader = Reader(source)
    try:
        if source.startswith("{", start := reader.after_space(0)):
            return object_arguments(reader, start)
    except BadInput:
        pass
    return [("arguments", source, True)]


def object_arguments(reader: Reader, start: int) -> list[Argument]:
    return [
        (entry.key, c_string(entry.value), True)
        if type(entry.value) is str
        else (entry.key, minified(reader.source(entry)), False)
        for entry in reader.entries(start)[0]
    ]


def c_string(value: Any) -> str:
    """The server keeps C strings, which end at a NUL."""
    if type(value) is not str:
        return ""
    return value[: value.index("\0")] if "\0" in value else value


def invalid(why: str) -> BadInput:
    return BadInput(f"The server would refuse this request: {why}.", "Correct that field.")
