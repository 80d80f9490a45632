"""Inputs for the simulator that only tests and benchmarks need."""

import random

from ds4ctl.cache.simulation.workload import WorkloadRequest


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
