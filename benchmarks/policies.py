"""Prefilled tokens under each eviction policy, against the targets. docs/simulator.md gives the method.

python benchmarks/policies.py [WORKLOADS_FOLDER] [--seed N] [--quick]
"""

import argparse
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

from targets import report, verdict

from ds4ctl.api.events import Event
from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.cache.simulation.replay import rebuild
from ds4ctl.cache.simulation.simulator import simulate
from ds4ctl.cache.simulation.workload import WorkloadRequest, invent_workload, read_workload
from ds4ctl.units import GIB

BUDGETS = (4, 8, 16, 32, 64)
POLICIES = ("upstream", "lru", "lineage")
TARGETS = {8: 0.45, 16: 0.18, 32: 0.13}
SHARED_TOKENS = 15_000
# Millions of tokens, from a separate simulation: unlimited, then upstream at 4, 8, 16 and 32 GiB.
REFERENCE = {
    "solo": (17.2, 168.2, 159.8, 140.0, 130.5),
    "busy": (16.5, 284.6, 284.5, 251.5, 229.5),
    "team": (14.2, 318.1, 304.0, 280.3, 254.1),
}
Figures = dict[tuple[str, int], int]


def with_shared_prompt(turns: list[WorkloadRequest]) -> list[WorkloadRequest]:
    return [turn._replace(shared=SHARED_TOKENS, system=SHARED_TOKENS) for turn in turns]


def reshuffled(turns: list[WorkloadRequest], rng: random.Random, apart: float) -> list[WorkloadRequest]:
    starts = {turn.conversation: turn.t for turn in reversed(turns)}
    shifts, start = {}, 0.0
    for name in rng.sample(sorted(starts), len(starts)):
        start += rng.expovariate(1 / apart)
        shifts[name] = start - starts[name]
    return sorted((turn._replace(t=turn.t + shifts[turn.conversation]) for turn in turns), key=lambda x: x.t)


def rewritten(turns: list[WorkloadRequest], rng: random.Random, share: float) -> list[WorkloadRequest]:
    return [
        turn._replace(kept=max(turn.kept - round(rng.lognormvariate(7, 1.5)), 0))
        if rng.random() < share
        else turn
        for turn in turns
    ]


def variants(
    traces: dict[str, list[WorkloadRequest]], seed: int
) -> Iterator[tuple[str, list[WorkloadRequest]]]:
    rng = random.Random(seed)
    for name, turns in traces.items():
        yield f"{name}, shared", with_shared_prompt(turns)
    yield "solo, reshuffled", reshuffled(traces["solo"], rng, 600)
    yield "team, reshuffled", reshuffled(traces["team"], rng, 2400)
    yield "busy, more rewrites", rewritten(reshuffled(traces["busy"], rng, 1200), rng, 0.3)
    yield "invented, no rewrites", invent_workload(seed, 40, rewrites=0)
    yield "invented, rewrites", invent_workload(seed + 1, 40, rewrites=0.5)
    yield "invented, short, shared", invent_workload(seed + 2, 200, 6, apart=60, shared=SHARED_TOKENS)


def measure(name: str, turns: list[WorkloadRequest]) -> Figures:
    figures = {("unlimited", 0): simulate(turns, "unlimited", Limits(0)).prefilled_tokens}
    print(f"{name} ({len(turns)} requests; unlimited {figures['unlimited', 0] / 1e6:.2f})")
    for policy in POLICIES:
        began = time.process_time()
        for budget in BUDGETS:
            figures[policy, budget] = simulate(turns, policy, Limits(budget * GIB)).prefilled_tokens
        cells = "".join(f"{figures[policy, budget] / 1e6:9.2f}" for budget in BUDGETS)
        print(
            f"  {policy:<10}{cells}   {(time.process_time() - began) / len(BUDGETS):.1f} s each", flush=True
        )
    return figures


def round_trip(name: str, turns: list[WorkloadRequest], figures: Figures) -> None:
    """How well history recorded under one budget predicts others."""
    ledger: list[Event] = []
    simulate(turns, "upstream", Limits(8 * GIB), ledger)
    rebuilt = rebuild(ledger).turns
    ratios = (
        f"{simulate(rebuilt, 'lineage', Limits(size * GIB)).prefilled_tokens / figures['lineage', size]:.2f}"
        f" at {size} GiB"
        for size in (8, 32)
    )
    print(f"{name}, rebuilt from its ledger, against the true figure: {', '.join(ratios)}", flush=True)


def never_worse(name: str, figures: Figures) -> bool:
    ratio, rival, budget = max(
        (figures["lineage", budget] / figures[rival, budget], rival, budget)
        for rival in ("upstream", "lru")
        for budget in BUDGETS
    )
    return verdict(f"never worse on {name}", f"at most {ratio:.3f} of {rival} ({budget} GiB)", ratio <= 1)


def near_reference(name: str, figures: Figures) -> bool:
    ours = [figures["unlimited", 0], *(figures["upstream", budget] for budget in BUDGETS[:4])]
    off = max(abs(tokens / 1e6 / known - 1) for tokens, known in zip(ours, REFERENCE[name], strict=True))
    return verdict(f"{name} within 10% of the reference figures", f"{off:.1%}", off <= 0.1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("../shared/data/workloads"))
    parser.add_argument("--seed", type=int, default=1, help="of the held-out traffic")
    parser.add_argument("--quick", action="store_true", help="the three traces only")
    options = parser.parse_args()
    paths = {name: options.folder / f"{name}.jsonl" for name in REFERENCE}
    if absent := [str(path) for path in paths.values() if not path.is_file()]:
        print(f"Skipped: there is no {absent[0]}. The traces are not shipped; see docs/simulator.md.")
        return 0
    traces = {name: read_workload(path.read_text().splitlines(), name) for name, path in paths.items()}
    print("Millions of tokens prefilled\n" + "GiB".rjust(12) + "".join(f"{size:9}" for size in BUDGETS))
    workloads = {**traces, **({} if options.quick else dict(variants(traces, options.seed)))}
    results = {name: measure(name, turns) for name, turns in workloads.items()}

    def mean(budget: int, rival: tuple[str, int], suffix: str = "") -> float:
        return geometric_mean(
            results[n + suffix]["lineage", budget] / results[n + suffix][rival] for n in traces
        )

    print()
    for name, turns in traces.items():
        round_trip(name, turns, results[name])
    print()
    met = [near_reference(name, results[name]) for name in traces]
    for suffix in ("",) if options.quick else ("", ", shared"):
        for budget, target in TARGETS.items():
            ratio = mean(budget, ("upstream", budget), suffix)
            met.append(
                verdict(f"{target} of upstream at {budget} GiB{suffix}", f"{ratio:.3f}", ratio <= target)
            )
    met += [never_worse(name, figures) for name, figures in results.items()]
    report("against an unlimited cache at 16 GiB", f"{mean(16, ('unlimited', 0)):.2f}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
