"""Findings that come from the cache directory and the builds, and not from the log."""

from collections.abc import Iterable, Sequence
from typing import Any

from ds4ctl.cache.eviction.deletion import is_debris
from ds4ctl.cache.ledger.speeds import CLEARLY_SLOWER, PHASES
from ds4ctl.cache.listing import describe_file
from ds4ctl.doctor.finding import Finding
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ds4.source_features import Traits
from ds4ctl.units import counted, format_size

_SHOWN_FILES = 5


def orphaned_files(files: Iterable[CacheFile], traits: Traits) -> Finding | None:
    ignored = (
        describe_file(file, traits) for file in files if not traits.counts(file) and not file.is_agents
    )
    orphans = [file for file in ignored if is_debris(file["name"], file["problem"])]
    if not orphans:
        return None
    orphans.sort(key=lambda file: -file["size"])
    size = format_size(sum(file["size"] for file in orphans))
    return Finding(
        "orphaned-files",
        f"The cache directory holds {size} in {counted(len(orphans), 'file')} that the server will never "
        "use, count or delete.",
        tuple(f"{f['name']}: {f['problem']}, {format_size(f['size'])}" for f in orphans[:_SHOWN_FILES]),
        None,
        "Run `ds4ctl cache prune --ignored`.",
    )


def slow_build(builds: Sequence[dict[str, Any]]) -> Finding | None:
    """Takes the `builds` document."""
    build = next((build for build in builds if build["current"] and build["slower"]), None)
    if not build:
        return None
    slower = [phase for phase in PHASES if (build[f"{phase}_ratio"] or 1) < CLEARLY_SLOWER]
    shares = " and ".join(f"{phase} at {build[f'{phase}_ratio']:.0%}" for phase in slower)
    return Finding(
        "slow-build",
        f"Build {build['id'][:12]} is slower than the one that it replaced: {shares} of its speed.",
        tuple(
            f"{phase}: {build[f'{phase}_speed']} tokens a second, compared on like work" for phase in slower
        ),
        None,
        "Run `ds4ctl rollback`."
        if any(other["previous"] for other in builds)
        else "Go back to the earlier commit with `ds4ctl pin COMMIT`.",
    )
