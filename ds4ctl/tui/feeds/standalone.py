"""The feed for a server that someone else runs: the daemon's pipeline, in memory, writing nothing."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ds4ctl.api.cache import CacheListing
from ds4ctl.api.events import Event
from ds4ctl.api.host import HostReading
from ds4ctl.api.status import ContextFill, ServerInfo, Status
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.indexer_thread import IndexerThread
from ds4ctl.cache.snapshot import IndexSnapshot
from ds4ctl.cache.target import CacheTarget
from ds4ctl.doctor.pipeline import LogAnalysis
from ds4ctl.ds4.log import records
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ds4.log.reader import last_lines
from ds4ctl.errors import BadInput, Failed
from ds4ctl.ledger.reader import LedgerReader
from ds4ctl.tui.feeds.feed import KEPT_EVENTS, Outage, Report, T

# After its shutdown line the server logs only a save and its evictions, so this many lines reach that line.
_STATE_LINES = 100
_STATES = ((records.ShuttingDown, "stopped"), (records.Loaded, "starting"), (records.Listening, "serving"))


@dataclass(frozen=True, kw_only=True)
class StatusSnapshot(IndexSnapshot):
    """The status is part of the snapshot, so that a change in the status alone is published too."""

    status: Status


class StandaloneIndexer(Indexer):
    def __init__(self, directory: Path | None, log: Path | None) -> None:
        logs = [log] if log else []
        super().__init__(None, logs.copy, CacheTarget(directory), LogAnalysis(), scan=False)
        self._server_log = log

    def snapshot(self) -> StatusSnapshot:
        snapshot = super().snapshot()
        return StatusSnapshot(**vars(snapshot), status=self._status(snapshot))

    def _status(self, snapshot: IndexSnapshot) -> Status:
        cache, log, warnings = snapshot.cache, self._server_log, []
        if error := self.index.error:
            warnings.append(_cannot_read(self.index.directory, error))
        if self.index.directory is None or error:
            cache = replace(cache, entries=None, bytes=None, ignored_files=None, ignored_bytes=None)
        if log is None:
            server = ServerInfo("unknown", "add --log FILE to see it")
            return Status(server=server, cache=replace(cache, excursions=None), warnings=warnings)
        state = None
        try:
            state = _logged_state(log)
        except OSError as log_error:
            warnings.append(_cannot_read(log, log_error))
        banner = snapshot.banner
        state = state or ("serving" if banner.url else "unknown")
        reason = "its log does not say" if state == "unknown" else "as its log last said"
        return Status(
            server=ServerInfo(state, reason, url=banner.url, backend=banner.backend),
            context=ContextFill(0 if state == "stopped" else snapshot.context_tokens, banner.ctx),
            cache=cache,
            totals=snapshot.totals,
            requests=[] if state == "stopped" else snapshot.requests,
            findings=snapshot.findings,
            warnings=warnings,
        )


def _logged_state(log: Path) -> str | None:
    state = None
    for record in LogParser(log.stat().st_mtime).parse(last_lines(log, _STATE_LINES)):
        # A server that is shutting down still finishes its requests, so their lines leave it stopped.
        if isinstance(record, records.RequestLine) and state != "stopped":
            state = "serving"
        state = next((name for kind, name in _STATES if isinstance(record, kind)), state)
    return state


def _cannot_read(path: Path | None, error: OSError) -> str:
    return f"Cannot read {path}: {error.strerror}. Still watching for it."


@dataclass
class StandaloneFeed:
    directory: Path | None
    log: Path | None
    home: None = None
    _thread: IndexerThread | None = None

    @classmethod
    def checked(cls, directory: Path | None, log: Path | None) -> "StandaloneFeed":
        if directory:
            _check_directory(directory)
        if log:
            _check_log(log)
        return cls(directory and directory.absolute(), log and log.absolute())

    @property
    def title(self) -> str:
        return f"read-only: {self.log or self.directory}"

    async def read(self, query: Callable[[LedgerReader], T]) -> T:
        return await self._run_on_thread(lambda _thread, indexer: query(indexer.history))

    async def cache(self) -> CacheListing:
        if self.directory is None:
            raise Failed("No cache directory is being watched.", "Add --dir DIR to see it.")
        return await self._run_on_thread(lambda thread, _indexer: thread.governor.cache_listing())

    async def _run_on_thread(self, job: Callable[[IndexerThread, Indexer], T]) -> T:
        if not (thread := self._thread):
            raise Failed("The files have not been read yet.")
        return await asyncio.wrap_future(thread.submit(partial(job, thread)))

    async def readings(self) -> list[HostReading]:
        return []

    def logs(self) -> list[Path]:
        return [self.log] if self.log else []

    async def follow(self) -> AsyncGenerator[Report | Outage]:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        # A long log is read faster than it can be drawn, so only the newest status and events are kept.
        statuses: deque[Status] = deque(maxlen=1)
        events: deque[Event] = deque(maxlen=KEPT_EVENTS)

        def receive(snapshot: IndexSnapshot) -> None:
            assert isinstance(snapshot, StatusSnapshot)
            statuses.append(snapshot.status)
            events.extend((*snapshot.events, *snapshot.revised))
            changed.set()

        def publish(snapshot: IndexSnapshot) -> None:
            loop.call_soon_threadsafe(receive, snapshot)

        indexer = StandaloneIndexer(self.directory, self.log)
        thread = self._thread = IndexerThread(indexer, self.log and self.log.resolve().parent, publish)
        try:
            while True:
                await changed.wait()
                changed.clear()
                report = Report(statuses[0], list(events))
                events.clear()
                yield report
        finally:
            self._thread = None
            thread.close()


def _check_directory(directory: Path) -> None:
    try:
        os.scandir(directory).close()
    except OSError as error:
        raise BadInput(
            f"Cannot read {directory}: {error.strerror}.", "--dir takes the server's --kv-disk-dir."
        ) from error


def _check_log(log: Path) -> None:
    hint = "--log takes the file that the server's stderr goes to: ds4-server ... 2>>server.log"
    try:
        if log.exists() and not log.is_file():
            raise BadInput(f"{log} is not a regular file.", hint)
        with open(log, "rb") as file:
            start = file.read(2)
    except OSError as error:
        raise BadInput(f"Cannot read {log}: {error.strerror}.", hint) from error
    if start == b"\x1f\x8b":
        raise BadInput(f"{log} is compressed, so it cannot be followed.", "`ds4ctl report` reads it.")
