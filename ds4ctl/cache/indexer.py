"""The pipeline from a cache directory and the server's logs to the index and the ledger.

Log lines become records, records become events, and each event is analyzed and then saved. The places in the
log and the journal are saved in one transaction with all that was read. So each line counts once.
"""

import json
import math
import time
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from ds4ctl.api.cache import CacheSummary
from ds4ctl.api.events import DeletionEvent, Event, NoticeEvent, ProxiedEvent, RequestEvent, RestoredEvent
from ds4ctl.api.findings import Finding
from ds4ctl.cache.event_builder import BuilderState, EventBuilder
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.listing import FileCounts, count_files
from ds4ctl.cache.log_follower import LogFollower, LogPlace
from ds4ctl.cache.snapshot import IndexSnapshot
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ds4.log import records as r
from ds4ctl.ds4.log.reader import Tail
from ds4ctl.ds4.spare_links import discarded_by_prefill, drop_spare, files_with_spares, put_back
from ds4ctl.ledger.reader import LedgerReader
from ds4ctl.ledger.store import LedgerStore, SavedIndex
from ds4ctl.requests.join import Join, JoinState, add_late_work
from ds4ctl.requests.tracker import RequestTracker

T = TypeVar("T")

_REVISABLE_REQUESTS = 64
_LINES_NAMING_A_FILE = (r.Hit, r.Evicted, r.Dropped)
_LINES_ABOUT_A_FILE = (r.Stored, *_LINES_NAMING_A_FILE)
_LINES_ABOUT_A_REQUEST = (r.RequestLine, r.LiveMiss, r.Hit)


class Analysis(Protocol):
    """The stage of the pipeline between building an event and saving it."""

    def resume(self, history: LedgerReader) -> None:
        """Take in the events that the database already holds."""

    def analyze(self, event: Event) -> Event:
        """The event as it is to be saved: the same one, or a copy with what the analysis adds."""

    def take_revised(self) -> Sequence[Event]:
        """Earlier requests whose cause has since been found."""

    def findings(self, target: CacheTarget, requests: RequestTracker) -> list[Finding]: ...


class Indexer:
    target: CacheTarget
    _counted_at: int | None

    def __init__(
        self,
        database: Path | None,
        logs: Callable[[], Sequence[Path]],
        target: CacheTarget,
        analysis: Analysis | None = None,
        *,
        scan: bool = True,
        journal: Path | None = None,
    ) -> None:
        """`logs` lists the logs of all runs, oldest first. With no `database`, nothing is written to disk.

        With `scan` off, the cache directory is not touched here. An `IndexerThread` scans it when it starts.
        """
        self._analysis = analysis
        self.store = LedgerStore(database)
        self.request_seen_at = time.monotonic()
        self.on_event: list[Callable[[Event], None]] = []
        self.on_saved: list[Callable[[Tail], None]] = []
        """Called once all that has been read from this log is in the database."""
        self._new_events: list[Event] = []
        self._revised: list[Event] = []
        self._needs_save = True
        saved = self.store.open()
        self._follower = LogFollower(logs, self._saved_row(saved, "log", LogPlace))
        if "log" in saved.state and not self.log:
            self._follower.skip_to_end()  # Reading the logs again would double their events.
        builder = self._saved_row(saved, "chronicle", BuilderState)
        self.event_builder = EventBuilder.from_state(builder) if builder else EventBuilder()
        joined = self._saved_row(saved, "journal", JoinState)
        self.event_builder.join = Join(journal, joined)
        if "journal" in saved.state and not joined:
            self.event_builder.join.skip_to_end()
        if self._saved_row(saved, "directory", str) == str(target.directory):
            self.event_builder.index = DirectoryIndex(target.directory, saved.files)
        else:
            self.store.forget_files()
        self.set_target(target, scan)
        for store in saved.recent_stores:
            self.index.mark_stored(store.file, store.time)
        if self._analysis:
            self._analysis.resume(self.history)
        self._add_notices()

    def _saved_row(self, saved: SavedIndex, key: str, kind: type[T]) -> T | None:
        """A row of working state that cannot be read starts afresh. The history does not depend on it."""
        if key not in saved.state:
            return None
        try:
            return msgspec.convert(json.loads(saved.state[key]), kind, str_keys=True)
        except (ValueError, TypeError, msgspec.ValidationError):
            self.store.notices.append(f"The database's saved state ({key}) was unreadable and is reset.")
            return None

    @property
    def index(self) -> DirectoryIndex:
        return self.event_builder.index

    @property
    def history(self) -> LedgerReader:
        return self.store.history

    @property
    def problem(self) -> str | None:
        return self.store.problem

    @property
    def log(self) -> Path | None:
        return self._follower.path

    @property
    def counted_bytes(self) -> int:
        return self._count_files().bytes

    def _count_files(self) -> FileCounts:
        if self._counted_at != self.index.version:
            self._counts = count_files(self.index.files.values(), self.target.traits)
            self._counted_at = self.index.version
        return self._counts

    def set_target(self, target: CacheTarget, scan: bool = True) -> None:
        self.target, self._needs_save = target, True
        if target.directory != self.index.directory:
            self.event_builder.index = DirectoryIndex(target.directory)
            self.store.forget_files()
        if scan:
            self.index.rescan()
        self._counted_at = None
        self.event_builder.configure(target.budget, target.traits.eviction, target.overdraft)

    def add(self, events: Iterable[Event]) -> None:
        added = [self._add_one(event) for event in events]
        self.store.buckets.add(added, self.event_builder.usage if self.index.directory else None)
        self.store.count_work(added)
        first_id = added[0].id or 0 if added else 0
        for event in self._analysis.take_revised() if self._analysis else ():
            if (event.id or 0) < first_id:
                self._revise(event)

    def _revise(self, event: Event) -> None:
        self.store.revise(event)
        self._revised.append(event)

    def _add_one(self, event: Event) -> Event:
        event.id, event.time = self.store.next_id(), round(event.time, 3)
        if isinstance(event, RequestEvent):
            event.build, event.model = self.target.build, self.target.model
        elif isinstance(event, DeletionEvent):
            self.event_builder.totals.deletions += 1  # The log does not show these.
        if self._analysis:
            event = self._analysis.analyze(event)
        self.store.unsaved.append(event)
        self._new_events.append(event)
        self._needs_save = True
        for listener in self.on_event:
            listener(event)
        return event

    def _add_notices(self) -> None:
        notices = self.store.notices
        while notices:
            self.add([NoticeEvent(time=time.time(), message=notices.pop(0))])

    def add_own_change(self, file: CacheFile, event: DeletionEvent | RestoredEvent) -> None:
        """ds4ctl has deleted or restored this file itself, so no line of the log will explain the change."""
        event.file, event.size = file.name, file.size
        event.tokens = file.header.tokens if file.header else None
        self.index.refresh([file.name])
        self.index.mark_explained(file.name)
        if event.removes_file:
            self.event_builder.usage.removed(event.time, file.size if self.target.traits.counts(file) else 0)
        self.add([event])

    def read_log(self) -> bool:
        """Read a bounded piece of the logs. True once they are all read."""
        follower, builder = self._follower, self.event_builder
        self._add_records(follower.read())
        if not follower.at_end:
            return False
        if newer := follower.next_log():
            self.end_run(follower.path)
            follower.switch_to(newer)
            return False
        follower.mark_caught_up()
        self._read_journal()
        if events := builder.catch_up(time.time()):
            self.add(events)
        dropped = builder.join.take_dropped()
        for event in self.store.recent(_REVISABLE_REQUESTS, ["proxied"]) if dropped else ():
            if isinstance(event, ProxiedEvent) and event.request_id in dropped and not event.is_unserved:
                event.dropped = True
                self._revise(event)
        return True

    def _read_journal(self, until: float = math.inf) -> None:
        join = self.event_builder.join
        self._needs_save |= join.read(until)
        totals, work = join.take_late_totals(), join.take_late_work()
        for event in self.store.recent(_REVISABLE_REQUESTS, ["request"]) if totals or work else ():
            if not isinstance(event, RequestEvent):
                continue
            if event.request_id in totals:
                event.total_seconds = totals[event.request_id]
                self._revise(event)
            if event.client_left and event.request_id in work:
                add_late_work(event, work[event.request_id])
                self._revise(event)

    def peek_log(self) -> list[r.Record] | None:
        """The unread records, which stay unread. None if there are many."""
        return self._follower.peek()

    def end_run(self, log: Path | None) -> None:
        """The server that wrote this log has exited."""
        if log and log == self.log and self._follower.at_end:
            self._add_records(self._follower.read(final=True))
            self.add(self.event_builder.end_run())
            self.drop_spares(older_than=0)
            self._needs_save = True

    def drop_spares(self, older_than: float) -> None:
        """Call this once the log is read. A spare link that was not needed would keep its file's space."""
        if self.event_builder.supervised and self.index.directory:
            for file in files_with_spares(self.index.directory, older_than):
                drop_spare(file)

    def _is_undone(self, line: r.Record) -> bool:
        """Whether the line is about a stopped turn's checkpoint that is back, so that nothing was lost."""
        name, directory = discarded_by_prefill(line), self.index.directory
        return bool(name and directory and self.event_builder.supervised and put_back(directory / name))

    def _add_records(self, records: list[r.Record]) -> None:
        records = [line for line in records if type(line) is not r.Dropped or not self._is_undone(line)]
        if not records:
            return
        if any(isinstance(record, _LINES_ABOUT_A_FILE) for record in records):
            self.index.rescan(names_only=True)
            # A hit rewrites a header in place, and a file that is stored again can get its old inode.
            self.index.refresh(
                {
                    record.file
                    for record in records
                    if isinstance(record, _LINES_NAMING_A_FILE) and record.file
                }
            )
        if any(isinstance(record, _LINES_ABOUT_A_REQUEST) for record in records):
            self.request_seen_at = time.monotonic()
        self._read_journal(records[-1].time)
        self.event_builder.woke_at = self._follower.woke_at
        self.add(self.event_builder.fold(records))
        self._needs_save = True

    def measure(self) -> bool:
        """Compare the files with the budget. False if the log may yet explain a file that came or went."""
        if self.index.awaits_log():
            return False
        if self.index.directory:
            usage, buckets = self.event_builder.usage, self.store.buckets
            if self.event_builder.supervised:
                usage.directory = str(self.index.directory)
            self.add(usage.observe(time.time(), self.counted_bytes))
            buckets.add_level(time.time(), self.counted_bytes, usage.budget)
            if buckets.seconds:
                self._needs_save = True
        return True

    def save(self) -> None:
        """A failure shows in `problem`. What is unsaved then stays in memory, and goes with the next try."""
        if not (self._needs_save or self.index.changed):
            return
        rows = {
            "chronicle": self.event_builder.state(),
            "directory": str(self.index.directory),
            "log": self._follower.place,
            "journal": self.event_builder.join.state,
        }
        state = {key: json.dumps(msgspec.to_builtins(row)) for key, row in rows.items() if row is not None}
        if self.store.save(state, self.index.files, self.index.changed):
            self.index.changed.clear()
            if (tail := self._follower.tail) and not self.problem:
                for listener in self.on_saved:
                    listener(tail)
            self.store.prune()
            self._needs_save = self.store.sum_usage()
        self._add_notices()

    def recent(self, limit: int) -> list[Event]:
        return self.store.recent(limit)

    def take_new_events(self) -> list[Event]:
        events, self._new_events = self._new_events, []
        return events

    def take_revised(self) -> list[Event]:
        """Events that were added earlier, and have changed since."""
        events, self._revised = self._revised, []
        return events

    def cache_summary(self) -> CacheSummary:
        usage, counts = self.event_builder.usage, self._count_files()
        return CacheSummary(
            dir=str(self.index.directory) if self.index.directory else None,
            entries=counts.entries,
            bytes=counts.bytes,
            ignored_files=counts.ignored_files,
            ignored_bytes=counts.ignored_bytes,
            budget_bytes=usage.budget,
            policy=self.target.policy,
            over_budget=usage.budget is not None and counts.bytes > usage.budget,
            excursions=usage.count,
            excursion=usage.open_excursion,
        )

    def snapshot(self) -> IndexSnapshot:
        """It has no events: those come from `take_new_events`."""
        builder = self.event_builder
        return IndexSnapshot(
            cache=self.cache_summary(),
            totals=copy(builder.totals),
            requests=builder.running(time.time()),
            events=[],
            problem=self.problem,
            request_seen_at=self.request_seen_at,
            log=self.log,
            verdict=builder.health.verdict,
            longest_gap=builder.gaps.longest,
            banner=copy(builder.banner),
            context_tokens=builder.requests.context_tokens,
            target=self.target,
            work=self.store.work,
            findings=self._analysis.findings(self.target, builder.requests) if self._analysis else [],
        )

    def close(self) -> None:
        self.store.retry_now()
        self.save()
        self.store.writer.close()
        self._follower.close()
