"""What a node's files take up on the disk."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ds4ctl.api.usage import DiskUse
from ds4ctl.build.history import BuildHistory
from ds4ctl.config.load import load_config
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.models.ownership import model_files
from ds4ctl.server.logs import bytes_on_disk


def disk_use(home: Home) -> DiskUse:
    config, checkout, caches = None, home.checkout, [home.caches]
    # With no config, or a broken one, the default places are still counted.
    with suppress(Failed):
        config = load_config(home.config)
        checkout = config.source.checkout or checkout
        caches += filter(None, (config.with_preset(name).cache.dir for name in (None, *config.presets)))
    with suppress(Failed, OSError):
        caches += map(Path, BuildHistory.read(home.build_history).cache_owners)
    places = {
        # ds4's own download script puts models in the checkout.
        "models": [*model_files(config), *checkout.glob("*.gguf"), *checkout.glob("gguf/*")],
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
