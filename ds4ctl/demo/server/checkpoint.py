"""The .kv file: a real header and text, and a payload of the real size that is nearly all hole."""

import os
import re
import struct
from typing import NamedTuple

from . import families

REASONS = {"cold": 1, "continued": 2, "evict": 3, "shutdown": 4}
QUANT = 2
PAYLOAD_MAGIC = b"DSV4"

_NAME = re.compile(r"[0-9a-fA-F]{40}\.kv")
_MAGIC = b"KVC\x01"
_HEADER = struct.Struct("<4sBBBBIIIB3xQQQI")
TEXT_OFFSET = _HEADER.size
_LAYERS, _RATIO_4_LAYERS, _RATIO_128_LAYERS = 43, 21, 20
_HEAD_DIM, _INDEXER_DIM, _VOCABULARY, _WINDOW = 512, 128, 129280, 128


class Header(NamedTuple):
    quant: int
    reason: int
    flags: int
    model: int
    tokens: int
    hits: int
    ctx: int
    payload_abi: int
    created_at: int
    last_used: int
    payload_bytes: int
    text_bytes: int

    def pack(self) -> bytes:
        return _HEADER.pack(_MAGIC, *self)

    @property
    def file_bytes(self) -> int:
        return TEXT_OFFSET + self.text_bytes + self.payload_bytes


class Entry(NamedTuple):
    path: str
    size: int
    header: Header

    @property
    def digest(self) -> str:
        return self.path[-43:-3].lower()


def payload_bytes(tokens: int) -> int:
    if sizes := families.loaded.payload:
        return sizes[0] + sizes[1] * tokens
    words = 13 + tokens + _VOCABULARY + 2 * _LAYERS
    words += _LAYERS * min(tokens, _WINDOW) * _HEAD_DIM
    words += _RATIO_4_LAYERS * (tokens // 4 + 32) * (_HEAD_DIM + _INDEXER_DIM)
    words += _RATIO_128_LAYERS * (tokens // 128 + 256) * _HEAD_DIM
    return 4 * words


def payload_signature(version: int) -> bytes:
    return PAYLOAD_MAGIC + struct.pack("<I", version)


def payload_opening(header: Header, version: int, chunk: int) -> bytes:
    ctx, tokens = header.ctx, header.tokens
    capacities = (ctx, min(chunk, ctx), min(chunk + 2 * _WINDOW, ctx), _WINDOW, ctx // 4 + 2)
    shape = (tokens, _LAYERS, _HEAD_DIM, _INDEXER_DIM, _VOCABULARY, min(tokens, _WINDOW))
    return payload_signature(version) + struct.pack("<11I", *capacities, *shape)


def read_entry(path: str, payload_abi: int) -> Entry | None:
    """None for any file that the server would not count."""
    if not (_NAME.fullmatch(os.path.basename(path)) and os.path.isfile(path)):
        return None
    try:
        with open(path, "rb", buffering=0) as file:
            magic, *fields = _HEADER.unpack(file.read(_HEADER.size))
            size = os.fstat(file.fileno()).st_size
    except (OSError, struct.error):
        return None
    header = Header(*fields)
    if magic != _MAGIC or not header.tokens or header.quant not in (2, 4) or size < header.file_bytes:
        return None
    # Older servers do not know that byte, so they count files that they cannot load.
    if payload_abi and header.payload_abi != payload_abi:
        return None
    return Entry(path, size, header)
