"""How fast a build serves, and whether it is clearly slower than another on like work."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import median

from ds4ctl.api.events import Event

PHASES = ("prefill", "decode")
CLEARLY_SLOWER = 0.8
_LEAST_SAMPLES = 3
# Below these, fixed costs swamp the speed.
_LEAST_TOKENS = {"prefill": 256, "decode": 8}
_SHALLOW_TOKENS = 4096


class Speeds:
    def __init__(self, requests: Iterable[Event]) -> None:
        # By phase, then by context depth and amount of work, each to within a factor of two or four.
        self._samples: dict[str, dict[tuple[int, int], list[float]]] = {
            phase: defaultdict(list) for phase in PHASES
        }
        for request in requests:
            self.add(request)

    def add(self, request: Event) -> None:
        detail = request.detail
        depth = int(math.log2(max(detail["prompt_tokens"] / _SHALLOW_TOKENS, 1)))
        work = {
            "prefill": detail["prompt_tokens"] - detail["cached_tokens"],
            "decode": detail["output_tokens"] or 0,
        }
        for phase, tokens in work.items():
            if speed := detail[f"{phase}_speed"]:
                amount = (
                    int(math.log(tokens / _LEAST_TOKENS[phase], 4)) if tokens >= _LEAST_TOKENS[phase] else -1
                )
                # Decoding costs the same for each token, however many there are.
                self._samples[phase][depth, min(amount, 0) if phase == "decode" else amount].append(speed)

    def typical(self, phase: str) -> float | None:
        """Tokens a second. Tiny requests count only if there are no others."""
        groups = self._samples[phase]
        telling = [speed for (_, amount), speeds in groups.items() if amount >= 0 for speed in speeds]
        samples = telling or [speed for speeds in groups.values() for speed in speeds]
        return round(median(samples), 2) if samples else None

    def relative_to(self, other: "Speeds", phase: str) -> float | None:
        """Our speed as a share of the other's, over the work that both have done enough of."""
        weighted = count = 0.0
        for group, ours in self._samples[phase].items():
            theirs = other._samples[phase].get(group, [])
            if group[1] >= 0 and (weight := min(len(ours), len(theirs))) >= _LEAST_SAMPLES:
                weighted += weight * math.log(median(ours) / median(theirs))
                count += weight
        return round(math.exp(weighted / count), 3) if count else None
