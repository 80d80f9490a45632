"""Prefilled tokens under each eviction policy, against the targets. docs/simulator.md gives the method.

python benchmarks/policies.py [PART ...] [--folder WORKLOADS] [--traces CLONE] [--seed N] [--draws N]
"""

import argparse
import heapq
import random
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import count, islice
from statistics import geometric_mean, mean

from make_workloads import add_workload_options, load_workloads
from targets import run_parts

from ds4ctl.api.events import Event
from ds4ctl.cache.defaults import better_schedule
from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.cache.simulation.replay import rebuild
from ds4ctl.cache.simulation.simulator import DEFAULT_MODEL, ModelledServer, Outcome, ServerModel, simulate
from ds4ctl.cache.simulation.transcript import Transcripts
from ds4ctl.cache.simulation.workload import WorkloadRequest, read_workload
from ds4ctl.units import GIB
from tests.support.workloads import Rotation, draw_rotation, invent_workload

TUNED_MODEL = ServerModel(better_schedule(DEFAULT_MODEL.schedule, ctx=250_000))
ALONE, LRU, GOVERNOR = "server alone", "LRU", "governor"
WAYS = {ALONE: ("upstream", DEFAULT_MODEL), LRU: ("lru", DEFAULT_MODEL), GOVERNOR: ("lineage", TUNED_MODEL)}
# By budget in GiB: the most prefill as a multiple of the floor, and the TiB that release 0.1.0 wrote.
TARGETS = {16: (1.95, 16.9), 32: (1.41, 14.6), 128: (1.25, 14.3)}
MOST_WRITTEN = 1.12
NEVER_WORSE = 1.1
SHARED_TOKENS = 15_000
# Recordings of 1,000 requests on unmodified server code (84cc882): GiB, prefilled tokens and stores.
REAL_RUNS = {"real-busy-16GiB": (16, 35_976_920, 2320), "real-team-32GiB": (32, 28_583_295, 2037)}
# These nearly fill their budgets, which are in GiB.
TIGHT_ROTATIONS = (
    (Rotation(3, 80_000), 4),
    (Rotation(5, 13_000), 1),
    (Rotation(16, 80_000), 16),
    (Rotation(12, 200_000, pause=60), 32),
    (Rotation(30, 80_000), 32),
    (Rotation(60, 160_000, rounds=4), 128),
)
# The time of a simulation grows with the square of its files. Most losses are in small rotations.
MOST_WORK = 25_000
LARGE_DRAWS = 20
REDRAWS, MORE_ROOM = 20, 1.05
# These lie midway between an M5 Max's speeds in a short and in a long context.
PREFILL_SPEED, DECODE_SPEED = 390, 29


def with_shared_prompt(turns: list[WorkloadRequest]) -> list[WorkloadRequest]:
    return [turn._replace(shared=SHARED_TOKENS, system=SHARED_TOKENS) for turn in turns]


def rewritten(turns: list[WorkloadRequest], rng: random.Random, share: float) -> list[WorkloadRequest]:
    return [
        turn._replace(kept=max(turn.kept - round(rng.lognormvariate(7, 1.5)), 0))
        if rng.random() < share
        else turn
        for turn in turns
    ]


def outcome(turns: list[WorkloadRequest], way: str, budget: int) -> Outcome:
    policy, model = WAYS[way]
    return simulate(turns, policy, Limits(budget * GIB), model=model)


def in_parallel(function, *arguments) -> list:
    with ProcessPoolExecutor() as pool:
        return list(pool.map(function, *arguments))


def real_code(options: argparse.Namespace) -> Iterator[tuple]:
    for name, (budget, prefilled, stores) in REAL_RUNS.items():
        if not (path := options.folder / f"{name}.jsonl").is_file():
            print(f"Skipped the comparison with real server code: there is no recording {path}.")
            continue
        ours = outcome(read_workload(path.read_text().splitlines(), name), ALONE, budget)
        for what, ratio, tolerance in (
            ("prefill", ours.prefilled_tokens / prefilled, 0.03),
            ("stores", ours.stores / stores, 0.05),
        ):
            target = f"{name}: {what} within {tolerance:.0%} of real server code"
            yield target, f"{ratio:.3f}", abs(ratio - 1) <= tolerance


def workloads(options: argparse.Namespace) -> Iterator[tuple]:
    if not (traces := load_workloads(options)):
        return
    for budget, (most, written_before) in TARGETS.items():
        for way in WAYS:
            outcomes = in_parallel(outcome, traces.values(), [way] * 3, [budget] * 3)
            prefilled = sum(each.prefilled_tokens for each in outcomes)
            floor = sum(each.new_tokens for each in outcomes)
            written = sum(each.written_bytes for each in outcomes) / 1024 / GIB
            parts = " + ".join(f"{each.prefilled_tokens / 1e6:.1f}" for each in outcomes)
            yield (
                f"{way}, {budget} GiB",
                f"{parts} = {prefilled / 1e6:.1f}M tokens, {prefilled / floor:.2f} times the floor of "
                f"{floor / 1e6:.1f}M; {written:.1f} TiB written",
            )
            if way == GOVERNOR:
                ratio, growth = prefilled / floor, written / written_before
                yield f"{most} times the floor at {budget} GiB", f"{ratio:.3f}", ratio <= most
                yield f"{MOST_WRITTEN} times 0.1.0's writes", f"{growth:.3f}", growth <= MOST_WRITTEN


def against_rivals(turns: list[WorkloadRequest]) -> tuple[float, str, int]:
    """The governor's worst ratio, with the rival and the budget."""
    ratios = []
    for budget in (4, 16):
        ours = outcome(turns, GOVERNOR, budget).prefilled_tokens
        ratios += [(ours / outcome(turns, way, budget).prefilled_tokens, way, budget) for way in (ALONE, LRU)]
    return max(ratios)


def variations(options: argparse.Namespace) -> Iterator[tuple]:
    seed = options.seed
    varied = {
        "invented, no rewrites": invent_workload(seed, 40, rewrites=0),
        "invented, rewrites": invent_workload(seed + 1, 40, rewrites=0.5),
        "invented, short, shared": invent_workload(seed + 2, 200, 6, apart=60, shared=SHARED_TOKENS),
    }
    if traces := load_workloads(options):
        varied["team, shared"] = with_shared_prompt(traces["team"])
        varied["busy, more rewrites"] = rewritten(traces["busy"], random.Random(seed), 0.3)
    for name, (ratio, rival, budget) in zip(
        varied, in_parallel(against_rivals, varied.values()), strict=True
    ):
        yield f"never worse on {name}", f"at most {ratio:.3f} of {rival} ({budget} GiB)", ratio <= 1


def prefilled(rotation: Rotation, budget: int, policy: str) -> int:
    """The flags are the server's own for an even seed, and ds4ctl's for an odd one."""
    model = TUNED_MODEL if rotation.seed % 2 else DEFAULT_MODEL
    return simulate(rotation.requests(), policy, Limits(budget), model=model).prefilled_tokens


def against_the_server(rotation: Rotation, budget: int) -> float:
    return prefilled(rotation, budget, "lineage") / prefilled(rotation, budget, "upstream")


def against_itself(rotation: Rotation, budget: int) -> float:
    """More room can cost the server prefill only by chance, so this shows how large chance is."""
    return prefilled(rotation, round(budget * MORE_ROOM), "upstream") / prefilled(
        rotation, budget, "upstream"
    )


def redrawn(rotation: Rotation, budget: int) -> float:
    """The same habits and flags with other dice. A loss that is only chance does not survive this."""
    others = [rotation._replace(seed=rotation.seed + 2 * n) for n in range(1, REDRAWS + 1)]
    ours, theirs = (sum(prefilled(each, budget, way) for each in others) for way in ("lineage", "upstream"))
    return ours / theirs


def work(rotation: Rotation) -> float:
    files = rotation.conversations * (1 + (rotation.tokens + rotation.growth * rotation.rounds) / 15_000)
    return files**2 * rotation.rounds * (1 + rotation.burst) / 2


def rotations(_options: argparse.Namespace) -> Iterator[tuple]:
    cases = [(rotation, budget * GIB) for rotation, budget in TIGHT_ROTATIONS]
    for (rotation, budget), ratio in zip(
        TIGHT_ROTATIONS, in_parallel(against_the_server, *zip(*cases, strict=True)), strict=True
    ):
        name = f"{rotation.conversations} of {rotation.tokens:,} tokens in {budget} GiB"
        yield f"{name}: at most {NEVER_WORSE} times the server", f"{ratio:.3f}", ratio <= NEVER_WORSE


def search(options: argparse.Namespace) -> Iterator[tuple]:
    """Looks for rotations on which the governor loses."""
    draws = map(draw_rotation, count(options.seed * 1_000_000))
    cases = [
        *islice(draws, LARGE_DRAWS),
        *islice((d for d in draws if work(d[0]) < MOST_WORK), options.draws),
    ]
    ratios = in_parallel(against_the_server, *zip(*cases, strict=True))
    found = sorted(zip(ratios, cases, strict=True), reverse=True)
    steady = [
        each for each in found if (r := each[1][0]).order == "fixed" and not r.rewrites and r.burst == 1
    ]
    for name, results in (("rotations of any kind", found), ("in a fixed order, only appending", steady)):
        worst, (rotation, budget) = results[0]
        over = sum(ratio > NEVER_WORSE for ratio, _ in results)
        yield (
            f"{len(results):,} {name}: at most {NEVER_WORSE} times the server",
            f"{geometric_mean(ratio for ratio, _ in results):.2f} in the geometric mean, {over} over "
            f"{NEVER_WORSE}, at worst {worst:.2f} in {budget / GIB} GiB on {rotation}",
            not over,
        )
    for ratio, (rotation, budget) in found:
        if ratio > NEVER_WORSE:
            name = f"The loss of {ratio:.2f} on seed {rotation.seed}, over {REDRAWS} other draws"
            yield name, f"{redrawn(rotation, budget):.2f}"
    luck = in_parallel(against_itself, *zip(*cases, strict=True))
    yield (
        f"The server with {MORE_ROOM - 1:.0%} more room, against itself",
        f"{sum(ratio > NEVER_WORSE for ratio in luck)} over {NEVER_WORSE}, at worst {max(luck):.2f}",
    )


def history(options: argparse.Namespace) -> Iterator[tuple]:
    """How well a history that was recorded under one budget, policy and set of flags predicts others."""
    if not (traces := load_workloads(options)):
        return
    turns, ledger = traces["busy"], list[Event]()
    simulate(turns, "upstream", Limits(8 * GIB), ledger)
    rebuilt = rebuild(ledger).turns
    for budget in (8, 32):
        estimate, true = in_parallel(outcome, (rebuilt, turns), [GOVERNOR] * 2, [budget] * 2)
        ratio = estimate.prefilled_tokens / true.prefilled_tokens
        yield f"busy at {budget} GiB, from the server's history at 8, against the true figure", f"{ratio:.2f}"


class Clients:
    """A conversation starts on time. After each reply it pauses for as long as it did in the trace."""

    def __init__(self, turns: list[WorkloadRequest]) -> None:
        self._to_come: dict[str, deque[WorkloadRequest]] = {}
        for turn in turns:
            self._to_come.setdefault(turn.conversation, deque()).append(turn)
        self._arrivals = [(rest[0].t, name) for name, rest in self._to_come.items()]
        heapq.heapify(self._arrivals)
        self._transcripts = Transcripts()
        self.queue = deque()

    def admit(self, now: float) -> list[str]:
        """The conversations whose requests wait."""
        while self._arrivals and self._arrivals[0][0] <= now:
            arrived, name = heapq.heappop(self._arrivals)
            turn = self._to_come[name][0]
            self.queue.append((arrived, turn, self._transcripts.after(turn)))
        return [turn.conversation for _, turn, _ in self.queue]

    def waits(self, server: ModelledServer, has_proxy: bool):
        while self.queue or self._arrivals:
            now = server.now if self.queue else max(server.now, self._arrivals[0][0])
            self.admit(now)
            arrived, turn, text = self.queue.popleft()
            server.serve(turn._replace(t=now), text, self.admit if has_proxy else None)
            rest = self._to_come[turn.conversation]
            rest.popleft()
            if rest:
                heapq.heappush(self._arrivals, (server.now + rest[0].t - turn.t, turn.conversation))
            yield server.now - arrived


def mean_wait(turns: list[WorkloadRequest], way: str, knows_queue: bool) -> float:
    policy, model = WAYS[way]
    timed = replace(model, prefill_speed=PREFILL_SPEED, decode_speed=DECODE_SPEED)
    return mean(Clients(turns).waits(ModelledServer(policy, Limits(32 * GIB), timed), knows_queue))


def waiting(options: argparse.Namespace) -> Iterator[tuple]:
    """The modelled seconds to the end of a reply, when each client waits for its reply before it goes on."""
    if not (traces := load_workloads(options)):
        return
    ways = (ALONE, GOVERNOR, GOVERNOR), (False, False, True)
    alone, blind, ours = in_parallel(mean_wait, [traces["busy"]] * 3, *ways)
    figures = f"{ours:,.0f} s, against {blind:,.0f} s, and {alone:,.0f} s for the server alone"
    yield "busy at 32 GiB waits no longer when the governor knows the queue", figures, ours <= blind


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    add_workload_options(parser)
    parser.add_argument("--seed", type=int, default=1, help="of the variations and the search")
    parser.add_argument("--draws", type=int, default=600, help="small rotations for the search")
    run_parts(__doc__, (real_code, workloads, variations, rotations, search, history, waiting), parser)
