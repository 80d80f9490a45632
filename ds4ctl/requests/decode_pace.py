"""Finds the stretches of replies that were written far more slowly than this server has shown that it can."""

import math
from collections import Counter
from dataclasses import dataclass, field

from ds4ctl.api.events import Event, SlowdownEvent

_REPLIES = 16
# Speeds are counted in bands that are about 3% wide.
_BANDS = 32
# A longer context and the luck of speculative decoding explain a smaller drop.
_SLOW_SHARE = 0.62
_LEAST_LOST_SECONDS = 45
# This many more tokens of context barely change the speed.
_FLAT_TOKENS = 16_384
# The usual speed is one that this share of the tokens reached, within these bounds, so a burst is not usual.
_USUAL_SHARE, _LEAST_USUAL_TOKENS, _MOST_USUAL_TOKENS = 0.15, 300, 1500


def band_of(speed: float) -> int:
    return round(math.log(speed) * _BANDS)


def _speed_of(band: int) -> float:
    return math.exp(band / _BANDS)


@dataclass
class PacedReply:
    prompt: int
    tokens: dict[int, int]
    """By the band of the speed at which they were written."""
    is_judged: bool = False

    @property
    def depth(self) -> int:
        return self.prompt + sum(self.tokens.values())

    def seconds(self, below: float = math.inf) -> tuple[int, float]:
        """The tokens that were written below this speed, and the time that they took."""
        slow = [(count, _speed_of(band)) for band, count in self.tokens.items() if _speed_of(band) < below]
        return sum(count for count, _ in slow), sum(count / speed for count, speed in slow)


@dataclass
class DecodePace:
    """The last replies of one run of the server. Its fields are stored in the ledger."""

    replies: list[PacedReply] = field(default_factory=list)

    def add(self, time: float, reply: PacedReply) -> list[Event]:
        """A fast reply can also show that an earlier one was slow."""
        reply.is_judged = reply.seconds()[1] < _LEAST_LOST_SECONDS
        self.replies = [*self.replies[1 - _REPLIES :], reply]
        events: list[Event] = []
        for each in self.replies:
            if each.is_judged or not (usual := self._usual_speed(each.depth)):
                continue
            tokens, seconds = each.seconds(below=usual * _SLOW_SHARE)
            if (lost := seconds - tokens / usual) >= _LEAST_LOST_SECONDS:
                each.is_judged = True
                speed, usual, lost = round(tokens / seconds, 1), round(usual, 1), round(lost, 2)
                events.append(
                    SlowdownEvent(
                        time=time,
                        tokens=tokens,
                        prompt_tokens=each.prompt,
                        speed=speed,
                        usual_speed=usual,
                        seconds=lost,
                    )
                )
        return events

    def _usual_speed(self, depth: int) -> float | None:
        """Decoding slows down as the context grows, so much shorter conversations are no measure."""
        pooled: Counter[int] = Counter()
        for each in self.replies:
            if each.depth * 2 + _FLAT_TOKENS >= depth:
                pooled.update(each.tokens)
        needed = min(max(pooled.total() * _USUAL_SHARE, _LEAST_USUAL_TOKENS), _MOST_USUAL_TOKENS)
        for band in sorted(pooled, reverse=True):
            if (needed := needed - pooled[band]) <= 0:
                return _speed_of(band)
        return None
