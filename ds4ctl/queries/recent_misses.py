"""Recent costly misses, each explained by the checkpoints on its two sides."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from ds4ctl.api.cache import CacheListing
from ds4ctl.api.events import Event, HitEvent, ListeningEvent, MissEvent, RequestEvent, StoreEvent
from ds4ctl.ds4 import kv
from ds4ctl.errors import BadInput
from ds4ctl.home import Home
from ds4ctl.ledger.reader import LedgerReader, open_ledger
from ds4ctl.prompt.divergence.compare import Divergence, compare
from ds4ctl.queries.cache import list_cache

_RECENT_EVENTS = 5000
_KINDS = ("listening", "miss", "request", "store", "hit")
_MISSES_SHOWN = 3
# By default the server stores nothing shorter, so there would be nothing to compare.
_COSTLY_TOKENS = 512
_FILES_TRIED = 4


def checkpoint_text(path: Path) -> bytes:
    try:
        with kv.opened(os.path.realpath(path)) as descriptor:
            # The file is judged by its content, so that a copy under any name can be read.
            size = os.fstat(descriptor).st_size
            problem, header = kv.parse_header(os.pread(descriptor, 64, 0), size)
            if header and header.version == 2:
                problem, header = kv.inspect(str(path.parent), path.name, os.fstat(descriptor))[-2:]
            if not header or size < header.payload_offset:
                raise BadInput(
                    f"{path} holds no whole prompt ({problem}).", "`ds4ctl cache ls` lists the checkpoints."
                )
            return b"".join(kv.text_blocks(descriptor, header))
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Name a checkpoint file.") from error
    except ValueError as error:
        raise BadInput(f"Cannot read the text of {path}: {error}.") from error


@dataclass(frozen=True)
class CheckpointDiff:
    a: str
    b: str
    divergence: Divergence

    def to_json(self) -> dict[str, object]:
        return {"a": self.a, "b": self.b, **self.divergence.to_json()}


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


@dataclass(slots=True)
class _Residency:
    """One conversation's time in memory."""

    displaced: "_Residency | None" = None
    request: RequestEvent | None = None
    """The request that brought the conversation into memory."""
    checkpoints: list[Event] = field(default_factory=list)
    """The stores and hits that name the conversation's files."""


def _residencies(events: Iterable[Event]) -> list[_Residency]:
    residencies = [_Residency()]
    for event in events:
        current = residencies[-1]
        match event:
            case ListeningEvent():
                residencies.append(_Residency())
            case MissEvent():
                residencies.append(_Residency(displaced=current))
            case RequestEvent():
                current.request = current.request or event
            case StoreEvent(reason="evict") if current.displaced and not current.request:
                # The conversation that leaves is stored after the miss is logged.
                current.displaced.checkpoints.append(event)
            case StoreEvent() | HitEvent():
                current.checkpoints.append(event)
    return residencies


def explain_recent_misses(home: Home) -> list[RecentMiss]:
    """Newest first. The result holds prompt text."""
    # The dashboard imports this module, and loading every detector would delay its first paint.
    from ds4ctl.doctor.detectors.history_rewritten import HistoryRewritten

    if not home.database.exists():
        return []
    with open_ledger(home.database) as history:
        events = history.events(_RECENT_EVENTS, kinds=_KINDS)
    misses = [
        (each.request, each.displaced.checkpoints, each.checkpoints)
        for each in _residencies(events)
        if each.displaced and each.request and each.request.uncached_tokens >= _COSTLY_TOKENS
    ]
    if not misses:
        return []
    # Ordinary changes of conversation must not crowd out the misses that a finding sent the operator to see.
    ranked = sorted(range(len(misses)), key=lambda at: misses[at][0].cause == HistoryRewritten.id)
    chosen = [misses[at] for at in sorted(ranked[-_MISSES_SHOWN:], reverse=True)]
    paths = _paths(list_cache(home, None))
    return [
        RecentMiss(request, _first_divergence(request, displaced[::-1], own, paths))
        for request, displaced, own in chosen
    ]


def _paths(listing: CacheListing) -> dict[str, Path]:
    return {file.name: Path(listing.dir, file.name) for file in listing.files if file.valid}


def events_around(ledger: LedgerReader, request: RequestEvent) -> list[Event]:
    """What `explain_miss` needs, oldest first."""
    past, most = request.id or 0, _RECENT_EVENTS // 2
    return [
        *ledger.page(_KINDS, past + 1, most, older=True)[::-1],
        *ledger.page(_KINDS, past, most, older=False),
    ]


def explain_miss(request: RequestEvent, events: list[Event], listing: CacheListing) -> CheckpointDiff | str:
    """Where this request's prompt parted from the conversation in memory, or why that cannot be shown."""
    for each in _residencies(events):
        if each.displaced and each.request and each.request.id == request.id:
            displaced = each.displaced.checkpoints[::-1]
            return _first_divergence(request, displaced, each.checkpoints, _paths(listing))
    return "This prompt parted from nothing: it continued the conversation in memory, or memory held none."


def _first_divergence(
    request: RequestEvent, displaced: list[Event], own: list[Event], paths: dict[str, Path]
) -> CheckpointDiff | str:
    # A checkpoint that ends before the prompts diverge cannot show where they do.
    common = request.common_tokens or 0
    old, new = ([event.file for event in side if (event.tokens or 0) > common] for side in (displaced, own))
    if not old:
        return "The conversation that left memory has no checkpoint that is long enough."
    if not new:
        return "The request's conversation has no checkpoint yet that is long enough."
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
    return reason
