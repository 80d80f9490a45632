"""Runs the indexer on a thread of its own, so that its disk work never holds up the event loop."""

import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ds4ctl.cache.eviction.governor import Governor
from ds4ctl.cache.growth_watch import FileGrowthWatch
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.snapshot import IndexSnapshot
from ds4ctl.cache.watcher import DirectoryWatch
from ds4ctl.errors import Failed

T = TypeVar("T")

_RESCAN_SECONDS = 30
_UNWATCHED_RESCAN_SECONDS = 2
_POLL_SECONDS = 1.0
_QUICK_POLL_SECONDS = 0.1
# The server writes a line in three pieces, and a checkpoint in thousands.
_GATHER_SECONDS = 0.02
_MOST_NAMES = 1000
_LONGEST_CATCH_UP_SECONDS = 2
_STUCK_SECONDS = 10
# A spare link of this age is one that a killed proxy has left, or whose prefill went on after all.
_SPARE_SECONDS = 120

log = logging.getLogger(__name__)


class IndexerThread:
    def __init__(
        self, indexer: Indexer, log_folder: Path | None, publish: Callable[[IndexSnapshot], None]
    ) -> None:
        """`publish` is called on the indexer's thread whenever something changed."""
        self._indexer, self._log_folder, self._publish = indexer, log_folder, publish
        self.governor = Governor(indexer)
        """Like the indexer, it may be used only in a submitted job."""
        self.error: Exception | None = None
        """Why the last round failed, or why the thread has ended."""
        self.round_began: float | None = None
        """Monotonic time at which the current round began. None between rounds."""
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
        self._growth_watch = FileGrowthWatch(self._wake.set)
        self._thread = threading.Thread(target=self._run, name="indexer", daemon=True)
        self._thread.start()

    @property
    def has_died(self) -> bool:
        return not (self._closing or self._thread.is_alive())

    def submit(self, job: Callable[[Indexer], T]) -> Future[T]:
        """Run `job` once the log has been read. What it changed is published before the future is done."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    result = job(self._indexer)
                    self._save_and_publish()
                    future.set_result(result)
                except Exception as error:
                    # Many callers never look at the future, so the failure would otherwise go unseen.
                    if isinstance(error, Failed):
                        log.warning("a job of the indexer failed: %s", error)
                    else:
                        log.exception("a job of the indexer failed")
                    future.set_exception(error)

        self._jobs.put(run)
        self._wake.set()
        return future

    def close(self) -> None:
        """Gives up on a thread that is stuck on a disk. The next indexer reads again what was not saved."""
        self._closing = True
        self._wake.set()
        while self._thread.is_alive():
            if (began := self.round_began) is not None and time.monotonic() - began > _STUCK_SECONDS:
                return
            self._thread.join(_QUICK_POLL_SECONDS)
        self._cache_watch.close()
        self._log_watch.close()
        self._growth_watch.close()

    def _file_changed(self, name: str | None) -> None:
        with self._names_lock:
            if name is None or len(self._names) >= _MOST_NAMES:
                self._rescan_at = 0
            else:
                self._names.add(name)
        if name and name.endswith(".kv") and self._indexer.target.governed:
            self._hurry.set()  # The governor has to make room before the next store.
        self._wake.set()

    def _run(self) -> None:
        try:
            while not self._closing:
                pause = self._round()
                if not self._closing and self._wake.wait(pause) and self._jobs.empty():
                    self._hurry.wait(_GATHER_SECONDS)
            self._round(is_last=True)
            self.round_began = time.monotonic()
            self._indexer.close()
        except Exception as error:
            log.exception("the indexer's thread has ended")
            self.error = error

    def _round(self, is_last: bool = False) -> float:
        """Take one step, then run the jobs. Returns how long the next round may wait for a hint."""
        self.round_began, pause = time.monotonic(), _POLL_SECONDS
        self._wake.clear()
        self._hurry.clear()
        # A job that comes during the step waits for the next one, which reads the lines that it may be about.
        due = self._jobs.qsize()
        try:
            pause, self.error = self._step(), None
        except Exception as error:
            log.exception("indexing failed; trying again")
            self.error = error
        target = self._indexer.target
        for _ in range(self._jobs.qsize() if is_last else due):
            self._jobs.get()()
        self.round_began = None
        return pause if self._indexer.target == target else 0

    def _step(self) -> float:
        """Catch up with the files and the log. Returns how long the next step may wait for a hint."""
        indexer, now = self._indexer, time.monotonic()
        moved = self._cache_watch.follow(indexer.index.directory)
        self._log_watch.follow(self._log_folder)
        with self._names_lock:
            names, self._names = self._names, set()
            rescan = moved or now >= self._rescan_at
            if rescan:
                self._rescan_at = now + (
                    _RESCAN_SECONDS if self._cache_watch.active else _UNWATCHED_RESCAN_SECONDS
                )
        if rescan:
            indexer.index.rescan()
        indexer.index.refresh(names)
        while not indexer.read_log():
            self._save_and_publish()
            if time.monotonic() - now > _LONGEST_CATCH_UP_SECONDS:
                return 0  # A flood of lines must not keep jobs waiting.
        if rescan:
            indexer.drop_spares(_SPARE_SECONDS)
        deletions = indexer.event_builder.totals.deletions
        while True:
            measured = indexer.measure()
            decided = self.governor.step(settled=measured)
            # A store that needed room may begin a burst. Saving and publishing would fall behind it.
            has_made_room = decided and indexer.event_builder.totals.deletions > deletions
            if not (has_made_room and self._wait_for_file(now + _GATHER_SECONDS) and indexer.read_log()):
                break
        measured = measured and indexer.measure()
        self._save_and_publish()
        if not decided:
            return 0
        self._growth_watch.follow(indexer.log)
        hinted = self._log_watch.active and (sys.platform != "darwin" or self._growth_watch.active)
        return _POLL_SECONDS if measured and (hinted or not self._log_folder) else _QUICK_POLL_SECONDS

    def _wait_for_file(self, deadline: float) -> bool:
        """Whether a checkpoint comes or goes before that monotonic time."""
        left = deadline - time.monotonic()
        if left <= 0 or not self._hurry.wait(left):
            return False
        self._hurry.clear()
        return True

    def _save_and_publish(self) -> None:
        indexer = self._indexer
        indexer.save()
        snapshot = replace(indexer.snapshot(), problem=indexer.problem or self.governor.problem)
        events, revised = indexer.take_new_events(), indexer.take_revised()
        if events or revised or snapshot != self._published:
            self._publish(replace(snapshot, events=events, revised=revised))
            self._published = snapshot
