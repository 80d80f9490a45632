"""Tokenizes a long text a window at a time, since merging takes tens of bytes of memory for each byte."""

from collections.abc import Callable, Iterator

from ds4ctl.prompt.source import character_start
from ds4ctl.units import KIB

WINDOW_BYTES = 256 * KIB
# The tokens near a window's end may change once the text goes on, so the next window reads them again.
_OVERLAP_BYTES = 2 * KIB
_MOST_TRIES = 64


def encode_in_batches(
    text: bytes, encode: Callable[[bytes], list[int]], size_of: Callable[[int], int]
) -> Iterator[list[int]]:
    """The tokens that `encode` gives for the whole text. `size_of` is the number of bytes in a token."""
    start = 0
    while len(text) - start > WINDOW_BYTES:
        window = text[start : character_start(text, start + WINDOW_BYTES, -1)]
        tokens = encode(window)
        count, size = _restart_point(window, tokens, encode, size_of)
        yield tokens[:count]
        start += size
    yield encode(text[start:])


def _restart_point(
    window: bytes, tokens: list[int], encode: Callable[[bytes], list[int]], size_of: Callable[[int], int]
) -> tuple[int, int]:
    """The tokens and bytes before a point from which the rest is tokenized as it was with what precedes it.

    Not every token's start is such a point: one inside a group of digits, for example, would regroup them.
    """
    count, size, tries = len(tokens), len(window), 0
    while count > 1 and tries < _MOST_TRIES:
        count -= 1
        size -= size_of(tokens[count])
        if len(window) - size >= _OVERLAP_BYTES and character_start(window, size, 1) == size:
            if encode(window[size:]) == tokens[count:]:
                break
            tries += 1
    return count, size
