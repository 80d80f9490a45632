"""The ledger's work, summed in blocks of events, so that `usage` need not read a million of them.

The stored sums are only a cache. A block whose events change loses its sums, and a block with no sums is read
from its events. So corrections, pruning and databases of earlier releases need no code of their own.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Literal

import msgspec
from msgspec.structs import astuple
from sqlite_utils import Database

from ds4ctl.api.events import RequestEvent, ServerEvent
from ds4ctl.api.status import product_name
from ds4ctl.api.usage import UsageRow, work_in
from ds4ctl.ledger.rows import event_from_row, storable_name
from ds4ctl.proxy.journal import OWN_CLIENT

GroupBy = Literal["day", "client", "model"]

BLOCK_EVENTS = 1000
# Every time zone's days begin on a quarter of an hour, so the sums hold in any zone.
_QUARTER_SECONDS = 900
_LONGEST_SUMMING_SECONDS = 0.2
# A request of 0.2.0 does not name its model, so the last change of the server's state before it is read too.
_EVENTS_OF_BLOCK = """
    SELECT * FROM events NOT INDEXED WHERE id BETWEEN :first AND :last AND (
        kind IN ('request', 'server') OR kind = 'proxied' AND (
            detail LIKE '%"forwarded_at":null%' OR detail NOT LIKE '%"error":null%'))
    UNION ALL
    SELECT * FROM events WHERE id = (SELECT max(id) FROM events WHERE kind = 'server' AND id < :first)
    ORDER BY id"""


class _Sum(UsageRow, array_like=True):
    quarter: int = 0
    """When its quarter of an hour began."""
    client: str | None = None
    model: str | None = None


def _blocks(db: Database) -> range:
    query = "SELECT (SELECT min(id) FROM events), (SELECT max(id) FROM events)"
    first, last = db.execute(query).fetchone()
    return range(first // BLOCK_EVENTS, last // BLOCK_EVENTS + 1) if last else range(0)


def _sum_events(db: Database, block: int, since: float = 0) -> list[_Sum]:
    groups: dict[tuple[int, str | None, str | None], list[UsageRow]] = defaultdict(list)
    ids = {"first": block * BLOCK_EVENTS, "last": (block + 1) * BLOCK_EVENTS - 1}
    events = [*map(event_from_row, db.query(_EVENTS_OF_BLOCK, ids))]
    loaded, models = None, {}
    for each in events:
        models[each.id] = loaded = each.model if isinstance(each, ServerEvent) else loaded
    for event, work in work_in(events):
        client, model = event.client and product_name(event.client), models[event.id]
        if isinstance(event, RequestEvent):
            client, model = OWN_CLIENT if event.is_verification else client, event.model or model
        if event.time >= since:
            quarter = int(event.time // _QUARTER_SECONDS) * _QUARTER_SECONDS
            groups[quarter, client and storable_name(client), model and storable_name(model)].append(work)
    return [_Sum(*(astuple(UsageRow.total(rows)) + key)) for key, rows in groups.items()]


def forget_sums(db: Database, changed_ids: Iterable[int]) -> None:
    """Call this in the transaction that changes or deletes those events."""
    blocks = {number // BLOCK_EVENTS for number in changed_ids}
    db.conn.executemany("DELETE FROM usage WHERE block = ?", [(block,) for block in blocks])


def store_sums(db: Database) -> bool:
    """Sum some of the full blocks that have no sums. True if any are left."""
    stored = {block for (block,) in db.execute("SELECT block FROM usage")}
    stop_at = time.monotonic() + _LONGEST_SUMMING_SECONDS
    for block in _blocks(db)[:-1]:
        if block not in stored:
            if time.monotonic() > stop_at:
                return True
            with db.atomic():
                sums = msgspec.json.encode(_sum_events(db, block)).decode()
                db.execute("INSERT INTO usage VALUES (?, ?)", [block, sums])
    return False


def read_usage(db: Database, by: GroupBy, since: float) -> list[UsageRow]:
    """Days come in order, and clients and models by their time, the longest first."""
    stored = (
        dict(db.execute("SELECT block, sums FROM usage").fetchall()) if "usage" in db.table_names() else {}
    )
    day_of = cache(lambda quarter: time.strftime("%Y-%m-%d", time.localtime(quarter)))
    groups: dict[str | None, list[UsageRow]] = defaultdict(list)
    for block in _blocks(db):
        sums = msgspec.json.decode(stored[block], type=list[_Sum]) if block in stored else None
        if sums is None or any(each.quarter < since < each.quarter + _QUARTER_SECONDS for each in sums):
            sums = _sum_events(db, block, since)
        for each in sums:
            if each.quarter + _QUARTER_SECONDS > since:
                groups[day_of(each.quarter) if by == "day" else getattr(each, by)].append(each)
    rows = [UsageRow.total(works, name) for name, works in groups.items()]
    return sorted(rows, key=lambda row: (row.name or "") if by == "day" else -row.time.whole)
