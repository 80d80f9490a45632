"""Gives a request its one `cause`, and adds up its `seconds_lost`."""

from collections.abc import Mapping

from ds4ctl.api.events import RequestEvent
from ds4ctl.doctor.context import Context
from ds4ctl.doctor.counts import Charge
from ds4ctl.doctor.rule import Rule
from ds4ctl.doctor.rules.replies import DECODE_STALL

_SLOW_PREFILL_SECONDS = 10
_SLOW_WAIT_SECONDS = 3
_SLOW_REPLY_SECONDS = 60
_SHORT_PROMPT_TOKENS, _LONG_PROMPT_TOKENS = 256, 8192


def prefill_speed(context: Context, request: RequestEvent) -> float | None:
    """Its speed without the time that it stood still, which is another finding's cost."""
    took = request.prefill_seconds or 0
    wastes = (each for each in context.wastes_of(request) if each.time <= request.started_at + took + 1)
    stalled = sum(each.seconds for each in wastes if each.finding_id == DECODE_STALL.id)
    return request.uncached_tokens / (took - stalled) if 0 < stalled < took else request.prefill_speed


def name_cause(
    context: Context, request: RequestEvent, charges: Mapping[str, Charge], failure: Rule | None
) -> None:
    by_tokens = sorted(charges.items(), key=lambda each: -each[1].tokens)
    lost = {finding_id: charge.seconds or 0 for finding_id, charge in by_tokens}
    for waste in context.wastes_of(request):
        lost[waste.finding_id] = lost.get(waste.finding_id, 0) + waste.seconds
    costliest = max(lost, key=lost.__getitem__, default=None)
    request.cause = failure.id if failure else costliest or _ordinary_cause(context, request)
    request.seconds_lost = round(sum(lost.values()), 2) or None


def _ordinary_cause(context: Context, request: RequestEvent) -> str | None:
    """Why a request was slow when no finding explains it."""
    prefill, speed = request.prefill_seconds or 0, request.prefill_speed
    reply = (request.seconds or 0) - prefill
    queued, held = request.queued_seconds or 0, request.held_seconds or 0
    if max(queued, held) >= max(_SLOW_WAIT_SECONDS, (prefill + reply) / 2):
        return "queued" if queued > held else "held"
    if reply >= _SLOW_REPLY_SECONDS and reply >= prefill:
        return "long-reply"
    is_unusual = request.uncached_tokens < _SHORT_PROMPT_TOKENS or (speed and context.speed.is_outlier(speed))
    if prefill >= _SLOW_PREFILL_SECONDS and is_unusual:
        return "slow-prefill"
    if prefill >= _SLOW_PREFILL_SECONDS or request.uncached_tokens >= _LONG_PROMPT_TOKENS:
        return "long-prompt"
    return None
