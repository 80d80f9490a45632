"""Where the time and the disk went: the parts of a request's time, their sums, and what `usage` prints."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from ds4ctl.api.events import LOG_ENDED, Event, ProxiedEvent, RequestEvent

REVISABLE_EVENTS = 512
"""A correction reaches back over at most this many `request` and `proxied` events."""


class TimeSplit(NamedTuple):
    """Seconds. The first four do not overlap, and `lost` is a part of the last two of them."""

    waiting: float | None
    """None without the proxy."""
    loading: float
    prefilling: float
    decoding: float
    lost: float

    @property
    def parts(self) -> dict[str, float]:
        seconds = self.waiting or 0, self.loading, self.prefilling, self.decoding
        return dict(zip(("waiting", "loading", "prefilling", "decoding"), seconds, strict=True))

    @property
    def whole(self) -> float:
        return sum(self.parts.values())


def split_time(request: RequestEvent, counted_before: float = 0) -> TimeSplit:
    """For a request that was sent again, this leaves out the time that its earlier starts account for.

    `counted_before` is the prefill that this request repeats, and that is lost in an earlier one already.
    """
    prefill, decode = _work_of(request)
    lost = max((request.seconds_lost or 0) - counted_before, 0)
    if _was_thrown_away(request):
        lost = max(lost, decode or prefill)
    prefill, lost = prefill + request.unlogged_seconds, max(lost, request.unlogged_seconds)
    load = request.load_seconds or 0
    return TimeSplit(request.waited_seconds, load, prefill, decode, min(lost, prefill + decode))


def _was_thrown_away(request: RequestEvent) -> bool:
    return request.client_left or request.error not in (None, LOG_ENDED)


def _work_of(request: RequestEvent) -> tuple[float, float]:
    """The seconds of its prefill and of its decode."""
    prefill = request.prefill_seconds or _at_speed(request.prefilled_tokens, request.prefill_speed)
    busy = request.seconds
    if busy is None:
        # The log shows no end. The server worked as far as its progress lines go. If the client left, the
        # server worked until then, or until it was last seen to be busy.
        busy = prefill + _at_speed(request.output_tokens, request.decode_speed)
        if request.client_left and request.total_seconds is not None:
            busy = max(
                busy, request.total_seconds - (request.wait_seconds or 0), request.time - request.started_at
            )
    has_replied = request.prefill_seconds is not None or request.output_tokens
    prefill = min(prefill, busy) if has_replied else busy
    return prefill, busy - prefill


def _at_speed(tokens: int | None, speed: float | None) -> float:
    return tokens / speed if tokens and speed else 0


class UsageRow(Struct):
    """The work of one day, client or model. The ledger stores these, so a change needs a migration."""

    name: str | None = None
    requests: int = 0
    unserved: int = 0
    """Those that were refused, or given up before they began. They count only here and in `wait_seconds`."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    wait_seconds: float | None = None
    load_seconds: float = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0
    lost_seconds: float = 0

    @property
    def time(self) -> TimeSplit:
        return TimeSplit(
            self.wait_seconds, self.load_seconds, self.prefill_seconds, self.decode_seconds, self.lost_seconds
        )

    def less(self, other: "UsageRow") -> "UsageRow":
        pairs = zip(astuple(self)[1:], astuple(other)[1:], strict=True)
        return UsageRow(self.name, *(ours - theirs if theirs else ours for ours, theirs in pairs))

    @staticmethod
    def total(rows: Sequence["UsageRow"], name: str | None = None) -> "UsageRow":
        total = UsageRow(name)
        columns = zip(*map(astuple, rows), strict=False)
        for field, values in zip(UsageRow.__struct_fields__, columns, strict=False):
            if field != "name" and any(value is not None for value in values):
                setattr(total, field, round(sum(filter(None, values)), 3))
        return total


def work_in(events: Iterable[Event]) -> Iterator[tuple[RequestEvent | ProxiedEvent, UsageRow]]:
    """Each event that is work, with its row. A prefill that is cut and then repeated is lost only once."""
    cut_prefills: dict[str | None, float] = {}
    for event in events:
        if isinstance(event, ProxiedEvent) and event.is_unserved:
            yield event, UsageRow(unserved=1, wait_seconds=max(event.time - event.started_at, 0))
        elif isinstance(event, RequestEvent):
            before = cut_prefills.pop(event.conversation, 0)
            time = split_time(event, before)
            if _was_thrown_away(event) and not time.decoding:
                cut_prefills[event.conversation] = max(before, time.prefilling)
            row = UsageRow(
                requests=int(event.earlier_seconds is None),
                prompt_tokens=event.prompt_tokens,
                cached_tokens=event.cached_tokens,
                output_tokens=event.output_tokens or 0,
                wait_seconds=time.waiting,
                load_seconds=time.loading,
                prefill_seconds=time.prefilling,
                decode_seconds=time.decoding,
                lost_seconds=time.lost,
            )
            yield event, row


class RecentWork:
    """Follows `work_in` as events are added and corrected, so that running sums agree with `usage`."""

    def __init__(self) -> None:
        self._events: dict[int, Event] = {}
        self._counted: dict[int, UsageRow] = {}

    def changes(self, events: Iterable[Event]) -> list[tuple[Event, UsageRow]]:
        """What these new or corrected events add to the sums. A correction can change a later loss."""
        work = {e.id or 0: e for e in events if isinstance(e, (RequestEvent, ProxiedEvent))}
        oldest = next(iter(self._events), 0)
        if not (work := {number: event for number, event in work.items() if number >= oldest}):
            return []
        self._events |= work
        changes: list[tuple[Event, UsageRow]] = []
        first = min(work)
        for event, row in work_in(self._events.values()):
            number = event.id or 0
            if number >= first and row != (before := self._counted.get(number, UsageRow())):
                self._counted[number] = row
                changes.append((event, row.less(before)))
        for number in list(islice(self._events, max(len(self._events) - REVISABLE_EVENTS, 0))):
            del self._events[number]
            self._counted.pop(number, None)
        return changes


class DiskUse(Struct, frozen=True):
    """Bytes on the disk. A file counts once, in the first of these parts that holds it."""

    models: int
    cache: int
    builds: int
    checkout: int
    logs: int
    database: int
    other: int
    """The rest of the home."""
    total: int
