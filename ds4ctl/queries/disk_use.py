"""What a node's files take up on the disk."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ds4ctl.api.usage import DiskUse
from ds4ctl.config.installs import models_folder
from ds4ctl.config.load import load_config
from ds4ctl.ds4.model_file import shards_of
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.server.cache_dirs import CacheOwnership
from ds4ctl.server.launch import configured_flags
from ds4ctl.server.logs import bytes_on_disk


def disk_use(home: Home) -> DiskUse:
    checkout, models, caches = home.checkout, [], [home.caches]
    # With no config, or a broken one, the default places are still counted.
    with suppress(Failed):
        config = load_config(home.config)
        checkout = config.source.checkout or checkout
        for preset in (None, *config.presets):
            chosen = config.with_preset(preset)
            flags = configured_flags(chosen, home.state)
            models += [flags.model, *(Path(word) for word in chosen.server.args if word.endswith(".gguf"))]
            caches += filter(None, [chosen.cache.dir])
    with suppress(Failed, OSError):
        ownership = CacheOwnership(home)
        caches += (path for path in ownership.named_directories() if not ownership.other_home(path))
    # A download that is under way has more after its `.gguf`.
    for folder in (models_folder(), checkout, checkout / "gguf"):
        with suppress(OSError):
            models += folder.glob("*.gguf*")
    places = {
        "models": [shard for model in models for shard in _with_shards(model)],
        "cache": caches,
        "builds": [home.builds],
        "checkout": [checkout],
        "logs": [home.logs, *home.state.glob(f"{home.journal.name}*")],
        "database": [*home.state.glob(f"{home.database.name}*")],
        "other": [home.state],
    }
    seen: set[tuple[int, int]] = set()
    sizes = {part: sum(_unseen_sizes(paths, seen)) for part, paths in places.items()}
    return DiskUse(**sizes, total=sum(sizes.values()))


def _with_shards(model: Path) -> list[Path]:
    with suppress(Failed, OSError):
        return [model, *shards_of(model)]
    return [model]


def _unseen_sizes(paths: Iterable[Path], seen: set[tuple[int, int]]) -> Iterator[int]:
    """A link is followed only if it is one of `paths`. What cannot be read, or has just gone, is left out."""
    waiting = [os.path.realpath(path) for path in paths]
    while waiting:
        with suppress(OSError):
            status = os.lstat(path := waiting.pop())
            if (inode := (status.st_dev, status.st_ino)) in seen:
                continue
            seen.add(inode)
            if stat.S_ISDIR(status.st_mode):
                waiting += (os.path.join(path, name) for name in os.listdir(path))
            elif stat.S_ISREG(status.st_mode):
                yield bytes_on_disk(status)
