"""What the indexer knows at one moment, copied so that another thread can read it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ds4ctl.api.cache import CacheSummary
from ds4ctl.api.events import Event
from ds4ctl.api.status import Request, Totals
from ds4ctl.cache.ledger.event_builder import ServerBanner


@dataclass(frozen=True)
class IndexSnapshot:
    view: dict[str, Any]  # BRIDGE
    events: list[Event]
    """The events that were added since the last snapshot was published."""
    problem: str | None
    request_seen_at: float
    """Monotonic time of the last log line about a request."""
    log: Path | None = None
    """The log that is being read."""
    verdict: str | None = None
    """Why the server that writes this log can no longer generate."""
    longest_gap: float = 0
    """The longest recent silence, in seconds, within a request that went on afterwards."""
    banner: ServerBanner = field(default_factory=ServerBanner)

    @property
    def cache(self) -> CacheSummary:  # BRIDGE
        return msgspec.convert(self.view["cache"], CacheSummary)

    @property
    def totals(self) -> Totals:  # BRIDGE
        return msgspec.convert(self.view["totals"], Totals)

    @property
    def requests(self) -> list[Request]:  # BRIDGE
        return msgspec.convert(self.view["requests"], list[Request])
