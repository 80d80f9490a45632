"""The caches of a home that its server is not using, and their removal."""

from pathlib import Path

from ds4ctl.api.cache import OtherCache
from ds4ctl.build.history import BuildHistory
from ds4ctl.build.store import BuildStore
from ds4ctl.cache.eviction.pruning import delete_unchanged, is_debris
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.kept import Kept
from ds4ctl.config.settings import Config
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.home import Home
from ds4ctl.server.cache_dirs import CacheOwnership, remove_if_empty
from ds4ctl.server.home_identity import is_same_folder
from ds4ctl.server.launch import plan_launch
from ds4ctl.server.state_file import SavedState


def other_caches(home: Home, config: Config) -> list[OtherCache]:
    """One is `used` if a kept build would use it with the configured model or with a preset."""
    launch = SavedState.load(home.record).launch
    in_use = launch.flags.cache_dir if launch else None
    builds = [*BuildStore(home.builds).all(), *([launch.build] if launch else [])]
    presets = (None, *config.presets)
    planned = [(name, plan_launch(home, config.with_preset(name), b)) for name in presets for b in builds]
    wanted = [(name, each.cache_contents) for name, each in planned]
    models = BuildHistory.read(home.build_history).models
    models |= {c.weights: each.flags.model.name for _, each in planned if (c := each.cache_contents)}
    rows = []
    for folder, record in CacheOwnership(home).folders():
        if not (in_use and is_same_folder(folder, in_use)):
            # With a model out of reach its weights are unknown, so any of these may be its.
            users = [name for name, each in wanted if each and not record.contents.difference(each)]
            used = bool(users) or not wanted or not all(each for _, each in wanted)
            size, model = sum(file.size for file in _files(folder)), models.get(record.contents.weights)
            rows.append(OtherCache(str(folder), size, used, model, tuple(filter(None, dict.fromkeys(users)))))
    return rows


def removable_files(folder: Path) -> list[CacheFile]:
    """What the server wrote. Kept checkpoints stay, as do ds4-agent's files, links and anything else."""
    kept = Kept(folder).files()
    return [
        file
        for file in _files(folder)
        if (file.valid or is_debris(file.name, file.problem)) and not file.is_agents and file.name not in kept
    ]


def is_empty(folder: Path) -> bool:
    return not _files(folder) and not Kept(folder).files()


def remove_cache(folder: Path) -> None:
    for file in removable_files(folder):
        delete_unchanged(folder, file)
    remove_if_empty(folder)


def _files(folder: Path) -> list[CacheFile]:
    index = DirectoryIndex(folder)
    index.rescan()
    return list(index.files.values())
