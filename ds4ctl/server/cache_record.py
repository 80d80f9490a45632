"""The file inside a cache directory that says whose checkpoints it holds, and what they were made with."""

import hashlib
import json
import re
from pathlib import Path

import msgspec

from ds4ctl.cache.index import RECORD_FILE
from ds4ctl.files import read_json, write_atomically

_BASE_NAME = re.compile(r"([0-9a-f]{16})-abi([0-9]{1,9})")


class Contents(msgspec.Struct, frozen=True):
    """What checkpoints must have in common to be safe together. The server checks none of it."""

    weights: str
    payload_abi: int
    settings: dict[str, str] | None = None
    """Those that change the model's state. None if they were never recorded, which fits any."""
    tensors: str | None = None
    """A finer digest than `weights`, which can miss a whole tensor. None fits any, as above."""

    @classmethod
    def from_base_name(cls, name: str) -> "Contents | None":
        match = _BASE_NAME.fullmatch(name)
        return cls(match[1], int(match[2])) if match else None

    @property
    def base_name(self) -> str:
        return f"{self.weights}-abi{self.payload_abi}"

    @property
    def name(self) -> str:
        name = self.name_with_settings if self.settings else self.base_name
        return f"{name}-{self.tensors}" if self.tensors else name

    @property
    def name_with_settings(self) -> str:
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode())
        return f"{self.base_name}-{digest.hexdigest()[:8]}"

    def difference(self, wanted: "Contents") -> str | None:
        """What these checkpoints were made with, in words. None if they suit `wanted`."""
        if self.weights != wanted.weights or len({self.tensors, wanted.tensors} - {None}) > 1:
            return "other weights"
        if self.payload_abi != wanted.payload_abi:
            return "another payload format"
        if self.settings is None or wanted.settings is None or self.settings == wanted.settings:
            return None
        names = sorted({name for name, _ in self.settings.items() ^ wanted.settings.items()})
        return f"another value of {' and '.join(names)}"


class CacheRecord(msgspec.Struct, frozen=True):
    home: str
    home_id: str
    contents: Contents
    format: int = 1


def read_record(directory: Path) -> CacheRecord | None:
    """None if there is none, or it is damaged."""
    try:
        record = msgspec.convert(read_json(directory / RECORD_FILE), CacheRecord)
    except (OSError, ValueError):
        return None
    # These become part of a folder's name.
    parts = record.home_id, record.contents.weights, record.contents.tensors or "0"
    return record if all(map(str.isalnum, parts)) else None


def write_record(directory: Path, record: CacheRecord) -> None:
    if read_record(directory) != record:
        if (path := directory / RECORD_FILE).is_symlink():
            path.unlink()  # The file at the link's other end is not ours to rewrite.
        write_atomically(path, json.dumps(msgspec.to_builtins(record), indent=1).encode())


def default_directory(caches: Path, wanted: Contents) -> Path:
    """The folder for these contents. A shorter name stays with the tensors and settings that had it first."""
    folder, longest = _for_settings(caches, wanted), caches / wanted.name
    record = read_record(folder)
    is_taken = record and record.contents.tensors not in (None, wanted.tensors)
    return longest if is_taken or longest.is_dir() else folder


def _for_settings(caches: Path, wanted: Contents) -> Path:
    short, long = caches / wanted.base_name, caches / wanted.name_with_settings
    if long.is_dir():
        return long
    if record := read_record(short):
        return short if record.contents.settings in (None, wanted.settings) else long
    return short if short.is_dir() or not wanted.settings else long
