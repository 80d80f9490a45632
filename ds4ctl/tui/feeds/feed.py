"""What the dashboard shows comes from a feed, so that no view knows where it came from."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from ds4ctl.api.cache import CacheListing
from ds4ctl.api.events import Event
from ds4ctl.api.host import HostReading
from ds4ctl.api.status import Status
from ds4ctl.home import Home
from ds4ctl.ledger.reader import LedgerReader

KEPT_EVENTS = 500

T = TypeVar("T")


@dataclass(frozen=True)
class Report:
    status: Status
    events: list[Event]
    """Oldest first. One that has been reported before has changed since."""
    is_first: bool = False
    """If set, the events are the recent history and replace those seen so far."""


@dataclass(frozen=True)
class Outage:
    message: str
    hint: str


class Feed(Protocol):
    @property
    def title(self) -> str: ...

    @property
    def home(self) -> Home | None:
        """None for a server that someone else runs."""

    def follow(self) -> AsyncGenerator[Report | Outage]:
        """Yields whenever something changes, and goes on after an outage."""

    async def read(self, query: Callable[[LedgerReader], T]) -> T:
        """Runs a query on the ledger, off the event loop. Raises `Failed` if there is none."""

    async def cache(self) -> CacheListing:
        """Every file of the cache directory. Raises `Failed`."""

    async def readings(self) -> list[HostReading]:
        """The recent readings of the machine, oldest first."""

    def logs(self) -> list[Path]:
        """The server's logs, oldest first."""
