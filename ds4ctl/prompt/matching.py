"""Which checkpoint a rendered prompt would load. It needs only names and lengths, and opens no file."""

import hashlib
from collections.abc import Iterable
from typing import Annotated, NamedTuple

from msgspec import Meta

from ds4ctl.api.cache import CacheEntry
from ds4ctl.ds4.families.deepseek_v4 import FAMILY as V4
from ds4ctl.ds4.flags import DEFAULT_MIN_TOKENS

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Checkpoint(NamedTuple):
    name: str
    text_bytes: Count
    tokens: Count
    ctx_size: int = 0
    model_id: int = 0
    in_format: bool = True
    """Whether the server's build reads its payload format."""

    @classmethod
    def from_listing(cls, file: CacheEntry) -> "Checkpoint":
        """The file must be valid. A valid file has every field of the header."""
        text_bytes, tokens = file.text_bytes or 0, file.tokens or 0
        return cls(file.name, text_bytes, tokens, file.ctx_size or 0, file.model_id or 0, file.counted)


class Rules(NamedTuple):
    """What a server asks of a checkpoint. An unknown `ctx` excludes nothing."""

    ctx: int | None = None
    min_tokens: int = DEFAULT_MIN_TOKENS
    model_ids: tuple[int, ...] = V4.model_ids

    def unusable_reason(self, checkpoint: Checkpoint) -> str | None:
        if not checkpoint.in_format:
            return "it is in another build's format"
        if checkpoint.model_id not in self.model_ids:
            return "it is for another model"
        if self.ctx is not None and checkpoint.ctx_size > self.ctx:
            return f"it was stored with a larger context ({checkpoint.ctx_size:,})"
        if checkpoint.tokens < self.min_tokens:
            return f"it has fewer than {self.min_tokens:,} tokens"
        return None


def prefixes(text: bytes, checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints that the text starts with, shortest first. Each byte is hashed once."""
    view, digest, hashed, name = memoryview(text), hashlib.sha1(usedforsecurity=False), 0, ""
    found = []
    for checkpoint in sorted(checkpoints, key=lambda checkpoint: checkpoint.text_bytes):
        if checkpoint.text_bytes > len(text):
            break
        if checkpoint.text_bytes > hashed:
            digest.update(view[hashed : checkpoint.text_bytes])
            hashed, name = checkpoint.text_bytes, digest.hexdigest()
        if checkpoint.name[:40].lower() == name:
            found.append(checkpoint)
    return found


def best_hit(text: bytes, checkpoints: Iterable[Checkpoint], rules: Rules) -> Checkpoint | None:
    return next(
        (hit for hit in reversed(prefixes(text, checkpoints)) if not rules.unusable_reason(hit)), None
    )
