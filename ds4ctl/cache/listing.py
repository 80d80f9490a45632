"""Cache files as the commands report them."""

from collections.abc import Iterable
from typing import Any

from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ds4.source_features import Traits

_HEADER_FIELDS = (
    "tokens",
    "hits",
    "reason",
    "created_at",
    "last_used",
    "version",
    "quant_bits",
    "model_id",
    "ctx_size",
    "payload_abi",
    "payload_bytes",
    "text_bytes",
)


def describe_file(file: CacheFile, traits: Traits) -> dict[str, Any]:
    counted = traits.counts(file)
    return {
        "name": file.name,
        "size": file.size,
        "valid": file.valid,
        "counted": counted,
        "problem": file.problem or (None if counted else "other-format"),
        **{name: getattr(file.header, name, None) for name in _HEADER_FIELDS},
    }


def summarize(files: Iterable[CacheFile], traits: Traits) -> dict[str, Any]:
    """`entries` and `bytes` are what the server counts against its budget; it never removes the rest."""
    entries = counted_bytes = ignored_files = ignored_bytes = 0
    for file in files:
        if traits.counts(file):
            entries += 1
            counted_bytes += file.size
        else:
            ignored_files += 1
            ignored_bytes += file.size
    return {
        "entries": entries,
        "bytes": counted_bytes,
        "ignored_files": ignored_files,
        "ignored_bytes": ignored_bytes,
    }
