"""Why two chats differ. Each rule names a cause only on evidence; otherwise the answer is `unknown`."""

import json
import re
from collections import Counter
from difflib import SequenceMatcher
from typing import NamedTuple

from ds4ctl.prompt.divergence.layout import Chat, Tools, Turn, split_reply
from ds4ctl.prompt.divergence.volatile import masked

_SAMPLE_BYTES = 3000
_ALIKE = 0.7
# Unrelated texts share fewer words in a row by chance.
_RUN = 6
# A shorter message, such as "go on", repeats by chance.
_DISTINCTIVE_BYTES = 60
_WORD = re.compile(r"[A-Za-z0-9]+|[^\s\x00-\x7f]|#")
_PARAGRAPH = b"\n\n"


class Verdict(NamedTuple):
    cause: str
    part: str
    explanation: str


LATE_SYSTEM = Verdict(
    "late-system-message",
    "system",
    "One has an extra system message, which the server moves ahead of the whole conversation.",
)
EDITED_SYSTEM = Verdict("edited-system", "system", "The system prompt was edited.")
_UNKNOWN = "The texts differ in a way that fits no known cause."
_UNRELATED = "These look like two separate conversations."
_PLACES = {
    "system": "the system prompt",
    "tools": "a tool's schema",
    "user": "a user message",
    "unknown": "the text",
}


def judge(a: Chat, b: Chat, offset: int, volatile: str | None) -> Verdict:
    """`volatile` is the kind of value that both texts have at `offset`, if any."""
    parts = (a.part_at(offset), b.part_at(offset))
    if not (a.markers and b.markers):
        if volatile and _alike(a.system, b.system):
            return _volatile(volatile, "unknown")
        return Verdict("unknown", "unknown", _UNKNOWN)
    if a.markers.user != b.markers.user:
        return Verdict("another-conversation", "system", "The texts were made for different model families.")
    if all(chat.turns and chat.turns[0].start <= offset for chat in (a, b)) and (
        a.turns[0].start == b.turns[0].start
    ):
        return _in_turns(a.turns, b.turns, volatile) or Verdict("unknown", parts[0], _UNKNOWN)
    part = "tools" if "tools" in parts else "system"
    return _in_head(a, b, offset, part, volatile) or Verdict("unknown", part, _UNKNOWN)


def _volatile(kind: str, part: str) -> Verdict:
    what = "A timestamp or date" if kind == "timestamp" else "An id"
    return Verdict(kind, part, f"{what} in {_PLACES[part]} differs, so nothing after it can be reused.")


def _in_head(a: Chat, b: Chat, offset: int, part: str, volatile: str | None) -> Verdict | None:
    same_chat = _same_opening(a.turns, b.turns)
    both_have_system = bool(a.system and b.system)
    same_system = both_have_system and _alike(a.system, b.system)
    if not (same_chat or same_system) and (both_have_system or same_chat is False):
        is_same_client = part == "tools" and not (a.system or b.system) and bool(a.tools and b.tools)
        if same_chat is None and part == "tools" and a.tools and b.tools:
            is_same_client = bool(set(a.tools.schemas) & set(b.tools.schemas))
        if not is_same_client:
            return Verdict("another-conversation", part, _UNRELATED)
    if a.effort != b.effort and (not volatile or a.system == b.system):
        return Verdict("changed-thinking", "system", "The requests ask for different reasoning effort.")
    if a.tools and b.tools and a.system and a.system == b.system and a.tools.start != b.tools.start:
        return Verdict("changed-template", "tools", "The server put the tools in another place.")
    if part == "tools" and a.tools and b.tools and a.tools.start == b.tools.start <= offset:
        return _in_tools(a.tools, b.tools, offset, volatile)
    if bool(a.tools) != bool(b.tools) and (part == "tools" or a.system == b.system):
        # A text that stops in its system prompt may have had tools further on.
        if (b if a.tools else a).turns or same_system:
            return Verdict("changed-tools", "tools", "Only one of the requests offers tools.")
        return None
    if volatile:
        return _volatile(volatile, "system")
    if same_chat is False:
        return Verdict("another-conversation", "system", _UNRELATED)
    if _adds_message(a, b) or _adds_message(b, a):
        return LATE_SYSTEM
    if a.system != b.system and (same_chat or same_system):
        return EDITED_SYSTEM
    return None


def _adds_message(shorter: Chat, longer: Chat) -> bool:
    if not (longer.markers and longer.markers.moves_system_messages):
        return False
    if _uses_messages_api(longer) and _inserts_paragraph(shorter.system, longer.system):
        return True
    if not shorter.turns:
        return False
    if not shorter.system:
        return bool(longer.system and longer.turns)
    return longer.system.startswith(shorter.system + _PARAGRAPH)


def _uses_messages_api(chat: Chat) -> bool:
    """In that API the server puts a late system message before the main system text, not after it."""
    return chat.tools is not None and any(b'"input_schema"' in schema for schema in chat.tools.schemas)


def _inserts_paragraph(shorter: bytes, longer: bytes) -> bool:
    first, second = shorter.split(_PARAGRAPH), longer.split(_PARAGRAPH)
    at = next((at for at, (x, y) in enumerate(zip(first, second, strict=False)) if x != y), len(first))
    rest = _PARAGRAPH.join(first[at:])
    return bool(rest) and _PARAGRAPH + rest in _PARAGRAPH.join(second[at:])


def _in_tools(a: Tools, b: Tools, offset: int, volatile: str | None) -> Verdict | None:
    if offset < min(a.schemas_start, b.schemas_start) or (a.whole and b.whole and a.schemas == b.schemas):
        return Verdict("changed-template", "tools", "The server's own wording around the tools differs.")
    first, second = ([_canonical(schema) for schema in tools.schemas] for tools in (a, b))
    only_first, only_second = Counter(first) - Counter(second), Counter(second) - Counter(first)
    # A list that is cut short may hold the missing tools further on.
    if not (only_first and b.whole) and not (only_second and a.whole):
        shared = set(first) & set(second)
        if [tool for tool in first if tool in shared] != [tool for tool in second if tool in shared]:
            return Verdict("reordered-tools", "tools", "The same tools are listed in a different order.")
        for mine, theirs, raw_mine, raw_theirs in zip(first, second, a.schemas, b.schemas, strict=False):
            if raw_mine != raw_theirs and mine == theirs:
                why = "The tools are the same, but their JSON has another key order, spacing or escaping."
                return Verdict("reordered-tools", "tools", why)
        return _volatile(volatile, "tools") if volatile else None
    if volatile and masked(_sample(b"".join(sorted(only_first)))) == masked(
        _sample(b"".join(sorted(only_second)))
    ):
        return _volatile(volatile, "tools")
    return Verdict("changed-tools", "tools", "A tool was added, removed or redefined.")


def _canonical(schema: bytes) -> bytes:
    try:
        return json.dumps(json.loads(schema, strict=False), sort_keys=True).encode()
    except (ValueError, RecursionError):
        return schema


def _in_turns(a: list[Turn], b: list[Turn], volatile: str | None) -> Verdict | None:
    pairs = enumerate(zip(a, b, strict=False))
    index = next((at for at, (x, y) in pairs if (x.kind, x.body) != (y.kind, y.body)), None)
    if index is None:
        return None
    first, second = a[index], b[index]
    if _skips_ahead(a[index:], b[index:]) or _skips_ahead(b[index:], a[index:]):
        return Verdict("trimmed-history", first.kind, "One leaves out earlier messages that the other has.")
    kinds = {first.kind, second.kind}
    if kinds == {"reply"}:
        return _in_reply(first, second)
    if "reply" in kinds:
        return Verdict("edited-reply", "reply", "One lacks a reply that the other has.")
    if "tool-result" in kinds:
        if len(kinds) > 1:
            return Verdict(
                "changed-tool-result", "tool-result", "One lacks a tool result that the other has."
            )
        if first.results and first.results == second.results:
            return None
        how = " in a timestamp or date" if volatile == "timestamp" else ""
        return Verdict(
            "changed-tool-result", "tool-result", f"The result of the same tool call differs{how}."
        )
    # Some clients open every conversation with the same user message, and ask their question in the next.
    is_opening = all(turn.kind == "user" for turn in a[:index])
    if is_opening and not _same_opening(a[index:], b[index:]):
        return Verdict("another-conversation", "user", _UNRELATED)
    if volatile:
        return _volatile(volatile, "user")
    if is_opening and not _same_reply(a[index:], b[index:]) and not _extends(first.body, second.body):
        # Many conversations open with the same long boilerplate.
        return Verdict("another-conversation", "user", "The first user messages differ, as in two chats.")
    return Verdict("edited-message", "user", "A user message was edited, or the conversation branched there.")


def _extends(a: bytes, b: bytes) -> bool:
    shorter, longer = sorted((a, b), key=len)
    return len(shorter) >= _DISTINCTIVE_BYTES and (longer.startswith(shorter) or longer.endswith(shorter))


def _skips_ahead(full: list[Turn], trimmed: list[Turn]) -> bool:
    """Whether `trimmed` goes on with a later stretch of `full`, perhaps after a summary."""
    for skip in (0, 1, 2):
        stretch = [turn.body for turn in trimmed[skip : skip + 2] if turn.whole]
        if sum(map(len, stretch)) < _DISTINCTIVE_BYTES or (skip and len(stretch) < 2):
            continue
        for at in range(skip, len(full)):
            if [turn.body for turn in full[at : at + len(stretch)]] == stretch:
                return at >= skip + 2
    return False


def _in_reply(a: Turn, b: Turn) -> Verdict:
    (first, first_rest), (second, second_rest) = split_reply(a.body), split_reply(b.body)
    if not (first or second or first_rest or second_rest or a.whole or b.whole):
        return Verdict("changed-thinking", "reasoning", "Thinking is on in one request and off in the other.")
    if bool(first) != bool(second) or (first is None) != (second is None):
        return Verdict(
            "dropped-reasoning", "reasoning", "One has a reply's reasoning, and the other drops it."
        )
    if first != second:
        return Verdict("edited-reply", "reasoning", "A reply's reasoning was changed, or generated again.")
    return Verdict(
        "edited-reply", "reply", "A reply was edited, generated again, or not sent back as it was."
    )


def _same_opening(a: list[Turn], b: list[Turn]) -> bool | None:
    """None if a text stops before the answer is clear."""
    if not (a and b and a[0].body and b[0].body):
        return None
    first, second = a[0].body, b[0].body
    if not (a[0].whole and b[0].whole) and (first.startswith(second) or second.startswith(first)):
        return True
    return _alike(first, second) or _extends(first, second) or _same_reply(a, b)


def _same_reply(a: list[Turn], b: list[Turn]) -> bool:
    """Whether the chats go on alike after their first messages."""
    first, second = (b"".join(split_reply(turn.body)[1] for turn in turns[1:4]) for turns in (a, b))
    length = min(len(first), len(second), 4 * _DISTINCTIVE_BYTES)
    return length >= _DISTINCTIVE_BYTES and first[:length] == second[:length]


def _sample(text: bytes) -> str:
    return text[:_SAMPLE_BYTES].decode(errors="ignore")


def _alike(a: bytes, b: bytes) -> bool:
    """Compares the words at the texts' starts, without volatile values. One text may be cut short."""
    first, second = (_WORD.findall(masked(_sample(text)))[:400] for text in (a, b))
    length = min(len(first), len(second))
    if not length:
        return first == second
    matcher = SequenceMatcher(None, first[: 2 * length], second[: 2 * length], autojunk=False)
    runs = [block.size for block in matcher.get_matching_blocks() if block.size >= min(_RUN, length / 3)]
    return sum(runs) >= _ALIKE * length
