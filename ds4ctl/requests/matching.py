"""Decides which of the proxy's sends a request in the log is. The log has no ids, so this uses times."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ds4ctl.api.status import RunningRequest
from ds4ctl.proxy.journal import Entry

READ_LAG = 3
"""A line that is read as the log grows gets the time of reading, which is at most this many seconds late."""
USUAL_LAG = 0.25
_LEAST_START = 0.02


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


def candidates(request: RunningRequest, sends: Iterable[Send], slots: int, starts_all: bool) -> list[Send]:
    """The sends, given oldest first, that this request can be. `starts_all` if the server drops none."""
    found = []
    # With batching, the log cannot tell the starts of two requests with equal lengths apart.
    limit = latest(request.started_at if slots == 1 or request.seconds is None else request.updated_at)
    for send in sends:
        if send.time > limit:
            break
        has_started = send.was_answered or send.was_delivered
        if not (has_started and send.until < request.started_at - READ_LAG):
            found.append(send)
            was_there = max(request.started_at, send.time + _LEAST_START) <= send.until < math.inf
            if slots == 1 and (send.was_answered or was_there or (starts_all and send.entry.left)):
                break  # One slot serves requests in order.
    return found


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


def best_match(request: RunningRequest, sends: list[Send]) -> Send | None:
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

    return delivery_of(request, sends) or min(sends, key=doubts, default=None)
