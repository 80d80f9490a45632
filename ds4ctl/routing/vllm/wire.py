"""vLLM's KV event messages. Only the known levels are built; anything deeper stays bytes."""

from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from ds4ctl.units import MIB

MAX_FRAME = 8 * MIB
MAX_GROUPS = 64
MAX_ITEMS = 2**18
MAX_TOKENS = 2**21
END_OF_REPLAY = b"\xff" * 8

Hash = int | Annotated[bytes, Meta(max_length=64)]
_Hashes = Annotated[list[Hash], Meta(max_length=MAX_ITEMS)]
_Opaque = Annotated[list[Raw], Meta(max_length=MAX_ITEMS)]
_Count = Annotated[int, Meta(ge=0, lt=2**32)]
_Group = Annotated[int, Meta(ge=0, lt=MAX_GROUPS)]
_Word = Annotated[str, Meta(max_length=64)]


class Malformed(Exception):
    """It has no message, because a decoder's message may quote the input."""


class Stored(Struct, tag="BlockStored"):
    block_hashes: _Hashes
    parent_block_hash: Hash | None = None
    token_ids: Annotated[list[_Count], Meta(max_length=MAX_TOKENS)] = []
    block_size: _Count = 0
    lora_id: int | None = None
    medium: _Word | None = None
    lora_name: Annotated[str, Meta(max_length=1024)] | None = None
    extra_keys: _Opaque | None = None
    group_idx: _Group | None = None
    kv_cache_spec_kind: _Word | None = None
    kv_cache_spec_sliding_window: _Count | None = None


class StoredMap(Stored, tag="BlockStored"):
    lookahead_token_ids: _Opaque | None = None


class Removed(Struct, tag="BlockRemoved"):
    block_hashes: _Hashes
    medium: _Word | None = None
    group_idx: _Group | Annotated[list[_Group], Meta(max_length=MAX_GROUPS)] | None = None


class Cleared(Struct, tag="AllBlocksCleared"):
    pass


Event = Stored | Removed | Cleared


# Up to vLLM 0.23, an event is an array with its type first.
class _StoredArray(Stored, tag="BlockStored", array_like=True):
    pass


class _RemovedArray(Removed, tag="BlockRemoved", array_like=True):
    pass


class _ClearedArray(Cleared, tag="AllBlocksCleared", array_like=True):
    pass


class _Named(Struct):
    type: _Word


class _NamedArray(_Named, array_like=True):
    pass


class Batch(Struct, array_like=True):
    ts: float
    # Decoded one at a time, so that a bad event costs no other and a long batch can be paused.
    events: _Opaque
    data_parallel_rank: int | None = None


_BATCH = msgspec.msgpack.Decoder(Batch)
_LOOKAHEAD = msgspec.msgpack.Decoder(Annotated[list[_Count], Meta(max_length=64)] | None)
_MAP = msgspec.msgpack.Decoder(_Named), msgspec.msgpack.Decoder(StoredMap | Removed | Cleared)
_ARRAY = (
    msgspec.msgpack.Decoder(_NamedArray),
    msgspec.msgpack.Decoder(_StoredArray | _RemovedArray | _ClearedArray),
)
_MAP_MARKERS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_FAULTS = (msgspec.DecodeError, UnicodeError, RecursionError)


def numbered(frames: list[bytes]) -> tuple[int, bytes]:
    """Sequence and payload. They come last in live messages and in both layouts of replay."""
    if len(frames) not in (3, 4) or len(frames[-2]) != 8 or frames[-2] == END_OF_REPLAY:
        raise Malformed
    return int.from_bytes(frames[-2], "big"), frames[-1]


def ends_replay(frames: list[bytes]) -> bool:
    return frames[-2:-1] == [END_OF_REPLAY]


def replay_request(first: int) -> list[bytes]:
    return [b"", first.to_bytes(8, "big")]


def batch(payload: bytes) -> Batch:
    try:
        return _BATCH.decode(payload)
    except _FAULTS:
        raise Malformed from None


def event(raw: Raw) -> Event | None:
    """None for a type of event that is not known here."""
    named, whole = _MAP if memoryview(raw)[0] in _MAP_MARKERS else _ARRAY
    try:
        if named.decode(raw).type not in ("BlockStored", "BlockRemoved", "AllBlocksCleared"):
            return None
        decoded: Event = whole.decode(raw)
    except _FAULTS:
        raise Malformed from None
    return decoded


def lookahead_length(entry: Raw) -> int:
    try:
        return len(_LOOKAHEAD.decode(entry) or ())
    except _FAULTS:
        raise Malformed from None


def encoded(value: object) -> bytes:
    return msgspec.msgpack.encode(value)


def items(entry: Raw | bytes) -> bytes:
    """A short array's items, still encoded. Empty for nil and for an empty array."""
    return bytes(entry)[1:]
