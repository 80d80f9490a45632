"""A rendered chat, taken apart at its markers. The text may stop anywhere, as a checkpoint's does."""

import json
import re
from typing import NamedTuple

from ds4ctl.ds4.families import all_families
from ds4ctl.ds4.family import Markers

_TOOLS_HEADING = re.compile(rb"#{1,3} Tools\n")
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
    results: bytes = b""
    """The body as far as the end of its last tool result."""


class Chat(NamedTuple):
    markers: Markers | None
    """None if the text is of no known family."""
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
        return "system" if self.markers else "unknown"


def read_chat(text: bytes) -> Chat:
    if not (markers := _markers_of(text)):
        return Chat(None, b"", None, text.strip(b"\n"), [])
    openers = filter(None, (markers.user, markers.assistant, markers.result_turn))
    found = list(re.finditer(b"|".join(map(re.escape, openers)), text))
    bounds = [*(opener.start() for opener in found), len(text)]
    turns = [_turn(markers, opener, end) for opener, end in zip(found, bounds[1:], strict=True)]
    head = text[: bounds[0]].removesuffix(markers.turn_end)
    start = len(head) - len(head.removeprefix(markers.start).removeprefix(markers.system))
    effort = words[0] if (words := re.compile(markers.effort, re.DOTALL).match(head, start)) else b""
    start += len(effort)
    tools = _tools(head, start, markers)
    messages = [head[start : tools.start], head[tools.end :]] if tools else [head[start:]]
    if markers.system:
        messages = [message for piece in messages for message in piece.split(markers.system)]
    system = b"\n\n".join(filter(None, (message.strip(b"\n") for message in messages)))
    return Chat(markers, effort.strip(), tools, system, turns)


def _markers_of(text: bytes) -> Markers | None:
    """Those of the family whose opening fits best. Failing that, of one whose turns occur in the text."""
    known = [family.markers for family in all_families()]
    openings = [
        (len(opening), markers)
        for markers in known
        for opening in (markers.start, markers.start + markers.system, markers.start + markers.user)
        if opening and text.startswith(opening)
    ]
    if openings:
        return max(openings, key=lambda fit: fit[0])[1]
    return next((markers for markers in known if markers.user in text or markers.assistant in text), None)


def _turn(markers: Markers, opener: re.Match[bytes], end: int) -> Turn:
    text = opener.string
    body = text[opener.end() : end].removesuffix(markers.turn_end)
    is_whole = end < len(text) or opener.end() + len(body) < end
    if opener[0] == markers.assistant:
        if markers.pads_reasoning and body.startswith(b"<think>\n"):
            body = body.replace(b"<think>\n", b"<think>", 1).replace(b"\n</think>\n\n", b"</think>", 1)
        return Turn("reply", opener.start(), body, is_whole)
    if opener[0] == markers.result_turn or body.startswith(markers.result_start):
        return Turn("tool-result", opener.start(), body, is_whole, body.rpartition(markers.result_end)[0])
    return Turn("user", opener.start(), body, is_whole)


def _tools(head: bytes, after: int, markers: Markers) -> Tools | None:
    # A system prompt may have a heading of the same name, so the schemas are found first.
    if not (anchor := _SCHEMAS_START.search(head, after)):
        return None
    headings = _TOOLS_HEADING.finditer(head, after, anchor.start())
    start = max((heading.start() for heading in headings), default=anchor.start())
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
    closing = re.compile(markers.tools_end).search(head, at)
    return Tools(start, closing.end() if closing else len(head), anchor.end(), schemas, whole=at < len(head))


def split_reply(body: bytes) -> tuple[bytes | None, bytes]:
    """The reasoning (None if no block opens) and what follows it."""
    if body.startswith(b"<think>"):
        reasoning, _, rest = body.removeprefix(b"<think>").partition(b"</think>")
        return reasoning, rest
    return None, body.removeprefix(b"</think>")
