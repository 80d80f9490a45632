"""Keeps the index and the ledger level with a cache directory and the server's logs.

The position in the log is saved in one transaction with all that was read from it. So after a crash, each
line is counted exactly once.
"""

import math
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from ds4ctl.api import events as ev
from ds4ctl.api.events import Event
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.kept import FATES
from ds4ctl.cache.ledger.event_builder import EventBuilder
from ds4ctl.cache.ledger.excursions import describe
from ds4ctl.cache.ledger.reader import LedgerReader
from ds4ctl.cache.ledger.timeline import UnsavedBuckets
from ds4ctl.cache.ledger.writer import DamagedState, Database, NewerDatabase, is_damage, set_aside
from ds4ctl.cache.listing import summarize
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ds4.log import records as r
from ds4ctl.ds4.log.parser import LogParser, Quote
from ds4ctl.ds4.log.reader import Position, Tail

PRUNE_EVENTS = 10_000
_MOST_UNSAVED = 50_000
_RETRY_SAVE_SECONDS = 5
_PRUNE_SECONDS = 3600
_RECENT_STORES = 32
_FATES = 100
# Lines read within this time of the last look are new, and our clock is finer than their stamps.
_FOLLOWING_SECONDS = 3
_DAMAGED = "The database was damaged ({}). It is now {}, and a new one is built."
# These come from ds4ctl itself, so reading the log again would not bring them back.
_OWN_KINDS = ("server", "notice", "alert", "deletion", "restored", "released", "policy")
_NAMING_LINES = (r.Hit, r.Evicted, r.Dropped)
_FILE_LINES = (r.Stored, *_NAMING_LINES)


class Analysis(Protocol):
    """A stage of the pipeline, between building an event and saving it."""

    def resume(self, history: LedgerReader) -> None:
        """Start over from the events of a database that has just been opened."""

    def analyze(self, event: Event) -> Event:
        """The event as it is to be saved: the same one, or a copy with what the analysis adds."""


class _Saved:
    """Where the last daemon left off."""

    def __init__(self, database: Database) -> None:
        try:
            state = database.state()
            log = state.get("log", {})
            self.event_builder = (
                EventBuilder.from_json(state["chronicle"]) if "chronicle" in state else EventBuilder()
            )
            self.tail = Tail(Path(log["path"]), Position(**log["position"])) if log else None
            self.quote = Quote(**log["quote"]) if log.get("quote") else None
            self.directory = state.get("directory")
            self.files = database.files()
            self.stores = LedgerReader(database.db.conn).events(_RECENT_STORES, ["store"])
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise DamagedState("its saved state cannot be read") from error


class Indexer:
    database: Database
    _last_id: int

    def __init__(
        self,
        database: Path | None,
        logs: Callable[[], Sequence[Path]],
        scope: CacheTarget,
        analysis: Analysis | None = None,
    ) -> None:
        """`logs` lists the logs of all runs, oldest first."""
        self._path, self._logs, self._analysis = database, logs, analysis
        self.problem: str | None = None
        self.request_seen_at = time.monotonic()
        self.on_event: list[Callable[[Event], None]] = []
        self.on_saved: list[Callable[[Tail], None]] = []
        """Told once all that has been read from this log is in the database."""
        self._unsaved: deque[Event] = deque(maxlen=_MOST_UNSAVED)
        self._news: list[Event] = []
        self._tally = UnsavedBuckets()
        self._dirty = True
        self._save_after = self._prune_after = 0.0
        self._prune_after_id = 0
        self._looked_at = -math.inf
        self._summary: dict[str, Any] | None = None
        self._summarized = 0
        self._began = (time.time(), time.monotonic())
        self._open_again_at = math.inf
        self.on_resume: list[Callable[[], None]] = []
        """Called when the database opens late. What was recorded without it is then read again."""
        self._take_up(self._open(), scope)

    def _take_up(self, saved: _Saved, scope: CacheTarget) -> None:
        self.event_builder, self._tail = saved.event_builder, saved.tail
        if self._tail and (same := [path for path in self._logs() if path.name == self._tail.path.name]):
            self._tail.path = same[0]  # The home may have moved.
        self._parser = LogParser(time.time(), saved.quote)
        self._replace_files = saved.directory != str(scope.directory)
        self.event_builder.files = DirectoryIndex(scope.directory, () if self._replace_files else saved.files)
        self.set_target(scope)
        for store in saved.stores:
            self.mirror.note_stored(store.file, store.time)
        if self._analysis:
            self._analysis.resume(self.history)

    @property
    def index(self) -> DirectoryIndex:
        return self.event_builder.files

    @property
    def target(self) -> CacheTarget:
        return self.scope

    @property
    def mirror(self) -> DirectoryIndex:
        return self.event_builder.files

    @property
    def history(self) -> LedgerReader:
        return LedgerReader(self.database.db.conn)

    @property
    def log(self) -> Path | None:
        return self._tail.path if self._tail else None

    def _open(self) -> _Saved:
        self._open_again_at = math.inf
        try:
            try:
                return self._load(self._path)
            except sqlite3.Error as error:
                if not (self._path and is_damage(error)):
                    raise
                aside = set_aside(self._path)
                saved = self._load(self._path)
                self._notice(_DAMAGED.format(error, aside))
                return saved
        except NewerDatabase:
            self.problem = f"{self._path} is from a newer ds4ctl, so no history is saved. Upgrade ds4ctl."
        except (sqlite3.Error, OSError) as error:
            self.problem = f"Cannot open {self._path} ({error}). History is saved as soon as that clears."
            self._open_again_at = time.monotonic() + _RETRY_SAVE_SECONDS
        return self._load(None)

    def _try_database_again(self) -> None:
        """Memory has stood in for it. The database knows where the last daemon left off, so it rules."""
        stand_in, last_id, unsaved = self.database, self._last_id, list(self._unsaved)
        saved = self._open()
        if not self.database.path:
            self.database.close()
            self.database, self._last_id = stand_in, last_id
            return
        own = LedgerReader(stand_in.db.conn).events(_MOST_UNSAVED, _OWN_KINDS)
        own += [event for event in unsaved if event.kind in _OWN_KINDS]
        own += list(self._unsaved)[len(unsaved) :]
        stand_in.close()
        if self._tail:
            self._tail.close()
        # Whoever follows the events skips an id that it has seen.
        self._last_id = max(self._last_id, last_id)
        self.problem, self._tally, self._looked_at = None, UnsavedBuckets(), -math.inf
        self._unsaved.clear()
        self._take_up(saved, self.scope)
        for listener in self.on_resume:
            listener()
        self.event_builder.totals.deletions += sum(event.kind == "deletion" for event in own)
        self.add(copy(event) for event in own)

    def _load(self, path: Path | None) -> _Saved:
        self.database = Database(path)
        try:
            self._last_id = self.history.last_id()
            return _Saved(self.database)
        except sqlite3.Error:
            self.database.close()
            raise

    def set_target(self, scope: CacheTarget) -> None:
        self.scope, self._summary, self._dirty = scope, None, True
        if scope.directory != self.mirror.directory:
            self.event_builder.files, self._replace_files = DirectoryIndex(scope.directory), True
        self.mirror.rescan()
        self.event_builder.supervised = scope.budget is not None
        if self.event_builder.supervised:
            usage, rule = self.event_builder.usage, scope.traits.eviction
            usage.set_budget(scope.budget)
            usage.evicts_first = None if rule is None else rule == "upstream"
            usage.spares_fresh_files = rule == "guard" or scope.overdraft > 0

    def add(self, events: Iterable[Event]) -> None:
        given, events = events, []
        for event in given:
            self._last_id = event.id = self._last_id + 1
            event.time = round(event.time, 3)
            if isinstance(event, ev.RequestEvent):
                event.build = self.scope.build
            if self._analysis:
                event = self._analysis.analyze(event)
            events.append(event)
            self._unsaved.append(event)
            self._news.append(event)
            self._dirty = True
            for listener in self.on_event:
                listener(event)
        # A notice about the database comes before there is a chronicle.
        if any(event.kind != "notice" for event in events):
            self._tally.note(events, self.event_builder.usage if self.mirror.directory else None)

    def changed_file(self, file: CacheFile, event: ev.DeletionEvent | ev.RestoredEvent) -> None:
        """We have deleted or restored this file ourselves, so the log will not speak of it."""
        event.file, event.tokens, event.size = (
            file.name,
            file.header.tokens if file.header else None,
            file.size,
        )
        self.mirror.refresh([file.name])
        self.mirror.explain(file.name)
        if event.removes_file:
            self.event_builder.totals.deletions += 1
            self.event_builder.usage.removed(event.time, file.size if self.scope.traits.counts(file) else 0)
        self.add([event])
        self.save()

    def _notice(self, message: str) -> None:
        self.add([ev.NoticeEvent(time=time.time(), message=message)])

    def end_run(self, log: Path | None) -> None:
        """The server that wrote this log has exited."""
        if self._tail and self._tail.path == log and self._tail.at_end:
            self._fold(self._tail.read(final=True))
            self.add(self.event_builder.end_run())
            self._dirty = True

    def read_log(self) -> bool:
        """Read a bounded piece of the logs. True once they are all read."""
        if time.monotonic() >= self._open_again_at:
            self._try_database_again()
        if self._tail:
            self._fold(self._tail.read())
            if not self._tail.at_end:
                self._looked_at = -math.inf
                return False
        newer = next(
            (path for path in self._logs() if not self._tail or path.name > self._tail.path.name), None
        )
        if newer is None:
            self._looked_at = time.monotonic()
            return True
        if self._tail:
            self.end_run(self._tail.path)
            self._tail.close()
        self._tail, self._parser = Tail(newer), LogParser(time.time())
        return False

    def _fold(self, lines: list[str]) -> None:
        if not lines:
            return
        records = list(self._parser.parse(lines))
        if time.monotonic() - self._looked_at < _FOLLOWING_SECONDS:
            now = round(time.time(), 3)
            for record in records:
                record.time = now
        if any(isinstance(record, _FILE_LINES) for record in records):
            self.mirror.rescan(names_only=True)
            # A hit rewrites a header in place, and a file that is stored again can get its old inode.
            self.mirror.refresh(
                {record.file for record in records if isinstance(record, _NAMING_LINES) and record.file}
            )
        if any(isinstance(record, (r.RequestLine, r.LiveMiss, r.Hit)) for record in records):
            self.request_seen_at = time.monotonic()
        self.add(self.event_builder.fold(records))
        self._dirty = True

    def measure(self) -> bool:
        """Hold the files against the budget. False if the log may yet have something to say about them."""
        if self.mirror.awaits_log():
            return False
        if self.mirror.directory:
            if self.event_builder.supervised:
                self.event_builder.usage.directory = str(self.mirror.directory)
            self.add(self.event_builder.usage.observe(time.time(), self.counted_bytes))
            self._tally.note_level(time.time(), self.counted_bytes, self.event_builder.usage.budget)
            self._dirty = self._dirty or bool(self._tally.seconds)
        return True

    @property
    def counted_bytes(self) -> int:
        return int(self._totalled()["bytes"])

    def _totalled(self) -> dict[str, Any]:
        changes, traits = self.mirror.changes_since(self._summarized), self.scope.traits
        if self._summary is None or changes is None:
            self._summary = summarize(self.mirror.files.values(), traits)
        elif changes:
            gone, come = (summarize(filter(None, side), traits) for side in zip(*changes, strict=True))
            self._summary = {key: count - gone[key] + come[key] for key, count in self._summary.items()}
        self._summarized = self.mirror.version
        return self._summary

    def save(self) -> None:
        """A failure is only noted: what is unsaved stays in memory, and goes with the next try."""
        if not (self._dirty or self.mirror.changed) or time.monotonic() < self._save_after:
            return
        if self.database.path and not self.database.path.exists():
            self._start_new_database(self.database.path, None)
        try:
            self._write()
            is_due = time.monotonic() >= self._prune_after or self._last_id >= self._prune_after_id
            if is_due and not self.database.prune(self._cautious_time()):
                self._prune_after = time.monotonic() + _PRUNE_SECONDS
                self._prune_after_id = self._last_id + PRUNE_EVENTS
        except sqlite3.Error as error:
            if self.database.path and is_damage(error):
                self._start_new_database(self.database.path, error)
                return
            self.problem = f"Cannot write to {self._path} ({error}). History is held in memory meanwhile."
            self._save_after = time.monotonic() + _RETRY_SAVE_SECONDS
        else:
            self.problem = None if self.database.path else self.problem

    def _cautious_time(self) -> float:
        """A clock that has jumped ahead must not age the whole ledger out."""
        return min(time.time(), self._began[0] + time.monotonic() - self._began[1])

    def _write(self) -> None:
        state: dict[str, object] = {
            "chronicle": self.event_builder.to_json(),
            "directory": str(self.mirror.directory),
        }
        if self._tail:
            position, quote = asdict(self._tail.position), self._parser.quote and asdict(self._parser.quote)
            state["log"] = {"path": str(self._tail.path), "position": position, "quote": quote}
        changed = None if self._replace_files else self.mirror.changed
        self.database.save(state, self._unsaved, self.mirror.files, changed, self._tally)
        self._tally.seconds.clear()
        self._unsaved.clear()
        self.mirror.changed.clear()
        self._dirty = self._replace_files = False
        if self._tail:
            for listener in self.on_saved:
                listener(self._tail)

    def _start_new_database(self, path: Path, damage: sqlite3.Error | None) -> None:
        """The totals and the place in the log carry over; the ledger does not."""
        last_id, message = self._last_id, "The database was deleted, and a new one is built."
        self.database.close()
        with suppress(OSError):
            aside = set_aside(path)
            message = _DAMAGED.format(damage, aside) if damage else message
        self._open()
        self._last_id, self._replace_files, self._tally.last_level = last_id, True, None
        self._notice(message)

    def recent(self, limit: int) -> list[Event]:
        try:
            saved = self.history.events(limit)
        except sqlite3.Error:
            saved = []
        return [*saved, *self._unsaved][-limit:]

    def file_history(self, name: str) -> list[str]:
        """The kinds of the last events about one file, newest first."""
        try:
            saved = self.history.events(_FATES, FATES, file=name)
        except sqlite3.Error:
            saved = []
        unsaved = [event for event in self._unsaved if event.file == name and event.kind in FATES]
        return [event.kind for event in reversed(saved + unsaved)]

    def take_new_events(self) -> list[Event]:
        news, self._news = self._news, []
        return news

    def view(self) -> dict[str, Any]:
        """This recorder's part of `status`."""
        usage, summary = self.event_builder.usage, self._totalled()
        lasting = usage.current if usage.current and usage.current.end is None else None
        return {
            "cache": {
                "dir": self.mirror.directory and str(self.mirror.directory),
                **summary,
                "budget_bytes": usage.budget,
                "policy": "lineage" if self.scope.governed else "server",
                "over_budget": usage.budget is not None and summary["bytes"] > usage.budget,
                "excursions": usage.count,
                "excursion": lasting and describe(lasting),
            },
            "totals": asdict(self.event_builder.totals),
            "requests": [asdict(request) for request in self.event_builder.requests.open],
        }

    def close(self) -> None:
        if self._open_again_at < math.inf:
            self._try_database_again()
        self._save_after = 0
        self.save()
        self.database.close()
        if self._tail:
            self._tail.close()
