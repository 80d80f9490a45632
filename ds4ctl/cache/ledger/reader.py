"""Reading the ledger. It needs no daemon, and never blocks one."""

import json
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ds4ctl.api.events import Event, decode_event
from ds4ctl.cache.ledger.timeline import Timeline, read_timeline
from ds4ctl.errors import Failed


class LedgerReader:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def events(
        self,
        limit: int | None = None,
        kinds: Collection[str] = (),
        after: int = 0,
        since: float | None = None,
        file: str | None = None,
    ) -> list[Event]:
        """The newest `limit` events that match, oldest first."""
        conditions: list[str] = ["id > ?"]
        values: list[object] = [after]
        if kinds:
            conditions.append(f"kind IN ({','.join('?' * len(kinds))})")
            values += kinds
        for condition, value in (("time >= ?", since), ("file = ?", file)):
            if value is not None:
                conditions.append(condition)
                values.append(value)
        query = f"SELECT * FROM events WHERE {' AND '.join(conditions)} ORDER BY id DESC LIMIT ?"
        rows = self._connection.execute(
            query, [*values, -1 if limit is None else min(limit, 2**62)]
        ).fetchall()
        return [_event(row) for row in reversed(rows)]

    def stream(self, since: float, most: int) -> Iterator[Event]:
        """Oldest first, one at a time. Only the newest `most` are looked at."""
        query = "SELECT * FROM events WHERE id > ? AND time >= ? ORDER BY id"
        return map(_event, self._connection.execute(query, [self.last_id() - most, since]))

    def page(self, kinds: Collection[str], past: int, limit: int, *, older: bool) -> list[Event]:
        """The `limit` events on one side of the id `past`, nearest first."""
        of_kind = f"AND kind IN ({','.join('?' * len(kinds))})" if kinds else ""
        side, order = ("<", "DESC") if older else (">", "ASC")
        query = f"SELECT * FROM events WHERE id {side} ? {of_kind} ORDER BY id {order} LIMIT ?"
        return [_event(row) for row in self._connection.execute(query, [past, *kinds, limit])]

    def writes_since(self, start: float) -> tuple[float | None, int, int]:
        """The time of the first store, the bytes stored, and how many of those no later hit has read."""
        first, written, unread = self._connection.execute(
            """SELECT min(time), total(size), total(size * NOT EXISTS (
                SELECT 1 FROM events AS hit INDEXED BY events_by_file
                WHERE hit.file = store.file AND hit.id > store.id AND hit.kind = 'hit'
            )) FROM events AS store WHERE kind = 'store' AND time >= ?""",
            [start],
        ).fetchone()
        return first, int(written), int(unread)

    def requests_of(self, build: str, limit: int) -> list[Event]:
        query = "SELECT * FROM events WHERE kind = 'request' AND json_extract(detail, '$.build') = ?"
        return [
            _event(row)
            for row in self._connection.execute(f"{query} ORDER BY id DESC LIMIT ?", [build, limit])
        ]

    def timeline(self, now: float, span: float) -> Timeline:
        return read_timeline(self._connection, now, span)

    def last_id(self) -> int:
        return int(self._connection.execute("SELECT coalesce(max(id), 0) FROM events").fetchone()[0])

    def state(self, key: str) -> Any:
        row = self._connection.execute("SELECT value FROM state WHERE key = ?", [key]).fetchone()
        return row and json.loads(row[0])


def _event(row: tuple[Any, ...]) -> Event:
    number, time, kind, file, tokens, size, detail = row
    return decode_event(
        {
            **json.loads(detail),
            "id": number,
            "time": time,
            "kind": kind,
            "file": file,
            "tokens": tokens,
            "size": size,
        }
    )


@contextmanager
def open_ledger(path: Path) -> Iterator[LedgerReader]:
    if not path.exists():
        raise Failed(f"There is no history in {path.parent} yet.", "It begins with the first `ds4ctl up`.")
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=5)) as connection:
            yield LedgerReader(connection)
    except (sqlite3.Error, json.JSONDecodeError) as error:
        raise Failed(
            f"Cannot read {path}: {error}.", "The daemon sets a damaged database aside when it starts."
        ) from error
