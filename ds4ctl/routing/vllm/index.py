"""The blocks that one engine holds, by tier and attention group. It keeps digests, never tokens.

A removal that names groups takes only those. If the block keeps another group on that tier, that counts as a
partial eviction, even if the other group goes next. A removal that names no group takes the block from its
tier, or from every tier if it names none. A store whose parent is unknown is counted and skipped.

`cache_salt`, a LoRA adapter and lookahead tokens are part of a block's identity. An adapter counts as the
base model until the node stores a block for it.
"""

import asyncio
import os
import time
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import blake2b

from ds4ctl.routing.vllm import wire
from ds4ctl.routing.vllm.rules import Group, Held
from ds4ctl.routing.vllm.wire import Hash
from ds4ctl.text import one_line

MAX_BLOCKS = 250_000
MAX_TIERS = 8
MAX_ADAPTERS = 1024

_NOTHING: Held = frozenset()
# This is secret, so that a key cannot be checked against a guessed prompt outside this process.
_ROOT = os.urandom(16)
SLICE_SECONDS = 0.002


@dataclass(slots=True)
class _Block:
    # None until a store shows which tokens the block ends.
    key: bytes | None
    held: Held = _NOTHING


def _key(previous: bytes, tokens: Sequence[int], adapter: bytes, extra: bytes, lookahead: bytes) -> bytes:
    sizes = array("I", (len(adapter), len(extra), len(lookahead)))
    parts = (previous, sizes.tobytes(), adapter, extra, lookahead, array("I", tokens).tobytes())
    return blake2b(b"".join(parts), digest_size=16).digest()


@lru_cache(maxsize=1024)
def _shared(held: Held) -> Held:
    """Most blocks are held alike, and a set for each would double the index's size."""
    return held


def _tier(medium: str | None) -> str:
    return one_line(medium or "gpu").lower()


class BlockIndex:
    def __init__(self, max_blocks: int = MAX_BLOCKS) -> None:
        self._max_blocks = max_blocks
        # Least recently stored or matched first.
        self._blocks: OrderedDict[Hash, _Block] = OrderedDict()
        self._by_key: dict[bytes, Hash] = {}
        # Keys outlive their blocks: a second copy may still get children, and offloading reports late.
        self._departed: OrderedDict[Hash, bytes] = OrderedDict()
        self._tally: Counter[Held] = Counter()
        self._tiers: set[str] = set()
        self._adapters: set[str] = set()
        self._lookahead = 0
        self.groups: dict[int, Group] = {}
        # Whether the engine may hold blocks that are not here, or the reverse.
        self.partial = False
        self.partial_evictions = 0
        self.unknown_parents = 0
        self.forgotten = 0

    def mark_partial(self) -> None:
        self.partial = True

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def block_size(self) -> int | None:
        """The size by which tokens are cut. Groups of other sizes are placed by hash."""
        sizes = [(not group.is_full, group.block_size) for group in self.groups.values() if group.block_size]
        return min(sizes)[1] if sizes else None

    def group_blocks(self, number: int) -> int:
        return sum(count for held, count in self._tally.items() if any(pair[0] == number for pair in held))

    def tier_blocks(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for held, count in self._tally.items():
            counts.update({tier: count for _, tier in held})
        return counts

    def drop(self, *, partial: bool) -> None:
        for table in (self._blocks, self._by_key, self._departed, self._tally):
            table.clear()
        self.partial = partial

    def restart(self) -> None:
        """The new engine may serve another model."""
        self.drop(partial=False)
        for learned in (self.groups, self._tiers, self._adapters):
            learned.clear()
        self._lookahead = 0

    def applying(self, event: wire.Event) -> Iterator[None]:
        """Apply an event, yielding at each block so that the caller can pause."""
        if isinstance(event, wire.Stored):
            yield from self._storing(event)
        elif isinstance(event, wire.Removed):
            yield from self._removing(event)
        else:
            self.drop(partial=False)

    def matching(self, tokens: Sequence[int], model: str | None, salt: str | None) -> Iterator[Held]:
        """What is held of each block of a prompt, up to where nothing later could count."""
        if not (size := self.block_size):
            return
        adapter = wire.encoded(model) if model in self._adapters else b""
        needs_prefix = any(group.is_full for group in self.groups.values())
        key, extra = _ROOT, wire.encoded(salt) if salt else b""
        for end in range(size, len(tokens) + 1, size):
            previous, own = key, tokens[end - size : end]
            key = _key(previous, own, adapter, extra, b"")
            if self._lookahead and key not in self._by_key:
                ahead = wire.items(wire.encoded(tokens[end : end + self._lookahead]))
                key = _key(previous, own, adapter, extra, ahead)
            extra = b""
            if (name := self._by_key.get(key)) is not None:
                self._blocks.move_to_end(name)
                yield self._blocks[name].held
            elif needs_prefix:
                return
            else:
                yield _NOTHING

    def _storing(self, event: wire.Stored) -> Iterator[None]:
        number, tier, size = event.group_idx or 0, _tier(event.medium), event.block_size
        lookaheads = event.lookahead_token_ids if isinstance(event, wire.StoredMap) else None
        if lookaheads:
            self._lookahead = max(self._lookahead, wire.lookahead_length(lookaheads[0]))
        self._learn(event, number, tier)
        count = len(event.block_hashes)
        # A window group may list fewer hashes than its tokens cover, and an offload tier no tokens.
        lines_up = (
            size == self.block_size
            and count * size == len(event.token_ids)
            and all(len(entries) == count for entries in (event.extra_keys, lookaheads) if entries)
        )
        key = self._key_of(event.parent_block_hash) if lines_up else None
        lora = event.lora_name or event.lora_id
        adapter = wire.encoded(lora) if lora else b""
        for position, name in enumerate(event.block_hashes):
            yield
            if key is not None:
                # The engine repeats the adapter's name among the extra keys.
                extra = wire.items(event.extra_keys[position]) if event.extra_keys else b""
                ahead = wire.items(lookaheads[position]) if lookaheads else b""
                tokens = event.token_ids[position * size : (position + 1) * size]
                key = _key(key, tokens, adapter, extra.removeprefix(adapter), ahead)
            elif lines_up and name not in self._blocks and name not in self._departed:
                self.unknown_parents += 1
                continue
            self._hold(name, key, (number, tier))

    def _learn(self, event: wire.Stored, number: int, tier: str) -> None:
        if tier not in self._tiers and len(self._tiers) >= MAX_TIERS:
            raise wire.Malformed
        self._tiers.add(tier)
        if event.lora_name and len(self._adapters) < MAX_ADAPTERS:
            self._adapters.add(event.lora_name)
        group = self.groups.get(number, Group(number))
        if kind := event.kv_cache_spec_kind:
            group = replace(group, kind=one_line(kind))
        if event.kv_cache_spec_sliding_window:
            group = replace(group, window=event.kv_cache_spec_sliding_window)
        # The GPU also reports parts of blocks, and other tiers may bundle several blocks.
        if event.token_ids and (tier == "gpu" or not group.block_size):
            group = replace(group, block_size=max(group.block_size or 0, event.block_size) or None)
        self.groups[number] = group

    def _key_of(self, parent: Hash | None) -> bytes | None:
        if parent is None:
            return _ROOT
        return self._blocks[parent].key if parent in self._blocks else self._departed.get(parent)

    def _hold(self, name: Hash, key: bytes | None, pair: tuple[int, str]) -> None:
        """A block with no key yet is kept too: the full group's store may come after a window's."""
        if (block := self._blocks.get(name)) is None:
            block = self._blocks[name] = _Block(self._departed.pop(name, None))
        self._blocks.move_to_end(name)
        if key is not None:
            self._unlist(name, block)
            block.key = key
        if block.key is not None:
            self._by_key[block.key] = name
        self._set(name, block, block.held | {pair})
        if len(self._blocks) > self._max_blocks:
            self._set(*next(iter(self._blocks.items())), _NOTHING)
            self.forgotten += 1
            self.partial = True

    def _removing(self, event: wire.Removed) -> Iterator[None]:
        named = [event.group_idx] if isinstance(event.group_idx, int) else event.group_idx or []
        only_tier = _tier(event.medium) if event.medium else None
        for name in event.block_hashes:
            yield
            if (block := self._blocks.get(name)) is None:
                continue
            here = {pair for pair in block.held if only_tier in (None, pair[1])}
            leaving = {pair for pair in here if not named or pair[0] in named}
            self.partial_evictions += bool(leaving and leaving != here)
            self._set(name, block, block.held - leaving)

    def _set(self, name: Hash, block: _Block, held: Held) -> None:
        if block.held:
            self._tally[block.held] -= 1
            if not self._tally[block.held]:
                del self._tally[block.held]
        if held:
            block.held = _shared(held)
            self._tally[held] += 1
            return
        del self._blocks[name]
        self._unlist(name, block)
        if block.key is not None:
            self._departed[name] = block.key
            if len(self._departed) > self._max_blocks // 4:
                self._departed.popitem(last=False)

    def _unlist(self, name: Hash, block: _Block) -> None:
        if block.key is not None and self._by_key.get(block.key) == name:
            del self._by_key[block.key]


class Yielder:
    """Cuts long work on the event loop into slices."""

    def __init__(self) -> None:
        self._until = time.monotonic() + SLICE_SECONDS

    async def yield_if_due(self) -> None:
        """Let other tasks run if this one has run for a whole slice."""
        if time.monotonic() >= self._until:
            await asyncio.sleep(0)
            self._until = time.monotonic() + SLICE_SECONDS
