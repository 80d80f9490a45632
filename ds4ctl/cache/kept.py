"""Checkpoints that the operator wants to stay.

Each has a second hard link in a subfolder, which the server does not look into. That costs no space, outlives
an eviction, and is the only record, so it holds with no daemon and no database.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile, takewhile
from pathlib import Path

from ds4ctl.ds4 import kv
from ds4ctl.errors import Failed

KEPT_FOLDER = ".ds4ctl-kept"
# A deletion of a kept file is one that was decided just before it was kept.
_PUT_BACK_AFTER = ("eviction", "consumed", "deletion")
_RELEASED_AFTER = {
    "discarded": "the server discarded it",
    "replaced": "the server replaced it as incompatible",
    "load-failed": "the server could not load it",
}
DEPARTURES = (*_PUT_BACK_AFTER, *_RELEASED_AFTER)
FATES = (*DEPARTURES, "store", "hit", "restored", "released")
"""The kinds of event that say what became of a file."""
UNEXPLAINED = "it was deleted from outside"


def why_released(kept: kv.CacheFile, present: kv.CacheFile | None, file_history: Sequence[str]) -> str | None:
    """None if it stays kept. `present` is the file now of that name, `fates` its past, newest first."""
    is_anew = present is not None and present.inode != kept.inode
    if is_anew:
        file_history = list(dropwhile(("store", "hit").__contains__, file_history))
    departures = list(takewhile(DEPARTURES.__contains__, file_history))
    if present and not is_anew:
        departures = [kind for kind in departures if kind == "load-failed"]
    why = next((_RELEASED_AFTER[kind] for kind in departures if kind in _RELEASED_AFTER), None)
    return why or (None if present or departures else UNEXPLAINED)


class Kept:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._folder = directory / KEPT_FOLDER

    def files(self) -> dict[str, kv.CacheFile]:
        """Oldest first, whether or not the server has evicted them since."""
        try:
            names = [] if self._folder.is_symlink() else os.listdir(self._folder)
        except (FileNotFoundError, NotADirectoryError):
            names = []
        except OSError as error:
            # To go on as if nothing were kept would get kept files deleted.
            raise Failed(f"Cannot list {self._folder}: {error.strerror}.") from error
        found = []
        for name in names:
            with suppress(FileNotFoundError):
                found.append(kv.inspect(str(self._folder), name, os.lstat(self._folder / name)))
        valid = [(file.header.created_at, file.name, file) for file in found if file.header and file.valid]
        return {name: file for _, name, file in sorted(valid)}

    def stamp(self) -> int | None:
        """Changes when a file is kept or released."""
        try:
            return os.lstat(self._folder).st_mtime_ns
        except OSError:
            return None

    def keep(self, name: str) -> None:
        temporary = self._folder / f"{name}.new"
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            if self._folder.is_symlink():
                raise Failed(f"{self._folder} is a link, so nothing can be kept there.", "Remove it.")
            temporary.unlink(missing_ok=True)
            os.link(self._directory / name, temporary, follow_symlinks=False)
            os.replace(temporary, self._folder / name)
            # Renaming one link of a file onto another does nothing.
            temporary.unlink(missing_ok=True)
        except OSError as error:
            hint = "That takes a writable cache directory on a file system with hard links."
            raise Failed(f"Cannot keep {name}: {error.strerror}.", hint) from error

    def release(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            self._folder.rmdir()

    def restore(self, name: str) -> bool:
        """False if the server has stored a file of that name meanwhile, or it was released."""
        try:
            os.link(self._folder / name, self._directory / name, follow_symlinks=False)
        except (FileExistsError, FileNotFoundError):
            return False
        return True
