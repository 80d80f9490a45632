"""The writer's side of index.db. Each save is one transaction."""

import json
import sqlite3
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import sqlite_utils

from ds4ctl.api.events import REMOVAL_KINDS, Event, EvictionEvent, HitEvent
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ledger.reader import LedgerReader
from ds4ctl.ledger.rows import event_row, file_from_row, file_row, storable_name
from ds4ctl.ledger.schema import migrations
from ds4ctl.ledger.timeline import UnsavedBuckets
from ds4ctl.ledger.usage import forget_sums

KEPT_EVENTS = 1_000_000
KEPT_SECONDS = 90 * 86400
KEPT_ASIDE = 3

_ANY_TIME = "[0-9]" * 8 + "-" + "[0-9]" * 6
_OPEN_SECONDS = 5
_PRUNED_AT_ONCE = 20_000
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_STORE_OR_REMOVAL = ", ".join(f"'{kind}'" for kind in ("store", *REMOVAL_KINDS))
# If a file was gone before any scan saw it, its store has no name. A later hit or eviction gives the store
# its name, unless the file's last store is already known, or several recent stores fit. The sizes may differ
# by the log's rounding, which is 0.01 MiB.
_NAME_STORE = f"""
    UPDATE events SET file = :file WHERE id = (
        SELECT CASE count(*) WHEN 1 THEN max(id) END FROM events INDEXED BY unnamed_stores
        WHERE kind = 'store' AND file IS NULL AND tokens = :tokens AND id BETWEEN :id - 5000 AND :id
            AND (:size IS NULL OR abs(size - :size) < 11000)
    ) AND 'store' IS NOT (
        SELECT kind FROM events INDEXED BY events_by_file
        WHERE file = :file AND id < :id AND kind IN ({_STORE_OR_REMOVAL})
        ORDER BY id DESC LIMIT 1
    )"""
# Pruning by age stops at the first recent event. A later event with an old time comes from a wrong clock.
_PRUNE = """
    DELETE FROM events WHERE id < :end AND (id <= :surplus OR time < :old AND id < coalesce(
        (SELECT id FROM events WHERE id < :end AND time BETWEEN :old AND :now ORDER BY id LIMIT 1), :end
    ))"""


class NewerDatabase(Exception):
    pass


def is_damage(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE


class LedgerWriter:
    def __init__(self, path: Path | None) -> None:
        """Opens and migrates. With no path, the database is in memory."""
        self.path = path
        connection = sqlite3.connect(path or ":memory:", timeout=_OPEN_SECONDS, check_same_thread=False)
        self.db = sqlite_utils.Database(connection, execute_plugins=False)
        try:
            self._migrate()
            connection.execute("PRAGMA busy_timeout = 1000")
            self.reader = LedgerReader(connection)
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

    def state(self) -> dict[str, str]:
        """Where the indexer left off, as it saved that."""
        return {row["key"]: row["value"] for row in self.db.table("state").rows}

    def files(self) -> list[CacheFile]:
        return [file_from_row(row) for row in self.db.table("files").rows]

    def save(
        self,
        state: Mapping[str, str],
        events: Collection[Event],
        files: Mapping[str, CacheFile],
        changed: Collection[str] | None,
        buckets: UnsavedBuckets | None = None,
    ) -> None:
        """`changed` names the files to write or delete. None replaces them all."""
        with self.db.atomic():
            self.db.table("state").insert_all(
                ({"key": key, "value": value} for key, value in state.items()), replace=True
            )
            self._save_files(files, changed)
            self.db.table("events").insert_all(map(event_row, events), replace=True)
            self.db.conn.executemany(_NAME_STORE, _naming_parameters(events))
            forget_sums(self.db, (event.id or 0 for event in events))
            if buckets:
                buckets.write(self.db)

    def _save_files(self, files: Mapping[str, CacheFile], changed: Collection[str] | None) -> None:
        table = self.db.table("files")
        if changed is None:
            table.delete_where()
            changed = files.keys()
        if gone := [storable_name(name) for name in changed if name not in files]:
            table.delete_where("name IN (SELECT value FROM json_each(?))", [json.dumps(gone)])
        table.insert_all((file_row(files[name]) for name in changed if name in files), replace=True)

    def prune(self, now: float) -> bool:
        """Drop some of the history that is past its retention. True if there may be more."""
        (oldest,) = self.db.execute("SELECT coalesce(min(id), 0) FROM events").fetchone()
        newest = self.reader.last_id()
        with self.db.atomic():
            # The newest row always stays, so that ids never start over.
            end, surplus = min(oldest + _PRUNED_AT_ONCE, newest), newest - KEPT_EVENTS
            bounds = {"end": end, "surplus": surplus, "old": now - KEPT_SECONDS, "now": now}
            dropped = self.db.execute(_PRUNE, bounds).rowcount
            forget_sums(self.db, range(oldest, end) if dropped else ())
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


def _naming_parameters(events: Iterable[Event]) -> list[dict[str, object]]:
    return [
        {"id": event.id, "file": storable_name(event.file), "tokens": event.tokens, "size": event.size}
        for event in events
        if event.file and isinstance(event, (EvictionEvent, HitEvent))
    ]
