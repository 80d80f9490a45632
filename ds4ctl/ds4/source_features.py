"""How a given ds4 source tree treats its cache, read from identifiers that survive rebases and forks."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.ds4.kv import CacheFile

_CACHE_SOURCES = ("ds4_kvstore.c", "ds4_kvstore.h", "ds4_server.c", "ds4.h", "ds4.c")
# The first match wins.
_EVICTION_MARKS = (
    (b"KV_CACHE_ANCHOR_REASON_SCORE_FACTOR", "upstream"),
    (b"HIT_HALF_LIFE_SECONDS", "decay"),
    (b"KV_EVICTION_FRESH_GUARD_SECONDS", "guard"),
    (b"protected_sha", "protect-new"),
    (b"kv_entry_is_live_continued_prefix", "token-keyed"),
)
_PAYLOAD_ABI = re.compile(rb"#\s*define\s+KV_CACHE_PAYLOAD_ABI\s+(?:UINT\d+_C\()?(\d+)")
_FILE_VERSION = re.compile(rb"#\s*define\s+KV_CACHE_VERSION\s+(?:UINT\d+_C\()?(\d+)")


@dataclass(frozen=True)
class Traits:
    eviction: str | None = None
    """The server's own eviction rule, or None if the tree has no cache code that we know."""
    payload_abi: int | None = None
    """Header byte 20 of the files that it writes. From 2 on, it ignores files with any other."""
    consumes_hits: bool = False
    """Whether a hit deletes a file that is longer than the cold limit."""
    file_version: int | None = None
    fills_empty_slots: bool = False
    """Whether `--batched-session` gives each conversation a slot, even if their requests never overlap."""

    def counts(self, file: CacheFile) -> bool:
        """Whether this server counts the file against its budget. It never cleans up the others."""
        if file.problem or not file.header:
            return False
        if self.payload_abi and file.header.payload_abi != self.payload_abi:
            return False
        return self.file_version in (None, file.header.version)


def read_traits(tree: Path) -> Traits:
    source = b""
    for name in _CACHE_SOURCES:
        with suppress(OSError):
            source += (tree / name).read_bytes()
    rule = next((name for mark, name in _EVICTION_MARKS if mark in source), None)
    abi = _PAYLOAD_ABI.search(source)
    if not (rule or abi or b"kv cache evicted" in source):
        return Traits()
    version = _FILE_VERSION.search(source)
    return Traits(
        eviction=rule or "original",
        payload_abi=int(abi[1]) if abi else 0,
        consumes_hits=b"consumed file=" in source,
        file_version=int(version[1]) if version else None,
        fills_empty_slots=b"request reuses nothing" in source,
    )
