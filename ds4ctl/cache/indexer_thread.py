"""Runs a recorder on a thread of its own, so that a slow disk never holds up supervision or the screen."""

import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ds4ctl.api.events import Event
from ds4ctl.cache.eviction.governor import Governor
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.watcher import DirectoryWatch

T = TypeVar("T")

_RESCAN_SECONDS = 30
_UNWATCHED_RESCAN_SECONDS = 2
_POLL_SECONDS = 1.0
_QUICK_POLL_SECONDS = 0.1
# The server writes a line in three pieces, and a checkpoint in thousands.
_GATHER_SECONDS = 0.02
_MOST_NAMES = 1000
_LONGEST_CATCH_UP_SECONDS = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class IndexSnapshot:
    view: dict[str, Any]
    events: list[Event]
    problem: str | None
    request_seen_at: float
    """Monotonic time of the last log line about a request."""
    log: Path | None = None
    verdict: str | None = None
    """Why the server that writes this log can no longer generate."""
    longest_gap: float = 0


class IndexerThread:
    def __init__(
        self, indexer: Indexer, log_folder: Path | None, publish: Callable[[IndexSnapshot], None]
    ) -> None:
        """`publish` is called on the recording's thread whenever something changed."""
        self._indexer, self._log_folder, self._publish = indexer, log_folder, publish
        self.governor = Governor(indexer)
        """Like the recorder, only for use in a submitted job."""
        self._wake = threading.Event()
        self._hurry = threading.Event()
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._names: set[str] = set()
        self._names_lock = threading.Lock()
        self._rescan_at = 0.0
        self._closing = False
        self._published: IndexSnapshot | None = None
        self._cache_watch = DirectoryWatch(self._file_changed)
        self._log_watch = DirectoryWatch(lambda _name: self._wake.set())
        self._thread = threading.Thread(target=self._run, name="recording", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[Indexer], T]) -> Future[T]:
        """Run `job` once the log has been read. What it changed is published before the future is done."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    result = job(self._indexer)
                    self._conclude()
                    future.set_result(result)
                except Exception as error:
                    future.set_exception(error)

        self._jobs.put(run)
        self._wake.set()
        return future

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()
        self._cache_watch.close()
        self._log_watch.close()

    def _file_changed(self, name: str | None) -> None:
        with self._names_lock:
            if name is None or len(self._names) >= _MOST_NAMES:
                self._rescan_at = 0
            else:
                self._names.add(name)
        if name and name.endswith(".kv") and self._indexer.scope.governed:
            self._hurry.set()  # The governor has to make room before the next store.
        self._wake.set()

    def _run(self) -> None:
        while True:
            closing, pause = self._closing, _POLL_SECONDS
            self._wake.clear()
            self._hurry.clear()
            # A job that comes during this step may be about lines that the step has missed.
            due = self._jobs.qsize()
            try:
                pause = self._step()
            except Exception:
                log.exception("recording failed; trying again")
            scope = self._indexer.scope
            for _ in range(self._jobs.qsize() if closing else due):
                self._jobs.get()()
            if self._indexer.scope != scope:
                pause = 0
            if closing:
                self._indexer.close()
                return
            if self._wake.wait(pause) and self._jobs.empty():
                self._hurry.wait(_GATHER_SECONDS)

    def _step(self) -> float:
        """One round. Returns how long the next may wait for a hint."""
        indexer, now = self._indexer, time.monotonic()
        moved = self._cache_watch.follow(indexer.mirror.directory)
        self._log_watch.follow(self._log_folder)
        with self._names_lock:
            names, self._names = self._names, set()
            rescan = moved or now >= self._rescan_at
            if rescan:
                self._rescan_at = now + (
                    _RESCAN_SECONDS if self._cache_watch.active else _UNWATCHED_RESCAN_SECONDS
                )
        if rescan:
            indexer.mirror.rescan()
        indexer.mirror.refresh(names)
        while not indexer.read_log():
            self._conclude()
            if time.monotonic() - now > _LONGEST_CATCH_UP_SECONDS:
                return 0  # A flood must not keep jobs waiting.
        measured = indexer.measure()
        judged = self.governor.step(settled=measured)
        measured = measured and indexer.measure()
        self._conclude()
        if not judged:
            return 0
        # macOS tells of writes to a file only when it is closed, and the server never closes its log.
        hinted = self._log_watch.active and sys.platform != "darwin"
        return _POLL_SECONDS if measured and (hinted or not self._log_folder) else _QUICK_POLL_SECONDS

    def _conclude(self) -> None:
        indexer = self._indexer
        indexer.save()
        problem = indexer.problem or self.governor.problem
        update = IndexSnapshot(
            indexer.view(),
            indexer.take_new_events(),
            problem,
            indexer.request_seen_at,
            indexer.log,
            indexer.event_builder.health.verdict,
            indexer.event_builder.pace.longest,
        )
        if update != self._published:
            self._publish(update)
            self._published = replace(update, events=[])
