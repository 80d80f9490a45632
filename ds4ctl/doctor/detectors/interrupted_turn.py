"""Watches for a stopped reply or a cancelled prefill that cost the conversation."""

import math
import re

from ds4ctl.api import events as ev
from ds4ctl.api.events import LOG_ENDED
from ds4ctl.doctor.context import Context, Loss
from ds4ctl.doctor.counts import Line
from ds4ctl.doctor.detectors.engine import FAILURES
from ds4ctl.doctor.rules.replies import DECODE_STALL, INTERRUPTED_TURN
from ds4ctl.doctor.turns import LEAST_LOSS, SLACK, TINY_PROMPT, Classification, Turn, may_continue, span_of
from ds4ctl.requests.tracker import SHUT_DOWN, WENT_AWAY

_CLIENT_LEFT = re.compile(
    r"client|cancel|interrupt|stream closed during|sse headers|(?:start|chunk|event) failed"
)
_CANCELLED = re.compile(r"prefill-failed|cancel")
_TOKENS_PER_LINE = 50
_STALL_SECONDS, _STALL_SLOWDOWN = 60, 8


class StoppedRequests:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._requests = context.requests
        self._discard: ev.DiscardedEvent | None = None
        self._missed_live = 0
        """What memory held at the latest miss."""

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.DiscardedEvent) and _CANCELLED.search(event.reason):
            self._discard = event
        elif isinstance(event, ev.MissEvent):
            self._missed_live = event.live_tokens or 0

    def count_lost_reply(self, request: ev.RequestEvent) -> None:
        """If the request was stopped, what it had written is lost."""
        context, before = self.context, self._requests[-1] if self._requests else None
        if not (request.output_tokens and (request.error == SHUT_DOWN or self._was_stopped(request, before))):
            return
        context.throw_away(INTERRUPTED_TURN, request)
        counts = context.counts_of(INTERRUPTED_TURN, request.time)
        counts.forms["thrown-replies"] += 1
        counts.forms["thrown-tokens"] += request.output_tokens
        counts.add_example([_ending_of(request)])
        # The proxy tells when the client left, and by then the reply may have been silent for long.
        if (
            request.client_left
            and request.seconds is None
            and request.decode_speed
            and context.setup.slots == 1
        ):
            silence = (
                request.time - request.started_at - (request.prefill_seconds or 0) - request.decode_seconds
            )
            if silence >= max(_STALL_SECONDS, _STALL_SLOWDOWN * _TOKENS_PER_LINE / request.decode_speed):
                line = Line(
                    request.time, f"{span_of(request)} logged nothing for {silence:.0f}s, and the client left"
                )
                context.count(DECODE_STALL, "", [line], round(silence))
                context.waste(DECODE_STALL, request.time, request.prompt_tokens, silence)

    def loss_of(self, classified: Classification) -> Loss | None:
        turn, requests = classified.turn, self._requests
        if turn.is_known:
            stopped = turn.previous
            return self._known_loss(turn, stopped) if stopped and stopped.client_left else None
        for at in range(len(requests) - 1, max(len(requests) - 1 - self.context.setup.slots, -1), -1):
            stopped = requests[at]
            is_its_sequel = _has_length_of_next_turn(turn, stopped) or _shares_history(turn, stopped)
            if stopped.started_at <= turn.time and is_its_sequel and self._was_stopped_at(at):
                return self._loss_after(at, classified)
        return self._loss_behind_side_request(turn)

    def _known_loss(self, turn: Turn, stopped: ev.RequestEvent) -> Loss | None:
        if loss := self._discard_loss(stopped, turn.is_repeat):
            return loss
        if turn.is_repeat:
            return _resent(stopped)
        return _loss(stopped, stopped.cached_tokens + stopped.prefilled_tokens)

    def _discard_loss(self, stopped: ev.RequestEvent, is_retry: bool) -> Loss | None:
        if not (discard := self._discard_of(stopped)):
            return None
        lines = [_ending_of(stopped), Line(discard.time, f"kv cache discarded reason={discard.reason}")]
        known = stopped.cached_tokens if is_retry else stopped.reached_tokens
        return Loss(INTERRUPTED_TURN, known, "discarded", lines)

    def _loss_behind_side_request(self, turn: Turn) -> Loss | None:
        """A side request saves the stopped reply to disk, where it matches no later prompt."""
        if len(self._requests) < 2 or self.context.setup.slots > 1:
            return None
        stopped, side = self._requests[-2], self._requests[-1]
        if (
            side.prompt_tokens < TINY_PROMPT
            and side.outcome in ev.GOOD_OUTCOMES
            and stopped.output_tokens
            and stopped.source == "live"
            and stopped.prompt_tokens < turn.prompt
            and _has_length_of_next_turn(turn, stopped)
            and self._was_stopped_at(len(self._requests) - 2)
        ):
            return _loss(stopped, stopped.prompt_tokens)
        return None

    def _was_stopped(self, request: ev.RequestEvent, before: ev.RequestEvent | None) -> bool:
        if request.request_id or request.error in (WENT_AWAY, LOG_ENDED):
            return request.client_left
        if request.outcome != "unfinished":
            return bool(_CLIENT_LEFT.search(f"{request.outcome} {request.error}"))
        # A cancelled request logs no end, but a paste may have left the end out.
        if self._discard_of(request) or (before and before.outcome != "unfinished"):
            return True
        # A reply that ends logs its exact length, and one that is stopped runs a little past its last line.
        overrun = self._missed_live - request.reached_tokens
        return (request.output_tokens or 1) % _TOKENS_PER_LINE == 0 and 0 <= overrun < _TOKENS_PER_LINE

    def _was_stopped_at(self, at: int) -> bool:
        request = self._requests[at]
        if any(request.cause == failure.id for failure in FAILURES):
            return False
        before = self._requests[at - 1] if at else None
        return self._was_stopped(request, before)

    def _discard_of(self, request: ev.RequestEvent) -> ev.DiscardedEvent | None:
        discard = self._discard
        is_its_own = discard and discard.time >= request.started_at and request.file in (discard.file, None)
        return discard if is_its_own and request.cached_tokens and not request.prefill_seconds else None

    def _loss_after(self, at: int, classified: Classification) -> Loss | None:
        turn, stopped = classified.turn, self._requests[at]
        is_retry = turn.prompt == stopped.prompt_tokens or (
            classified.kind == "repeat" and not stopped.output_tokens
        )
        if loss := self._discard_loss(stopped, is_retry):
            return loss
        if is_retry:
            return _resent(stopped)
        if turn.live is None or not turn.common:
            # The cancellation emptied the memory, or the server logs no misses.
            return _loss(stopped, stopped.cached_tokens + stopped.prefilled_tokens)
        is_in_memory = stopped.cached_tokens <= turn.live <= stopped.prompt_tokens
        if not _is_in_prefill(stopped):
            is_in_memory = (
                -SLACK <= turn.live - stopped.reached_tokens <= max(LEAST_LOSS, stopped.output_tokens or 0)
            )
        if (
            not is_in_memory
            or turn.cached > turn.common + SLACK
            or not self._parts_at_a_reply(at, turn.common)
        ):
            return None
        known = min(turn.live, stopped.prompt_tokens)
        if _shares_history(turn, stopped):
            known = min(known, turn.common)  # What follows was changed, and would have been prefilled anyway.
        return _loss(stopped, known)

    def _parts_at_a_reply(self, at: int, common: int) -> bool:
        """Whether the prompt parts from memory in what the server wrote, and not in what the client did.

        After a stop the server compares tokens. They part at the first reply that it had held in another form
        than the client does, as with hidden reasoning.
        """
        request = self._requests[at]
        if common >= min(request.prompt_tokens, request.reached_tokens) - SLACK:
            return True
        if request.source == "live" and common >= request.cached_tokens - SLACK:
            return True  # The user took back the message that was stopped.
        while request.source == "live" and at > 0:
            at -= 1
            request = self._requests[at]
            if request.prompt_tokens - SLACK <= common <= request.reached_tokens + SLACK:
                return True
        # The turns before this one are unknown. An earlier miss at the same place shows a client's change.
        is_stuck = abs((request.common_tokens or 0) - common) <= SLACK
        return LEAST_LOSS <= common <= request.cached_tokens + SLACK and not is_stuck


def _loss(stopped: ev.RequestEvent, known_tokens: int) -> Loss:
    form = "prefill" if _is_in_prefill(stopped) else "reply"
    return Loss(INTERRUPTED_TURN, known_tokens, form, [_ending_of(stopped)])


def _resent(stopped: ev.RequestEvent) -> Loss | None:
    """A retry after a client gave up on a prefill has a finding of its own."""
    # An older server notices only at the reply's end that its client has left.
    is_noticed_at_once = stopped.outcome not in ev.GOOD_OUTCOMES
    has_written = is_noticed_at_once and (stopped.output_tokens or 0) >= _TOKENS_PER_LINE
    if not (has_written or stopped.decode_seconds > (stopped.prefill_seconds or math.inf)):
        return None
    return Loss(INTERRUPTED_TURN, stopped.prompt_tokens, "resent", [_ending_of(stopped)])


def _has_length_of_next_turn(turn: Turn, stopped: ev.RequestEvent) -> bool:
    return may_continue(
        turn.prompt, stopped.prompt_tokens, max(stopped.reached_tokens, stopped.prompt_tokens)
    )


def _shares_history(turn: Turn, stopped: ev.RequestEvent) -> bool:
    """Whether the prompt has all that came before the stopped request's newest message."""
    history = stopped.cached_tokens if stopped.source == "live" else stopped.prompt_tokens
    return turn.common is not None and turn.common >= max(history - SLACK, TINY_PROMPT)


def _is_in_prefill(request: ev.RequestEvent) -> bool:
    return request.prefill_seconds is None and not request.output_tokens


def _ending_of(stopped: ev.RequestEvent) -> Line:
    ending = stopped.error or f"finish={stopped.outcome}"
    if stopped.outcome == "unfinished":
        ending = "prefill, and no end" if _is_in_prefill(stopped) else "reply, and no finish line"
    return Line(stopped.time, f"{span_of(stopped)} {ending}")
