"""Turning the system messages that follow a conversation's first reply into user text.

ds4 moves every system message to the front of the prompt, so a late one costs the whole cache. The body is
edited as text, because ds4 copies tool schemas and arguments into the prompt as they are spelt.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from ds4ctl.proxy.message_kinds import LIST_NAMES, Kind, is_too_intricate, kind_of

_DECODER = json.JSONDecoder(strict=False)
_SEPARATOR = re.compile(r"[ \t\r\n]*[,:]?[ \t\r\n]*")


class _Value(NamedTuple):
    value: object
    start: int
    end: int


def inline_late_system_messages(path: str, body: bytearray) -> bytearray:
    """Only roles change, and the place of a message that would part a tool call from its result.

    A body that cannot be read is returned as it is, and the server says what is wrong with it.
    """
    if path not in LIST_NAMES or is_too_intricate(body):
        return body
    # In Latin-1 each byte is one character, so the text that is kept comes back byte for byte.
    text = body.decode("latin-1")
    try:
        listed = _member(text, _skip(text, 0), LIST_NAMES[path])
        if not listed or not isinstance(listed.value, list):
            return body
        kinds = [kind_of(item) for item in listed.value]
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


def _late(kinds: list[Kind]) -> set[int]:
    replies = (number for number, kind in enumerate(kinds) if kind in (Kind.REPLY, Kind.CALL))
    first_reply = next(replies, len(kinds))
    return {number for number in range(first_reply, len(kinds)) if kinds[number] is Kind.SYSTEM}


def _order(kinds: list[Kind], late: set[int]) -> list[int]:
    """A late message that stands among a turn's calls and results goes after the last of those results."""
    order, put_off, previous = list[int](), list[int](), Kind.OTHER
    for number, kind in enumerate(kinds):
        if number in late:
            put_off.append(number)
            continue
        if kind is not Kind.RESULT and not (kind is Kind.CALL and previous is Kind.CALL):
            order += put_off
            put_off = []
        order.append(number)
        previous = kind
    return order + put_off
