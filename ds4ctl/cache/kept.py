"""Checkpoints that the operator wants to stay.

Each has a second hard link in a subfolder, which the server does not look into. That costs no space, outlives
an eviction, and is the only record, so it holds with no daemon and no database.
"""

import os
from contextlib import suppress
from pathlib import Path

from ds4ctl.ds4 import kv
from ds4ctl.errors import Failed

KEPT_FOLDER = ".ds4ctl-kept"


class Kept:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._folder = directory / KEPT_FOLDER

    def files(self) -> dict[str, kv.CacheFile]:
        """Oldest first, whether or not the server has evicted them since."""
        found = []
        if not self._folder.is_symlink():
            with suppress(OSError), os.scandir(self._folder) as entries:
                found = [
                    kv.inspect(str(self._folder), e.name, e.stat(follow_symlinks=False)) for e in entries
                ]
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

    def restore(self, name: str) -> None:
        """Never replaces a file that the server has stored under that name meanwhile."""
        with suppress(FileExistsError):
            os.link(self._folder / name, self._directory / name, follow_symlinks=False)
