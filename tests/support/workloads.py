"""Inputs for the simulator that only tests and benchmarks need."""

import random
from bisect import bisect_left
from typing import NamedTuple

from ds4ctl.cache.simulation.simulator import DEFAULT_MODEL
from ds4ctl.cache.simulation.workload import WorkloadRequest
from ds4ctl.units import GIB


def invent_workload(
    seed: int, conversations: int, turns: int = 40, apart: float = 600, rewrites: float = 0.1, shared: int = 0
) -> list[WorkloadRequest]:
    """Made-up traffic. `turns` and `apart` (seconds between starts) are means; `rewrites` is a share."""
    rng, timeline, start = random.Random(seed), [], 0.0
    for number in range(conversations):
        t = start = start + rng.expovariate(1 / apart)
        system = shared or rng.randint(1000, 12_000)
        prompt, kept = system + rng.randint(100, 6000), 0
        for _ in range(rng.randint(1, 2 * turns)):
            output = round(rng.lognormvariate(5.5, 0.8))
            timeline.append(WorkloadRequest(t, str(number), system, prompt, output, kept, shared))
            t += rng.lognormvariate(3.5, 1.5)
            kept = prompt + output
            if rng.random() < rewrites:
                kept = max(kept - round(rng.lognormvariate(6.5, 1.5)), system)
            prompt = kept + round(rng.lognormvariate(6.8, 1.1))
    return sorted(timeline)


ORDERS = ("fixed", "shuffled", "swapped", "back and forth", "own pace", "random")


class Rotation(NamedTuple):
    """Conversations that take turns."""

    conversations: int
    tokens: int
    """The mean length of a first prompt."""
    rounds: int = 8
    order: str = "fixed"
    pause: float = 30
    jitter: float = 0
    """The spread of the pauses, and of the growth."""
    spread: float = 0
    """The lengths of the first prompts differ by up to this share."""
    growth: int = 500
    reply: int = 100
    burst: int = 1
    """The most requests that a conversation sends in a row."""
    rewrites: float = 0
    """The share of the replies that come back changed."""
    system: int = 0
    is_shared: bool = False
    seed: int = 0

    def requests(self) -> list[WorkloadRequest]:
        rng, timeline, t = random.Random(self.seed), [], 0.0
        shared = self.system if self.is_shared else 0
        last: dict[int, WorkloadRequest] = {}
        for number in self._visits(rng):
            for _ in range(rng.randint(1, self.burst)):
                t += self.pause * rng.lognormvariate(0, self.jitter)
                kept, prompt = 0, round(self.tokens * (1 + rng.uniform(-self.spread, self.spread)))
                if before := last.get(number):
                    kept = before.prompt + (0 if rng.random() < self.rewrites else before.output)
                    prompt = (
                        before.prompt
                        + before.output
                        + round(self.growth * rng.lognormvariate(0, self.jitter))
                    )
                prompt = max(prompt, self.system + 100)
                last[number] = WorkloadRequest(t, str(number), self.system, prompt, self.reply, kept, shared)
                timeline.append(last[number])
        return timeline

    def _visits(self, rng: random.Random) -> list[int]:
        order, visits = list(range(self.conversations)), []
        if self.order == "random":
            return rng.choices(order, k=self.rounds * len(order))
        if self.order == "own pace":
            paces = [(rng.random(), rng.uniform(0.6, 1.6)) for _ in order]
            times = [
                (start + turn * pace, n)
                for n, (start, pace) in enumerate(paces)
                for turn in range(self.rounds)
            ]
            return [number for _, number in sorted(times)]
        for _ in range(self.rounds):
            visits += order
            if self.order == "shuffled":
                rng.shuffle(order)
            elif self.order == "back and forth":
                order.reverse()
            elif self.order == "swapped":
                at = rng.randrange(len(order) - 1)
                order[at : at + 2] = order[at + 1], order[at]
        return visits


def draw_rotation(seed: int) -> tuple[Rotation, int]:
    """A rotation of 3 to 60 conversations, and a budget of 1 to 128 GiB that it nearly fits or overflows."""
    rng = random.Random(seed)

    def between(low: float, high: float) -> float:
        return low * (high / low) ** rng.random()

    while True:
        conversations, budget = round(between(3, 60)), round(between(1, 128) * 4) * GIB // 4
        size = budget * rng.choice([between(0.6, 1.4), between(0.3, 5)]) / conversations
        tokens = bisect_left(range(250_000), size, key=DEFAULT_MODEL.file_size)
        if 1500 < tokens < 250_000:
            break
    rotation = Rotation(
        conversations,
        tokens,
        rounds=rng.randint(4, 16),
        order=rng.choice(("fixed", "fixed", *ORDERS)),
        pause=round(between(0.3, 900), 1),
        jitter=rng.choice([0, 0.3, 1]),
        spread=rng.choice([0, 0.1, 0.6]),
        growth=round(between(20, 4000)),
        reply=round(between(10, 1500)),
        burst=rng.choice([1, 1, 1, 4]),
        rewrites=rng.choice([0, 0, 0, 0.2, 1]),
        system=rng.choice([0, min(round(between(600, 20_000)), tokens // 2)]),
        is_shared=rng.random() < 0.3,
        seed=seed,
    )
    return rotation, budget
