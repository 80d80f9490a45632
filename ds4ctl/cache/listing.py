"""Cache files as the commands report them: one by one, and counted."""

from collections.abc import Collection
from dataclasses import dataclass

from ds4ctl.api.cache import CacheEntry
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


def count_files(files: Collection[CacheFile], traits: Traits) -> FileCounts:
    sizes = [file.size for file in files if traits.counts(file)]
    counted, total = sum(sizes), sum(file.size for file in files)
    return FileCounts(len(sizes), counted, len(files) - len(sizes), total - counted)
