"""The `patch ls` document, and the pin as it can be told with no daemon."""

import os

from msgspec.structs import replace

from ds4ctl.api.builds import PatchInfo
from ds4ctl.api.status import PinInfo
from ds4ctl.build.history import BuildHistory
from ds4ctl.build.store import BuildStore
from ds4ctl.config.settings import Config
from ds4ctl.home import Home
from ds4ctl.job import Job
from ds4ctl.pin.mode import source_of
from ds4ctl.server.state_file import SavedState
from ds4ctl.update.current_build import build_that_would_run
from ds4ctl.update.provision import Provisioner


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
