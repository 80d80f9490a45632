"""Remembers which disk a cache is on, so that prompts are not written under its bare mount point."""

import os
from pathlib import Path

import psutil

from ds4ctl.build.history import BuildHistory, edit_history
from ds4ctl.cache.index import RECORD_FILE
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.home import Home
from ds4ctl.host.system import attempt


def remember_mount(home: Home, directory: Path) -> None:
    mounts = _mount_points()
    mount = _mount_of(directory, mounts)
    with edit_history(home.build_history) as history:
        if mount and mount != _mount_of(home.state, mounts):
            history.cache_mounts[_key(home, directory)] = mount
        elif mount:
            history.cache_mounts.pop(_key(home, directory), None)


def unmounted_failure(home: Home, directory: Path | None) -> Failure | None:
    """It blocks. A folder that someone has made under the bare mount point is taken to be meant."""
    if not directory or os.path.exists(directory / RECORD_FILE):
        return None
    mount = BuildHistory.read(home.build_history).cache_mounts.get(_key(home, directory))
    if not mount or not (mounts := _mount_points()) or mount in mounts:
        return None
    if os.path.isdir(directory) and os.path.realpath(directory) != mount:
        return None
    reason = f"the cache directory {directory} was on a disk at {mount}, which is not mounted"
    hint = "Mount it, or run `ds4ctl config set cache.dir DIR` with a folder that exists."
    return Failure(Cause.CACHE_UNUSABLE, reason, hint)


def _key(home: Home, directory: Path) -> str:
    """The home's own folders, one for each model, are all on one disk."""
    return str(home.caches if directory.parent == home.caches else directory)


def _mount_points() -> set[str]:
    """Unlike `os.path.ismount`, the system's table also has bind mounts."""
    return {partition.mountpoint for partition in attempt(lambda: psutil.disk_partitions(all=True)) or ()}


def _mount_of(folder: Path, mounts: set[str]) -> str | None:
    real = Path(os.path.realpath(folder))
    return next((str(path) for path in (real, *real.parents) if str(path) in mounts), None)
