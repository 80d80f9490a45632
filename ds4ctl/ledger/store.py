"""Holds new events until they are saved, and copes with a database that is locked, damaged or gone."""

import sqlite3
import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.api.events import Event
from ds4ctl.api.usage import REVISABLE_EVENTS, RecentWork, UsageRow
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ledger.reader import LedgerReader
from ds4ctl.ledger.timeline import UnsavedBuckets
from ds4ctl.ledger.usage import store_sums
from ds4ctl.ledger.writer import LedgerWriter, NewerDatabase, is_damage, set_aside

PRUNE_EVENTS = 10_000
MOST_UNSAVED = 50_000
_RETRY_SECONDS = 5
_PRUNE_SECONDS = 3600
_RECENT_STORES = 32
_DAMAGED = "The database was damaged ({}). It is now {}, and a new one is built."


@dataclass(frozen=True)
class SavedIndex:
    """What a database held when it was opened."""

    state: dict[str, str]
    files: list[CacheFile]
    recent_stores: list[Event]


class LedgerStore:
    writer: LedgerWriter

    def __init__(self, path: Path | None) -> None:
        """With no path, the database is in memory. Call `open` first."""
        self._path = path
        self.problem: str | None = None
        self.notices: list[str] = []
        """Messages about the database, which the indexer takes from here and adds as events."""
        self.unsaved: deque[Event] = deque(maxlen=MOST_UNSAVED)
        self.buckets = UnsavedBuckets()
        self.work = UsageRow(wait_seconds=0)
        """The work since this was made, with its corrections."""
        self._recent_work = RecentWork()
        self._last_id = 0
        self._has_all_files = False
        self._retry_at = self._prune_at = 0.0
        self._prune_at_id = 0
        self._clock_offset = time.time() - time.monotonic()

    @property
    def history(self) -> LedgerReader:
        return self.writer.reader

    def retry_now(self) -> None:
        self._retry_at = 0

    def open(self) -> SavedIndex:
        self.problem = None
        try:
            try:
                return self._load(self._path)
            except sqlite3.Error as error:
                if not (self._path and is_damage(error)):
                    raise
                self.notices.append(_DAMAGED.format(error, set_aside(self._path)))
                return self._load(self._path)
        except NewerDatabase:
            self.problem = f"{self._path} is from a newer ds4ctl, so no history is saved. Upgrade ds4ctl."
        except (sqlite3.Error, OSError) as error:
            self.problem = (
                f"Cannot open {self._path} ({error}), so no history is saved. Remove the cause, and run "
                "`ds4ctl restart --daemon`."
            )
        return self._load(None)

    def _load(self, path: Path | None) -> SavedIndex:
        self.writer = writer = LedgerWriter(path)
        try:
            # Ids never go back, because whoever follows the events takes a known id for a correction.
            self._last_id = max(self._last_id, writer.reader.last_id())
            saved = SavedIndex(
                writer.state(), writer.files(), writer.reader.events(_RECENT_STORES, ["store"])
            )
            self._recent_work.changes(writer.reader.events(REVISABLE_EVENTS, ["request", "proxied"]))
        except sqlite3.Error:
            writer.close()
            raise
        self._has_all_files = True
        return saved

    def next_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def count_work(self, events: Iterable[Event]) -> None:
        changes = self._recent_work.changes(events)
        for event, work in changes:
            self.buckets.add_loss(event.time, work.lost_seconds)
        if changes:
            self.work = UsageRow.total([self.work, *(work for _, work in changes)])

    def revise(self, event: Event) -> None:
        """Save an event again, because it has changed."""
        self.count_work([event])
        if not any(each is event for each in self.unsaved):
            self.unsaved.append(event)

    def forget_files(self) -> None:
        """Make the next save write the whole `files` table, and not only the files that changed."""
        self._has_all_files = False

    def save(
        self, state: Mapping[str, str], files: Mapping[str, CacheFile], changed: Collection[str]
    ) -> bool:
        """False if it failed. What is unsaved then stays in memory, and goes with the next try."""
        if self.writer.path and not self.writer.path.exists():
            self._start_new_database(self.writer.path, None)
        # Each try can wait a second for a lock, so there is a pause after a failure.
        if time.monotonic() < self._retry_at:
            return False
        try:
            self.writer.save(
                state, self.unsaved, files, changed if self._has_all_files else None, self.buckets
            )
        except sqlite3.Error as error:
            self._on_write_error(error)
            return False
        self.unsaved.clear()
        self.buckets.seconds.clear()
        self._has_all_files = True
        if self.writer.path:
            self.problem = None
        return True

    def prune(self) -> None:
        """Drop some of the history that is past its retention, if that is due."""
        if time.monotonic() < self._prune_at and self._last_id < self._prune_at_id:
            return
        # A clock that has jumped ahead must not age the whole ledger out.
        now = min(time.time(), time.monotonic() + self._clock_offset)
        try:
            has_more = self.writer.prune(now)
        except sqlite3.Error as error:
            self._on_write_error(error)
            return
        if not has_more:
            self._prune_at = time.monotonic() + _PRUNE_SECONDS
            self._prune_at_id = self._last_id + PRUNE_EVENTS

    def sum_usage(self) -> bool:
        """True if there is more to sum, as there is for a while after an upgrade."""
        try:
            return store_sums(self.writer.db)
        except sqlite3.Error as error:
            self._on_write_error(error)
            return False

    def _on_write_error(self, error: sqlite3.Error) -> None:
        if self.writer.path and is_damage(error):
            self._start_new_database(self.writer.path, error)
        else:
            self.problem = f"Cannot write to {self._path} ({error}). History is held in memory meanwhile."
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _start_new_database(self, path: Path, damage: sqlite3.Error | None) -> None:
        """The totals and the place in the log carry over, because they are in memory. The ledger is lost."""
        message = "The database was deleted, and a new one is built."
        self.writer.close()
        with suppress(OSError):
            aside = set_aside(path)
            if damage:
                message = _DAMAGED.format(damage, aside)
        self.open()
        self.forget_files()
        self.buckets.forget_level()
        self.notices.append(message)

    def recent(self, limit: int, kinds: Collection[str] = (), file: str | None = None) -> list[Event]:
        """The newest events that match, whether or not they are saved, oldest first."""
        try:
            saved = self.history.events(limit, kinds, file=file)
        except sqlite3.Error:
            saved = []
        unsaved = (e for e in self.unsaved if (not kinds or e.kind in kinds) and file in (None, e.file))
        by_id = {event.id or 0: event for event in (*saved, *unsaved)}
        return [by_id[number] for number in sorted(by_id)][-limit:]
