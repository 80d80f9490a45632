"""A count from a sample of fixed size, so that it takes as long for a gigabyte as for a page."""

import random
from typing import TYPE_CHECKING

from ds4ctl.prompt.source import Text, character_start

if TYPE_CHECKING:
    from ds4ctl.prompt.tokenizer import Tokenizer

_WINDOWS = 128
_WINDOW_BYTES = 512
SAMPLE_BYTES = _WINDOWS * _WINDOW_BYTES
# A window's edges break words, which adds about this many tokens.
_EDGE_TOKENS = 0.8


def estimate(text: Text, tokenizer: "Tokenizer") -> int:
    """One window from each of 128 equal stretches, since a text's middle may be unlike its ends."""
    if len(text) <= SAMPLE_BYTES:
        return len(tokenizer.encode(text[:]))
    # Even spacing could fall in step with a text that repeats. The seed makes the figure repeatable.
    chance, stride = random.Random(0), len(text) / _WINDOWS
    tokens = sampled = 0.0
    for number in range(_WINDOWS):
        start = int(number * stride + chance.random() * (stride - _WINDOW_BYTES))
        window = text[character_start(text, start, 1) : character_start(text, start + _WINDOW_BYTES, -1)]
        tokens += len(tokenizer.encode(window)) - _EDGE_TOKENS
        sampled += len(window)
    return round(tokens * len(text) / sampled) if sampled else 0
