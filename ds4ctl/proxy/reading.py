"""The one reading of a completion's body: its fields and its messages, in any of the three APIs.

A body is edited as text, because ds4 copies tool schemas and arguments into the prompt as they are spelt.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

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
    value: Any
    kind: Kind
    place: slice
    """Where it stood in the body's text."""
    edited: str | None = None


class Reading:
    """Raises ValueError or RecursionError. `messages` may be edited and put in another order."""

    def __init__(self, path: str, body: bytes) -> None:
        if is_too_intricate(body):
            raise ValueError("the body is too intricate")
        self.path, self._text = path, body.decode(errors="surrogateescape")
        self.fields: dict[str, Any] = {}
        """All but the list of messages that the path's API has."""
        self.messages: list[Message] = []
        self.is_edited = False
        text, at = self._text, _skip(self._text, 0) + 1
        if not text.startswith("{", at - 1):
            raise ValueError("the body is no object")
        while not text.startswith("}", at := _skip(text, at)):
            name, at = _decode_value(text, at)
            if text.startswith("[", at := _skip(text, at)) and name == LIST_NAMES.get(path):
                at = self._read_messages(at + 1)
            else:
                self.fields[str(name)], at = _decode_value(text, at)

    def _read_messages(self, at: int) -> int:
        """Each message is a call of its own, so a thread that reads many lets the event loop run."""
        text, self.messages = self._text, []
        while not text.startswith("]", start := _skip(text, at)):
            if len(self.messages) == MOST_MESSAGES:
                raise ValueError("the body has too many messages")
            value, at = _decode_value(text, start)
            self.messages.append(Message(value, _kind_of(value), slice(start, at)))
        return start + 1

    def set_field(self, message: Message, name: str, edit: Callable[[str], str]) -> None:
        """`edit` turns the value's JSON into the new one. Of fields with one name, ds4 takes the last."""
        text = self._text_of(message)
        if name in message.value:
            place = dict(_fields(text))[name]
            message.edited = text[: place.start] + edit(text[place]) + text[place.stop :]
        else:
            message.edited = f'{{"{name}":{edit("null")},{text[1:]}'
        self.is_edited = True

    def put_before(self, message: Message, json_text: str) -> None:
        message.edited, self.is_edited = f"{json_text},{self._text_of(message)}", True

    def _text_of(self, message: Message) -> str:
        return message.edited or self._text[message.place]

    def encode(self) -> bytes:
        """Every byte that was not edited stays as it came."""
        encoded, kept_from = list[bytes](), 0
        places = sorted((message.place for message in self.messages), key=lambda place: place.start)
        for place, message in zip(places, self.messages, strict=True):
            if message.edited or message.place is not place:
                part = self._text[kept_from : place.start] + self._text_of(message)
                encoded.append(part.encode(errors="surrogateescape"))
                kept_from = place.stop
        return b"".join([*encoded, self._text[kept_from:].encode(errors="surrogateescape")])


def read(path: str, body: bytes) -> Reading | None:
    """None for a body that cannot be read. It passes as it is, and the server says what is wrong with it."""
    try:
        return Reading(path, body)
    except (ValueError, RecursionError):
        return None


def is_too_intricate(body: bytes) -> bool:
    return len(body) > MOST_PUNCTUATION and sum(body.count(mark) for mark in b",[{") > MOST_PUNCTUATION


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
