"""Cache files as the commands report them: one by one, and counted."""

from collections.abc import Iterable
from dataclasses import dataclass

from ds4ctl.api.cache import CacheEntry
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ds4.source_features import Traits

_HEADER_FIELDS_NOT_LISTED = ("flags", "text_offset")


def cache_entry(file: CacheFile, traits: Traits) -> CacheEntry:
    """What the file alone shows. `eviction.cache_listing` adds its place in the lineage."""
    counted = traits.counts(file)
    problem = file.problem or (None if counted else "other-format")
    header = file.header._asdict() if file.header else {}
    listed = {name: value for name, value in header.items() if name not in _HEADER_FIELDS_NOT_LISTED}
    return CacheEntry(file.name, file.size, file.valid, counted, problem, **listed)


@dataclass
class FileCounts:
    entries: int = 0
    bytes: int = 0
    """With `entries`, what the server counts against its budget. The server never removes the rest."""
    ignored_files: int = 0
    ignored_bytes: int = 0

    def add(self, file: CacheFile, traits: Traits, sign: int = 1) -> None:
        """A `sign` of -1 takes the file out of the counts."""
        if traits.counts(file):
            self.entries += sign
            self.bytes += sign * file.size
        else:
            self.ignored_files += sign
            self.ignored_bytes += sign * file.size


def count_files(files: Iterable[CacheFile], traits: Traits) -> FileCounts:
    counts = FileCounts()
    for file in files:
        counts.add(file, traits)
    return counts


class RunningCounts:
    """The counts of an index, updated from its changes, so that a store costs no pass over all files."""

    def __init__(self, index: DirectoryIndex, traits: Traits) -> None:
        self._index, self._traits = index, traits
        self._counts, self._version = count_files(index.files.values(), traits), index.version

    def current(self) -> FileCounts:
        changes = self._index.changes_since(self._version)
        self._version = self._index.version
        if changes is None:
            self._counts = count_files(self._index.files.values(), self._traits)
        for old, new in changes or ():
            if old:
                self._counts.add(old, self._traits, -1)
            if new:
                self._counts.add(new, self._traits)
        return self._counts
