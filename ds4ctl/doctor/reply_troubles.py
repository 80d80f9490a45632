"""Ties stalls and bad tool calls to their requests, whose events come later."""

from collections import deque
from typing import NamedTuple

from ds4ctl.api.events import RequestEvent, StallEvent, ToolCallEvent
from ds4ctl.doctor.detectors.repaired_reply import ServerRepairedReply
from ds4ctl.doctor.detectors.replies import DecodeStall, RepliesFailing, RunawayReply
from ds4ctl.doctor.turns import LEAST_LOSS

_CALL_FINDINGS = {"lost": RepliesFailing.id, "runaway": RunawayReply.id}


class Trouble(NamedTuple):
    finding_id: str
    seconds: float
    time: float
    prompt_tokens: int | None


class ReplyTroubles:
    def __init__(self) -> None:
        self._recent: deque[Trouble] = deque(maxlen=64)

    def add(self, event: StallEvent | ToolCallEvent) -> None:
        if isinstance(event, StallEvent):
            self._recent.append(Trouble(DecodeStall.id, event.seconds, event.time, event.tokens))
        elif finding_id := _CALL_FINDINGS.get(event.problem):
            self._recent.append(Trouble(finding_id, event.seconds or 0, event.time, event.prompt_tokens))
        elif (event.tokens or 0) >= LEAST_LOSS:
            rebuild = Trouble(ServerRepairedReply.id, event.seconds or 0, event.time, event.prompt_tokens)
            self._recent.append(rebuild)

    def prefill_speed_of(self, request: RequestEvent) -> float | None:
        """Its speed without the time that it stood still, which is another finding's cost."""
        took = request.prefill_seconds or 0
        stalled = sum(
            each.seconds
            for each in self._recent
            if each.finding_id == DecodeStall.id
            and each.prompt_tokens == request.prompt_tokens
            and request.started_at <= each.time <= request.started_at + took + 1
        )
        return request.uncached_tokens / (took - stalled) if 0 < stalled < took else request.prefill_speed

    def of(self, request: RequestEvent) -> Trouble | None:
        """The request's worst trouble, with the seconds of all those of that finding."""
        own = [
            each
            for each in self._recent
            if each.prompt_tokens == request.prompt_tokens and request.started_at <= each.time <= request.time
        ]
        if not own:
            return None
        worst = max(own, key=lambda each: each.seconds)
        return worst._replace(
            seconds=sum(each.seconds for each in own if each.finding_id == worst.finding_id)
        )
