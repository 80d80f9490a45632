"""The feed for a node that ds4ctl runs: the daemon's control socket, and the files of its home."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.api.cache import CacheListing
from ds4ctl.api.host import HostReading
from ds4ctl.control.async_client import call, watch
from ds4ctl.control.messages import GetReadings
from ds4ctl.errors import Failed, NotRunning
from ds4ctl.home import Home
from ds4ctl.ledger.reader import LedgerReader, open_ledger
from ds4ctl.queries.cache import list_cache
from ds4ctl.server.logs import run_logs
from ds4ctl.tui.feeds.feed import Outage, Report, T

_RETRY_SECONDS = 0.5
_FIRST_ANSWER_SECONDS = 10


@dataclass(frozen=True)
class DaemonFeed:
    home: Home
    title: str

    async def read(self, query: Callable[[LedgerReader], T]) -> T:
        def run_query() -> T:
            with open_ledger(self.home.database) as ledger:
                return query(ledger)

        return await asyncio.to_thread(run_query)

    async def cache(self) -> CacheListing:
        return await asyncio.to_thread(list_cache, self.home, None)

    async def readings(self) -> list[HostReading]:
        try:
            return await call(self.home, GetReadings())
        except (Failed, OSError):
            return []  # `follow` reports the outage.

    def logs(self) -> list[Path]:
        return run_logs(self.home.logs)

    async def follow(self) -> AsyncGenerator[Report | Outage]:
        last_outage = None
        while True:
            try:
                async with aclosing(watch(self.home)) as updates:
                    async with asyncio.timeout(_FIRST_ANSWER_SECONDS):
                        status, events = await anext(updates)
                    last_outage = None
                    yield Report(status, events, is_first=True)
                    while True:
                        yield Report(*await anext(updates))
            except NotRunning as error:
                # The error's own message has the home's path, which would push the hint off a small screen.
                outage = Outage("The daemon is not running.", error.hint)
            except Failed as error:
                outage = Outage(error.message, error.hint)
            except OSError:
                outage = Outage("The daemon gives no usable answer.", f"Its log is {self.home.daemon_log}.")
            if outage != last_outage:
                last_outage = outage
                yield outage
            await asyncio.sleep(_RETRY_SECONDS)
