"""The writer's side of index.db. Memory holds the truth; each save puts all of it on disk, or none."""

import json
import sqlite3
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import sqlite_utils

from ds4ctl.api.events import Event
from ds4ctl.cache.ledger.schema import migrations
from ds4ctl.cache.ledger.timeline import UnsavedBuckets
from ds4ctl.ds4.kv import CacheFile, Header

KEPT_EVENTS = 1_000_000
KEPT_SECONDS = 90 * 86400
KEPT_ASIDE = 3

_ANY_TIME = "[0-9]" * 8 + "-" + "[0-9]" * 6
_NO_HEADER = (None,) * len(Header._fields)
_SIGNED = 2**63 - 1
_PRUNED_AT_ONCE = 20_000
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# A file that was gone before any scan saw it is named by its hit or eviction. That names its store too,
# unless the store is already known, or several recent stores fit.
_NAME_STORE = """
    UPDATE events SET file = :file WHERE id = (
        SELECT CASE count(*) WHEN 1 THEN max(id) END FROM events INDEXED BY unnamed_stores
        WHERE kind = 'store' AND file IS NULL AND tokens = :tokens AND id BETWEEN :id - 5000 AND :id
            AND (:size IS NULL OR abs(size - :size) < 11000)
    ) AND 'store' IS NOT (
        SELECT kind FROM events INDEXED BY events_by_file
        WHERE file = :file AND id < :id AND kind IN ('store', 'eviction', 'consumed', 'discarded', 'replaced')
        ORDER BY id DESC LIMIT 1
    )"""
# An event that follows a young one is young too, whatever a wrong clock stamped on it.
_PRUNE = """
    DELETE FROM events WHERE id < :end AND (id <= :surplus OR time < :old AND id < coalesce(
        (SELECT id FROM events WHERE id < :end AND time BETWEEN :old AND :now ORDER BY id LIMIT 1), :end
    ))"""


class NewerDatabase(Exception):
    pass


class DamagedState(sqlite3.DatabaseError):
    """SQLite finds nothing wrong, but what it holds is not what we wrote."""


def is_damage(error: sqlite3.Error) -> bool:
    return isinstance(error, DamagedState) or getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE


class Database:
    def __init__(self, path: Path | None) -> None:
        """Opens and migrates. With no path it lives in memory."""
        self.path = path
        connection = sqlite3.connect(path or ":memory:", timeout=1, check_same_thread=False)
        self.db = sqlite_utils.Database(connection, execute_plugins=False)
        try:
            self._migrate()
        except BaseException:
            connection.close()
            raise

    def _migrate(self) -> None:
        known = {migration.name for migration in migrations.pending(sqlite_utils.Database(memory=True))}
        if any(migration.name not in known for migration in migrations.applied(self.db)):
            raise NewerDatabase
        if self.path:
            self.db.enable_wal()
        # With WAL, a power cut can then undo the last saves but not tear one, and the log replays them.
        self.db.execute("PRAGMA synchronous = NORMAL")
        self.db.execute(f"PRAGMA journal_size_limit = {8 * 2**20}")
        migrations.apply(self.db)

    def state(self) -> dict[str, Any]:
        return {key: json.loads(value) for key, value in self.db.execute("SELECT key, value FROM state")}

    def files(self) -> list[CacheFile]:
        rows = self.db.execute("SELECT * FROM files")
        return [CacheFile(*row[:5], Header(*row[5:]) if row[5] is not None else None) for row in rows]  # type: ignore[call-arg]

    def save(
        self,
        state: Mapping[str, object],
        events: Collection[Event],
        files: Mapping[str, CacheFile],
        changed: Collection[str] | None,
        tally: UnsavedBuckets | None = None,
    ) -> None:
        """`changed` names the files to write or delete; None replaces them all."""
        write = self.db.conn.executemany
        with self.db.atomic():
            write(
                "REPLACE INTO state VALUES (?, ?)", [(key, json.dumps(value)) for key, value in state.items()]
            )
            if changed is None:
                self.db.execute("DELETE FROM files")
            else:
                write("DELETE FROM files WHERE name = ?", [(_text(n),) for n in changed if n not in files])
            present = files.values() if changed is None else (files[n] for n in changed if n in files)
            write(f"REPLACE INTO files VALUES ({','.join('?' * 19)})", map(_file_row, present))
            write("REPLACE INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", map(_event_row, events))
            write(_NAME_STORE, _naming(events))
            if tally:
                tally.write(self.db.conn)

    def prune(self, now: float) -> bool:
        """Drop some of the history that is past its retention. True if there may be more."""
        oldest, newest = self.db.execute(
            "SELECT (SELECT min(id) FROM events), (SELECT max(id) FROM events)"
        ).fetchone()
        if oldest is None:
            return False
        with self.db.atomic():
            # The newest row always stays, so that ids never start over.
            end, surplus = min(oldest + _PRUNED_AT_ONCE, newest), newest - KEPT_EVENTS
            bounds = {"end": end, "surplus": surplus, "old": now - KEPT_SECONDS, "now": now}
            dropped = self.db.execute(_PRUNE, bounds).rowcount
        return dropped == _PRUNED_AT_ONCE

    def close(self) -> None:
        with suppress(sqlite3.Error):
            self.db.close()


def set_aside(path: Path) -> Path:
    """Move a damaged database out of the way, for whoever wants to rescue it."""
    aside = path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}")
    for suffix in ("-wal", "-shm", ""):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    with suppress(OSError):
        # A disk that keeps damaging new databases must not push out the one that holds the history.
        earlier = [old for old in path.parent.glob(f"{path.name}.damaged-{_ANY_TIME}") if old != aside]
        for old in sorted(earlier, key=lambda old: old.stat().st_size, reverse=True)[KEPT_ASIDE - 1 :]:
            for suffix in ("-wal", "-shm", ""):
                Path(f"{old}{suffix}").unlink(missing_ok=True)
    return aside


def _text(name: str) -> str:
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def _file_row(file: CacheFile) -> tuple[object, ...]:
    name, size, modified, inode, problem, header = file
    return (_text(name), size, modified & _SIGNED, inode & _SIGNED, problem, *(header or _NO_HEADER))


def _event_row(event: Event) -> tuple[object, ...]:
    detail = json.dumps(event.detail, separators=(",", ":"))
    return (
        event.id,
        event.time,
        event.kind,
        event.file and _text(event.file),
        event.tokens,
        event.size,
        detail,
    )


def _naming(events: Iterable[Event]) -> list[dict[str, object]]:
    return [
        {"id": event.id, "file": event.file, "tokens": event.tokens, "size": event.size}
        for event in events
        if event.file and event.kind in ("eviction", "hit")
    ]
