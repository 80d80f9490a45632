"""The ledger summed by time, so that a chart costs the same however many events there are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from msgspec import to_builtins
from sqlite_utils import Database

from ds4ctl.api import events as ev
from ds4ctl.api.events import Event
from ds4ctl.ledger.excursions import BudgetWatch
from ds4ctl.ledger.speeds import LEAST_DECODED, LEAST_PREFILLED

KEPT_SECONDS = {1: 15 * 60, 15: 6 * 3600, 300: 7 * 86400}
"""How long each resolution, in seconds, is kept."""
_MOST_UNSAVED = 50_000


@dataclass(slots=True)
class Bucket:
    """What happened in one stretch of time. A request counts when it ends."""

    requests: int = 0
    hits: int = 0
    evictions: int = 0
    deletions: int = 0
    excursions: int = 0
    memory_tokens: int = 0
    disk_tokens: int = 0
    prefilled_tokens: int = 0
    timed_tokens: int = 0
    """The prefilled tokens that `prefill_seconds` covers."""
    prefill_seconds: float = 0
    decoded_tokens: int = 0
    decode_seconds: float = 0
    load_seconds: float = 0
    wait_seconds: float = 0
    seconds_lost: float = 0
    peak: int | None = None
    level: int | None = None
    """The cache's size at the end. None if it did not change."""
    budget: int | None = None

    def absorb(self, later: "Bucket") -> None:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(later, name))
        if later.peak is not None:
            self.peak = max(self.peak or 0, later.peak)
        if later.level is not None:
            self.level, self.budget = later.level, later.budget

    @property
    def prefill_speed(self) -> float | None:
        return self.timed_tokens / self.prefill_seconds if self.prefill_seconds else None

    @property
    def decode_speed(self) -> float | None:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else None


_SUMS = tuple(field.name for field in fields(Bucket) if field.name not in ("peak", "level", "budget"))
# The last level before a time still holds at that time, so its row is read, and kept, with the later ones.
_OPENING = """coalesce((
    SELECT start FROM timeline WHERE step = :step AND start < :since AND level IS NOT NULL
    ORDER BY start DESC LIMIT 1), :since)"""


class UnsavedBuckets:
    """What has happened since the last save, by the second."""

    def __init__(self) -> None:
        self.seconds: dict[int, Bucket] = {}
        self._last_level: tuple[int, int | None] | None = None

    def _at(self, time: float) -> Bucket:
        second = int(time)
        if second not in self.seconds:
            if len(self.seconds) >= _MOST_UNSAVED:
                del self.seconds[next(iter(self.seconds))]
            self.seconds[second] = Bucket()
        return self.seconds[second]

    def add(self, events: Sequence[Event], usage: BudgetWatch | None) -> None:
        """`usage` is as the last of the events left it, or None if no directory is watched."""
        for event in events:
            match event:
                case ev.RequestEvent(is_verification=False):
                    _count_request(self._at(event.time), event)
                case ev.EvictionEvent():
                    self._at(event.time).evictions += 1
                case ev.DeletionEvent():
                    self._at(event.time).deletions += 1
                case ev.ExcursionEvent():
                    peak = event.peak_bytes if event.cause == "overshoot" else None
                    self._at(event.time).absorb(Bucket(excursions=1, peak=peak))
        if usage:
            self._add_levels(events, usage)

    def add_loss(self, time: float, seconds: float) -> None:
        self._at(time).seconds_lost += seconds

    def _add_levels(self, events: Sequence[Event], usage: BudgetWatch) -> None:
        """The level after each event, worked back from the level after the last."""
        changes = [
            (event.time, -(event.size or 0) if event.removes_file else event.size or 0)
            for event in events
            if event.removes_file or isinstance(event, ev.StoreEvent)
        ]
        level = usage.level - sum(change for _, change in changes)
        was_over = usage.current or any(isinstance(event, ev.ExcursionEvent) for event in events)
        for time, change in changes:
            level += change
            # Sizes from the log are rounded, which must not draw an excursion that never was.
            capped = level if was_over or not usage.budget else min(level, usage.budget)
            self.add_level(time, max(capped, 0), usage.budget)

    def add_level(self, time: float, level: int, budget: int | None) -> None:
        if (level, budget) != self._last_level:
            self._last_level = (level, budget)
            self._at(time).absorb(Bucket(peak=level, level=level, budget=budget))

    def forget_level(self) -> None:
        """Record the next level even if it has not changed, as a new database needs."""
        self._last_level = None

    def write(self, db: Database) -> None:
        """Call in the transaction that saves the events, and clear `seconds` once that has committed."""
        if not self.seconds:
            return
        table, unsaved = db.table("timeline"), sorted(self.seconds.items())
        first, last = unsaved[0][0], unsaved[-1][0]
        for step, kept in KEPT_SECONDS.items():
            rows = table.rows_where("step = ? AND start BETWEEN ? AND ?", [step, first - first % step, last])
            merged = _merged([*map(_bucket_from_row, rows), *unsaved], step)
            table.insert_all(
                ({"step": step, "start": start, **to_builtins(bucket)} for start, bucket in merged.items()),
                replace=True,
            )
            table.delete_where(
                f"step = :step AND start < :since AND start != {_OPENING}",
                {"step": step, "since": last - kept - step},
            )


def _bucket_from_row(row: dict[str, Any]) -> tuple[int, Bucket]:
    del row["step"]
    return row.pop("start"), Bucket(**row)


def _count_request(bucket: Bucket, request: ev.RequestEvent) -> None:
    uncached, output = request.uncached_tokens, request.output_tokens or 0
    bucket.requests += 1
    if request.cached_tokens:
        bucket.hits += 1
    if request.source == "disk":
        bucket.disk_tokens += request.cached_tokens
    else:
        bucket.memory_tokens += request.cached_tokens
    bucket.prefilled_tokens += uncached
    bucket.load_seconds += request.load_seconds or 0
    bucket.wait_seconds += request.waited_seconds or 0
    if request.prefill_seconds and uncached >= LEAST_PREFILLED:
        bucket.timed_tokens += uncached
        bucket.prefill_seconds += request.prefill_seconds
    if request.decode_speed and output >= LEAST_DECODED:
        bucket.decoded_tokens += output
        bucket.decode_seconds += output / request.decode_speed


def _merged(buckets: Iterable[tuple[int, Bucket]], step: int) -> dict[int, Bucket]:
    merged: dict[int, Bucket] = {}
    for time, bucket in buckets:
        if (start := time - time % step) not in merged:
            merged[start] = Bucket()
        merged[start].absorb(bucket)
    return merged


@dataclass(frozen=True, eq=False)
class Timeline:
    step: int
    buckets: Sequence[tuple[int, Bucket]] = ()
    """By start, oldest first. Quiet stretches have none."""
    prefill_speed: float | None = None
    """The mean over all that is kept, so that an estimate does not depend on one request."""

    def bins(self, end: int, width: int, count: int) -> list[Bucket]:
        """The `count` stretches of `width` seconds before `end`, each with the level that held in it."""
        bins, before, begin = [Bucket() for _ in range(count)], Bucket(), end - width * count
        for start, bucket in self.buckets:
            if start < end:
                (before if start < begin else bins[(start - begin) // width]).absorb(bucket)
        for bucket in bins:
            if before.level is not None:
                bucket.peak = max(bucket.peak or 0, before.level)
            if bucket.level is None:
                bucket.level, bucket.budget = before.level, before.budget
            before = bucket
        return bins

    def total(self, since: float) -> Bucket:
        total = Bucket()
        for start, bucket in self.buckets:
            if start + self.step > since:
                total.absorb(bucket)
        return total

    def seconds_saved(self, bucket: Bucket) -> float | None:
        """An estimate: what its cached tokens would have taken to prefill, less the time to load them."""
        if not self.prefill_speed:
            return None
        return max((bucket.memory_tokens + bucket.disk_tokens) / self.prefill_speed - bucket.load_seconds, 0)


def read_timeline(db: Database, now: float, span: float) -> Timeline:
    """In the finest resolution that is kept for `span` seconds."""
    step = next((step for step, kept in KEPT_SECONDS.items() if span <= kept), max(KEPT_SECONDS))
    bounds, table = {"step": step, "since": int(now - span) // step * step}, db.table("timeline")
    rows = [
        *table.rows_where(f"step = :step AND start = {_OPENING} AND start < :since", bounds),
        *table.rows_where("step = :step AND start >= :since", bounds, order_by="start"),
    ]
    (overall,) = db.query(
        "SELECT total(timed_tokens) / total(prefill_seconds) AS speed FROM timeline WHERE step = ?",
        [max(KEPT_SECONDS)],
    )
    return Timeline(step, [*map(_bucket_from_row, rows)], overall["speed"])
