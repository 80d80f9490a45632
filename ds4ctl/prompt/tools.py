"""The tools that a request offers, as the lines that the server puts in the prompt."""

import json
import re
from typing import NamedTuple

from ds4ctl.prompt.message import c_string
from ds4ctl.prompt.rawjson import Entry, Reader

_NO_PARAMETERS = '{"type":"object","properties":{}}'
_SEARCH_DESCRIPTION = "Search available tools."
# Unlike `json`, the server has no short escapes for backspace and form feed.
_ESCAPE = re.compile(r"\\(.)")
_LONG_ESCAPES = {"b": "\\u0008", "f": "\\u000c"}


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
