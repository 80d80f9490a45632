"""A prompt's tokens by message and tool, and the texts on which the server's tokenizer stumbles."""

import string
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ds4ctl.prompt.render import Part
from ds4ctl.prompt.tokenizer import Tokenizer

_V4_MERGES = 127_741
# The server's time to merge one piece grows with the square of its length.
LONG_RUN_BYTES = 10_000
_RUN_KINDS = dict.fromkeys([*string.ascii_letters.encode(), *range(128, 256)], b"a")
_RUN_KINDS |= dict.fromkeys(string.whitespace.encode(), b" ") | dict.fromkeys(
    string.punctuation.encode(), b"-"
)
_KIND_OF_BYTE = b"".join(_RUN_KINDS.get(byte, b"0") for byte in range(256))


def count_parts(parts: Sequence[bytes], tokenizer: Tokenizer) -> list[int]:
    """The tokens of the joined text, each given to the part in which it starts."""
    starts = array("I", accumulate(tokenizer.sizes(b"".join(parts)), initial=0))
    before = [bisect_left(starts, cut) for cut in accumulate(map(len, parts), initial=0)]
    return [later - earlier for earlier, later in pairwise(before)]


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


def count_by_part(parts: list[Part], tokenizer: Tokenizer) -> TokenBreakdown:
    counts = count_parts([part.text or b"" for part in parts], tokenizer)
    guessed = guess_unknown(parts, tokenizer.merges)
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
