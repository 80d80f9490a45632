"""An estimate of a text's tokens, and its head and tail. Each reads only parts, so any size will do."""

import random
from collections.abc import Callable
from typing import NamedTuple

from ds4ctl.prompt.source import Text, character_start
from ds4ctl.prompt.tokenizer import Tokenizer

_WINDOWS = 128
_WINDOW_BYTES = 512
SAMPLE_BYTES = _WINDOWS * _WINDOW_BYTES
# A window's edges break words, which adds about this many tokens.
_EDGE_TOKENS = 0.8
_USUAL_TOKEN_BYTES = 6


def estimate(text: Text, tokenizer: Tokenizer) -> int:
    """One window from each of 128 equal stretches, since a text's middle may be unlike its ends."""
    if len(text) <= SAMPLE_BYTES:
        return tokenizer.count(text[:])
    # Even spacing could fall in step with a text that repeats. The seed makes the figure repeatable.
    chance, stride = random.Random(0), len(text) / _WINDOWS
    tokens = sampled = 0.0
    for number in range(_WINDOWS):
        start = int(number * stride + chance.random() * (stride - _WINDOW_BYTES))
        window = text[character_start(text, start, 1) : character_start(text, start + _WINDOW_BYTES, -1)]
        tokens += tokenizer.count(window) - _EDGE_TOKENS
        sampled += len(window)
    return round(tokens * len(text) / sampled) if sampled else 0


class Trimmed(NamedTuple):
    text: bytes
    tokens: int | None
    """None if there was no need to count."""
    omitted_bytes: int


def trim(text: Text, limit: int, load: Callable[[], Tokenizer]) -> Trimmed:
    """Head and tail share the limit equally. A text that fits is returned unchanged."""
    # Every token covers at least a byte. Characters are no such bound: one can be several tokens.
    if len(text) <= limit:
        return Trimmed(text[:], None, 0)
    tokenizer = load()
    if len(text) <= limit * tokenizer.longest_token:
        everything = text[:]
        if (tokens := tokenizer.count(everything)) <= limit:
            return Trimmed(everything, tokens, 0)
    notice_tokens = tokenizer.count(_notice(len(text)))
    has_notice = limit >= 2 * notice_tokens
    room = limit - notice_tokens * has_notice
    first, last = _edge(text, room, tokenizer, 1), _edge(text, room, tokenizer, -1)
    while True:
        head_end = character_start(text, sum(first[: room - room // 2]), -1)
        tail_start = max(character_start(text, len(text) - sum(last[: room // 2]), 1), head_end)
        omitted = tail_start - head_end
        kept = text[:head_end] + (_notice(omitted) if has_notice and room else b"") + text[tail_start:]
        # Tokens can merge or part at the seams, so only counting the result proves that it fits.
        if (tokens := tokenizer.count(kept)) <= limit:
            return Trimmed(kept, tokens, omitted)
        room = max(room - (tokens - limit), 0)


def _edge(text: Text, tokens: int, tokenizer: Tokenizer, direction: int) -> list[int]:
    """The sizes of at least that many tokens, from the start (1) or from the end (-1)."""
    span = (tokens + 1) * _USUAL_TOKEN_BYTES
    while True:
        if direction > 0:
            sizes = tokenizer.sizes(text[: character_start(text, span, -1)])
        else:
            sizes = tokenizer.sizes(text[character_start(text, max(len(text) - span, 0), 1) :])
        if len(sizes) > tokens or span >= len(text):
            return sizes[::direction]
        span *= 2


def _notice(omitted: int) -> bytes:
    return f"\n[... {omitted} bytes left out ...]\n".encode()
