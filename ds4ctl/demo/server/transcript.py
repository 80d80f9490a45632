"""The chat template, the tokenizer and the replies.

A marker is one token. The text between two markers is cut every four bytes, so a transcript's tokens stay
the same when it grows.

Markers add four tokens to each question. A reply depends only on the prompt. It is exactly `max_tokens` long
if that is set and fits the context, and otherwise 20 to 59 tokens. With tools, a limit above 1,024 counts as
none.
"""

import hashlib
import json
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from . import families

TOKEN_BYTES = 4
_WORDS = (
    b"add and api bug can fix for get key let log map new now old one out put run see set the try two".split()
)


_CALL_ORDER = re.compile(r"CALL (\w+) (\{.*\})")
_THINK_ORDER = re.compile(r"THINK (\d{1,6})\b")
_TOOL_REQUEST = re.compile(r"Use the tool (\w+) for the (\w+) (\w+)\.")
_SECRET_QUESTION = re.compile(rb"What is the (\w+) secret word\?")


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """JSON in one spelling, since clients do not send back the bytes that they got."""

    @classmethod
    def of(cls, name: str, arguments: Any) -> "ToolCall":
        value = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        return cls(name, json.dumps(value, sort_keys=True))

    @property
    def text(self) -> str:
        return f"<call>{self.name} {self.arguments}</call>"


@cache
def _markers(family: families.Family) -> re.Pattern[bytes]:
    markers = {
        family.start,
        family.system,
        family.user,
        family.assistant,
        family.no_thinking,
        family.reply_end,
    }
    return re.compile("|".join(map(re.escape, sorted(markers - {""}))).encode())


class Transcript:
    def __init__(self, text: bytes = b"") -> None:
        self.text = text
        self.tokens = 0
        # Where each marker and each stretch of plain text starts, in bytes and in tokens.
        self._offsets: list[int] = []
        self._positions: list[int] = []
        offset = 0
        for marker in _markers(families.loaded).finditer(text):
            self._add(offset, -(-(marker.start() - offset) // TOKEN_BYTES))
            self._add(marker.start(), 1)
            offset = marker.end()
        self._add(offset, -(-(len(text) - offset) // TOKEN_BYTES))

    def _add(self, offset: int, tokens: int) -> None:
        if tokens:
            self._offsets.append(offset)
            self._positions.append(self.tokens)
            self.tokens += tokens

    def head(self, tokens: int) -> bytes:
        """The text of the first `tokens` tokens."""
        return self.text[: self._offset_of(tokens)]

    def _offset_of(self, position: int) -> int:
        if position >= self.tokens:
            return len(self.text)
        part = bisect_right(self._positions, position) - 1
        return self._offsets[part] + (position - self._positions[part]) * TOKEN_BYTES

    def shared_tokens(self, other: bytes) -> int:
        """How many of the leading tokens `other` starts with."""
        counts = range(1, self.tokens + 1)
        return bisect_right(counts, False, key=lambda count: not other.startswith(self.head(count)))

    def anchor(self) -> int:
        """The tokens before the user's first question: what other conversations are likely to share."""
        family = families.loaded
        if not family.has_user_token:
            return 0
        offset = self.text.rfind(family.user.encode(), 0, max(self.text.find(family.assistant.encode()), 0))
        return self._positions[bisect_right(self._offsets, offset) - 1] if offset > 0 else 0


def _flatten(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "".join(map(_flatten, content))
    if content.get("type") == "tool_result":
        return _result(_flatten(content.get("content")))
    if content.get("type") == "thinking":
        return ""
    if content.get("type") == "tool_use":
        return ToolCall.of(content["name"], content["input"]).text
    if function := content.get("function"):
        return ToolCall.of(function["name"], function["arguments"]).text
    return _flatten(content["text"]) if "text" in content else json.dumps(content)


def _reasoning(message: Mapping[str, Any]) -> str:
    blocks = message["content"] if isinstance(message.get("content"), list) else []
    thoughts = (block.get("thinking") for block in blocks if isinstance(block, dict))
    return _flatten([message.get("reasoning_content"), *thoughts])


def _result(text: str) -> str:
    return f"<{families.loaded.result_tag}>{text}</{families.loaded.result_tag}>"


def _tools_text(tools: Any) -> str:
    if not families.loaded.has_preamble:
        return json.dumps(tools)
    schemas = (
        json.dumps(tool.get("function", tool), separators=(",", ":"), ensure_ascii=False) for tool in tools
    )
    return families.PREAMBLE + "\n".join(schemas) + families.CLOSING


def render(messages: Sequence[Mapping[str, Any]], tools: Any = None) -> Transcript:
    family, system = families.loaded, [_tools_text(tools)] if tools else []
    reply_start = family.assistant + family.no_thinking
    turns, previous = [], ""
    for message in messages:
        role, content = message["role"], _flatten(message.get("content"))
        if role in ("system", "developer"):
            system.append(content)
        elif role == "assistant":
            start = family.assistant + (_reasoning(message) if tools else "") + family.no_thinking
            turns.append(start + content + _flatten(message.get("tool_calls")) + family.reply_end)
        elif role == previous == "tool":
            turns[-1] = turns[-1].removesuffix(family.turn_end) + _result(content) + family.turn_end
        else:
            turns.append(family.user + (_result(content) if role == "tool" else content) + family.turn_end)
        previous = role
    opening = family.system + "\n\n".join(system) + family.turn_end if system else ""
    return Transcript("".join([family.start, opening, *turns, reply_start]).encode(errors="replace"))


def _since_last_reply(prompt: Transcript) -> str:
    assistant, user = families.loaded.assistant.encode(), families.loaded.user.encode()
    return prompt.text.rpartition(assistant)[0].rpartition(assistant)[2].partition(user)[2].decode()


def ordered_call(prompt: Transcript) -> ToolCall | None:
    """The call that the text since the last reply asks for, in words or with a line `CALL NAME {JSON}`."""
    latest = _since_last_reply(prompt)
    if asked := _TOOL_REQUEST.search(latest):
        return ToolCall.of(asked[1], {asked[2]: asked[3]})
    order = _CALL_ORDER.search(latest.replace(families.loaded.user, "\n"))
    return ToolCall.of(order[1], order[2]) if order else None


def ordered_reasoning(prompt: Transcript) -> str:
    """As many tokens of reasoning as `THINK N` in the text since the last reply asks for."""
    order = _THINK_ORDER.search(_since_last_reply(prompt))
    return compose_reply(Transcript(prompt.text + b"why"), int(order[1])).decode() if order else ""


def recalled_word(prompt: Transcript) -> bytes | None:
    """The answer to a question for a secret word that the prompt has given."""
    asked = _SECRET_QUESTION.findall(prompt.text[-200:])
    told = re.search(rb"The %s secret word is (\w+)" % asked[-1], prompt.text) if asked else None
    return told[1] if told else None


def natural_length(prompt: Transcript) -> int:
    return 20 + hashlib.sha1(prompt.text).digest()[0] % 40


def compose_reply(prompt: Transcript, tokens: int) -> bytes:
    """Exactly `tokens` tokens, which depend on nothing but the prompt."""
    picks = hashlib.shake_128(prompt.text).digest(tokens)
    return b"".join(_WORDS[pick % len(_WORDS)] + b" " for pick in picks)[:-1] + b"." if tokens else b""
