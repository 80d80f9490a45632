"""Model files: whether one is whole, what its metadata says, and which weights it holds."""

import hashlib
import math
import os
import stat
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from ds4ctl.errors import BadInput
from ds4ctl.units import KIB, MIB, format_size

# A real header has about 260,000 strings in 5 MiB, and fewer than 2,000 tensors.
MAX_ITEMS = 4_000_000
MAX_ENTRIES = 100_000
MAX_READ_BYTES = 64 * MIB
MAX_NESTING = 8
MAX_DIMENSIONS = 8

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_UINT32, _STRING, _ARRAY = 4, 8, 9
_DEFAULT_ALIGNMENT = 32

# Tensor type to (elements, bytes) of one block. ds4 and ggml disagree on 9, 19 and 20, left out here.
_BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292),
    16: (256, 66), 17: (256, 74), 18: (256, 98), 21: (256, 110), 22: (256, 82), 23: (256, 136),
    24: (1, 1), 25: (1, 2), 26: (1, 4), 27: (1, 8), 28: (1, 8), 29: (256, 56), 30: (1, 2), 39: (32, 17),
}  # fmt: skip

# These name cache directories. Changing any of them would orphan every user's cache.
_DIGEST_HEAD = MIB
_DIGEST_SAMPLES = 512
_DIGEST_SAMPLE = 4 * KIB


class TruncatedModel(BadInput):
    """The file is shorter than its header says, as it is during a download."""


class UnreadableModel(BadInput):
    """Reading failed, which may pass with no change to the file."""


def check_model(path: Path) -> str | None:
    """None for a whole GGUF file, or else a sentence that says what is wrong with it."""
    problem = find_model_problem(path)
    return problem.message if problem else None


def find_model_problem(path: Path) -> BadInput | None:
    try:
        with _opened(path) as file:
            header = _Header(file, path)
            header.metadata(set(), to_the_end=True)
            needed = header.end_of_tensors()
    except BadInput as error:
        return error
    if needed <= header.size:
        return None
    missing = needed - header.size
    amount = format_size(missing) if missing >= MIB else f"{missing} byte{'s' if missing > 1 else ''}"
    return TruncatedModel(f"{path} is truncated: it lacks {amount} of its {format_size(needed)}.")


def read_metadata(path: Path, keys: Iterable[str]) -> dict[str, Any]:
    """The values of those keys that the file has. Strings are str, with invalid bytes kept as surrogates."""
    with _opened(path) as file:
        return _Header(file, path).metadata(set(keys), to_the_end=False)


def first_offset(path: Path, tensors: Collection[str]) -> int | None:
    """Where in the file the earliest of these tensors starts. None if the file has none of them."""
    if not tensors:
        return None
    with _opened(path) as file:
        header = _Header(file, path)
        header.metadata(set(), to_the_end=True)
        offsets = [offset for name, offset, _ in header.tensors() if name in tensors]
        return header.data_start() + min(offsets) if offsets else None


def weights_digest(path: Path) -> str:
    """Tells sets of weights apart by their size, their first MiB and 2 MiB of evenly spread samples.

    It does not parse the file, so that no change to the reader can change it.
    """
    with _opened(path) as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(struct.pack("<Q", size))
        if size <= _DIGEST_HEAD + _DIGEST_SAMPLES * _DIGEST_SAMPLE:
            digest.update(file.read(size))
        else:
            digest.update(file.read(_DIGEST_HEAD))
            span = size - _DIGEST_HEAD - _DIGEST_SAMPLE
            for sample in range(_DIGEST_SAMPLES):
                offset = _DIGEST_HEAD + span * sample // (_DIGEST_SAMPLES - 1)
                digest.update(os.pread(file.fileno(), _DIGEST_SAMPLE, offset))
    return digest.hexdigest()


def tensors_digest(shards: Iterable[Path]) -> str:
    """Covers each header, and 4 KiB at the start, the middle and the end of every tensor.

    A tensor ends where the next one starts, so that learning a new type of tensor cannot change the digest.
    """
    digest = hashlib.sha256()
    for path in shards:
        with _opened(path) as file:
            header = _Header(file, path)
            header.metadata(set(), to_the_end=True)
            offsets = {offset for _, offset, _ in header.tensors()}
            data = header.data_start()
            digest.update(os.pread(file.fileno(), min(data, MAX_READ_BYTES), 0))
            starts = sorted(data + offset for offset in offsets if data + offset < header.size)
            for start, end in pairwise([*starts, header.size]):
                length = min(end - start, _DIGEST_SAMPLE)
                for offset in sorted({start, (start + end - length) // 2, end - length}):
                    digest.update(os.pread(file.fileno(), length, offset))
    return digest.hexdigest()


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    hint = "Name the model's .gguf file."
    try:
        # A FIFO would block an ordinary open for ever.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise BadInput(f"{path} is not a regular file.", hint)
            yield file
    except IsADirectoryError:
        raise BadInput(f"{path} is a folder, not a GGUF file.", hint) from None
    except FileNotFoundError:
        link = f" is a link to {os.readlink(path)}, which" if os.path.islink(path) else ""
        raise BadInput(f"{path}{link} does not exist.", hint) from None
    except OSError as error:
        raise UnreadableModel(f"Cannot read {path}: {error.strerror}.", hint) from None


class _Header:
    """Reads forwards through a header, and checks each count and length before using it."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._items = 0
        self._bytes_read = 0
        self._alignment = _DEFAULT_ALIGNMENT
        self.size = os.fstat(file.fileno()).st_size
        if file.read(4) != b"GGUF":
            raise self._fault("is not a GGUF file" if self.size else "is empty, not a GGUF file")
        if (version := self._number("I")) not in (2, 3):
            raise self._fault(f"is GGUF version {version}, and only versions 2 and 3 are known")
        self._tensors, self._entries = self._number("Q"), self._number("Q")
        if max(self._tensors, self._entries) > MAX_ENTRIES:
            raise self._fault(f"is damaged: it claims over {MAX_ENTRIES:,} tensors or metadata keys")

    def metadata(self, keys: set[str], *, to_the_end: bool) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for _ in range(self._entries):
            if len(found) == len(keys) and not to_the_end:
                break
            key, kind = self._string(), self._number("I")
            is_alignment = key == "general.alignment" and kind == _UINT32
            value = self._value(kind, keep=is_alignment or key in keys, depth=0)
            if is_alignment:
                self._alignment = value or self._alignment
            if key in keys:
                found.setdefault(key, value)
        return found

    def tensors(self) -> Iterator[tuple[str, int, int]]:
        """Each tensor's name, offset and bytes. One of an unknown type has no bytes."""
        for _ in range(self._tensors):
            name = self._string()
            if (dimensions := self._number("I")) > MAX_DIMENSIONS:
                raise self._fault(f"is damaged: a tensor claims {dimensions} dimensions")
            *shape, kind, offset = self._unpack(f"<{dimensions}QIQ")
            block_elements, block_bytes = _BLOCKS.get(kind, (1, 0))
            yield name, offset, -(-math.prod(shape) // block_elements) * block_bytes

    def data_start(self) -> int:
        """Where the tensors' offsets count from. Their list must have been read to its end."""
        return -(-self._file.tell() // self._alignment) * self._alignment

    def end_of_tensors(self) -> int:
        """The size that the file needs. Tensors may overlap."""
        end = max((offset + size for _, offset, size in self.tensors() if size), default=0)
        if end >= 2**63:
            raise self._fault("is damaged: a tensor claims to be larger than any file")
        return self.data_start() + end if end else 0

    def _value(self, kind: int, *, keep: bool, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise self._fault(f"is damaged: its metadata is nested more than {MAX_NESTING} deep")
        if kind in _SCALARS:
            return self._number(_SCALARS[kind])
        if kind == _STRING:
            return self._string() if keep else self._skip(self._number("Q"))
        if kind != _ARRAY:
            raise self._fault(f"is damaged: its metadata has a value of unknown type {kind}")
        kind, count = self._unpack("<IQ")
        if kind in _SCALARS and not keep:
            return self._skip(count * struct.calcsize(f"<{_SCALARS[kind]}"))
        self._items += count
        if self._items > MAX_ITEMS:
            raise self._fault(f"is damaged: its metadata claims over {MAX_ITEMS:,} items")
        if kind in _SCALARS:
            return list(self._unpack(f"<{count}{_SCALARS[kind]}"))
        if kind == _STRING:
            return self._strings(count, keep=keep)
        items = [self._value(kind, keep=keep, depth=depth + 1) for _ in range(count)]
        return items if keep else None

    def _strings(self, count: int, *, keep: bool) -> list[str]:
        """Nearly all of a real header is its vocabulary, so this loop works on whole blocks."""
        strings = []
        length_at = struct.Struct("<Q").unpack_from
        while count:
            block = self._file.read(min(count * 16, 256 * KIB))
            at, size = 0, len(block)
            while count and at + 8 <= size and (end := at + 8 + length_at(block, at)[0]) <= size:
                if keep:
                    strings.append(block[at + 8 : end].decode(errors="surrogateescape"))
                at, count = end, count - 1
            self._file.seek(at - size, os.SEEK_CUR)
            self._spend(at)
            # Read the string that the end of the block cut short.
            if count:
                strings.append(self._string())
                count -= 1
        return strings

    def _string(self) -> str:
        return self._read(self._number("Q")).decode(errors="surrogateescape")

    def _number(self, code: str) -> Any:
        return self._unpack(f"<{code}")[0]

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._read(struct.calcsize(layout)))

    def _read(self, length: int) -> bytes:
        if length <= self.size:
            self._spend(length)
            if len(data := self._file.read(length)) == length:
                return data
        raise self._cut_short()

    def _skip(self, length: int) -> None:
        if length > self.size - self._file.tell():
            raise self._cut_short()
        self._file.seek(length, os.SEEK_CUR)

    def _spend(self, length: int) -> None:
        self._bytes_read += length
        if self._bytes_read > MAX_READ_BYTES:
            raise self._fault(f"is damaged: its header claims over {MAX_READ_BYTES // MIB} MiB")

    def _cut_short(self) -> BadInput:
        return self._fault(
            f"is truncated: it ends inside its header, after {self.size:,} bytes", TruncatedModel
        )

    def _fault(self, what: str, kind: type[BadInput] = BadInput) -> BadInput:
        return kind(f"{self._path} {what}.", "Let its download finish, or download it again.")
