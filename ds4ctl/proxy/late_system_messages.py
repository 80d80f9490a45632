"""Turning the system messages that follow a conversation's first reply into user text.

ds4 moves every system message to the front of the prompt, so a late one costs the whole cache. The body is
edited as text, because ds4 copies tool schemas and arguments into the prompt as they are spelt.
"""

import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from ds4ctl.proxy.request import CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH

MOST_PUNCTUATION = 2_000_000
"""This many commas and opening brackets bound the memory that parsing takes."""
_LIST_NAMES = {CHAT_PATH: "messages", MESSAGES_PATH: "messages", RESPONSES_PATH: "input"}
_CALL_TYPES = ("function_call", "custom_tool_call", "local_shell_call", "tool_search_call")
_DECODER = json.JSONDecoder(strict=False)
_SEPARATOR = re.compile(r"[ \t\r\n]*[,:]?[ \t\r\n]*")


class _Kind(Enum):
    SYSTEM = auto()
    REPLY = auto()
    CALL = auto()
    """A tool call that is an item of its own, as in the Responses API."""
    RESULT = auto()
    OTHER = auto()


class _Value(NamedTuple):
    value: object
    start: int
    end: int


def inline_late_system_messages(path: str, body: bytearray) -> bytearray:
    """Only roles change, and the place of a message that would part a tool call from its result.

    A body that cannot be read is returned as it is, and the server says what is wrong with it.
    """
    if path not in _LIST_NAMES:
        return body
    if len(body) > MOST_PUNCTUATION and sum(map(body.count, b",[{")) > MOST_PUNCTUATION:
        return body
    # In Latin-1 each byte is one character, so the text that is kept comes back byte for byte.
    text = body.decode("latin-1")
    try:
        listed = _member(text, _skip(text, 0), _LIST_NAMES[path])
        if not listed or not isinstance(listed.value, list):
            return body
        kinds = [_kind(item) for item in listed.value]
        if not (late := _late(kinds)):
            return body
        items = list(_values(text, listed.start))
        edited, kept_from = bytearray(), 0
        for place, number in zip(items, _order(kinds, late), strict=True):
            item = items[number]
            edited += body[kept_from : place.start]
            if number in late and (role := _member(text, item.start, "role")):
                edited += body[item.start : role.start] + b'"user"' + body[role.end : item.end]
            else:
                edited += body[item.start : item.end]
            kept_from = place.end
    except (ValueError, RecursionError):
        return body
    edited += body[kept_from:]
    return edited


def _skip(text: str, at: int) -> int:
    separator = _SEPARATOR.match(text, at)
    return separator.end() if separator else at


def _values(text: str, start: int) -> Iterator[_Value]:
    """The items of the array at `start`, or the names and values of the object there in turn."""
    at = _skip(text, start + 1)
    while not text.startswith(("]", "}"), at):
        value, end = _DECODER.raw_decode(text, at)
        yield _Value(value, at, end)
        at = _skip(text, end)


def _member(text: str, start: int, name: str) -> _Value | None:
    """Of several with one name, the last counts, as it does for ds4."""
    found = None
    if text.startswith("{", start):
        values = _values(text, start)
        for key, value in zip(values, values, strict=True):
            if key.value == name:
                found = value
    return found


def _kind(item: object) -> _Kind:
    if not isinstance(item, dict):
        return _Kind.OTHER
    role, item_type, content = item.get("role"), str(item.get("type")), item.get("content")
    if item_type in _CALL_TYPES:
        return _Kind.CALL
    if role == "assistant" or item_type == "reasoning" or item_type.endswith("_call"):
        return _Kind.REPLY
    if role in ("tool", "function") or item_type.endswith("_output"):
        return _Kind.RESULT
    if role in ("system", "developer"):
        return _Kind.SYSTEM
    if isinstance(content, list) and any(
        isinstance(block, dict) and block.get("type") == "tool_result" for block in content
    ):
        return _Kind.RESULT
    return _Kind.OTHER


def _late(kinds: list[_Kind]) -> set[int]:
    replies = (number for number, kind in enumerate(kinds) if kind in (_Kind.REPLY, _Kind.CALL))
    first_reply = next(replies, len(kinds))
    return {number for number in range(first_reply, len(kinds)) if kinds[number] is _Kind.SYSTEM}


def _order(kinds: list[_Kind], late: set[int]) -> list[int]:
    """A late message that stands among a turn's calls and results goes after the last of those results."""
    order, put_off, previous = list[int](), list[int](), _Kind.OTHER
    for number, kind in enumerate(kinds):
        if number in late:
            put_off.append(number)
            continue
        if kind is not _Kind.RESULT and not (kind is _Kind.CALL and previous is _Kind.CALL):
            order += put_off
            put_off = []
        order.append(number)
        previous = kind
    return order + put_off
