"""Exact counts by message and tool, remembered so that a conversation is tokenized only where it is new."""

import hashlib
import string
import sys
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ds4ctl.prompt.render import Part
from ds4ctl.prompt.tokenizer import Tokenizer
from ds4ctl.units import MIB

DEFAULT_CACHE_BYTES = 4 * MIB
# What an OrderedDict spends on an entry when its tables are at their emptiest, and what an int takes.
_SLOT_BYTES = 200
_INT_BYTES = 32
_V4_MERGES = 127_741
# The server's time to merge one piece grows with the square of its length.
LONG_RUN_BYTES = 10_000
_RUN_KINDS = dict.fromkeys([*string.ascii_letters.encode(), *range(128, 256)], b"a")
_RUN_KINDS |= dict.fromkeys(string.whitespace.encode(), b" ") | dict.fromkeys(
    string.punctuation.encode(), b"-"
)
_KIND_OF_BYTE = b"".join(_RUN_KINDS.get(byte, b"0") for byte in range(256))


class TokenCounter:
    """It keeps digests and numbers, never text. Not safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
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


class _Guess(NamedTuple):
    tokens: int
    margin: int
    most_bytes: int


# Measured with the V4 vocabulary on builds from May to August 2026, with room for rewording.
_GUESSES = {"preamble": _Guess(259, 20, 1300), "closing": _Guess(29, 5, 200), "effort": _Guess(79, 10, 600)}


class TokenBreakdown(NamedTuple):
    counts: list[int]
    """The tokens of each part."""
    margin: int
    """By how many tokens the sum can be off. 0 if all of the template's text was known."""

    @property
    def tokens(self) -> int:
        return sum(self.counts)


def count_by_part(parts: list[Part], counter: TokenCounter) -> TokenBreakdown:
    counts = counter.count_parts([part.text or b"" for part in parts])
    guessed = guess_unknown(parts, counter.tokenizer.merges)
    return TokenBreakdown([sum(pair) for pair in zip(counts, guessed.counts, strict=True)], guessed.margin)


def guess_unknown(parts: list[Part], merges: int) -> TokenBreakdown:
    """The likely tokens of those pieces of the template that are unknown."""
    guesses = [_GUESSES[part.name] if part.text is None else _Guess(0, 0, 0) for part in parts]
    margins = (guess.margin if merges == _V4_MERGES else guess.most_bytes for guess in guesses)
    return TokenBreakdown([guess.tokens for guess in guesses], sum(margins))


def hazards(text: bytes) -> list[str]:
    """What the server does with this text that its author would not expect."""
    found = []
    if (nul := text.find(b"\0")) >= 0:
        found.append(f"Byte {nul:,} is a NUL, at which ds4 stops reading. The count is of the whole text.")
    kinds = text.translate(_KIND_OF_BYTE)
    if starts := [at for kind in (b"a", b" ", b"-") if (at := kinds.find(kind * LONG_RUN_BYTES)) >= 0]:
        found.append(
            f"An unbroken run of {LONG_RUN_BYTES:,} bytes or more starts at byte {min(starts):,}. "
            "The server is slow to tokenize such runs."
        )
    return found
