"""What findings need to know about a managed node, beyond its log."""

from collections.abc import Iterable
from dataclasses import replace

from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.target import CacheTarget
from ds4ctl.doctor.disk_findings import orphaned_files, slow_build
from ds4ctl.doctor.finding import Finding, Setup
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.home import Home
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.update.build_listing import describe_builds


def node_setup(logged: Setup, launch: LaunchSpec | None, scope: CacheTarget) -> Setup:
    """What the log showed, corrected by what the node is set to now."""
    setup = replace(logged, managed=True, governed=scope.governed, budget=scope.budget)
    if not launch:
        return setup
    return replace(
        setup,
        eviction=launch.build.traits.eviction,
        backend=launch.build.backend.partition("-")[0],
        ctx=launch.flags.ctx,
        slots=launch.flags.slots,
        cold_max=launch.flags.cold_max,
        continued=launch.flags.continued,
    )


def upkeep_findings(home: Home, scope: CacheTarget, known: Iterable[CacheFile] = ()) -> list[Finding]:
    """It blocks. The checkpoints that are `known` are not read again."""
    mirror = DirectoryIndex(scope.directory, known)
    mirror.rescan(names_only=True)
    found = (orphaned_files(mirror.files.values(), scope.traits), slow_build(describe_builds(home)))
    return [finding for finding in found if finding]
