"""Follows the prefills that passed a point at which a checkpoint was due, and saved none."""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

from ds4ctl.api import events as ev
from ds4ctl.doctor.context import Context, Loss
from ds4ctl.doctor.counts import Line
from ds4ctl.doctor.guessing import remember
from ds4ctl.doctor.rules.cache import MISSING_CHECKPOINTS
from ds4ctl.doctor.turns import LEAST_LOSS, Turn, span_of

_MOST_GAPS = 16


class Gap(NamedTuple):
    points: range
    """The lengths at which a checkpoint was due."""
    form: str
    line: Line


class UnsavedPrefills:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._stores: deque[ev.StoreEvent] = deque(maxlen=64)
        self._gaps: dict[str, list[Gap]] = {}
        """By conversation."""

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.StoreEvent) and event.reason in ("cold", "continued"):
            self._stores.append(event)

    def follow(self, turn: Turn) -> None:
        request, setup = turn.event, self.context.setup
        if not (request and setup.has_cache) or request.prefilled_tokens < LEAST_LOSS or setup.continued == 0:
            return
        schedule, end = setup.schedule, request.cached_tokens + request.prefilled_tokens
        saved = {each.tokens or 0 for each in self._stores if each.time >= request.started_at}
        marks = [turn.cached, *sorted(each for each in saved if turn.cached < each < end), end]
        for start, stop in pairwise(marks):
            points = range(start - start % schedule.step + schedule.step, stop, schedule.step)
            if not any(point % schedule.prefill_chunk == 0 for point in points):
                # With the server's own defaults, every second point is passed over, which costs little.
                form = "interval" if len(points) >= 2 else None
            else:
                # A prefill on the grid does save. Its lines were left out, or its conversation has images.
                form = "off-grid" if start % schedule.prefill_chunk else None
            if form and not self.context.last_store_failed:
                line = Line(turn.time, f"{span_of(request)} saved nothing from token {start} to {stop}")
                earlier = self._gaps.get(turn.conversation, [])[1 - _MOST_GAPS :]
                remember(self._gaps, turn.conversation, [*earlier, Gap(points, form, line)])

    def loss_of(self, turn: Turn, unchanged: int) -> Loss | None:
        """The checkpoint that should have served a turn whose first `unchanged` tokens were known."""
        setup, banner = self.context.setup, self.context.banner
        # The server neither saves nor loads a conversation that has images.
        if not setup.has_cache or (turn.miss and turn.miss.images_differ) or self.context.last_store_failed:
            return None
        gaps = self._gaps.get(turn.conversation, [])
        if setup.continued == 0 and banner:
            interval = setup.advised_interval
            gaps = [
                Gap(
                    range(interval, unchanged + 1, interval),
                    "off",
                    Line(banner.time, "KV disk cache continued=0"),
                )
            ]
        due = ((point, gap) for gap in gaps for point in gap.points if turn.cached < point <= unchanged)
        point, gap = max(due, key=lambda each: each[0], default=(0, None))
        return Loss(MISSING_CHECKPOINTS, point, gap.form, [gap.line]) if gap else None
