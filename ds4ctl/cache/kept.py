"""Checkpoints that the operator wants to stay.

Each has a second hard link in a subfolder, which the server does not look into. The link costs no space and
outlives an eviction. It is the only record of what is kept, so keeping needs no daemon and no database.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile, takewhile
from pathlib import Path

from ds4ctl.api.events import Event, HitEvent, ReleasedEvent, RestoredEvent, StoreEvent, kinds_where
from ds4ctl.ds4 import kv
from ds4ctl.errors import Failed
from ds4ctl.files import pass_ownership

KEPT_FOLDER = ".ds4ctl-kept"
UNEXPLAINED = "it was deleted from outside"


def ends_file(kind: Event | type[Event]) -> bool:
    """Whether the file is gone, or of no use to the server, after an event of this kind."""
    return kind.removes_file or kind.unusable_reason is not None


FILE_HISTORY_KINDS = kinds_where(
    lambda kind: ends_file(kind) or kind in (StoreEvent, HitEvent, RestoredEvent, ReleasedEvent)
)
"""The kinds of event that say what became of a file."""


def why_released(kept: kv.CacheFile, present: kv.CacheFile | None, history: Sequence[Event]) -> str | None:
    """None if the file stays kept.

    `present` is the file that has its name in the cache directory, and `history` has the events of
    `FILE_HISTORY_KINDS` about that name, newest first. A `deletion` does not release a file: ds4ctl deletes
    a kept file only if it chose the file just before the operator kept it.
    """
    is_stored_again = present is not None and present.inode != kept.inode
    if is_stored_again:
        history = list(dropwhile(lambda event: isinstance(event, (StoreEvent, HitEvent)), history))
    endings = list(takewhile(ends_file, history))
    if present and not is_stored_again:
        endings = [event for event in endings if not event.removes_file]
    why = next((event.unusable_reason for event in endings if event.unusable_reason), None)
    return why or (None if present or endings else UNEXPLAINED)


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
        """The folder's time, which changes when a file is kept or released."""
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
            pass_ownership(self._folder, self._directory)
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
