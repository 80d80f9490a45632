"""The ledger summed by time, so that a chart costs the same however many events there are."""

import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter

from ds4ctl.api.events import Event
from ds4ctl.cache.ledger.excursions import BudgetWatch

KEPT_SECONDS = {1: 15 * 60, 15: 6 * 3600, 300: 7 * 86400}
"""How long each resolution, in seconds, is kept."""
_MOST_UNSAVED = 50_000
# Below these, fixed costs swamp a speed.
_LEAST_PREFILLED, _LEAST_DECODED = 256, 8
_LEVEL_CHANGES = {"store": 1, "eviction": -1, "consumed": -1, "discarded": -1, "replaced": -1, "deletion": -1}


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
    seconds_lost: float = 0
    peak: int | None = None
    level: int | None = None
    """The cache's size at the end. None if it did not change."""
    budget: int | None = None

    def absorb(self, later: "Bucket") -> None:
        for name, amount in zip(_SUMS, _sums_of(later), strict=True):
            if amount:
                setattr(self, name, getattr(self, name) + amount)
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


_COLUMNS = tuple(field.name for field in fields(Bucket))
_SUMS = _COLUMNS[:-3]
_sums_of, _row_of = attrgetter(*_SUMS), attrgetter(*_COLUMNS)
_ADD = f"""
    INSERT INTO timeline (step, start, {", ".join(_COLUMNS)}) VALUES (?, ?{", ?" * len(_COLUMNS)})
    ON CONFLICT (step, start) DO UPDATE SET {", ".join(f"{n} = {n} + excluded.{n}" for n in _SUMS)},
        peak = coalesce(max(peak, excluded.peak), peak, excluded.peak),
        level = coalesce(excluded.level, level),
        budget = CASE WHEN excluded.level IS NULL THEN budget ELSE excluded.budget END"""
# The last level before a time still holds at that time, so its row is read, and kept, with the later ones.
_OPENING = """coalesce((
    SELECT start FROM timeline WHERE step = :step AND start < :since AND level IS NOT NULL
    ORDER BY start DESC LIMIT 1), :since)"""


class UnsavedBuckets:
    """What has happened since the last save, by the second."""

    def __init__(self) -> None:
        self.seconds: dict[int, Bucket] = {}
        self.last_level: tuple[int, int | None] | None = None

    def _at(self, time: float) -> Bucket:
        second = int(time)
        if second not in self.seconds:
            if len(self.seconds) >= _MOST_UNSAVED:
                del self.seconds[next(iter(self.seconds))]
            self.seconds[second] = Bucket()
        return self.seconds[second]

    def note(self, events: Sequence[Event], usage: BudgetWatch | None) -> None:
        """`usage` is as the last of the events left it, or None if no directory is watched."""
        for event in events:
            if event.kind == "request":
                _count_request(self._at(event.time), event)
            elif event.kind == "eviction":
                self._at(event.time).evictions += 1
            elif event.kind == "deletion":
                self._at(event.time).deletions += 1
            elif event.kind == "excursion":
                slot = self._at(event.time)
                slot.excursions += 1
                if event.detail["cause"] == "overshoot":
                    slot.peak = max(slot.peak or 0, event.detail["peak_bytes"])
        if usage:
            self._retrace(events, usage)

    def _retrace(self, events: Sequence[Event], usage: BudgetWatch) -> None:
        """The level after each event, worked back from the level after the last."""
        changes = [
            (e.time, _LEVEL_CHANGES[e.kind] * (e.size or 0)) for e in events if e.kind in _LEVEL_CHANGES
        ]
        level = usage.level - sum(change for _, change in changes)
        was_over = usage.current or any(event.kind == "excursion" for event in events)
        for time, change in changes:
            level += change
            # Sizes from the log are rounded, which must not draw an excursion that never was.
            capped = level if was_over or not usage.budget else min(level, usage.budget)
            self.note_level(time, max(capped, 0), usage.budget)

    def note_level(self, time: float, level: int, budget: int | None) -> None:
        if (level, budget) != self.last_level:
            self.last_level = (level, budget)
            self._at(time).absorb(Bucket(peak=level, level=level, budget=budget))

    def write(self, connection: sqlite3.Connection) -> None:
        """Call in the transaction that saves the events, and clear `seconds` once that has committed."""
        if not self.seconds:
            return
        ordered = sorted(self.seconds.items())
        for step, kept in KEPT_SECONDS.items():
            rows = [(step, start, *_row_of(slot)) for start, slot in _merged(ordered, step).items()]
            connection.executemany(_ADD, rows)
            connection.execute(
                f"DELETE FROM timeline WHERE step = :step AND start < :since AND start != {_OPENING}",
                {"step": step, "since": ordered[-1][0] - kept - step},
            )


def _count_request(slot: Bucket, event: Event) -> None:
    request = event.detail
    cached, output = request["cached_tokens"], request["output_tokens"] or 0
    new = request["prompt_tokens"] - cached
    slot.requests += 1
    slot.hits += cached > 0
    slot.disk_tokens += cached if request["source"] == "disk" else 0
    slot.memory_tokens += cached if request["source"] != "disk" else 0
    slot.prefilled_tokens += new
    slot.load_seconds += request["load_seconds"] or 0
    slot.seconds_lost += request.get("seconds_lost") or 0
    if request["prefill_seconds"] and new >= _LEAST_PREFILLED:
        slot.timed_tokens += new
        slot.prefill_seconds += request["prefill_seconds"]
    if request["decode_speed"] and output >= _LEAST_DECODED:
        slot.decoded_tokens += output
        slot.decode_seconds += output / request["decode_speed"]


def _merged(slots: Iterable[tuple[int, Bucket]], step: int) -> dict[int, Bucket]:
    merged: dict[int, Bucket] = {}
    for time, slot in slots:
        if (start := time - time % step) not in merged:
            merged[start] = Bucket()
        merged[start].absorb(slot)
    return merged


@dataclass(frozen=True, eq=False)
class Timeline:
    step: int
    slots: Sequence[tuple[int, Bucket]] = ()
    """By start, oldest first. Quiet stretches have none."""
    prefill_speed: float | None = None
    """Over all that is kept, so that an estimate does not hang on one request."""

    def bins(self, end: int, width: int, count: int) -> list[Bucket]:
        """The `count` stretches of `width` seconds before `end`, each with the level that held in it."""
        bins, before, begin = [Bucket() for _ in range(count)], Bucket(), end - width * count
        for start, slot in self.slots:
            if start < end:
                (before if start < begin else bins[(start - begin) // width]).absorb(slot)
        for slot in bins:
            if before.level is not None:
                slot.peak = max(slot.peak or 0, before.level)
            if slot.level is None:
                slot.level, slot.budget = before.level, before.budget
            before = slot
        return bins

    def total(self, since: float) -> Bucket:
        slots = [slot for start, slot in self.slots if start + self.step > since]
        total = Bucket(*map(sum, zip(*map(_sums_of, slots), strict=True)))
        total.peak = max((slot.peak for slot in slots if slot.peak is not None), default=None)
        if last := next((slot for slot in reversed(slots) if slot.level is not None), None):
            total.level, total.budget = last.level, last.budget
        return total

    def seconds_saved(self, slot: Bucket) -> float | None:
        """An estimate: what its cached tokens would have taken to prefill, less the time to load them."""
        if not self.prefill_speed:
            return None
        return max((slot.memory_tokens + slot.disk_tokens) / self.prefill_speed - slot.load_seconds, 0)


def step_for(span: float) -> int:
    """The finest resolution that is kept for this long."""
    return next((step for step, kept in KEPT_SECONDS.items() if span <= kept), max(KEPT_SECONDS))


def read_timeline(connection: sqlite3.Connection, now: float, span: float) -> Timeline:
    step = step_for(span)
    select = f"SELECT start, {', '.join(_COLUMNS)} FROM timeline WHERE step = :step AND"
    rows = connection.execute(
        f"{select} start = {_OPENING} AND start < :since UNION ALL {select} start >= :since ORDER BY start",
        {"step": step, "since": int(now - span) // step * step},
    )
    slots = [(start, Bucket(*values)) for start, *values in rows]
    (speed,) = connection.execute(
        "SELECT total(timed_tokens) / total(prefill_seconds) FROM timeline WHERE step = ?",
        [max(KEPT_SECONDS)],
    ).fetchone()
    return Timeline(step, slots, speed)
