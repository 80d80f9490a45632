"""What to measure and how often, given this node's traffic and the time."""

from collections.abc import Iterable
from dataclasses import dataclass

from ds4ctl.api.events import Event, RequestEvent
from ds4ctl.ledger.speeds import LEAST_DECODED, LEAST_PREFILLED

_DAY = 86400
_LEAST_DEPTH = 2 * LEAST_PREFILLED
_REPLY_TOKENS = 64
QUESTION_TOKENS = 60
# The rest of the time is for waiting clients, and for prefills that slow down with depth.
_PLANNED_SHARE = 0.8


@dataclass(frozen=True)
class Traffic:
    depths: tuple[int, ...] = (1000, 4000, 8000)
    seconds_a_day: tuple[float, float] | None = None
    """In prefill and in decode."""

    @classmethod
    def of(cls, events: Iterable[Event], now: float) -> "Traffic":
        """Each depth is the middle of a third of the requests."""
        requests = [e for e in events if isinstance(e, RequestEvent) and not e.is_verification]
        if not requests:
            return cls()
        prompts = sorted(max(request.prompt_tokens, _LEAST_DEPTH) for request in requests)
        days = max((now - min(request.time for request in requests)) / _DAY, 1)
        prefill = sum(request.prefill_seconds or 0 for request in requests) / days
        decode = sum((r.output_tokens or 0) / r.decode_speed for r in requests if r.decode_speed) / days
        depths = tuple(prompts[len(prompts) * sixth // 6] for sixth in (1, 3, 5))
        return cls(depths, (prefill, decode) if prefill and decode else None)

    def depths_within(self, ctx: int) -> tuple[int, ...]:
        room = ctx * 9 // 10 - _REPLY_TOKENS - QUESTION_TOKENS
        return tuple(min(depth, room) for depth in self.depths) if room > 0 else ()


@dataclass(frozen=True)
class Pace:
    """Seconds a token."""

    prefill: float
    decode: float

    def seconds_for(self, depth: int, reply: int) -> float:
        return (depth + QUESTION_TOKENS) * self.prefill + reply * self.decode


@dataclass(frozen=True)
class Plan:
    rounds: int = 0
    """What runs is measured once. Each round then measures the other launch, if any, and it again."""
    depths: tuple[int, ...] = ()
    """With none, only the short request that warms the server up is measured."""
    reply: int = LEAST_DECODED


def make_plan(
    depths: tuple[int, ...], pace: Pace, overhead: float, seconds: float, longest_round: float, compares: bool
) -> Plan:
    """`overhead` is a load and a warm-up. Rounds give way first, down to four, and then depth does."""
    sides, most, wanted, fewest = (2, 8, 4, 1) if compares else (1, 2, 0, 0)

    def room(rounds: int) -> float:
        """The seconds for one measurement."""
        in_budget = (seconds * _PLANNED_SHARE - rounds * sides * overhead) / (1 + rounds * sides)
        return min(in_budget, longest_round * _PLANNED_SHARE / sides - overhead)

    for rounds in range(most, fewest - 1, -1) if depths else ():
        each = room(rounds) / len(depths)
        if sum(pace.seconds_for(depth, _REPLY_TOKENS) for depth in depths) <= room(rounds):
            return Plan(rounds, depths, _REPLY_TOKENS)
        reply = min(max(int(each / 3 / pace.decode), LEAST_DECODED), _REPLY_TOKENS)
        scale = min((each - pace.seconds_for(0, reply)) * len(depths) / (sum(depths) * pace.prefill), 1)
        if rounds <= wanted and scale * max(depths) >= min(max(depths), _LEAST_DEPTH):
            return Plan(rounds, tuple(int(depth * scale) for depth in depths), reply)
    return Plan(max((rounds for rounds in range(most + 1) if room(rounds) >= 0), default=0))
