"""What a server with nothing in memory would do with a prompt: what it loads, and what it misses."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from ds4ctl.prompt.checkpoint_texts import read_text
from ds4ctl.prompt.divergence.causes import EDITED_SYSTEM, LATE_SYSTEM
from ds4ctl.prompt.divergence.compare import Divergence, common_length, compare, with_cause
from ds4ctl.prompt.matching import Checkpoint, Rules, best_hit
from ds4ctl.prompt.render import Part, known_text
from ds4ctl.prompt.request import SYSTEM_ROLES, ChatRequest


class Nearest(NamedTuple):
    checkpoint: Checkpoint
    divergence: Divergence
    """A is the checkpoint, and B is the prompt."""
    where: str | None
    """The part of the request in which the two first differ."""
    unusable_reason: str | None
    """Why the server would not load it even if it matched."""


class Forecast(NamedTuple):
    hit: Checkpoint | None
    nearest: Nearest | None
    """The checkpoint that shares most with the prompt, if that is more than the hit holds."""


def forecast(
    request: ChatRequest, parts: list[Part], directory: Path, newest_first: Sequence[Checkpoint], rules: Rules
) -> Forecast:
    text = known_text(parts)
    hit = best_hit(text, newest_first, rules)
    closest, most = None, hit.text_bytes if hit else 0
    for checkpoint in newest_first:
        stored = read_text(directory, checkpoint.name) if checkpoint.text_bytes > most else b""
        if (shared := common_length(stored, text)) > most:
            closest, most = checkpoint, shared
    # Past an unknown piece of the template there is nothing to compare.
    is_blind = most == len(text) and any(part.text is None for part in parts)
    if not closest or is_blind or not (stored := read_text(directory, closest.name)):
        return Forecast(hit, None)
    divergence, where = compare(stored, text), None
    if (offset := divergence.offset) is not None:
        starts = zip(parts, accumulate((len(part.text or b"") for part in parts), initial=0), strict=False)
        part, start = next((part, start) for part, start in starts if start + len(part.text or b"") > offset)
        divergence, where = (
            _judged_by_request(divergence, request, part, offset - start),
            part.label(request.api),
        )
    return Forecast(hit, Nearest(closest, divergence, where, rules.unusable_reason(closest)))


def _judged_by_request(divergence: Divergence, request: ChatRequest, part: Part, offset: int) -> Divergence:
    """Texts do not show where one system message ends and the next begins. The request does."""
    if divergence.cause not in (LATE_SYSTEM.cause, EDITED_SYSTEM.cause) or part.name not in SYSTEM_ROLES:
        return divergence
    turns = (message.number for message in request.messages if message.role not in SYSTEM_ROLES)
    first_turn = next(turns, None)
    if part.number is not None and first_turn is not None and part.number > first_turn:
        return with_cause(divergence, LATE_SYSTEM)
    return with_cause(divergence, EDITED_SYSTEM) if offset > len(b"\n\n") else divergence
