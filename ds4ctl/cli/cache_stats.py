"""`cache stats`: what the cache's bytes are spent on."""

import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import click
from msgspec import Struct

from ds4ctl.api.cache import CacheListing, OtherCache
from ds4ctl.api.status import model_label
from ds4ctl.api.words import stored_when
from ds4ctl.cli.options import current_home, dir_option, home_option, json_option
from ds4ctl.cli.output import for_this_home, print_fields, print_json
from ds4ctl.config.load import load_config
from ds4ctl.errors import Failed
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.queries.cache import list_cache
from ds4ctl.server.old_caches import other_caches
from ds4ctl.server.presets import preset_of
from ds4ctl.server.state_file import SavedState
from ds4ctl.units import counted, format_duration, format_share, format_size

_DAY = 86400
_WRITES_DAYS = 7


class _Stats(Struct, frozen=True):
    dir: str
    entries: int
    bytes: int
    budget_bytes: int | None
    ignored_files: int
    ignored_bytes: int
    tokens: int
    never_hit_bytes: int
    bytes_by_reason: dict[str, int]
    written_bytes: int
    written_since: float | None
    written_bytes_per_day: int | None
    never_read_share: float | None
    other_dirs: list[OtherCache]
    model: str | None
    preset: str | None


@click.command()
@dir_option
@json_option
@home_option
def stats(directory: Path | None, as_json: bool) -> None:
    """Show what the cache's bytes are spent on.

    \b
    Example:
      ds4ctl cache stats
    """
    result = _add_up(list_cache(current_home(), directory), is_ours=directory is None)
    if as_json:
        print_json(result)
        return
    total, ignored = (
        result.bytes,
        f"{counted(result.ignored_files, 'file')}, {format_size(result.ignored_bytes)}",
    )
    print_fields(
        [
            ("Directory", result.dir),
            ("Model", model_label(result.model, result.preset) if result.model else "n/a"),
            ("Checkpoints", f"{result.entries}, holding {result.tokens:,} tokens"),
            ("Size", f"{format_size(total)}; budget {format_size(result.budget_bytes)}"),
            *(
                (f"  stored {stored_when(reason)}", size_and_share(size, total))
                for reason, size in result.bytes_by_reason.items()
            ),
            ("Never hit", size_and_share(result.never_hit_bytes, total)),
            ("Written", _written(result)),
            *([("Ignored", ignored)] if result.ignored_files else []),
            *(("Other cache", _other_cache_line(other)) for other in result.other_dirs),
        ]
    )


def _written(result: _Stats) -> str:
    if result.written_since is None:
        return "n/a"
    span = time.time() - result.written_since
    rate = f" ({format_size(result.written_bytes_per_day)} a day)" if span >= _DAY else ""
    unread = f"{result.never_read_share or 0:.0%} of it never read"
    return f"{format_size(result.written_bytes)} in the last {format_duration(span)}{rate}, {unread}"


def size_and_share(size: int, total: int) -> str:
    return f"{format_size(size)} ({format_share(size, total)})"


def _add_up(listing: CacheListing, is_ours: bool) -> _Stats:
    checkpoints = [file for file in listing.files if file.counted]
    by_reason: Counter[str] = Counter()
    for file in checkpoints:
        by_reason[file.reason or "unknown"] += file.size
    first, written, unread = _recent_writes() if is_ours else (None, 0, 0)
    home, others, model, preset = current_home(), [], None, None
    with suppress(Failed):
        if is_ours:
            config = load_config(home.config)
            others = other_caches(home, config)
            # The cache that is shown is that of the last launch.
            if launch := SavedState.load(home.record).launch:
                model, preset = launch.flags.model.name, preset_of(launch, config)
    return _Stats(
        dir=listing.dir,
        entries=listing.entries,
        bytes=listing.bytes,
        budget_bytes=listing.budget_bytes,
        ignored_files=listing.ignored_files,
        ignored_bytes=listing.ignored_bytes,
        tokens=sum(file.tokens or 0 for file in checkpoints),
        never_hit_bytes=sum(file.size for file in checkpoints if not file.hits),
        bytes_by_reason=dict(by_reason.most_common()),
        written_bytes=written,
        written_since=first,
        # Less than a day counts as a day, so that nothing is extrapolated.
        written_bytes_per_day=round(written / max((time.time() - first) / _DAY, 1)) if first else None,
        never_read_share=round(unread / written, 4) if written else None,
        other_dirs=others,
        model=model,
        preset=preset,
    )


def _recent_writes() -> tuple[float | None, int, int]:
    with suppress(Failed), open_ledger(current_home().database) as ledger:
        return ledger.writes_since(time.time() - _WRITES_DAYS * _DAY)
    return None, 0, 0


def _other_cache_line(other: OtherCache) -> str:
    use = "a kept build uses it"
    if not other.used:
        use = "it stays warm in case you go back, until `ds4ctl cache prune --old-dirs`"
    if other.presets:
        use = f"kept for `ds4ctl use {' or '.join(other.presets)}`"
    model = other.model or "a model that the config does not name"
    return f"{format_size(other.size)} of {model} in {other.dir}; {for_this_home(use)}"
