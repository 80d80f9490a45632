"""Whether a process's memory grows steadily, for no reason that we know of.

Time is cut into spans, and only the lowest reading of each is kept, so that a request's scratch space does
not count. A server touches its context buffers as they fill, so a rise counts only while no context has gone
deeper than before.
"""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from ds4ctl.units import MIB

LEAST_GROWTH = 512 * MIB
# Three hours catch a fast leak. A day and a week catch slow ones, and those that pause overnight.
_SPAN_SECONDS = (1800, 4 * 3600, 28 * 3600)
_STEPS = 6
_LEAST_RISING_STEPS = 4
_SAME_DEPTH = 1.01


@dataclass(frozen=True)
class Growth:
    bytes: int
    seconds: float


@dataclass
class _Span:
    start: float
    floor: int
    first_depth: int
    last_depth: int


class GrowthWatch:
    """Follows one process, from the time when it has loaded its model."""

    def __init__(self) -> None:
        self._scales = {seconds: deque[_Span](maxlen=_STEPS + 2) for seconds in _SPAN_SECONDS}

    def add(self, time: float, size: int, depth: int) -> None:
        """`depth` is the longest context that the server has held so far, in tokens."""
        for seconds, spans in self._scales.items():
            if not spans or time - spans[-1].start >= seconds:
                spans.append(_Span(time, size, spans[-1].last_depth if spans else depth, depth))
            span = spans[-1]
            span.floor, span.last_depth = min(span.floor, size), depth

    def growth(self, allowance: int = 0) -> Growth | None:
        """`allowance` is growth that is expected although the deepest context stays the same."""
        found = (_steady(list(spans)[:-1], LEAST_GROWTH + allowance) for spans in self._scales.values())
        return next(filter(None, found), None)


def _steady(spans: list[_Span], least: int) -> Growth | None:
    if len(spans) <= _STEPS:
        return None
    steps = [_unexplained(before, after) for before, after in pairwise(spans)]
    total = sum(steps)
    rising = sum(step >= total / (4 * _STEPS) for step in steps)
    if total < least or rising < _LEAST_RISING_STEPS or min(steps) < -total / _STEPS:
        return None
    return Growth(total, spans[-1].start - spans[0].start)


def _unexplained(before: _Span, after: _Span) -> int:
    step = after.floor - before.floor
    return min(step, 0) if after.last_depth > before.first_depth * _SAME_DEPTH else step
