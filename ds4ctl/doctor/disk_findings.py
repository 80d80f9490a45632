"""Findings that come from a node's files and not from its log."""

from collections.abc import Iterable, Sequence

from ds4ctl.api.builds import BuildEntry
from ds4ctl.api.findings import Finding
from ds4ctl.cache.eviction.pruning import is_debris
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.listing import cache_entry
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ds4.source_features import Traits
from ds4ctl.home import Home
from ds4ctl.ledger.speeds import CLEARLY_SLOWER
from ds4ctl.units import counted, format_size, short_commit
from ds4ctl.update.listing import list_builds

_SHOWN_FILES = 5


def orphaned_files(files: Iterable[CacheFile], traits: Traits) -> Finding | None:
    entries = (cache_entry(file, traits) for file in files if not traits.counts(file) and not file.is_agents)
    orphans = [entry for entry in entries if is_debris(entry.name, entry.problem)]
    if not orphans:
        return None
    orphans.sort(key=lambda file: -file.size)
    size = format_size(sum(file.size for file in orphans))
    return Finding(
        id="orphaned-files",
        summary=f"The cache directory holds {size} in {counted(len(orphans), 'file')} that the server will "
        "never use, count or delete.",
        evidence=tuple(
            f"{file.name}: {file.problem}, {format_size(file.size)}" for file in orphans[:_SHOWN_FILES]
        ),
        seconds_lost=None,
        remedy="Run `ds4ctl cache prune --ignored`.",
    )


def slow_build(builds: Sequence[BuildEntry]) -> Finding | None:
    build = next((build for build in builds if build.current and build.slower), None)
    if not build:
        return None
    phases = build.speeds.items()
    slower = [(phase, ratio, speed) for phase, (speed, ratio) in phases if ratio and ratio < CLEARLY_SLOWER]
    if not slower:
        return None
    shares = " and ".join(f"{phase} at {ratio:.0%}" for phase, ratio, _ in slower)
    can_roll_back = any(other.previous for other in builds)
    return Finding(
        id="slow-build",
        summary=f"Build {short_commit(build.commit or build.id)} is slower than the one that it replaced: "
        f"{shares} of its speed.",
        evidence=tuple(
            f"{phase}: {speed} tokens a second, compared on like work" for phase, _, speed in slower
        ),
        seconds_lost=None,
        remedy=(
            "Run `ds4ctl rollback`."
            if can_roll_back
            else "Go back to the earlier commit with `ds4ctl pin COMMIT`."
        ),
    )


def disk_findings(home: Home, target: CacheTarget, known: Iterable[CacheFile] = ()) -> list[Finding]:
    """This reads the disk, and may block. The headers of the `known` files are not read again."""
    index = DirectoryIndex(target.directory, known)
    index.rescan()
    found = orphaned_files(index.files.values(), target.traits), slow_build(list_builds(home))
    return [finding for finding in found if finding]
