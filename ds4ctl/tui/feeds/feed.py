"""What the dashboard shows comes from a feed, so that no view knows where it came from."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ds4ctl.cache.ledger.reader import LedgerReader, open_ledger
from ds4ctl.control.client import connect
from ds4ctl.errors import Failed, NotRunning, from_exit_code
from ds4ctl.home import Home
from ds4ctl.server.logs import run_logs

KEPT_EVENTS = 500
_RETRY_SECONDS = 0.5
_FIRST_ANSWER_SECONDS = 10
_LONGEST_LINE = 2**24

T = TypeVar("T")
Json = dict[str, Any]


@dataclass(frozen=True)
class Report:
    status: Json
    """As `status --json` has it. A part that the source cannot know is None."""
    events: list[Json]
    """Oldest first."""
    is_first: bool = False
    """The events are the recent history, and replace those seen so far. Ids may have begun again."""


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
        """Yields whenever something changes, and outlasts any outage."""

    async def read(self, query: Callable[[LedgerReader], T]) -> T:
        """Ask the ledger, off the event loop. Raises `Failed` if there is none."""

    async def cache(self) -> Json:
        """The cache directory, as `daemon.survey` describes it. Raises `Failed`."""

    def logs(self) -> list[Path]:
        """The server's logs, oldest first."""


@dataclass(frozen=True)
class DaemonFeed:
    home: Home
    title: str

    async def read(self, query: Callable[[LedgerReader], T]) -> T:
        def ask() -> T:
            with open_ledger(self.home.database) as history:
                return query(history)

        return await asyncio.to_thread(ask)

    async def cache(self) -> Json:
        from ds4ctl.queries.cache_listing import list_cache

        return await asyncio.to_thread(list_cache, self.home, None)

    def logs(self) -> list[Path]:
        return run_logs(self.home.logs)

    async def follow(self) -> AsyncGenerator[Report | Outage]:
        told = None
        while True:
            try:
                connection = await asyncio.to_thread(connect, self.home, "watch")
                reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_LONGEST_LINE)
                with closing(writer):
                    report = await asyncio.wait_for(self._read(reader, is_first=True), _FIRST_ANSWER_SECONDS)
                    told = None
                    while True:
                        yield report
                        report = await self._read(reader, is_first=False)
            except NotRunning as error:
                # The header names the home. Here, a long path would push the hint out of sight.
                outage = Outage("The daemon is not running.", error.hint)
            except Failed as error:
                outage = Outage(error.message, error.hint)
            except (OSError, ValueError, KeyError):
                outage = Outage("The daemon gives no usable answer.", f"Its log is {self.home.daemon_log}.")
            if outage != told:
                yield (told := outage)
            await asyncio.sleep(_RETRY_SECONDS)

    @staticmethod
    async def _read(reader: asyncio.StreamReader, is_first: bool) -> Report:
        try:
            reply = json.loads(await reader.readuntil())
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            raise NotRunning("The daemon went away.", "Start it with `ds4ctl up`.") from error
        except asyncio.LimitOverrunError as error:
            raise ValueError("the line is too long") from error
        if "error" in reply:
            raise from_exit_code(**reply["error"])
        return Report(reply["progress"]["status"], reply["progress"]["events"], is_first)
