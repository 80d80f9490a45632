"""What the readings and the log's events amount to: the text of each warning, or None."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from ds4ctl.api import events as ev
from ds4ctl.api.cache import CacheSummary
from ds4ctl.api.status import RunningRequest
from ds4ctl.cache.event_builder import ServerBanner
from ds4ctl.host.growth import GrowthWatch
from ds4ctl.units import GIB, KIB, format_duration, format_size

# One store fails when the directory has been wiped, which the node repairs by itself.
_FAILED_STORES = 2
# The log does not say which slot a request fills, so each further slot is allowed this generous estimate.
_CONTEXT_BYTES_PER_TOKEN = 32 * KIB


def disk_shortage(free: int, cache: CacheSummary, standing: bool) -> str | None:
    """A standing warning ends only with room to spare, so that a level near the line is one alert."""
    budget = cache.budget_bytes
    if not budget:
        return None
    needed = max(budget - (cache.bytes or 0), 0)
    if free > needed + (min(budget // 20, GIB) if standing else 0):
        return None
    warning = (
        f"The disk is short of the cache's budget: {format_size(free)} is free, and {cache.dir} may grow "
        f"by {format_size(needed)}. Free some space, or lower cache.budget."
    )
    if sys.platform == "darwin":
        warning += " Finder shows more, since it counts purgeable space such as Time Machine's snapshots."
    return warning


@dataclass
class ServerWarnings:
    """What is known of one server process."""

    pid: int | None = None
    deepest: int = 0
    """The longest context so far, in tokens."""
    failed_stores: int = 0
    store_error: str = ""
    memory: GrowthWatch = field(default_factory=GrowthWatch)

    def on_event(self, event: ev.Event) -> None:
        match event:
            case ev.StoreEvent():
                self.failed_stores = 0
            case ev.StoreFailedEvent():
                self.failed_stores, self.store_error = self.failed_stores + 1, event.message
            case ev.RequestEvent():
                self.deepest = max(self.deepest, (event.tokens or 0) + (event.output_tokens or 0))

    def measure(self, time: float, size: int, requests: Iterable[RunningRequest]) -> None:
        for request in requests:
            depth = request.cached_tokens + request.prefilled_tokens + (request.output_tokens or 0)
            self.deepest = max(self.deepest, depth)
        self.memory.add(time, size, self.deepest)

    def memory_growth(self, banner: ServerBanner) -> str | None:
        growth = self.memory.growth((banner.slots - 1) * (banner.ctx or 0) * _CONTEXT_BYTES_PER_TOKEN)
        if growth is None:
            return None
        return (
            f"The server's memory has grown steadily, by {format_size(growth.bytes)} in "
            f"{format_duration(growth.seconds)}, and longer contexts do not explain it. "
            "`ds4ctl restart` frees it."
        )

    def missing_cache(self, banner: ServerBanner, unwritable: str | None) -> str | None:
        if banner.url and not banner.cache_dir:
            cause = unwritable or "it opened none when it started"
            step = "See `ds4ctl logs`, mend the cache directory, then `ds4ctl restart`."
        elif unwritable:
            cause, step = unwritable, "Mend that, or set cache.dir."
        elif self.failed_stores >= _FAILED_STORES:
            cause = f"its last {self.failed_stores} stores failed ({self.store_error})"
            step = "Check the free space there and in /tmp."
        else:
            return None
        return f"The server is running without its disk cache: {cause}. {step}"
