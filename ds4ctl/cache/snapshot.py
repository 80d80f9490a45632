"""What the indexer knows at one moment, copied so that another thread can read it."""

from dataclasses import dataclass, field
from pathlib import Path

from ds4ctl.api.cache import CacheSummary
from ds4ctl.api.events import Event
from ds4ctl.api.findings import Finding
from ds4ctl.api.status import RunningRequest, Totals
from ds4ctl.api.usage import UsageRow
from ds4ctl.cache.event_builder import ServerBanner
from ds4ctl.cache.target import CacheTarget


@dataclass(frozen=True)
class IndexSnapshot:
    cache: CacheSummary
    totals: Totals
    requests: list[RunningRequest]
    """The requests that the server works on."""
    events: list[Event]
    """The events that were added since the last snapshot was published."""
    problem: str | None
    request_seen_at: float
    """Monotonic time of the last log line about a request."""
    log: Path | None
    """The log that is being read."""
    verdict: str | None
    """Why the server that writes this log can no longer generate."""
    longest_gap: float
    """The longest recent silence, in seconds, within a request that went on afterwards."""
    banner: ServerBanner
    context_tokens: int | None = None
    target: CacheTarget = field(default_factory=CacheTarget)
    work: UsageRow = field(default_factory=UsageRow)
    """Since the indexer started."""
    findings: list[Finding] = field(default_factory=list)
    revised: list[Event] = field(default_factory=list)
    """The events of earlier snapshots that have changed since."""
