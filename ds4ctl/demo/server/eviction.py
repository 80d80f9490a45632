"""Which files each era deletes to get within its budget."""

from collections.abc import Collection

from .checkpoint import REASONS, Entry, Header
from .eras import Era

HALF_LIFE_SECONDS = 21600
_ANCHORS = {REASONS["cold"], REASONS["evict"], REASONS["shutdown"]}


def _hits(header: Header, era: Era, now: int) -> float:
    if not era.decays_hits:
        return header.hits
    used = header.last_used or header.created_at
    hits: float = header.hits * 2 ** (-max(now - used, 0) / HALF_LIFE_SECONDS)
    return hits if used and hits >= 0.01 else 0


def victims(
    entries: list[Entry],
    room: int,
    era: Era,
    now: int,
    *,
    just_stored: str = "",
    superseded: Collection[Entry] = (),
) -> list[Entry]:
    """In order of deletion. `superseded` are the `continued` files that the incoming text extends."""

    def rank(entry: Entry) -> tuple[bool, float, int]:
        header = entry.header
        hits = _hits(header, era, now)
        score = (hits + 1) * header.tokens / entry.size
        if era.evicts_first and header.reason in _ANCHORS:
            score *= 2
        if entry in superseded:
            score *= 0.05 + 0.45 * hits / (hits + 1)
        return era.protects_new and entry.path == just_stored, score, header.last_used

    excess = sum(entry.size for entry in entries) - room
    chosen = []
    for entry in sorted(entries, key=rank):
        guarded = not entry.header.hits and 0 <= now - entry.header.last_used < era.guard_seconds
        if excess > 0 and not guarded:
            chosen.append(entry)
            excess -= entry.size
    return chosen
