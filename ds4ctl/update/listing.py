"""The kept builds and the carried patches, as the commands list them."""

import os
from contextlib import suppress

from msgspec.structs import replace

from ds4ctl.api.builds import BuildEntry, PatchInfo
from ds4ctl.api.status import PinInfo
from ds4ctl.build.history import BuildHistory
from ds4ctl.build.store import BuildStore
from ds4ctl.config.settings import Config
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.job import Job
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.ledger.speeds import CLEARLY_SLOWER, PHASES, Speeds
from ds4ctl.pin.mode import source_of
from ds4ctl.server.state_file import SavedState, build_that_would_run
from ds4ctl.update.provision import Provisioner

_SAMPLED_REQUESTS = 500


def list_builds(home: Home) -> list[BuildEntry]:
    """Newest first."""
    history, builds = BuildHistory.read(home.build_history), BuildStore(home.builds).all()
    speeds = {name: Speeds(()) for build in builds for name in (build.id, history.replaced.get(build.id, ""))}
    with suppress(Failed), open_ledger(home.database) as ledger:
        speeds |= {name: Speeds(ledger.requests_of(name, _SAMPLED_REQUESTS)) for name in speeds if name}
    rows = []
    for build in builds:
        own, before = speeds[build.id], speeds[history.replaced.get(build.id, "")]
        ratios = {phase: own.relative_to(before, phase) for phase in PHASES}
        bench = history.benches.get(build.id)
        rows.append(
            BuildEntry(
                id=build.id,
                commit=build.commit,
                subject=build.subject,
                backend=build.backend,
                built_at=build.built_at,
                current=build.id == history.current,
                previous=build.id == history.previous,
                verdict=history.verdicts.get(build.id, "untried"),
                reason=history.bad.get(build.source_key),
                prefill_speed=(bench and bench.prefill_speed) or own.typical("prefill"),
                decode_speed=(bench and bench.decode_speed) or own.typical("decode"),
                prefill_ratio=ratios["prefill"],
                decode_ratio=ratios["decode"],
                slower=bool(bench and bench.is_slower)
                or any(ratio and ratio < CLEARLY_SLOWER for ratio in ratios.values()),
                pinned_by=None if build.edits else history.pinned_by.get(build.commit or ""),
                patches=build.patches,
                edits=build.edits,
                bench=bench,
            )
        )
    return rows


def list_patches(home: Home, config: Config, job: Job) -> list[PatchInfo]:
    """A build of the configured pin has the states already, so asking needs neither git nor the lock."""
    wanted = (config.source.pin, config.source.patches)
    if not config.source.patches:
        return []
    builds = (
        build for build in BuildStore(home.builds).all() if (build.commit, build.patch_entries) == wanted
    )
    if build := next(builds, None):
        patches = list(build.patches)
    else:
        with Provisioner(home, config, {}, job) as provisioner:
            patches = list(provisioner.patch_states())
    moved = BuildHistory.read(home.build_history).moved
    return [replace(patch, moved_to=moved.get(patch.entry)) for patch in patches]


def pin_without_daemon(home: Home, config: Config, job: Job) -> PinInfo:
    source = source_of(config, home, os.environ)
    patches = tuple(list_patches(home, config, job)) if source.mode == "pinned" else ()
    saved = SavedState.load(home.record)
    # Edits are known only of a build, and matter here only if a server was left running on it.
    running = build_that_would_run(home, saved) if saved.run else None
    edits = running.edits if running else None
    return PinInfo(
        source.pin, source.mode, source.reason, source.pinned_by, patches, edits, config.server.binary
    )
