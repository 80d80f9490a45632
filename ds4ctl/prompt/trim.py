"""Shortens a text to a number of tokens by leaving out its middle."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ds4ctl.prompt.source import Text, character_start

if TYPE_CHECKING:
    from ds4ctl.prompt.tokenizer import Tokenizer

_USUAL_TOKEN_BYTES = 6


class Trimmed(NamedTuple):
    text: bytes
    tokens: int | None
    """None if there was no need to count."""
    omitted_bytes: int


def trim(text: Text, limit: int, load: Callable[[], "Tokenizer"]) -> Trimmed:
    """Head and tail share the limit equally. A text that fits is returned unchanged."""
    # Every token covers at least a byte. Characters are no such bound: one can be several tokens.
    if len(text) <= limit:
        return Trimmed(text[:], None, 0)
    tokenizer = load()
    if len(text) <= limit * tokenizer.longest_token:
        everything = text[:]
        if (tokens := len(tokenizer.encode(everything))) <= limit:
            return Trimmed(everything, tokens, 0)
    notice_tokens = len(tokenizer.encode(_notice(len(text))))
    has_notice = limit >= 2 * notice_tokens
    room = limit - notice_tokens * has_notice
    first, last = _edge(text, room, tokenizer, 1), _edge(text, room, tokenizer, -1)
    while True:
        head_end = character_start(text, sum(first[: room - room // 2]), -1)
        tail_start = max(character_start(text, len(text) - sum(last[: room // 2]), 1), head_end)
        omitted = tail_start - head_end
        kept = text[:head_end] + (_notice(omitted) if has_notice and room else b"") + text[tail_start:]
        # Tokens can merge or part at the seams, so only counting the result proves that it fits.
        if (tokens := len(tokenizer.encode(kept))) <= limit:
            return Trimmed(kept, tokens, omitted)
        room = max(room - (tokens - limit), 0)


def _edge(text: Text, tokens: int, tokenizer: "Tokenizer", direction: int) -> list[int]:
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
