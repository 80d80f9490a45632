"""How long clients wait when each sends its next request only after a reply.

python benchmarks/waiting_clients.py [WORKLOADS_FOLDER] [--traces CLONE]
"""

import argparse
import heapq
import sys
from collections import deque
from dataclasses import replace
from statistics import mean

from make_workloads import add_workload_options, load_workloads
from policies import INIT_MODEL
from targets import verdict

from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.cache.simulation.simulator import DEFAULT_MODEL, ModelledServer, ServerModel
from ds4ctl.cache.simulation.transcript import Transcripts
from ds4ctl.cache.simulation.workload import WorkloadRequest
from ds4ctl.units import GIB

# These lie midway between an M5 Max's speeds in a short and in a long context.
PREFILL_SPEED, DECODE_SPEED = 390, 29
BUDGETS = (16, 32)
ALONE, GOVERNED, PROXIED = "the server alone", "governor", "governor and proxy"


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
        """The requests that have arrived and have had no reply."""
        while self._arrivals and self._arrivals[0][0] <= now:
            arrived, name = heapq.heappop(self._arrivals)
            turn = self._to_come[name][0]
            self.queue.append((arrived, turn, self._transcripts.after(turn)))
        return [turn.conversation for _, turn, _ in self.queue]

    def waits(self, server: ModelledServer, has_proxy: bool):
        while self.queue or self._arrivals:
            now = server.now if self.queue else max(server.now, self._arrivals[0][0])
            self.admit(now)
            arrived, turn, text = self.queue[0]
            server.serve(turn._replace(t=now), text, self.admit if has_proxy else None)
            self.queue.popleft()
            rest = self._to_come[turn.conversation]
            rest.popleft()
            if rest:
                heapq.heappush(self._arrivals, (server.now + rest[0].t - turn.t, turn.conversation))
            yield server.now - arrived


def run(turns: list[WorkloadRequest], way: str, budget: int) -> tuple[float, int]:
    """The mean seconds from a request to the end of its reply, and the prefilled tokens."""
    model: ServerModel = DEFAULT_MODEL if way == ALONE else INIT_MODEL
    timed = replace(model, prefill_speed=PREFILL_SPEED, decode_speed=DECODE_SPEED)
    server = ModelledServer("upstream" if way == ALONE else "lineage", Limits(budget * GIB), timed)
    return mean(Clients(turns).waits(server, has_proxy=way == PROXIED)), server.outcome.prefilled_tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    met = []
    for name, turns in load_workloads(parser.parse_args()).items():
        for budget in BUDGETS:
            results = {way: run(turns, way, budget) for way in (ALONE, GOVERNED, PROXIED)}
            figures = "; ".join(
                f"{way} {wait:,.0f} s, {tokens / 1e6:.1f}M tokens" for way, (wait, tokens) in results.items()
            )
            is_met = results[PROXIED][0] <= results[GOVERNED][0]
            met.append(verdict(f"{name} at {budget} GiB waits no longer with the proxy", figures, is_met))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
