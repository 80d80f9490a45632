"""Keeps one set of weights or payload format from poisoning another's cache.

Each gets a folder of its own in the home. In a directory that the user named, the operator must agree to the
change. The old files then move to a subfolder, where the server does not look, until their owner is back.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ds4ctl.api.cache import OtherCache
from ds4ctl.build.history import BuildHistory, edit_history
from ds4ctl.build.store import BuildStore
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.kept import KEPT_FOLDER
from ds4ctl.config.settings import Config
from ds4ctl.ds4 import kv
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.errors import Refused
from ds4ctl.home import Home
from ds4ctl.server.launch import LaunchSpec, plan_launch
from ds4ctl.server.state_file import SavedState

_ASIDE = ".ds4ctl-aside-"
_HOW_TO_CONFIRM = (
    "Repeat the command with --yes (after a config edit: `ds4ctl restart --yes`), and its checkpoints are "
    "set aside until their weights or build return. Or unset cache.dir, and each gets its own folder."
)


def _named_dir(home: Home, launch: LaunchSpec) -> Path | None:
    directory = launch.flags.cache_dir
    return directory if directory and launch.cache_owner and directory.parent != home.caches else None


def _conflict(directory: Path, owner: str, launch: LaunchSpec) -> str:
    same_weights = (launch.cache_owner or "").startswith(owner.partition("-")[0])
    what = "another payload format" if same_weights else "other weights"
    return f"the cache in {directory} was written for {what}, and mixing them would poison it"


def check_takeover(home: Home, launch: LaunchSpec, confirmed: bool) -> None:
    """Raises `Refused` if this launch would need the operator's consent, and does not have it."""
    if not (directory := _named_dir(home, launch)):
        return
    with edit_history(home.build_history) as history:
        owner = history.cache_owners.get(str(directory))
        if not owner or not launch.cache_owner or launch.cache_owner in (owner, *history.confirmed):
            return
        if not confirmed:
            raise Refused(f"Refused: {_conflict(directory, owner, launch)}.", _HOW_TO_CONFIRM)
        # The old owner may take the directory back if the new one fails.
        history.confirmed = [owner, launch.cache_owner]


def claim_cache_dir(home: Home, launch: LaunchSpec) -> Failure | None:
    """Just before a launch, with no server running. Each step can be repeated after a crash."""
    if not (directory := _named_dir(home, launch)) or not launch.cache_owner:
        return None
    try:
        # The history is not locked while files move, because the cache's disk may hang.
        history = BuildHistory.read(home.build_history)
        owner = history.cache_owners.get(str(directory), launch.cache_owner)
        if owner != launch.cache_owner and (names := _servers_files(directory)):
            if launch.cache_owner not in history.confirmed:
                return Failure(Cause.CACHE_IN_USE, _conflict(directory, owner, launch), _HOW_TO_CONFIRM)
            _move(names, directory, directory / f"{_ASIDE}{owner}")
        with edit_history(home.build_history) as history:
            history.cache_owners[str(directory)] = launch.cache_owner
        if (aside := directory / f"{_ASIDE}{launch.cache_owner}").is_dir():
            _move(os.listdir(aside), aside, directory)
            aside.rmdir()
    except OSError as error:
        return Failure(Cause.CACHE_IN_USE, f"cannot move files in {directory}: {error.strerror}")
    return None


def _servers_files(directory: Path) -> list[str]:
    index = DirectoryIndex(directory)
    index.rescan()
    names = [name for name, file in index.files.items() if file.valid and not file.is_agents]
    if (directory / KEPT_FOLDER).is_dir():
        names.append(KEPT_FOLDER)
    return names


def _move(names: list[str], source: Path, target: Path) -> None:
    target.mkdir(mode=0o700, exist_ok=True)
    for name in names:
        os.replace(source / name, target / name)


def other_caches(home: Home, config: Config) -> list[OtherCache]:
    """The caches besides the one in use. One is `used` if a kept build would use it with this model."""
    launch = SavedState.load(home.record).launch
    builds = [*BuildStore(home.builds).all(), *([launch.build] if launch else [])]
    owners = {plan_launch(home, config, build).cache_owner for build in builds}
    named = [Path(directory) for directory in BuildHistory.read(home.build_history).cache_owners]
    folders = [*home.caches.glob("*-abi*"), *(aside for path in named for aside in path.glob(f"{_ASIDE}*"))]
    rows = []
    for folder in sorted(folders):
        if folder.is_dir() and not folder.is_symlink() and not (launch and folder == launch.flags.cache_dir):
            index = DirectoryIndex(folder)
            index.rescan()
            # With the model out of reach its weights are unknown, so any of these may be its.
            used = None in owners or not owners or folder.name.removeprefix(_ASIDE) in owners
            size = sum(file.size for file in index.files.values())
            rows.append(OtherCache(dir=str(folder), size=size, used=used))
    return rows


def remove_cache(folder: Path) -> None:
    """Whatever else someone has put there stays, and so does the folder then."""
    index = DirectoryIndex(folder)
    index.rescan()
    for name, file in index.files.items():
        if kv.CHECKPOINT_NAME.match(name) and not file.is_agents and file.problem != "directory":
            (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / KEPT_FOLDER, ignore_errors=True)
    with suppress(OSError):
        folder.rmdir()
