"""Decides which of the proxy's sends a request in the log is. The log has no ids, so this uses times."""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations, takewhile
from typing import NamedTuple

from ds4ctl.api.status import RunningRequest
from ds4ctl.proxy.journal import Change, Entry

READ_LAG = 3
"""A line that is read as the log grows gets the time of reading, which is at most this many seconds late."""
USUAL_LAG = 0.25
_LEAST_START = 0.01


class Send(NamedTuple):
    """One of the times that a request went to the server."""

    entry: Entry
    number: int

    @property
    def time(self) -> float:
        return self.entry.sent[self.number]

    @property
    def is_last(self) -> bool:
        return self.number == len(self.entry.sent) - 1

    @property
    def until(self) -> float:
        """When the proxy stopped waiting for it."""
        return (self.entry.ended or math.inf) if self.is_last else self.entry.sent[self.number + 1]

    @property
    def was_answered(self) -> bool:
        """If so, the log has its start. A send that was given up sooner may never have started."""
        return self.is_last and self.entry.answered is not None

    @property
    def was_delivered(self) -> bool:
        entry = self.entry
        return self.is_last and entry.ended is not None and entry.left is None and entry.error is None


def latest(time: float) -> float:
    """The latest that a line can have been written. A time in whole seconds is the line's own stamp."""
    return time + 1 if time % 1 == 0 else time + 0.001


def earliest(time: float) -> float:
    return time - READ_LAG if time % 1 > 0 else time


def candidates(request: RunningRequest, sends: Iterable[Send], slots: int) -> list[Send]:
    """The sends, given oldest first, that this request can be."""
    # With batching, the log cannot tell the starts of two requests with equal lengths apart.
    limit = latest(request.started_at if slots == 1 or request.seconds is None else request.updated_at)
    return [
        send
        for send in takewhile(lambda send: send.time <= limit, sends)
        if not ((send.was_answered or send.was_delivered) and send.until < request.started_at - READ_LAG)
    ]


def delivery_of(request: RunningRequest, sends: Iterable[Send]) -> Send | None:
    """The send whose client got a whole reply when this request finished."""
    if request.seconds is None or request.error:
        return None
    fitting = [
        send
        for send in sends
        if send.was_delivered
        and request.updated_at - READ_LAG <= send.until <= latest(request.updated_at) + USUAL_LAG
        and send.until - send.time >= request.seconds - USUAL_LAG
        and send.entry.prompt_tokens in (None, request.prompt_tokens)
    ]
    return min(fitting, key=lambda send: (send.entry.prompt_tokens is None, send.until), default=None)


def _is_ahead(abandoned: Send, delivery: Send, request: RunningRequest, next_start: float) -> bool:
    """Whether the request is the abandoned one, which the one slot may have served first or dropped."""
    entry = delivery.entry
    if entry.prompt_tokens and not (
        entry.change == Change.REPEATED and entry.follows == abandoned.entry.request_id
    ):
        return False
    # A request starts before its answer. If no other start came by then, this one is the delivered one.
    answered = entry.answered or delivery.until
    return abandoned.was_answered or answered > latest(request.updated_at) or earliest(next_start) <= answered


def best_match(
    request: RunningRequest, sends: list[Send], slots: int, next_start: float = math.inf
) -> Send | None:
    """`next_start` is the time of the next request's start, if that has been read."""

    def doubts(send: Send) -> tuple[bool, ...]:
        entry, is_over = send.entry, send.until < math.inf
        return (
            entry.prompt_tokens not in (None, request.prompt_tokens),
            # A server that ends requests silently also drops those whose clients leave before their turn.
            request.outcome in (None, "unfinished")
            and send.until < max(request.started_at - USUAL_LAG, send.time + _LEAST_START),
            request.outcome is not None and (send.was_delivered or not is_over),
            send.was_answered and request.phase == "prefill" and request.seconds is None,
        )

    if not (delivery := delivery_of(request, sends)):
        return min(sends, key=doubts, default=None)
    abandoned = (each for each in sends[: sends.index(delivery)] if each.is_last and each.entry.left)
    ahead = (each for each in abandoned if slots == 1 and _is_ahead(each, delivery, request, next_start))
    return next(ahead, delivery)


def sorted_by_size(requests: Sequence[RunningRequest], matches: Sequence[Send | None]) -> list[Send | None]:
    """Batched requests that start together log in any order, so the longer body gets the longer prompt."""
    sends, by_length = list(matches), sorted(range(len(requests)), key=lambda at: requests[at].prompt_tokens)
    for shorter, longer in combinations(by_length, 2):
        one, other = sends[shorter], sends[longer]
        if one and other and one.entry.body_bytes > other.entry.body_bytes:
            first_start = min(requests[shorter].started_at, requests[longer].started_at)
            if max(one.time, other.time) <= latest(first_start):
                sends[shorter], sends[longer] = other, one
    return sends
