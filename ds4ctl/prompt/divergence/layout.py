"""A rendered chat, taken apart at its markers. The text may stop anywhere, as a checkpoint's does."""

import json
import re
from typing import NamedTuple

_DEEPSEEK_START = "<｜begin▁of▁sentence｜>".encode()
_GLM_START = b"[gMASK]<sop>"
_DEEPSEEK_TURN = re.compile("<｜(User|Assistant)｜>".encode())
_GLM_TURN = re.compile(rb"<\|(user|assistant|observation)\|>")
_SYSTEM_MARKER = re.compile(r"<\|system\|>|<｜System｜>".encode())
_EFFORT = re.compile(rb"(?:<\|system\|>)?Reasoning Effort:.*?(?:\n\n|(?=<\|system\|>)|\Z)", re.DOTALL)
_TOOLS_HEADING = b"## Tools\n"
_SCHEMAS_START = re.compile(rb"(?:### Available Tool Schemas|<tools>)\n+(?=\s*(?:\{|\Z))")
_SPACE = re.compile(r"\s*", re.ASCII)


class Tools(NamedTuple):
    start: int
    end: int
    """With `start`, the whole block: the server's instructions on both sides of the schemas."""
    schemas_start: int
    schemas: list[bytes]
    whole: bool


class Turn(NamedTuple):
    kind: str
    """user, tool-result or reply."""
    start: int
    body: bytes
    whole: bool


class Chat(NamedTuple):
    family: str | None
    effort: bytes
    tools: Tools | None
    system: bytes
    """All system messages, with blank lines between them whatever the family."""
    turns: list[Turn]

    def part_at(self, offset: int) -> str:
        for turn in reversed(self.turns):
            if turn.start <= offset:
                return turn.kind
        if self.tools and self.tools.start <= offset < self.tools.end:
            return "tools"
        return "system" if self.family else "unknown"


def read_chat(text: bytes) -> Chat:
    family = (
        "glm" if text.startswith(_GLM_START) else "deepseek" if text.startswith(_DEEPSEEK_START) else None
    )
    is_glm = family == "glm" or (not family and not _DEEPSEEK_TURN.search(text))
    markers = list((_GLM_TURN if is_glm else _DEEPSEEK_TURN).finditer(text))
    start = len(_GLM_START if is_glm else _DEEPSEEK_START) if family else 0
    if markers:
        family = "glm" if is_glm else "deepseek"
    bounds = [*(marker.start() for marker in markers), len(text)]
    turns = []
    for marker, end in zip(markers, bounds[1:], strict=True):
        body = text[marker.end() : end]
        turns.append(Turn(_kind(marker[1], body), marker.start(), body, end < len(text)))
    head = text[: bounds[0]]
    effort = found[0] if (found := _EFFORT.match(head, start)) else b""
    start += len(effort)
    tools = _tools(head, start, is_glm)
    pieces = (head[start : tools.start], head[tools.end :]) if tools else (head[start:],)
    messages = [message.strip(b"\n") for piece in pieces for message in _SYSTEM_MARKER.split(piece)]
    return Chat(family, effort, tools, b"\n\n".join(filter(None, messages)), turns)


def _kind(role: bytes, body: bytes) -> str:
    if role.lower() == b"assistant":
        return "reply"
    return "tool-result" if role == b"observation" or body.startswith(b"<tool_result>") else "user"


def _tools(head: bytes, after: int, is_glm: bool) -> Tools | None:
    # A system prompt may have a heading of the same name, so the schemas are found first.
    if not (anchor := _SCHEMAS_START.search(head, after)):
        return None
    start = head.rfind(_TOOLS_HEADING, after, anchor.start())
    start = anchor.start() if start < 0 else start
    # In Latin-1 a character is a byte, so the decoder's positions are offsets.
    text, decoder = head.decode("latin-1"), json.JSONDecoder(strict=False)
    schemas: list[bytes] = []
    at = anchor.end()
    while True:
        at = space.end() if (space := _SPACE.match(text, at)) else at
        if not text.startswith("{", at):
            break
        try:
            end = decoder.raw_decode(text, at)[1]
        except (ValueError, RecursionError):
            return Tools(start, len(head), anchor.end(), schemas, whole=False)
        schemas.append(head[at:end])
        at = end
    end = head.find(b"<|system|>" if is_glm else b"\n\n", at)
    return Tools(start, len(head) if end < 0 else end, anchor.end(), schemas, whole=at < len(head))


def split_reply(body: bytes) -> tuple[bytes | None, bytes]:
    """The reasoning (None if no block opens) and what follows it."""
    if body.startswith(b"<think>"):
        reasoning, _, rest = body.removeprefix(b"<think>").partition(b"</think>")
        return reasoning, rest
    return None, body.removeprefix(b"</think>")
