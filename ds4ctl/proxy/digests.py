"""Digests of a request's messages and of a reply, which mean the same in all three APIs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple
from zlib import crc32

from ds4ctl.proxy.reading import Kind, Message, Reading

_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# Clients add, move or drop these between requests, and none of them reaches the prompt.
_IGNORED_FIELDS = frozenset(("cache_control", "type", "id", "status", "signature", "role"))
_DISTINCT_CHARACTERS = 40
_WHITE_SPACE = b" \t\r\n"


@dataclass
class ReplyDigest:
    """Covers the visible text and the ids of tool calls, which every client sends back as it got them."""

    text: int = 0
    calls: int = 0
    characters: int = 0
    has_reasoning: bool = False

    def add(self, part: object) -> None:
        if isinstance(part, str):
            visible = part.encode(errors="replace").translate(None, _WHITE_SPACE)
            self.text, self.characters = crc32(visible, self.text), self.characters + len(visible)
        elif isinstance(part, list):
            for item in part:
                self.add(item)
        elif isinstance(part, dict):
            is_reasoning = part.get("type") in _REASONING_TYPES
            self.has_reasoning |= is_reasoning or any(map(part.get, _REASONING_FIELDS))
            is_call = part.get("type") == "tool_use" or "function" in part
            if call_id := part.get("call_id") or (is_call and part.get("id")):
                self.calls = _exact(call_id, self.calls)
            for name in () if is_reasoning else ("text", "content", "tool_calls"):
                if name in part:
                    self.add(part[name])

    @property
    def value(self) -> int:
        """0 for an empty reply."""
        return _join(self.text, self.calls)

    def mark(self, question: int) -> int:
        """What tells this reply from those of other conversations. "OK" does so only with its question."""
        is_distinct = self.calls or self.characters >= _DISTINCT_CHARACTERS
        return self.value if is_distinct else _join(question, self.value)


class Step(NamedTuple):
    """A whole reply, or one block of any other message."""

    own: int
    chain: int
    """Covers this step and all before it."""
    reply: ReplyDigest | None


@dataclass
class RequestDigest:
    system: int
    tools: int
    steps: list[Step] = field(default_factory=list)

    def add_step(self, part: object, reply: ReplyDigest | None = None) -> None:
        own = _exact(part)
        self.steps.append(Step(own, _join(self.steps[-1].chain if self.steps else 0, own), reply))


def digest_request(reading: Reading | None) -> RequestDigest | None:
    """None if the body has no messages that can be read."""
    if not reading:
        return None
    fields, messages = reading.fields, reading.messages
    system = [fields.get("system"), fields.get("instructions")]
    system += [message.value for message in messages if message.kind is Kind.SYSTEM]
    others = (message for message in messages if message.kind is not Kind.SYSTEM)
    try:
        digest = RequestDigest(_exact(system), _exact(fields.get("tools")))
        if isinstance(fields.get("input"), str):
            digest.add_step(fields["input"])
        for is_reply, group in groupby(others, lambda message: message.kind in (Kind.REPLY, Kind.CALL)):
            if is_reply:
                reply = ReplyDigest()
                reply.add(parts := [message.value for message in group])
                digest.add_step(parts, reply)
            else:
                for block in _blocks(group):
                    digest.add_step(block)
    except RecursionError:
        return None
    return digest if digest.steps else None


def _blocks(messages: Iterator[Message]) -> Iterator[object]:
    """A client may add a block to its last message, which leaves the earlier blocks as they were."""
    for message in messages:
        content = message.value.get("content") if isinstance(message.value, dict) else None
        yield from content if isinstance(content, list) else [message.value]


def _exact(value: object, digest: int = 0) -> int:
    """Only values count, so text has one digest whether it stands alone or in a block."""
    if isinstance(value, dict):
        for name in sorted(value.keys() - _IGNORED_FIELDS):
            digest = _exact(value[name], digest)
    elif isinstance(value, list):
        for item in value:
            digest = _exact(item, digest)
    elif value is not None:
        digest = crc32(str(value).encode(errors="replace"), digest)
    return digest


def _join(first: int, second: int) -> int:
    """It multiplies, because like changes to two CRCs would cancel out in a third."""
    return (first * 0x9E3779B97F4A7C15 + second) % (2**61 - 1)
