"""What the readings and the log's events amount to: the text of each warning, or None."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ds4ctl.cache.ledger.event_builder import ServerBanner
from ds4ctl.cache.ledger.events import Event
from ds4ctl.host.growth import GrowthWatch
from ds4ctl.units import GIB, KIB, format_duration, format_size

# One store fails when the directory has been wiped, which the node repairs by itself.
_FAILED_STORES = 2
# A generous estimate. The log does not say which slot a request fills, so further slots get this much.
_CONTEXT_BYTES_PER_TOKEN = 32 * KIB


def disk_shortage(free: int, cache: Mapping[str, Any], standing: bool) -> str | None:
    """A standing warning ends only with room to spare, so that a level near the line is one alert."""
    budget = cache["budget_bytes"]
    if not budget:
        return None
    needed = max(budget - cache["bytes"], 0)
    if free > needed + (min(budget // 20, GIB) if standing else 0):
        return None
    return (
        f"The disk is short of the cache's budget: {format_size(free)} is free, and {cache['dir']} may grow "
        f"by {format_size(needed)}. Free some space, or lower cache.budget."
    )


@dataclass
class ServerWarnings:
    """What is known of one server process."""

    pid: int | None = None
    run: ServerBanner = field(default_factory=ServerBanner)
    deepest: int = 0
    failed_stores: int = 0
    store_error: str = ""
    memory: GrowthWatch = field(default_factory=GrowthWatch)

    def see(self, event: Event) -> None:
        if event.kind == "store":
            self.failed_stores = 0
        elif event.kind == "store-failed":
            self.failed_stores, self.store_error = self.failed_stores + 1, event.detail["message"]
        elif event.kind == "request":
            self.deepest = max(self.deepest, (event.tokens or 0) + (event.detail["output_tokens"] or 0))

    def measure(self, time: float, size: int, requests: list[Mapping[str, Any]]) -> None:
        parts = ("cached_tokens", "prefilled_tokens", "output_tokens")
        self.deepest = max(
            [self.deepest, *(sum(request[part] or 0 for part in parts) for request in requests)]
        )
        self.memory.add(time, size, self.deepest)

    def memory_growth(self) -> str | None:
        growth = self.memory.growth((self.run.slots - 1) * (self.run.ctx or 0) * _CONTEXT_BYTES_PER_TOKEN)
        if growth is None:
            return None
        return (
            f"The server's memory has grown steadily, by {format_size(growth.bytes)} in "
            f"{format_duration(growth.seconds)}, and longer contexts do not explain it. "
            "`ds4ctl restart` frees it."
        )

    def missing_cache(self, unwritable: str | None) -> str | None:
        if self.run.url and not self.run.cache_dir:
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
