"""A message of a request and the tools that it offers, whichever API it came by."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ds4ctl.errors import BadInput
from ds4ctl.prompt.rawjson import Entry, Reader, minified

Argument = tuple[str, str, bool]
"""Its name, its value, and whether that is a string."""
Call = tuple[str, list[Argument]]
"""The tool's name, and its arguments."""
Passage = tuple[str, bool]
"""A text, and whether it is a tool's result."""
_NO_PARAMETERS = '{"type":"object","properties":{}}'
_SEARCH_DESCRIPTION = "Search available tools."
# Unlike `json`, the server has no short escapes for backspace and form feed.
_ESCAPE = re.compile(r"\\(.)")
_LONG_ESCAPES = {"b": "\\u0008", "f": "\\u000c"}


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


class Tool(NamedTuple):
    name: str
    schema: str
    """The schema's JSON, as the client spelled it unless the server rebuilds it."""


def read_tools(reader: Reader, offered: list[Entry]) -> list[Tool]:
    return [tool for entry in offered for tool in _tools_of(reader, entry)]


def _tools_of(reader: Reader, entry: Entry) -> list[Tool]:
    if isinstance(fields := entry.value, dict):
        if "function" in fields:
            entry = reader.member(entry.start, "function")
        elif fields.get("type") == "tool_search":
            return [_rebuilt(reader, entry, "tool_search", _SEARCH_DESCRIPTION)]
        elif fields.get("type") == "namespace" and (members := _in_namespace(reader, entry)):
            return members
    name = entry.value.get("name") if isinstance(entry.value, dict) else None
    return [Tool(name if isinstance(name, str) else "", reader.source(entry))]


def _in_namespace(reader: Reader, entry: Entry) -> list[Tool]:
    prefix = entry.value.get("name")
    if not (isinstance(prefix, str) and isinstance(entry.value.get("tools"), list)):
        return []
    return [
        _rebuilt(reader, member, c_string(prefix) + name, "")
        for member in reader.inside(entry, "tools")
        if isinstance(member.value, dict)
        and member.value.get("type", "function") == "function"
        and (name := c_string(member.value.get("name")))
    ]


def _rebuilt(reader: Reader, entry: Entry, name: str, default_description: str) -> Tool:
    description = c_string(entry.value.get("description", default_description))
    members = reader.entries(entry.start)[0]
    given = [reader.source(member) for member in members if member.key in ("parameters", "input_schema")]
    parameters = given[-1] if given else _NO_PARAMETERS
    return Tool(
        name, f'{{"name":{_quoted(name)},"description":{_quoted(description)},"parameters":{parameters}}}'
    )


def _quoted(text: str) -> str:
    return _ESCAPE.sub(
        lambda found: _LONG_ESCAPES.get(found[1], found[0]), json.dumps(text, ensure_ascii=False)
    )
