"""The feed for a server that someone else runs: the daemon's pipeline, in memory, writing nothing."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.indexer_thread import IndexerThread, IndexSnapshot
from ds4ctl.cache.ledger.events import Event
from ds4ctl.cache.ledger.reader import LedgerReader
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4.log import records as r
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ds4.log.reader import last_lines
from ds4ctl.errors import BadInput, Failed
from ds4ctl.tui.feeds.feed import KEPT_EVENTS, Json, Outage, Report, T

# A shutdown is followed by a save and its evictions, and by little else.
_TELLING_LINES = 100
_STATES = ((r.ShuttingDown, "stopped"), (r.Loaded, "starting"), (r.Listening, "serving"))
_NEEDS_DIRECTORY = ("entries", "bytes", "ignored_files", "ignored_bytes")


@dataclass
class StandaloneFeed:
    directory: Path | None
    log: Path | None
    home: None = None
    _recording: IndexerThread | None = None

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
        return await self._on_recording(lambda _, indexer: query(indexer.history))

    async def cache(self) -> Json:
        if self.directory is None:
            raise Failed("No cache directory is being watched.", "Add --dir DIR to see it.")
        return await self._on_recording(
            lambda indexer_thread, indexer: {
                **indexer.view()["cache"],
                "files": indexer_thread.governor.listing(),
            }
        )

    async def _on_recording(self, job: Callable[[IndexerThread, Indexer], T]) -> T:
        if not (indexer_thread := self._recording):
            raise Failed("The files have not been read yet.")
        return await asyncio.wrap_future(indexer_thread.submit(partial(job, indexer_thread)))

    def logs(self) -> list[Path]:
        return [self.log] if self.log else []

    async def follow(self) -> AsyncGenerator[Report | Outage]:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        # A long log is read faster than it can be drawn, so only the newest of it waits here.
        views: deque[Json] = deque(maxlen=1)
        events: deque[Event] = deque(maxlen=KEPT_EVENTS)

        def receive(update: IndexSnapshot) -> None:
            views.append(update.view)
            events.extend(update.events)
            changed.set()

        def publish(update: IndexSnapshot) -> None:
            loop.call_soon_threadsafe(receive, update)

        indexer = _Onlooker(self.directory, self.log)
        indexer_thread = self._recording = IndexerThread(
            indexer, self.log and self.log.resolve().parent, publish
        )
        try:
            while True:
                await changed.wait()
                changed.clear()
                news = [event.to_json() for event in events]
                events.clear()
                yield Report(views[0], news)
        finally:
            self._recording = None
            indexer_thread.close()


class _Onlooker(Indexer):
    """Its view is a whole status. The server's state is whatever the log last said."""

    def __init__(self, directory: Path | None, log: Path | None) -> None:
        super().__init__(None, lambda: [log] if log else [], CacheTarget(directory))
        self._watched = log
        self._log_version: object = None
        self._said: str | None = None

    def view(self) -> Json:
        view, warnings = super().view(), []
        if error := self.mirror.error:
            warnings.append(f"Cannot read {self.mirror.directory}: {error.strerror}. Still watching for it.")
        if self.mirror.directory is None or error:
            view["cache"] |= dict.fromkeys(_NEEDS_DIRECTORY)
        if self._watched is None:
            view["totals"] = view["cache"]["excursions"] = None
        else:
            try:
                self._read_state(self._watched)
            except OSError as gone:
                warnings.append(f"Cannot read {self._watched}: {gone.strerror}. Still watching for it.")
        state = self._said or ("serving" if self.event_builder.run.url else "unknown")
        reason = "as its log last said" if self._watched else "add --log FILE to see it"
        if self._watched and state == "unknown":
            reason = "its log does not say"
        server = {
            "state": state,
            "reason": reason,
            "url": self.event_builder.run.url,
            "backend": self.event_builder.run.backend,
            **dict.fromkeys(("since", "pid", "commit", "restarts", "pending", "failure")),
        }
        requests = [] if state == "stopped" else view["requests"]
        return view | {
            "daemon": None,
            "pin": None,
            "server": server,
            "requests": requests,
            "warnings": warnings,
        }

    def _read_state(self, log: Path) -> None:
        status = log.stat()
        version = (status.st_ino, status.st_size, status.st_mtime_ns)
        if version == self._log_version:
            return
        self._log_version, self._said = version, None
        for record in LogParser(status.st_mtime).parse(last_lines(log, _TELLING_LINES)):
            # A server that is shutting down finishes the requests that it has.
            if isinstance(record, r.RequestLine) and self._said != "stopped":
                self._said = "serving"
            self._said = next((state for kind, state in _STATES if isinstance(record, kind)), self._said)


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
