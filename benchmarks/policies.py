"""Prefilled tokens under each eviction policy, against the targets. docs/simulator.md gives the method.

python benchmarks/policies.py [WORKLOADS_FOLDER] [--traces CLONE] [--seed N] [--quick]
"""

import argparse
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from make_workloads import add_workload_options, load_workloads
from targets import report, verdict

from ds4ctl.api.events import Event
from ds4ctl.cache.defaults import better_schedule
from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.cache.simulation.replay import rebuild
from ds4ctl.cache.simulation.simulator import DEFAULT_MODEL, Outcome, ServerModel, simulate
from ds4ctl.cache.simulation.workload import WorkloadRequest, read_workload
from ds4ctl.units import GIB
from tests.support.workloads import invent_workload

INIT_MODEL = ServerModel(better_schedule(DEFAULT_MODEL.schedule, ctx=250_000))
GOVERNOR = "governor, init's flags"
WAYS = {
    "server alone": ("upstream", DEFAULT_MODEL),
    "LRU": ("lru", DEFAULT_MODEL),
    "LRU, init's flags": ("lru", INIT_MODEL),
    "governor": ("lineage", DEFAULT_MODEL),
    GOVERNOR: ("lineage", INIT_MODEL),
}
# By budget in GiB: the most prefill as a multiple of the floor, and the TiB that release 0.1.0 wrote.
TARGETS = {16: (2.0, 16.9), 32: (1.42, 14.6), 128: (1.25, 14.3)}
MOST_WRITTEN = 1.12
SHARED_TOKENS = 15_000
# Recordings of 1,000 requests on unmodified server code (84cc882): GiB, prefilled tokens and stores.
REAL_RUNS = {"real-busy-16GiB": (16, 35_976_920, 2320), "real-team-32GiB": (32, 28_583_295, 2037)}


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


def outcome(turns: list[WorkloadRequest], way: str, budget: int) -> Outcome:
    policy, model = WAYS[way]
    return simulate(turns, policy, Limits(budget * GIB), model=model)


def like_real_code(folder: Path) -> Iterator[bool]:
    for name, (budget, prefilled, stores) in REAL_RUNS.items():
        if not (path := folder / f"{name}.jsonl").is_file():
            print(f"Skipped the comparison with real server code: there is no recording {path}.")
            continue
        ours = outcome(read_workload(path.read_text().splitlines(), name), "server alone", budget)
        for what, ratio, tolerance in (
            ("prefill", ours.prefilled_tokens / prefilled, 0.03),
            ("stores", ours.stores / stores, 0.05),
        ):
            target = f"{name}: {what} within {tolerance:.0%} of real server code"
            yield verdict(target, f"{ratio:.3f}", abs(ratio - 1) <= tolerance)


def near_the_floor(traces: dict[str, list[WorkloadRequest]]) -> Iterator[bool]:
    for budget, (most, written_before) in TARGETS.items():
        for way in WAYS:
            outcomes = [outcome(turns, way, budget) for turns in traces.values()]
            prefilled = sum(each.prefilled_tokens for each in outcomes)
            floor = sum(each.new_tokens for each in outcomes)
            written = sum(each.written_bytes for each in outcomes) / 1024 / GIB
            parts = " + ".join(f"{each.prefilled_tokens / 1e6:.1f}" for each in outcomes)
            report(
                f"{way}, {budget} GiB",
                f"{parts} = {prefilled / 1e6:.1f}M tokens, {prefilled / floor:.2f} times the floor of "
                f"{floor / 1e6:.1f}M; {written:.1f} TiB written",
            )
            if way == GOVERNOR:
                ratio, growth = prefilled / floor, written / written_before
                yield verdict(f"{most} times the floor at {budget} GiB", f"{ratio:.3f}", ratio <= most)
                yield verdict(f"{MOST_WRITTEN} times 0.1.0's writes", f"{growth:.3f}", growth <= MOST_WRITTEN)


def never_worse(name: str, turns: list[WorkloadRequest]) -> bool:
    ratios = []
    for budget in (4, 16, 64):
        ours = outcome(turns, GOVERNOR, budget).prefilled_tokens
        for rival in ("server alone", "LRU, init's flags"):
            ratios.append((ours / outcome(turns, rival, budget).prefilled_tokens, rival, budget))
    ratio, rival, budget = max(ratios)
    return verdict(f"never worse on {name}", f"at most {ratio:.3f} of {rival} ({budget} GiB)", ratio <= 1)


def round_trip(name: str, turns: list[WorkloadRequest]) -> None:
    """How well history recorded under one budget and one set of flags predicts others."""
    ledger: list[Event] = []
    simulate(turns, "upstream", Limits(8 * GIB), ledger)
    rebuilt = rebuild(ledger).turns
    for budget in (8, 32):
        estimate, true = (outcome(each, GOVERNOR, budget).prefilled_tokens for each in (rebuilt, turns))
        report(f"{name} at {budget} GiB, from its ledger, against the true figure", f"{estimate / true:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    parser.add_argument("--seed", type=int, default=1, help="of the varied traffic")
    parser.add_argument("--quick", action="store_true", help="the three workloads only")
    options = parser.parse_args()
    if not (traces := load_workloads(options)):
        return 0
    met = [*like_real_code(options.folder), *near_the_floor(traces)]
    if not options.quick:
        for name, turns in traces.items():
            round_trip(name, turns)
        met += [never_worse(name, turns) for name, turns in variants(traces, options.seed)]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
