"""The one reading of a completion's body: its fields and its messages, in any of the three APIs.

A body is edited as bytes, because ds4 copies tool schemas and arguments into the prompt as they are spelt.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ds4ctl.proxy.history import History, recall

CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH = "/v1/chat/completions", "/v1/messages", "/v1/responses"
LIST_NAMES = {CHAT_PATH: "messages", MESSAGES_PATH: "messages", RESPONSES_PATH: "input"}
MOST_MESSAGES = 50_000
"""At 20 tokens each, this many fill the largest context."""
MOST_PUNCTUATION = 2_000_000
"""This many commas and opening brackets bound the time and the memory that one value takes to parse."""
_CALL_TYPES = ("function_call", "custom_tool_call", "local_shell_call", "tool_search_call")
# Like ds4, this takes raw control characters in a string.
_decode_value = json.JSONDecoder(strict=False).raw_decode
_SEPARATOR = re.compile(r"[ \t\r\n]*[,:]?[ \t\r\n]*")


class Kind(Enum):
    SYSTEM = auto()
    REPLY = auto()
    CALL = auto()
    """A tool call that is an item of its own, as in the Responses API."""
    RESULT = auto()
    OTHER = auto()


@dataclass(slots=True)
class Message:
    """It is shared with the readings of later turns. Places count bytes from the start of the list."""

    kind: Kind
    start: int
    stop: int
    edited_field: tuple[str, slice | None] | None = field(default=None, compare=False)
    """The name and the place of a field that was edited before, and so will be on the next turn."""


class Reading:
    """Raises ValueError or RecursionError. `messages` may be edited, or replaced by another order."""

    def __init__(self, path: str, body: bytes) -> None:
        if is_too_intricate(body):
            raise ValueError("the body is too intricate")
        self.path, self._body, self._list_start = path, body, 0
        self.fields: dict[str, Any] = {}
        """All but the list of messages that the path's API has."""
        self.messages: list[Message] = []
        self.as_sent = self.messages
        self.listed = memoryview(b"")
        """The body from the start of that list."""
        self.earlier = History()
        self._edits: dict[int, bytes] = {}
        """The new JSON of messages, by their start."""
        # In Latin-1 a character is a byte, so a position in the text is one in the body.
        text = body.decode("latin-1")
        if not text.startswith("{", at := _skip(text, 0)):
            raise ValueError("the body is no object")
        at += 1
        while not text.startswith("}", at := _skip(text, at)):
            name, at = _decode_value(text, at)
            if text.startswith("[", start := _skip(text, at)) and name == LIST_NAMES.get(path):
                at = self._read_messages(text, start + 1)
            else:
                _, at = _decode_value(text, start)
                self.fields[str(name)] = _parse(body[start:at])

    def _read_messages(self, text: str, first: int) -> int:
        """Each message is a call of its own, so a thread that reads many lets the event loop run."""
        self._list_start, self.listed = first, memoryview(self._body)[first:]
        self.earlier = recall(self.listed)
        self.messages = self.as_sent = list(self.earlier.messages)
        at = first + self.earlier.stop
        while not text.startswith("]", start := _skip(text, at)):
            if len(self.messages) == MOST_MESSAGES:
                raise ValueError("the body has too many messages")
            value, at = _decode_value(text, start)
            self.messages.append(Message(_kind_of(value), start - first, at - first))
        return start + 1

    @property
    def is_edited(self) -> bool:
        return bool(self._edits)

    def value_of(self, message: Message) -> Any:
        """The message as it came."""
        return _parse(self._json_of(message))

    def set_field(self, message: Message, name: str, edit: Callable[[bytes], bytes]) -> None:
        """`edit` turns the value's JSON into the new one. Of fields with one name, ds4 takes the last."""
        old, known = self._json_of(message), message.edited_field
        if not known or known[0] != name:
            known = message.edited_field = name, dict(_fields(old.decode("latin-1"))).get(name)
        if place := known[1]:
            self._edits[message.start] = old[: place.start] + edit(old[place]) + old[place.stop :]
        else:
            self._edits[message.start] = b'{"%s":%s,%s' % (name.encode(), edit(b"null"), old[1:])

    def put_before(self, message: Message, item: bytes) -> None:
        self._edits[message.start] = b"%s,%s" % (item, self._json_of(message))

    def _json_of(self, message: Message) -> bytes:
        return self._body[self._list_start + message.start : self._list_start + message.stop]

    def encode(self) -> bytes:
        """Every byte that was not edited stays as it came. A message takes one edit."""
        body, pieces, kept_from = memoryview(self._body), list[bytes | memoryview](), 0
        for place, message in zip(self.as_sent, self.messages, strict=True):
            if (edited := self._edits.get(message.start)) or message is not place:
                pieces += body[kept_from : self._list_start + place.start], edited or self._json_of(message)
                kept_from = self._list_start + place.stop
        return b"".join([*pieces, body[kept_from:]])


def read(path: str, body: bytes) -> Reading | None:
    """None for a body that cannot be read. It passes as it is, and the server says what is wrong with it."""
    try:
        return Reading(path, body)
    except (ValueError, RecursionError):
        return None


def is_too_intricate(body: bytes) -> bool:
    return len(body) > MOST_PUNCTUATION and sum(body.count(mark) for mark in b",[{") > MOST_PUNCTUATION


def _parse(value: bytes) -> Any:
    return _decode_value(value.decode(errors="surrogateescape"))[0]


def _skip(text: str, at: int) -> int:
    separator = _SEPARATOR.match(text, at)
    return separator.end() if separator else at


def _fields(text: str) -> Iterator[tuple[str, slice]]:
    """The names in an object that has been read before, and the places of their values."""
    at = 1
    while not text.startswith("}", at := _skip(text, at)):
        name, at = _decode_value(text, at)
        _, at = _decode_value(text, start := _skip(text, at))
        yield name, slice(start, at)


def _kind_of(item: object) -> Kind:
    if not isinstance(item, dict):
        return Kind.OTHER
    role, item_type, content = item.get("role"), str(item.get("type")), item.get("content")
    if item_type in _CALL_TYPES:
        return Kind.CALL
    if role == "assistant" or item_type == "reasoning" or item_type.endswith("_call"):
        return Kind.REPLY
    if role in ("tool", "function") or item_type.endswith("_output"):
        return Kind.RESULT
    if role in ("system", "developer"):
        return Kind.SYSTEM
    if isinstance(content, list) and any(
        isinstance(block, dict) and block.get("type") == "tool_result" for block in content
    ):
        return Kind.RESULT
    return Kind.OTHER
