"""Where two rendered prompts part, and the likely reason. See docs/divergence.md."""

from dataclasses import dataclass, replace

from ds4ctl.clients.table import Purpose, settings_for
from ds4ctl.prompt.divergence.causes import Verdict, judge
from ds4ctl.prompt.divergence.layout import read_chat
from ds4ctl.prompt.divergence.volatile import volatile_at
from ds4ctl.text import plain

_CONTEXT_CHARACTERS = 80
_LONGEST_CHARACTER = 4
_BLOCK = 4096

REMEDIES = {
    "timestamp": "Have the client drop it, freeze it for the conversation, or put it in the newest message.",
    "volatile-id": "Have the client drop the id, or keep it the same for the whole conversation.",
    "reordered-tools": "Have the client sort its tools, and serialise them the same way every time.",
    "changed-tools": "Offer the same tools throughout: connect tool servers before the conversation starts.",
    "late-system-message": (
        "Have the client send later instructions as user messages, as `ds4ctl launch` does "
        f"({settings_for(Purpose.NO_LATE_SYSTEM)}), or set proxy.inline_late_system_messages."
    ),
    "edited-system": "Keep the system prompt fixed, and put what changes in the newest message.",
    "dropped-reasoning": (
        "Have the client send reasoning back with each reply. In a chat without tools the server "
        "drops it anyway; there, turn thinking off."
    ),
    "changed-thinking": "Keep thinking and reasoning effort the same for the whole conversation.",
    "edited-reply": "Have the client send each reply back exactly as it came, tool call ids included.",
    "changed-tool-result": "Turn off the client's shortening or refreshing of old tool results.",
    "edited-message": "Unless this was meant, stop the client from adding to or rewriting earlier messages.",
    "trimmed-history": "Have the client compact seldom and in large steps, or raise its context limit.",
    "changed-template": "Expect this once after a server update; new checkpoints will match again.",
    "another-conversation": "Nothing to fix in the prompts. Leave room for both in the disk cache.",
    "unknown": "Look at the text on both sides, and find what in the client writes it.",
}


@dataclass(frozen=True, slots=True)
class Divergence:
    """Only `before`, `a_after` and `b_after` hold prompt text."""

    relation: str
    """equal, a-is-prefix, b-is-prefix or diverged."""
    common_bytes: int
    offset: int | None
    """The first differing byte, from 0. Like `part`, `cause` and `remedy`, None unless they diverged."""
    part: str | None
    cause: str | None
    explanation: str
    remedy: str | None
    before: str
    a_after: str
    b_after: str


def compare(a: bytes, b: bytes) -> Divergence:
    common = common_length(a, b)
    context = _context(a, b, common)
    if common < min(len(a), len(b)):
        cause, part, why = judge(read_chat(a), read_chat(b), common, volatile_at(a, b, common))
        return Divergence("diverged", common, common, part, cause, why, REMEDIES[cause], *context)
    if len(a) == len(b):
        relation, why = "equal", "The texts are identical."
    elif len(a) < len(b):
        relation, why = "a-is-prefix", "A is a prefix of B, so B can resume from it."
    else:
        relation, why = "b-is-prefix", "B is a prefix of A, so A can resume from it."
    return Divergence(relation, common, None, None, None, why, None, *context)


def with_cause(divergence: Divergence, verdict: Verdict) -> Divergence:
    cause, part, why = verdict
    return replace(divergence, cause=cause, part=part, explanation=why, remedy=REMEDIES[cause])


def common_length(a: bytes, b: bytes) -> int:
    limit, at = min(len(a), len(b)), 0
    while at < limit and a[at : at + _BLOCK] == b[at : at + _BLOCK]:
        at += _BLOCK
    return next((index for index in range(at, limit) if a[index] != b[index]), limit)


def _context(a: bytes, b: bytes, common: int) -> tuple[str, str, str]:
    longer, cut = max(a, b, key=len), common
    while cut > max(common - _LONGEST_CHARACTER + 1, 0) and b"\x80" <= longer[cut : cut + 1] < b"\xc0":
        cut -= 1
    reach = _CONTEXT_CHARACTERS * _LONGEST_CHARACTER
    before = longer[max(cut - reach, 0) : cut].decode(errors="ignore")[-_CONTEXT_CHARACTERS:]
    first, second = (text[cut : cut + reach].decode(errors="ignore")[:_CONTEXT_CHARACTERS] for text in (a, b))
    return _printable(before), _printable(first), _printable(second)


def _printable(text: str) -> str:
    # A colour code or carriage return may be the very difference, so each gets a visible sign.
    return plain(text.replace("\x1b", "␛").replace("\r", "␍"))
