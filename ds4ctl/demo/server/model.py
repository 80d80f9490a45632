"""Checks that the model is a whole GGUF file, and words its errors as ds4 does."""

import math
import os
import struct
from typing import BinaryIO

from . import log

_STRING, _ARRAY = 8, 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
# Quantised tensors are only checked to start inside the file.
_ELEMENT_BYTES = {0: 4, 1: 2}
_ALIGNMENT = 32


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.size = os.fstat(file.fileno()).st_size

    def _expect(self, count: int) -> None:
        if self.file.tell() + count > self.size:
            log.fatal(1, "truncated GGUF file")

    def number(self, width: int) -> int:
        self._expect(width)
        return int.from_bytes(self.file.read(width), "little")

    def string(self) -> str:
        self._expect(length := self.number(8))
        return self.file.read(length).decode(errors="replace")

    def skip(self, kind: int, count: int = 1) -> None:
        if kind in _VALUE_BYTES:
            self._expect(_VALUE_BYTES[kind] * count)
            self.file.seek(_VALUE_BYTES[kind] * count, os.SEEK_CUR)
        elif kind in (_STRING, _ARRAY):
            for _ in range(count):
                self.skip(0 if kind == _STRING else self.number(4), self.number(8))
        else:
            log.fatal(1, "unknown GGUF metadata type")


def check_model(path: str) -> str:
    """Returns the model's architecture."""
    try:
        with open(path, "rb") as file:
            return _check(_Reader(file))
    except OSError as error:
        log.fatal(1, f"cannot open model '{path}': {error.strerror}")


def _check(reader: _Reader) -> str:
    if reader.size < 32:
        log.fatal(1, "model file is too small to be GGUF")
    magic, version, tensors, pairs = struct.unpack("<4sIQQ", reader.file.read(24))
    if magic != b"GGUF":
        log.fatal(1, "model is not a GGUF file")
    if version != 3:
        log.fatal(1, "only GGUF v3 is supported")
    architecture = ""
    for _ in range(pairs):
        key, kind = reader.string(), reader.number(4)
        if (key, kind) == ("general.architecture", _STRING):
            architecture = reader.string()
        else:
            reader.skip(kind)
    data_bytes = 0
    for _ in range(tensors):
        reader.skip(_STRING)
        elements = math.prod(reader.number(8) for _ in range(reader.number(4)))
        size = elements * _ELEMENT_BYTES.get(reader.number(4), 0)
        data_bytes = max(data_bytes, reader.number(8) + size)
    data_start = -(-reader.file.tell() // _ALIGNMENT) * _ALIGNMENT
    if tensors and data_start + data_bytes > reader.size:
        log.fatal(1, "tensor points outside GGUF file")
    return architecture
