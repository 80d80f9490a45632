"""A message of a request, whichever API it came by."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ds4ctl.errors import BadInput
from ds4ctl.prompt.rawjson import Reader, minified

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
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    passages: Sequence[Passage] = ()
    """The parts of `text`, if any of them is a tool's result."""


def read_arguments(source: str) -> list[Argument]:
    """What is not a JSON object becomes one string argument."""
    reader = Reader(source)
    with suppress(BadInput):
        if source.startswith("{", start := reader.after_space(0)):
            return [
                (entry.key, c_string(entry.value), True)
                if type(entry.value) is str
                else (entry.key, minified(reader.source(entry)), False)
                for entry in reader.entries(start)[0]
            ]
    return [("arguments", source, True)]


def c_string(value: Any) -> str:
    """The server keeps C strings, which end at a NUL."""
    if type(value) is not str:
        return ""
    return value[: value.index("\0")] if "\0" in value else value


def invalid(why: str) -> BadInput:
    return BadInput(f"The server would refuse this request: {why}.", "Correct that field.")
