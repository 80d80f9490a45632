"""A cache directory, and what is known of the server that uses it."""

from dataclasses import dataclass, field
from pathlib import Path

from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.ds4.kv import Header
from ds4ctl.ds4.source_features import Traits


@dataclass(frozen=True)
class CacheTarget:
    directory: Path | None = None
    budget: int | None = None
    """If None, the log's banner gives it."""
    traits: Traits = field(default_factory=Traits)
    build: str | None = None
    model: str | None = None
    ctx: int | None = None
    min_tokens: int = 0
    governed: bool = False
    """Whether the governor chooses the victims."""
    running: bool = False
    """Whether the server that ds4ctl started is running. If not, another server may use the directory."""
    overdraft: int = 0
    guard_seconds: float = Limits.guard_seconds

    @property
    def policy(self) -> str:
        return "lineage" if self.governed else "server"

    @property
    def limits(self) -> Limits:
        return Limits(self.budget or 0, self.overdraft, self.guard_seconds, self.min_tokens)

    def can_load(self, header: Header) -> bool:
        return header.tokens >= self.min_tokens and header.ctx_size <= (self.ctx or header.ctx_size)
