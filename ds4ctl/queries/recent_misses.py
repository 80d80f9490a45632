"""Recent costly misses, each explained by the checkpoints on its two sides."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from ds4ctl.cache.ledger.events import Event
from ds4ctl.cache.ledger.reader import open_ledger
from ds4ctl.ds4 import kv
from ds4ctl.errors import BadInput
from ds4ctl.home import Home
from ds4ctl.prompt.divergence.compare import compare
from ds4ctl.queries.cache_listing import list_cache

_RECENT_EVENTS = 5000
_MISSES_SHOWN = 3
# By default the server stores nothing shorter, so there would be nothing to compare.
_COSTLY_TOKENS = 512
_FILES_TRIED = 4


def checkpoint_text(path: Path) -> bytes:
    try:
        with kv.opened(os.path.realpath(path)) as descriptor:
            # By content, so that a copy under any name will do.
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


def diff_files(a: Path, b: Path) -> dict[str, Any]:
    return {"a": a.name, "b": b.name, **compare(checkpoint_text(a), checkpoint_text(b)).to_json()}


@dataclass(slots=True)
class _Residency:
    """One conversation's time in memory."""

    previous: "_Residency | None" = None
    """The conversation that it displaced."""
    request: Event | None = None
    """The request that brought it in."""
    checkpoints: list[Event] = field(default_factory=list)


def _stays(events: Iterable[Event]) -> list[_Residency]:
    stays = [_Residency()]
    for event in events:
        current = stays[-1]
        if event.kind == "listening":
            stays.append(_Residency())
        elif event.kind == "miss":
            stays.append(_Residency(previous=current))
        elif event.kind == "request":
            current.request = current.request or event
        elif event.detail.get("reason") == "evict" and current.previous and not current.request:
            # The conversation that leaves is stored after the miss is logged.
            current.previous.checkpoints.append(event)
        else:
            current.checkpoints.append(event)
    return stays


def _prefilled(request: Event) -> int:
    return int((request.detail.get("prompt_tokens") or 0) - (request.detail.get("cached_tokens") or 0))


def explain_recent_misses(home: Home) -> list[dict[str, Any]]:
    """Newest first. Each has `miss`, and then either the fields of `cache diff` or `unavailable`."""
    if not home.database.exists():
        return []
    with open_ledger(home.database) as history:
        events = history.events(_RECENT_EVENTS, kinds=("listening", "miss", "request", "store", "hit"))
    misses = [
        (stay.request, stay.previous.checkpoints, stay.checkpoints)
        for stay in _stays(events)
        if stay.previous and stay.request and _prefilled(stay.request) >= _COSTLY_TOKENS
    ]
    if not misses:
        return []
    # Ordinary changes of conversation must not crowd out the misses that a finding sent the operator to see.
    ranked = sorted(
        range(len(misses)), key=lambda at: misses[at][0].detail.get("cause") == "history-rewritten"
    )
    chosen = [misses[at] for at in sorted(ranked[-_MISSES_SHOWN:], reverse=True)]
    found = list_cache(home, None)
    paths = {file["name"]: Path(found["dir"], file["name"]) for file in found["files"] if file["valid"]}
    return [
        {"miss": _describe(request), **_best_pair(request, left[::-1], came, paths)}
        for request, left, came in chosen
    ]


def _describe(request: Event) -> dict[str, Any]:
    fields = ("prompt_tokens", "cached_tokens", "common_tokens", "prefill_seconds")
    return {"time": request.time, **{name: request.detail.get(name) for name in fields}}


def _best_pair(
    request: Event, left: list[Event], came: list[Event], paths: dict[str, Path]
) -> dict[str, Any]:
    # A checkpoint that ends before the prompts part cannot show where they do.
    common = request.detail.get("common_tokens") or 0
    old, new = ([event.file for event in side if (event.tokens or 0) > common] for side in (left, came))
    if not old:
        return {"unavailable": "The conversation that left memory has no checkpoint that is long enough."}
    if not new:
        return {"unavailable": "The request's conversation has no checkpoint yet that is long enough."}
    on_disk = ([paths[name] for name in side if name in paths][:_FILES_TRIED] for side in (old, new))
    reason = "The checkpoints that would show it are gone from the disk."
    for a, b in product(*on_disk):
        try:
            found = diff_files(a, b)
        except BadInput:
            continue
        if found["relation"] == "diverged":
            return found
        reason = "The checkpoints on disk do not differ; the change is in text that they do not hold."
    return {"unavailable": reason}
