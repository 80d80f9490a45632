"""Recent costly misses, each explained by the checkpoints on its two sides."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import product, takewhile
from pathlib import Path

from ds4ctl.api.cache import CacheListing
from ds4ctl.api.events import Event, RequestEvent
from ds4ctl.errors import BadInput
from ds4ctl.home import Home
from ds4ctl.ledger.reader import LedgerReader, open_ledger
from ds4ctl.prompt.checkpoint_texts import checkpoint_text
from ds4ctl.prompt.divergence.compare import Divergence, compare
from ds4ctl.proxy.journal import Change
from ds4ctl.queries.cache import list_cache
from ds4ctl.requests.checkpoints import KINDS, stores_by_request

_RECENT_EVENTS = 5000
_MISSES_SHOWN = 3
# By default the server stores nothing shorter, so there would be nothing to compare.
_COSTLY_TOKENS = 512
_FILES_TRIED = 4


@dataclass(frozen=True)
class CheckpointDiff:
    a: str
    b: str
    divergence: Divergence

    def to_json(self) -> dict[str, object]:
        return {"a": self.a, "b": self.b, **asdict(self.divergence)}

    def fields(self) -> list[tuple[str, str]]:
        names, found = [("A", self.a), ("B", self.b)], self.divergence
        if found.offset is None:
            return [*names, ("Shared", f"{found.common_bytes:,} bytes"), ("Result", found.explanation)]
        return [
            *names,
            ("Differ at", f"byte {found.offset:,} ({found.part})"),
            ("Both have", _visible(found.before)),
            ("Then A", _visible(found.a_after)),
            ("Then B", _visible(found.b_after)),
            ("Likely cause", f"{found.cause}: {found.explanation}"),
            ("Remedy", found.remedy or ""),
        ]


def _visible(text: str) -> str:
    """Quoted and on one line, since white space may be the whole difference."""
    return '"' + text.replace("\n", "\\n").replace("\t", "\\t") + '"'


def diff_checkpoints(a: Path, b: Path) -> CheckpointDiff:
    return CheckpointDiff(a.name, b.name, compare(checkpoint_text(a), checkpoint_text(b)))


@dataclass(frozen=True)
class RecentMiss:
    request: RequestEvent
    diff: CheckpointDiff | str
    """Where the two prompts differ, or else a sentence that says why that cannot be shown."""

    def to_json(self) -> dict[str, object]:
        request = self.request
        miss = {
            "time": request.time,
            "prompt_tokens": request.prompt_tokens,
            "cached_tokens": request.cached_tokens,
            "common_tokens": request.common_tokens,
            "prefill_seconds": request.prefill_seconds,
        }
        if isinstance(self.diff, str):
            return {"miss": miss, "unavailable": self.diff}
        return {"miss": miss, **self.diff.to_json()}


def _turns_around(
    request: RequestEvent, events: Iterable[Event]
) -> tuple[list[RequestEvent], list[RequestEvent]]:
    """The requests that this one is to be compared with, newest first, and its own from it on."""
    requests = [each for each in events if isinstance(each, RequestEvent) and not each.is_verification]
    earlier = [each for each in requests if (each.id or 0) < (request.id or 0)]
    own = [each for each in requests if each.conversation == request.conversation]
    before = [each for each in own if (each.id or 0) < (request.id or 0)]
    if not (before or request.request_id) and request.live_tokens:
        # A guess finds no conversation for a short prompt. It may be the one that was in memory.
        before = earlier
    after = [each for each in own if (each.id or 0) > (request.id or 0)]
    # The text stays the same for as long as the turns go on from memory.
    kept = len(list(takewhile(_is_from_memory, reversed(before))))
    return before[::-1][: kept + 1], [request, *takewhile(_is_from_memory, after)]


def _is_from_memory(request: RequestEvent) -> bool:
    return request.source == "live"


def explain_recent_misses(home: Home) -> list[RecentMiss]:
    """Newest first. The result holds prompt text."""
    if not home.database.exists():
        return []
    with open_ledger(home.database) as history:
        events = history.events(_RECENT_EVENTS, kinds=KINDS)
    requests = [event for event in events if isinstance(event, RequestEvent)]
    misses = [
        request
        for request in reversed(requests)
        if request.live_tokens and request.uncached_tokens >= _COSTLY_TOKENS
        if request.follows or not request.request_id
    ]
    if not misses:
        return []
    # Ordinary changes of conversation must not crowd out the misses that a finding sent the operator to see.
    chosen = sorted(misses, key=lambda request: request.cause != "history-rewritten")[:_MISSES_SHOWN]
    listing = list_cache(home, None)
    return [RecentMiss(each, explain_miss(each, events, listing)) for each in misses if each in chosen]


def events_around(ledger: LedgerReader, request: RequestEvent) -> list[Event]:
    """What `explain_miss` needs, oldest first."""
    past, most = request.id or 0, _RECENT_EVENTS // 2
    return [
        *ledger.page(KINDS, past + 1, most, older=True)[::-1],
        *ledger.page(KINDS, past, most, older=False),
    ]


def explain_miss(request: RequestEvent, events: list[Event], listing: CacheListing) -> CheckpointDiff | str:
    """Where this prompt parted from its own conversation, or why that cannot be shown."""
    if _is_from_memory(request):
        return "This prompt parted from nothing: it continued the conversation in memory."
    turns, stores = _turns_around(request, events), stores_by_request(events)
    if not turns[0]:
        return "This prompt parted from nothing: the ledger has no earlier request of its conversation."
    paths = {file.name: Path(listing.dir, file.name) for file in listing.files if file.valid}
    # A checkpoint that ends before the prompts diverge cannot show where they do.
    old, new = (
        [
            s.file
            for turn in side
            for s in stores.get(turn.id, [])[::-1]
            if (s.tokens or 0) > request.cached_tokens
        ]
        for side in turns
    )
    if not old:
        return "The conversation's earlier turns have no checkpoint that is long enough."
    if not new:
        return "This prompt has no checkpoint yet that is long enough."
    on_disk = ([paths[name] for name in side if name in paths][:_FILES_TRIED] for side in (old, new))
    reason = "The checkpoints that would show it are gone from the disk."
    for a, b in product(*on_disk):
        try:
            diff = diff_checkpoints(a, b)
        except BadInput:
            continue
        if diff.divergence.relation == "diverged":
            return diff
        reason = "The checkpoints on disk do not differ; the change is in text that they do not hold."
    if request.change in (Change.APPENDED, Change.REPEATED):
        return "The client changed nothing that it had sent before."
    return reason
