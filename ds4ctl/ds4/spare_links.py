"""A second hard link to a checkpoint, for as long as the server may delete a file that is sound.

ds4 deletes the checkpoint that a prefill began from if that prefill fails, and counts a cancellation as a
failure. It does not look at a file with a spare link's name. Each function blocks, and none raises.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from ds4ctl.ds4.log import records as r

SPARE_PREFIX = ".ds4ctl-spare-"


def _spare_of(file: Path) -> Path:
    return file.with_name(SPARE_PREFIX + file.name)


def discarded_by_prefill(line: r.Record) -> str | None:
    """The name of the file, if the line says that a failed or cancelled prefill has deleted one."""
    return line.file if isinstance(line, r.Dropped) and line.reason == "prefill-failed" else None


def add_spare(file: Path) -> bool:
    """False if the file is gone, or its file system has no hard links."""
    with suppress(OSError):
        os.link(file, _spare_of(file), follow_symlinks=False)
    return os.path.lexists(_spare_of(file))


def put_back(file: Path) -> bool:
    """Whether the file is in its place now. Two processes may do this at once."""
    with suppress(OSError):
        os.link(_spare_of(file), file, follow_symlinks=False)
    drop_spare(file)
    return os.path.lexists(file)


def drop_spare(file: Path) -> None:
    with suppress(OSError):
        _spare_of(file).unlink()


def files_with_spares(directory: Path, older_than: float = 0) -> list[Path]:
    found = []
    with suppress(OSError):
        for spare in directory.glob(f"{SPARE_PREFIX}*.kv"):
            # Making a link sets this time.
            if abs(time.time() - spare.lstat().st_ctime) >= older_than:
                found.append(directory / spare.name.removeprefix(SPARE_PREFIX))
    return found
