"""Reading the ledger. It needs no daemon, and never blocks one."""

import math
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
from sqlite_utils import Database

from ds4ctl.api.events import Event, RequestEvent
from ds4ctl.api.status import Totals
from ds4ctl.api.usage import UsageRow
from ds4ctl.errors import Failed
from ds4ctl.ledger.rows import event_from_row
from ds4ctl.ledger.timeline import Timeline, read_timeline
from ds4ctl.ledger.usage import GroupBy, read_usage

_LARGEST_LIMIT = 2**62


class LedgerReader:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = Database(connection, execute_plugins=False)

    def events(
        self,
        limit: int | None = None,
        kinds: Collection[str] = (),
        since: float | None = None,
        file: str | None = None,
    ) -> list[Event]:
        """The newest `limit` events that match, oldest first."""
        given = {"time >= ?": since, "file = ?": file}
        conditions = {condition: value for condition, value in given.items() if value is not None}
        newest = self._select(list(conditions), list(conditions.values()), kinds, "id DESC", limit)
        return list(newest)[::-1]

    def between(
        self,
        after: int,
        last: int,
        kinds: Collection[str],
        since: float | None = None,
        newest_first: bool = False,
    ) -> Iterator[Event]:
        """The events with these ids that match, one at a time."""
        conditions, order = ["id > ?", "id <= ?", "time >= ?"], "id DESC" if newest_first else "id"
        return self._select(conditions, [after, last, since or -math.inf], kinds, order, None)

    def stream(self, since: float, most: int) -> Iterator[Event]:
        """Oldest first, one at a time. Only the newest `most` events are looked at."""
        last = self.last_id()
        return self.between(last - most, last, (), since)

    def page(self, kinds: Collection[str], past: int, limit: int, *, older: bool) -> list[Event]:
        """The `limit` events on one side of the id `past`, nearest first."""
        side, order = ("id < ?", "id DESC") if older else ("id > ?", "id")
        return list(self._select([side], [past], kinds, order, limit))

    def requests_of(self, build: str, limit: int) -> list[RequestEvent]:
        """Newest first."""
        # SQLite uses the index `requests_by_build` only if the query spells these as the index does.
        conditions = ["kind = 'request'", "json_extract(detail, '$.build') = ?"]
        events = self._select(conditions, [build], (), "id DESC", limit)
        return [event for event in events if isinstance(event, RequestEvent)]

    def _select(
        self,
        conditions: Sequence[str],
        values: Sequence[object],
        kinds: Collection[str],
        order: str,
        limit: int | None,
    ) -> Iterator[Event]:
        where = " AND ".join(conditions) or "true"
        if kinds:
            where += f" AND kind IN ({', '.join('?' for _ in kinds)})"
        rows = self._db.table("events").rows_where(
            where, [*values, *kinds], order_by=order, limit=limit and min(limit, _LARGEST_LIMIT)
        )
        return map(event_from_row, rows)

    def writes_since(self, start: float) -> tuple[float | None, int, int]:
        """The time of the first store, the bytes stored, and how many of those no later hit has read."""
        (row,) = self._db.query(
            """SELECT min(time) AS first, total(size) AS written, total(size * NOT EXISTS (
                SELECT 1 FROM events AS hit INDEXED BY events_by_file
                WHERE hit.file = store.file AND hit.id > store.id AND hit.kind = 'hit'
            )) AS unread FROM events AS store WHERE kind = 'store' AND time >= ?""",
            [start],
        )
        return row["first"], int(row["written"]), int(row["unread"])

    def timeline(self, now: float, span: float) -> Timeline:
        return read_timeline(self._db, now, span)

    def usage(self, by: GroupBy, since: float | None = None) -> list[UsageRow]:
        return read_usage(self._db, by, since or 0)

    def last_id(self) -> int:
        (row,) = self._db.query("SELECT coalesce(max(id), 0) AS id FROM events")
        return int(row["id"])

    def totals(self) -> Totals:
        """As the daemon last saved them."""
        rows = self._db.table("state").rows_where(
            "key = 'chronicle'", select="json_extract(value, '$.totals') AS totals"
        )
        return next((msgspec.json.decode(row["totals"] or "{}", type=Totals) for row in rows), Totals())


@contextmanager
def open_ledger(path: Path) -> Iterator[LedgerReader]:
    if not path.exists():
        raise Failed(f"There is no history in {path.parent} yet.", "It begins with the first `ds4ctl up`.")
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=5)) as connection:
            yield LedgerReader(connection)
    except (sqlite3.Error, msgspec.DecodeError) as error:
        raise Failed(
            f"Cannot read {path}: {error}.", "The daemon sets a damaged database aside when it starts."
        ) from error
