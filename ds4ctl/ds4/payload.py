"""The payload, which is the model's state that follows a checkpoint's text."""

import hashlib
import os
import struct
from contextlib import suppress
from pathlib import Path

from ds4ctl.ds4 import kv

_PAYLOAD_START = struct.Struct("<4s12I")
_TOOL_MAP_FLAG = 1
_MOST_TOKENS = 2**24
# Model id to (layers, layers of ratio 4, layers of ratio 128), for DeepSeek V4 Flash and Pro.
_LAYERS = {0: (43, 21, 20), 1: (61, 30, 31)}
_HEAD, _INDEXER, _VOCABULARY, _WINDOW = 512, 128, 129_280, 128


def payload_parts(tokens: int, model_id: int = 0) -> dict[str, int]:
    """Bytes of each kind of state in a DeepSeek V4 payload."""
    layers, fine, coarse = _LAYERS[model_id]
    return {
        "sliding_window": layers * min(tokens, _WINDOW) * 4 * _HEAD,
        "compressed": _HEAD * (fine * (tokens // 4 * 4 + 128) + coarse * (tokens // 128 * 4 + 1024)),
        "indexer": _INDEXER * fine * (tokens // 4 * 4 + 128),
        "bookkeeping": _PAYLOAD_START.size + 4 * tokens + 4 * _VOCABULARY + 8 * layers,
    }


def byte_split(header: kv.Header) -> dict[str, int] | None:
    """None unless the formula gives exactly this file's payload size."""
    if header.model_id not in _LAYERS:
        return None
    parts = payload_parts(header.tokens, header.model_id)
    return parts if sum(parts.values()) == header.payload_bytes else None


def payload_version(directory: Path, file: kv.CacheFile) -> int | None:
    """A server loads only the versions that it knows. None if the payload does not begin as ds4's do."""
    with suppress(OSError, struct.error), kv.opened(directory / file.name) as descriptor:
        if file.header and file.header.version == 1:
            magic, version = struct.unpack("<4sI", os.pread(descriptor, 8, file.header.payload_offset))
            return version if magic.isalnum() else None
    return None


def verify(directory: Path, file: kv.CacheFile) -> str | None:
    """What is wrong with a file, looking deeper than the server's scan. Tensors carry no checksum."""
    if file.problem or not file.header:
        return file.problem
    try:
        with kv.opened(directory / file.name) as descriptor:
            return _damage(descriptor, file, file.header)
    except OSError:
        return "unreadable"


def _damage(descriptor: int, file: kv.CacheFile, header: kv.Header) -> str | None:
    if header.text_bytes > kv.LONGEST_TEXT:
        return "text-too-long"
    if header.version != 1:
        # This is a fork's file. Its text was checked with its header, and its payload format is unknown.
        return None
    digest = file.name[:40].lower()
    if kv.text_digest(descriptor, header) != digest and _token_digest(descriptor, header) != digest:
        return "text-does-not-match-name"
    start = os.pread(descriptor, _PAYLOAD_START.size, header.payload_offset)
    if header.model_id in _LAYERS and header.reason in kv.REASONS[:5]:
        fields = _PAYLOAD_START.unpack(start.ljust(_PAYLOAD_START.size, b"\0"))
        if fields[0] != b"DSV4" or fields[7] != header.tokens:
            return "bad-payload"
    if header.flags & _TOOL_MAP_FLAG:
        trailer = os.pread(descriptor, 3, header.payload_offset + header.payload_bytes)
        if trailer not in (b"KTM", b""):
            return "bad-trailer"
    return None


def _token_digest(descriptor: int, header: kv.Header) -> str:
    """The first servers named a file after its token ids."""
    length = min(4 * header.tokens, 4 * _MOST_TOKENS, header.payload_bytes)
    ids = os.pread(descriptor, length, header.payload_offset + _PAYLOAD_START.size)
    return hashlib.sha1(ids, usedforsecurity=False).hexdigest()
