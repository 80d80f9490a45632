"""Digests of a request's messages and of a reply, which mean the same in all three APIs."""

from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple
from zlib import crc32

from ds4ctl.proxy.history import History, remember
from ds4ctl.proxy.reading import Kind, Message, Reading

_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")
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


class Reply(NamedTuple):
    """One of the replies in a request's history."""

    system: int
    """The digest of the system text that stands before it."""
    before: int
    """The chain of the steps before it."""
    digest: ReplyDigest
    has_blank_reasoning: bool
    first: Message
    messages_before: int
    steps_before: int


@dataclass
class RequestDigest:
    system: int
    tools: int
    messages: list[Message]
    steps: list[Step] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    from_fields: tuple[int, int] = (0, 0)
    """The system digest and the chain, as they stood before the first message."""
    restored: Collection[int] = ()
    """The chains that are followed by a reply whose reasoning the proxy has put back."""

    @property
    def chain(self) -> int:
        return self.steps[-1].chain if self.steps else 0

    def add_step(self, part: object, reply: ReplyDigest | None = None) -> None:
        own = _exact(part)
        self.steps.append(Step(own, _join(self.chain, own), reply))

    def add_reply(self, parts: list[object], system: int, number: int) -> None:
        """`system` and `number` are those at the reply's first message."""
        reasoning = reasoning_in(parts)
        digest = ReplyDigest(has_reasoning=bool(reasoning.strip()))
        digest.add(parts)
        first = self.messages[number]
        self.replies.append(
            Reply(system, self.chain, digest, reasoning.isspace(), first, number, len(self.steps))
        )
        self.add_step(parts, digest)

    def take_over(self, history: History) -> int:
        """Copies what precedes the last reply that an earlier turn shares, and returns how many messages."""
        if not (earlier := history.digest) or earlier.from_fields != self.from_fields:
            return 0
        if not (shared := bisect_right(earlier.replies, history.stop, key=lambda reply: reply.first.stop)):
            return 0
        last = earlier.replies[shared - 1]
        # The same messages have another kind and order if only one of the two turns was inlined.
        if earlier.messages[: last.messages_before + 1] != self.messages[: last.messages_before + 1]:
            return 0
        self.system, self.steps = last.system, earlier.steps[: last.steps_before]
        self.replies = earlier.replies[: shared - 1]
        return last.messages_before


def digest_request(reading: Reading | None) -> RequestDigest | None:
    """None if the body has no messages that can be read."""
    if not reading:
        return None
    fields, parts, reply_start = reading.fields, list[object](), (0, 0)
    try:
        digest = RequestDigest(_exact(_system_text(fields)), _exact(fields.get("tools")), reading.messages)
        if isinstance(fields.get("input"), str):
            digest.add_step(fields["input"])
        digest.from_fields = digest.system, digest.chain
        for number in range(digest.take_over(reading.earlier), len(reading.messages)):
            value = reading.value_of(message := reading.messages[number])
            if message.kind is Kind.SYSTEM:
                digest.system = _exact(value, digest.system)
            elif message.kind in (Kind.REPLY, Kind.CALL):
                reply_start = reply_start if parts else (digest.system, number)
                parts.append(value)
            else:
                if parts:
                    digest.add_reply(parts, *reply_start)
                    parts = []
                # A client may add a block to its last message, which leaves the earlier blocks as they were.
                content = value.get("content") if isinstance(value, dict) else None
                for block in content if isinstance(content, list) else [value]:
                    digest.add_step(block)
        if parts:
            digest.add_reply(parts, *reply_start)
    except RecursionError:
        return None
    remember(reading.listed, reading.as_sent, digest, reading.earlier)
    return digest if digest.steps else None


def reasoning_in(part: object) -> str:
    """The reasoning that ds4 reads in messages, or has written in a reply or an event."""
    if isinstance(part, list):
        return "".join(map(reasoning_in, part))
    if not isinstance(part, dict):
        return ""
    if part.get("type") == "reasoning":
        return _text_in([part.get("summary"), part.get("content")])
    return _text_in(part.get("reasoning_content") or part.get("thinking")) or reasoning_in(
        part.get("content")
    )


def _text_in(part: object) -> str:
    if isinstance(part, list):
        return "".join(map(_text_in, part))
    return _text_in(part.get("text")) if isinstance(part, dict) else part if isinstance(part, str) else ""


def _system_text(fields: dict[str, object]) -> list[object]:
    """ds4 drops the blocks in which Claude Code puts a line that changes with each request."""
    blocks = system if isinstance(system := fields.get("system"), list) else [system]
    return [*(b for b in blocks if not _text_in(b).startswith("x-anthropic-")), fields.get("instructions")]


def _exact(value: object, digest: int = 0) -> int:
    """Only values count, so text has one digest whether it stands alone or in a block."""
    if isinstance(value, str):
        return crc32(value.encode(errors="replace"), digest)
    if isinstance(value, dict):
        for name in sorted(value.keys() - _IGNORED_FIELDS):
            digest = _exact(value[name], digest)
    elif isinstance(value, list):
        for item in value:
            digest = _exact(item, digest)
    elif value is not None:
        digest = _exact(str(value), digest)
    return digest


def _join(first: int, second: int) -> int:
    """It multiplies, because like changes to two CRCs would cancel out in a third."""
    return (first * 0x9E3779B97F4A7C15 + second) % (2**61 - 1)
