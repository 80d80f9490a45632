"""Exact counts, remembered by segment so that a growing conversation is tokenized only where it is new."""

import hashlib
import sys
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from ds4ctl.units import MIB

if TYPE_CHECKING:
    from ds4ctl.prompt.tokenizer import Tokenizer

DEFAULT_CACHE_BYTES = 4 * MIB
# What an OrderedDict spends on an entry when its tables are at their emptiest, and what an int takes.
_SLOT_BYTES = 200
_INT_BYTES = 32


class TokenCounter:
    """It keeps digests and numbers, never text. Not safe to share between threads."""

    def __init__(self, tokenizer: "Tokenizer", cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.tokenizer = tokenizer
        self.held_bytes = 0
        self.tokenized_bytes = 0
        self._limit = cache_bytes
        self._counts: OrderedDict[bytes, tuple[int, ...]] = OrderedDict()

    def count(self, text: bytes) -> int:
        return self.count_parts([text])[0]

    def count_parts(self, parts: Sequence[bytes]) -> list[int]:
        """The tokens of the joined text, each given to the part in which it starts."""
        counts, ends = [0] * len(parts), list(accumulate(map(len, parts)))
        part = start = 0
        for segment, is_marker in self.tokenizer.segments(b"".join(parts)):
            end = start + len(segment)
            while ends[part] <= start:
                part += 1
            if is_marker:
                counts[part] += 1
            else:
                cuts = [cut - start for cut in ends[part : bisect_left(ends, end, part)]]
                for at, count in enumerate(self._segment(segment, cuts), part):
                    counts[at] += count
            start = end
        return counts

    def _segment(self, segment: bytes, cuts: list[int]) -> tuple[int, ...]:
        digest = hashlib.sha256(repr(cuts).encode())
        digest.update(segment)
        if counts := self._counts.get(key := digest.digest()):
            self._counts.move_to_end(key)
            return counts
        self.tokenized_bytes += len(segment)
        if cuts:
            starts = array("I", accumulate(self.tokenizer.sizes(segment), initial=0))
            before = [bisect_left(starts, cut) for cut in (0, *cuts, len(segment))]
            counts = tuple(later - earlier for earlier, later in pairwise(before))
        else:
            counts = (self.tokenizer.count(segment),)
        self._counts[key] = counts
        self.held_bytes += _weight(key, counts)
        while self.held_bytes > self._limit:
            self.held_bytes -= _weight(*self._counts.popitem(last=False))
        return counts


def _weight(key: bytes, counts: tuple[int, ...]) -> int:
    return _SLOT_BYTES + sys.getsizeof(key) + sys.getsizeof(counts) + _INT_BYTES * len(counts)
