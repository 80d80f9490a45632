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
_TINY = -1
_SHALLOW_TOKENS = 4096


class Speeds:
    def __init__(self, events: Iterable[Event]) -> None:
        """Only the requests among the events count."""
        # By phase, then by context depth and amount of work, each to within a factor of two or four.
        self._samples: dict[str, dict[tuple[int, int], list[float]]] = {
            phase: defaultdict(list) for phase in PHASES
        }
        for event in events:
            if isinstance(event, RequestEvent):
                self.add(event)

    def add(self, request: RequestEvent) -> None:
        if request.is_verification:
            return
        depth = int(math.log2(max(request.prompt_tokens / _SHALLOW_TOKENS, 1)))
        if request.prefill_speed:
            tokens, least = request.uncached_tokens, LEAST_PREFILLED
            amount = int(math.log(tokens / least, 4)) if tokens >= least else _TINY
            self._samples["prefill"][depth, amount].append(request.prefill_speed)
        if request.decode_speed:
            # Decoding costs the same for each token, however many there are.
            amount = 0 if (request.output_tokens or 0) >= LEAST_DECODED else _TINY
            self._samples["decode"][depth, amount].append(request.decode_speed)

    def typical(self, phase: str) -> float | None:
        """Tokens a second. Tiny requests count only if there are no others."""
        groups = self._samples[phase]
        large = [speed for (_, amount), speeds in groups.items() if amount != _TINY for speed in speeds]
        samples = large or [speed for speeds in groups.values() for speed in speeds]
        return round(median(samples), 2) if samples else None

    def relative_to(self, other: "Speeds", phase: str) -> float | None:
        """This build's speed as a share of the other's, over the work that both have done enough of."""
        weighted = count = 0.0
        for group, ours in self._samples[phase].items():
            theirs = other._samples[phase].get(group, [])
            if group[1] != _TINY and (weight := min(len(ours), len(theirs))) >= _LEAST_SAMPLES:
                weighted += weight * math.log(median(ours) / median(theirs))
                count += weight
        return round(math.exp(weighted / count), 3) if count else None
