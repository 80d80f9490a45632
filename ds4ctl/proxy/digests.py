"""Digests of a request's messages and of a reply, which mean the same in all three APIs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple
from zlib import crc32

from ds4ctl.proxy.message_kinds import LIST_NAMES, Kind, kind_of, parse_body

MOST_MESSAGES = 10_000
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# Clients add, move or drop these between requests, and none of them reaches the prompt.
_IGNORED_FIELDS = frozenset(("cache_control", "type", "id", "status", "signature", "role"))
_DISTINCT_CHARACTERS = 40


@dataclass
class ReplyDigest:
    """Covers the visible text and the ids of tool calls, which every client sends back as it got them."""

    text: int = 0
    calls: int = 0
    characters: int = 0
    has_reasoning: bool = False

    def add(self, part: object) -> None:
        if isinstance(part, str):
            visible = "".join(part.split())
            self.text, self.characters = _crc(visible, self.text), self.characters + len(visible)
        elif isinstance(part, list):
            for item in part:
                self.add(item)
        elif isinstance(part, dict):
            is_reasoning = part.get("type") in _REASONING_TYPES
            self.has_reasoning |= is_reasoning or any(map(part.get, _REASONING_FIELDS))
            is_call = part.get("type") == "tool_use" or "function" in part
            if call_id := part.get("call_id") or (is_call and part.get("id")):
                self.calls = _crc(str(call_id), self.calls)
            if not is_reasoning:
                self.add([part.get("text"), part.get("content"), part.get("tool_calls")])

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


def digest_request(path: str, body: bytes | bytearray) -> RequestDigest | None:
    """None if the body has no messages that can be read."""
    if path not in LIST_NAMES:
        return None
    try:
        document = parse_body(body)
        items = document[LIST_NAMES[path]]
        if isinstance(items, str):
            items = [{"content": items}]
        if not isinstance(items, list) or len(items) > MOST_MESSAGES:
            return None
        system = [document.get("system"), document.get("instructions")]
        system += [item for item in items if kind_of(item) is Kind.SYSTEM]
        digest = RequestDigest(_exact(system), _exact(document.get("tools")))
        others = (item for item in items if kind_of(item) is not Kind.SYSTEM)
        for is_reply, group in groupby(others, lambda item: kind_of(item) in (Kind.REPLY, Kind.CALL)):
            if is_reply:
                reply = ReplyDigest()
                reply.add(parts := list(group))
                digest.add_step(parts, reply)
            else:
                for block in _blocks(group):
                    digest.add_step(block)
    except (ValueError, TypeError, LookupError, RecursionError):
        return None
    return digest if digest.steps else None


def _blocks(items: Iterator[object]) -> Iterator[object]:
    """A client may add a block to its last message, which leaves the earlier blocks as they were."""
    for item in items:
        content = item.get("content") if isinstance(item, dict) else None
        yield from content if isinstance(content, list) else [item]


def _exact(value: object, digest: int = 0) -> int:
    """Only values count, so text has one digest whether it stands alone or in a block."""
    if isinstance(value, dict):
        value = [value[name] for name in sorted(value) if name not in _IGNORED_FIELDS]
    if isinstance(value, list):
        for item in value:
            digest = _exact(item, digest)
        return digest
    return digest if value is None else _crc(str(value), digest)


def _join(first: int, second: int) -> int:
    """It multiplies, because like changes to two CRCs would cancel out in a third."""
    return (first * 0x9E3779B97F4A7C15 + second) % (2**61 - 1)


def _crc(text: str, digest: int) -> int:
    return crc32(text.encode(errors="replace"), digest)
