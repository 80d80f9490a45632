"""How fast a build serves, and whether it is clearly slower than another on similar work."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import median

from ds4ctl.api.events import Event, RequestEvent

PHASES = ("prefill", "decode")
CLEARLY_SLOWER = 0.8
_LEAST_SAMPLES = 3
# Below these numbers of tokens, fixed costs swamp a speed.
LEAST_PREFILLED, LEAST_DECODED = 256, 8
_SHALLOW_TOKENS = 4096


def prefill_speed_of(request: RequestEvent) -> float | None:
    return request.prefill_speed if request.uncached_tokens >= LEAST_PREFILLED else None


def decode_speed_of(request: RequestEvent) -> float | None:
    return request.decode_speed if (request.output_tokens or 0) >= LEAST_DECODED else None


class Speeds:
    def __init__(self, events: Iterable[Event]) -> None:
        """Only the requests among the events count."""
        # By phase, then by context depth and amount of work, each to within a factor of two or four.
        self._samples: dict[str, dict[tuple[int, int], list[float]]] = {
            phase: defaultdict(list) for phase in PHASES
        }
        self._of_short_replies: list[float] = []
        for event in events:
            if isinstance(event, RequestEvent):
                self.add(event)

    def add(self, request: RequestEvent) -> None:
        if request.is_verification:
            return
        depth = int(math.log2(max(request.prompt_tokens / _SHALLOW_TOKENS, 1)))
        if speed := prefill_speed_of(request):
            amount = int(math.log(request.uncached_tokens / LEAST_PREFILLED, 4))
            self._samples["prefill"][depth, amount].append(speed)
        if speed := decode_speed_of(request):
            # Decoding costs the same for each token, however many there are.
            self._samples["decode"][depth, 0].append(speed)
        elif request.decode_speed:
            self._of_short_replies.append(request.decode_speed)

    def typical(self, phase: str) -> float | None:
        """Tokens a second. Short replies count only if there are no others."""
        samples = [speed for speeds in self._samples[phase].values() for speed in speeds]
        if phase == "decode":
            samples = samples or self._of_short_replies
        return round(median(samples), 2) if samples else None

    def relative_to(self, other: "Speeds", phase: str) -> float | None:
        """This build's speed as a share of the other's, over the work that both have done enough of."""
        weighted = count = 0.0
        for group, ours in self._samples[phase].items():
            theirs = other._samples[phase].get(group, [])
            if (weight := min(len(ours), len(theirs))) >= _LEAST_SAMPLES:
                weighted += weight * math.log(median(ours) / median(theirs))
                count += weight
        return round(math.exp(weighted / count), 3) if count else None
