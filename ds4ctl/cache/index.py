"""Every entry of a cache directory, by header alone, and which file a line of the log is about."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from ds4ctl.cache.kept import KEPT_FOLDER
from ds4ctl.ds4 import kv
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ds4.log import records as r
from ds4ctl.ds4.spare_links import SPARE_PREFIX
from ds4ctl.units import MIB

RECORD_FILE = ".ds4ctl-cache.json"
"""Says whose the directory is."""
_OWN_NAMES = (KEPT_FOLDER, RECORD_FILE, SPARE_PREFIX)
_REMEMBERED_DEPARTURES = 256
# A log line rounds a size to 0.01 MiB.
_SIZE_SLACK = MIB // 200 + 2
_STAMP_SLACK_SECONDS = 4
_SLOWEST_WRITE = 50 * MIB
# How long after a rename or an unlink the server's line about it may still be on its way.
_LINE_DELAY_SECONDS = 0.5


class DirectoryIndex:
    def __init__(self, directory: Path | None = None, known: Iterable[CacheFile] = ()) -> None:
        self.directory = directory
        self.files = {file.name: file for file in known}
        self.error: OSError | None = None
        self.changed: set[str] = set()
        """Names that came, went or changed. The indexer empties this when it has saved them."""
        self.version = 0
        self._departed: dict[str, CacheFile] = {}
        """The checkpoints that went last, because the line about an eviction comes after the file is gone."""
        self._unexplained: dict[str, float] = {}
        """When a checkpoint came or went, if no line of the log has accounted for that yet."""
        self._unlogged: set[CacheFile] = set()
        self._claimed: dict[str, int] = {}
        """The creation time of each checkpoint whose `stored` line is known."""

    def rescan(self, names_only: bool = False) -> None:
        """Bring every entry up to date, reading only the headers of files that changed.

        With `names_only`, a file that still has its name and its inode is taken to be unchanged.
        """
        if self.directory is None:
            return
        directory, files, present = str(self.directory), self.files, set()
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    old = files.get(name := entry.name)
                    if names_only and old and old.inode == entry.inode():
                        present.add(name)
                        continue
                    try:
                        status = entry.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
                    if name.startswith(_OWN_NAMES):
                        continue
                    present.add(name)
                    if not old or old.problem == "unreadable" or _has_changed(old, status):
                        self._update(name, old, kv.inspect(directory, name, status))
            self.error = None
        except OSError as error:
            self.error = error
        for name in files.keys() - present:
            self._update(name, files[name], None)

    def refresh(self, names: Iterable[str]) -> None:
        """Read these files again whatever their times say: a hit can rewrite a header within a clock tick."""
        if self.directory is None:
            return
        for name in {name for name in names if not name.startswith(_OWN_NAMES)}:
            try:
                new = kv.inspect(str(self.directory), name, os.lstat(self.directory / name))
            except (OSError, ValueError):
                new = None
            self._update(name, self.files.get(name), new)

    def _update(self, name: str, old: CacheFile | None, new: CacheFile | None) -> None:
        if new == old:
            return
        self.changed.add(name)
        self.version += 1
        self._unlogged.discard(old)
        if new:
            self.files[name] = new
        else:
            del self.files[name]
        if new and not old and not new.problem:
            self._unexplained[name] = time.monotonic()
            self._departed.pop(name, None)
        elif old and not new and not old.problem:
            self._unexplained[name] = time.monotonic()
            self._departed[name] = old
            if len(self._departed) > _REMEMBERED_DEPARTURES:
                forgotten = next(iter(self._departed))
                del self._departed[forgotten]
                self._claimed.pop(forgotten, None)

    def awaits_log(self) -> bool:
        """Whether a checkpoint came or went so recently that the log may not have told of it yet."""
        cutoff = time.monotonic() - _LINE_DELAY_SECONDS
        if any(seen > cutoff for seen in self._unexplained.values()):
            return True
        self._unlogged.update(self.files[name] for name in self._unexplained if name in self.files)
        self._unexplained.clear()
        return False

    def was_measured(self, file: CacheFile) -> bool:
        """Whether the file was counted against the budget before its `stored` line came."""
        return file in self._unlogged

    def mark_explained(self, name: str | None) -> None:
        self._unexplained.pop(name or "", None)

    def find(self, name: str | None) -> CacheFile | None:
        """The file of that name, even if it has just gone."""
        return self.files.get(name or "") or self._departed.get(name or "")

    def claim_stored(self, line: r.Stored) -> CacheFile | None:
        """The file that a `stored` line is about: the oldest that fits. No server names the file."""
        if self.directory is None:
            return None
        started = line.time - (line.seconds or 0)
        fitting = []
        for file in self._with_tokens(line.tokens):
            assert file.header
            created = file.header.created_at
            if (
                self._claimed.get(file.name) != created
                and line.reason in (file.header.reason, None)
                and started - _STAMP_SLACK_SECONDS - file.size / _SLOWEST_WRITE <= created <= line.time
                and _same_size(file, line.size)
            ):
                fitting.append((created, file.modified_ns, file.name, file))
        if not fitting:
            return None
        file = min(fitting)[-1]
        self.mark_stored(file.name, line.time)
        self.mark_explained(file.name)
        return file

    def mark_stored(self, name: str | None, when: float) -> None:
        """This file's `stored` line is known, so no other such line can be about it."""
        file = self.find(name)
        if file and file.header and file.header.created_at <= when:
            self._claimed[file.name] = file.header.created_at

    def claim_evicted(self, line: r.Evicted) -> CacheFile | None:
        """The file that an `evicted` line is about. The oldest servers do not name the file."""
        if self.directory is None:
            return None
        if line.file:
            self.mark_explained(line.file)
            file = self.find(line.file)
            return file if file and _same_size(file, line.size) else None
        # Hits that came just before the eviction may never have been seen in the header.
        fitting = [
            ((line.hits or 0) - file.header.hits, age, file)
            for age, file in enumerate(reversed(self._departed.values()))
            if file.header
            and file.header.tokens == line.tokens
            and file.header.hits <= (line.hits or 0)
            and _same_size(file, line.size)
        ]
        if not fitting:
            return None
        name = min(fitting)[-1].name
        self.mark_explained(name)
        self._claimed.pop(name, None)
        return self._departed.pop(name)

    def _with_tokens(self, tokens: int | None) -> list[CacheFile]:
        files = (self._departed | self.files).values()
        return [f for f in files if f.header and not f.problem and f.header.tokens == tokens]


def _has_changed(file: CacheFile, status: os.stat_result) -> bool:
    return (file.size, file.modified_ns, file.inode) != (status.st_size, status.st_mtime_ns, status.st_ino)


def _same_size(file: CacheFile, size: int | None) -> bool:
    return size is None or abs(file.size - size) <= _SIZE_SLACK
