"""Joins the proxy's journal to the requests in the server's log, so that each request is one record."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ds4ctl.api.events import ProxiedEvent, RequestEvent
from ds4ctl.api.status import RunningRequest
from ds4ctl.api.usage import split_time
from ds4ctl.ds4.log import records as r
from ds4ctl.ds4.spare_links import discarded_by_prefill
from ds4ctl.proxy.journal import Entry, ErrorKind
from ds4ctl.requests.journal_reader import read_entries
from ds4ctl.requests.matching import (
    READ_LAG,
    USUAL_LAG,
    Send,
    best_match,
    candidates,
    delivery_of,
    latest,
    sorted_by_size,
)
from ds4ctl.requests.tracker import RequestTracker

MOST_PENDING = 4096
_LONGEST_LOOKUP_SECONDS = 60
_LONGEST_CHUNK_SECONDS = 600
_LONGEST_SAVE_SECONDS = 3
_LOOK_SECONDS = 0.005
_REMEMBERED_SENDS = 64
_WORK = ("prefilled_tokens", "prefill_seconds", "prefill_speed", "output_tokens", "decode_speed", "seconds")


@dataclass
class Pending:
    entry: Entry
    done: int = 0
    """How many of its sends have been matched or passed over."""
    recorded_seconds: float | None = None
    """If it has events already, how much of its time they account for."""


@dataclass
class JoinState:
    """It is saved together with the events that came of it. Its fields are stored in the ledger."""

    offsets: dict[int, int] = field(default_factory=dict)
    read_until: float = 0
    pending: dict[str, Pending] = field(default_factory=dict)
    ended: list[Entry] = field(default_factory=list)
    """The entries that have no `proxied` event yet."""
    abandoned: tuple[str | None, float] | None = None
    """If the last request's client left: that client, and when."""


class Join:
    def __init__(self, journal: Path | None = None, state: JoinState | None = None) -> None:
        self._journal, self.state = journal, state or JoinState()
        self.late_totals: dict[str, float] = {}
        """By request id, the whole times that became known only after their requests' events."""
        self._dropped: set[str] = set()
        self._recorded: deque[Send] = deque(maxlen=_REMEMBERED_SENDS)
        """A batched request may end after those that it waited for."""
        self._given_up: dict[str | None, tuple[RunningRequest, float]] = {}
        """By id, the open requests that have events already, each with its `updated_at` before new lines."""
        self.starts: deque[float] = deque()
        """The times of the starts that have been read from the log, and whose turn has not come."""

    def expect_starts(self, times: Iterable[float]) -> None:
        self.starts = deque(times)

    def take_late_totals(self) -> dict[str, float]:
        totals, self.late_totals = self.late_totals, {}
        return totals

    def take_dropped(self) -> set[str]:
        """The ids of requests that were sent and never began. Call it after `take_proxied`."""
        dropped, self._dropped = self._dropped, set()
        return dropped

    def take_late_work(self) -> dict[str | None, RunningRequest]:
        """By id, the requests that the server has worked on since `give_up` made their events."""
        given_up, self._given_up = self._given_up, {}
        return {key: request for key, (request, before) in given_up.items() if request.updated_at > before}

    def note_line(self, line: r.Record, tracker: RequestTracker) -> None:
        """Call this before the tracker has the line. A stopped request logs no end, but others show it."""
        for request in tracker.open if self._journal else ():
            if request.client_left:
                self._given_up.setdefault(request.request_id, (request, request.updated_at))
            if tracker.slots > 1 or tracker.hits or tracker.misses:
                continue
            if discarded_by_prefill(line):
                request.updated_at = max(request.updated_at, line.time)
            elif isinstance(line, (r.LiveMiss, r.Hit, r.PromptStart)):
                # The next request's first line. If that request was kept waiting, the slot was busy till now.
                freed = line.time - ((line.seconds or 0) if isinstance(line, r.Hit) else 0)
                if any(
                    latest(request.started_at) < send.time < freed - _LONGEST_SAVE_SECONDS < send.until
                    for send in self._sends()
                ):
                    request.updated_at = max(request.updated_at, freed)

    def read(self, until: float = math.inf) -> bool:
        """Read what was written up to that time. Call it after reading the log. False if nothing was new."""
        state, has_read = self.state, False
        while self._journal and state.read_until <= until + READ_LAG:
            if (entries := read_entries(self._journal, state.offsets)) is None:
                break
            has_read = True
            for entry in entries:
                self._add(entry)
        return has_read

    def skip_to_end(self) -> None:
        self.read()
        self.state.ended.clear()

    def _add(self, entry: Entry) -> None:
        state, entry.digests = self.state, None
        state.read_until = entry.ended or max(entry.sent, default=entry.arrived)
        pending = state.pending.setdefault(entry.request_id, Pending(entry))
        pending.entry = entry
        if entry.ended is not None:
            if pending.recorded_seconds is not None:
                self.late_totals[entry.request_id] = round(entry.ended - entry.arrived, 3)
            if not entry.is_own:
                state.ended.append(entry)
            if entry.error in (ErrorKind.REJECTED, ErrorKind.CONTEXT_FULL) and entry.status not in (200, 500):
                # The server logs nothing of a request that it rejects.
                pending.entry = msgspec.structs.replace(entry, sent=entry.sent[:-1])
            self._pass(pending, pending.done)
        if len(state.pending) > MOST_PENDING:
            del state.pending[next(iter(state.pending))]

    def _pass(self, pending: Pending, done: int) -> None:
        pending.done, entry = done, pending.entry
        if entry.ended is not None and done >= len(entry.sent):
            del self.state.pending[entry.request_id]
            if entry.sent and entry.error and entry.answered is None and pending.recorded_seconds is None:
                self._dropped.add(entry.request_id)

    def on_listening(self, time: float) -> None:
        """What the last server died before starting, this one will not start."""
        self.state.abandoned = None
        for send in self._sends():
            if send.time < time and send.until < math.inf and not (send.was_answered or send.was_delivered):
                self._pass(self.state.pending[send.entry.request_id], send.number + 1)

    def take_proxied(self, until: float = math.inf) -> Iterator[ProxiedEvent]:
        ended = self.state.ended
        while ended and (ended[0].ended or 0) <= until:
            yield _proxied_event(ended.pop(0))

    def _sends(self) -> list[Send]:
        pending = self.state.pending.values()
        sends = (Send(each.entry, n) for each in pending for n in range(each.done, len(each.entry.sent)))
        return sorted(sends, key=lambda send: send.time)

    def _likeliest(self, request: RunningRequest, sends: list[Send], slots: int) -> Send | None:
        next_start = self.starts[0] if self.starts else math.inf
        return best_match(request, candidates(request, sends, slots), slots, next_start)

    def _match(self, request: RunningRequest, slots: int) -> Send | None:
        """The proxy writes a request's end a moment after the server logs it, which is worth waiting for."""
        give_up_at = min(request.updated_at, time.time()) + USUAL_LAG
        while True:
            sends = candidates(request, self._sends(), slots)
            is_awaited = request.seconds is not None and any(send.until == math.inf for send in sends)
            if not is_awaited or delivery_of(request, sends) or time.time() >= give_up_at:
                return self._likeliest(request, sends, slots)
            time.sleep(_LOOK_SECONDS)
            self.read()

    def records(self, ended: Sequence[RunningRequest], tracker: RequestTracker) -> list[RequestEvent]:
        """The events of requests that the log shows to be over."""
        return [
            self._record(request, self._match(request, tracker.slots), tracker)
            for request in ended
            if not request.client_left  # `give_up` has made its event.
        ]

    def _record(self, request: RunningRequest, send: Send | None, tracker: RequestTracker) -> RequestEvent:
        fields = msgspec.structs.asdict(request)
        fields.update(time=request.updated_at, tokens=request.prompt_tokens)
        event = msgspec.convert(fields, RequestEvent)
        if send is None:
            return event
        state, entry = self.state, send.entry
        began = _true_start(event, send, tracker.slots)
        _describe(event, send, began)
        ahead, left_at = state.abandoned or (None, -math.inf)
        is_blocked = send.time - left_at < _LONGEST_CHUNK_SECONDS
        in_server = began - send.time - (event.load_seconds or 0)
        if in_server > _LONGEST_SAVE_SECONDS and (is_blocked or tracker.slots > 1):
            # The proxy had a slot for it, but the server was busy with an abandoned request or another slot.
            event.queued_seconds = round(entry.queued_seconds + in_server, 3)
            at_work = self._at_work_before(send, began) if tracker.slots > 1 else []
            clients = filter(None, at_work or [ahead if is_blocked else None])
            event.behind = tuple(dict.fromkeys([*entry.behind, *clients]))
        self._recorded.append(send)
        state.abandoned = (entry.client, entry.left) if entry.left else None
        overtaken = send.time
        if tracker.slots > 1:
            running = (each.started_at for each in tracker.open if not each.client_left)
            overtaken = min([send.time, *running]) - _LONGEST_LOOKUP_SECONDS
        pending = state.pending[entry.request_id]
        event.earlier_seconds = pending.recorded_seconds
        pending.recorded_seconds = round((pending.recorded_seconds or 0) + split_time(event).whole, 3)
        for each in self._sends():
            if each.time < overtaken or each == send:
                self._pass(state.pending[each.entry.request_id], each.number + 1)
        return event

    def _at_work_before(self, send: Send, began: float) -> list[str | None]:
        """The clients that had the other slots while this send waited in the server."""
        return [
            each.entry.client
            for each in (*self._recorded, *self._sends())
            if each.entry.request_id != send.entry.request_id
            and each.time < began - _LONGEST_SAVE_SECONDS
            and each.until > send.time + _LONGEST_SAVE_SECONDS
        ]

    def _blocks_another(self, tracker: RequestTracker, now: float) -> bool:
        """Whether the one slot keeps a later request waiting, which shows that it is still at work."""
        return tracker.slots == 1 and any(
            send.until == math.inf and send.time > max(request.started_at, now - _LONGEST_CHUNK_SECONDS)
            for send in self._sends()
            for request in tracker.open
        )

    def give_up(self, tracker: RequestTracker, now: float, silence: float) -> list[RequestEvent]:
        """The events of requests that have been silent since their clients left. A cancelled one logs no end.

        They stay in the tracker, in case the server was only slow.
        """
        events = []
        for request in sorted(tracker.open, key=lambda request: request.updated_at):
            if (
                request.client_left
                or now - request.updated_at <= silence
                or self._blocks_another(tracker, now)
            ):
                continue
            ended = msgspec.structs.replace(request, outcome="unfinished")
            send = self._likeliest(ended, self._sends(), tracker.slots)
            if send and send.is_last and now - (send.entry.left or math.inf) > silence:
                events.append(self._record(ended, send, tracker))
                request.request_id, request.client = send.entry.request_id, send.entry.client
                request.client_left, request.is_cancelled = True, send.entry.error == ErrorKind.CANCELLED
        return events

    def running(self, tracker: RequestTracker, now: float, silence: float) -> list[RunningRequest]:
        """Copies of the requests that the server works on, each with what the journal knows of it."""
        running, sends, matches = [], self._sends(), list[Send | None]()
        for request in tracker.open:
            # With batching, this is only the likeliest send. The proof comes with the request's end.
            send = None if request.client_left else self._likeliest(request, sends, tracker.slots)
            matches.append(send)
            if send:
                sends.remove(send)
        for request, send in zip(tracker.open, sorted_by_size(tracker.open, matches), strict=True):
            shown = copy(request)
            if send:
                entry = send.entry
                shown.request_id, shown.client = entry.request_id, entry.client
                shown.conversation = entry.conversation
                shown.wait_seconds = round(max(request.started_at, send.time) - entry.arrived, 3)
                shown.client_left = entry.left is not None
                shown.is_cancelled = entry.error == ErrorKind.CANCELLED
            if not request.client_left or now - request.updated_at <= silence:
                running.append(shown)
        return running


def add_late_work(event: RequestEvent, request: RunningRequest) -> None:
    event.time, event.outcome = (
        round(max(event.time, request.updated_at), 3),
        request.outcome or event.outcome,
    )
    for name in _WORK:
        setattr(event, name, getattr(request, name))


def _true_start(event: RequestEvent, send: Send, slots: int) -> float:
    """The server's own clock is finer than the stamps, and tells batched requests of equal length apart."""
    began = event.started_at
    if send.was_delivered and event.seconds is not None:
        by_clock = min(send.until, latest(event.time)) - event.seconds
        began = by_clock if slots > 1 else min(by_clock, latest(began))
    return max(began, send.time)


def _describe(event: RequestEvent, send: Send, began: float) -> None:
    entry = send.entry
    event.request_id, event.client, event.is_verification = entry.request_id, entry.client, entry.is_own
    event.conversation, event.follows, event.opening = entry.conversation, entry.follows, entry.opening
    event.change = entry.change.value if entry.change else None
    event.arrived_at = round(entry.arrived, 3)
    event.wait_seconds = round(began - entry.arrived, 3)
    event.queued_seconds, event.held_seconds = round(entry.queued_seconds, 3), round(entry.held_seconds, 3)
    event.behind, event.client_left = entry.behind, send.is_last and entry.left is not None
    event.total_seconds = None if entry.ended is None else round(entry.ended - entry.arrived, 3)
    if event.outcome == "unfinished" and event.client_left and not event.error:
        event.time = max(event.time, entry.left or 0)
        event.error = "cancelled" if entry.error == ErrorKind.CANCELLED else "the client left"


def _proxied_event(entry: Entry) -> ProxiedEvent:
    is_too_long = entry.error == ErrorKind.CONTEXT_FULL
    return ProxiedEvent(
        time=entry.ended or 0,
        request_id=entry.request_id,
        started_at=entry.arrived,
        path=entry.path,
        client=entry.client,
        held_seconds=round(entry.held_seconds, 3),
        forwarded_at=max(entry.sent, default=None),
        status=entry.status,
        error=entry.error.value if entry.error else None,
        prompt_tokens=entry.prompt_tokens if is_too_long else None,
        context_tokens=entry.context_tokens,
        resent=len(entry.sent) > 1,
    )
