"""The live daemon against its own simulation, and the guard scenario.

python benchmarks/live_governor.py [WORKLOADS_FOLDER] [--traces CLONE] [--requests N]

In the guard scenario a 4 GiB cache is full of hour-old files, and five new conversations of 2,500 tokens take
turns, each with four follow-ups. Requests come 0.1 s apart or back to back, with and without an overdraft.

The replay sends the first 600 requests of `team` over HTTP at 8 GiB, without the trace's pauses. Under
`lineage` the server has the flags that `init` writes, and saves take time. `cache simulate` then gets the
timeline as it really went.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from make_workloads import add_workload_options, load_workloads
from targets import verdict

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from ds4ctl.cache.simulation.workload import WorkloadRequest  # noqa: E402
from ds4ctl.demo.server.transcript import TOKEN_BYTES, render  # noqa: E402
from ds4ctl.demo.traffic import chat  # noqa: E402
from ds4ctl.ds4.flags import ServerFlags  # noqa: E402
from tests.support import guard_scenario  # noqa: E402
from tests.support.command import ds4ctl_json  # noqa: E402
from tests.support.node import Node  # noqa: E402
from tests.support.waiting import until  # noqa: E402

WORKLOAD, BUDGET = "team", "8GiB"
CTX = 250_000
TOLERANCE = 0.10
# Each is about a thousand times a real server's speed, but saves are only ten times as fast.
SPEEDS = {
    "DS4_SIM_PREFILL_TPS": "400000",
    "DS4_SIM_DECODE_TPS": "10000",
    "DS4_SIM_SAVE_MIB_PER_SECOND": "20000",
}
COUNTS = ("stores", "evictions", "deletions")
GUARD_RUNS = (
    ("server", "0", 0.1),
    ("lineage", "0", 0.1),
    ("server", "0", 0),
    ("lineage", "0", 0),
    ("lineage", "1GiB", 0),
)


@contextmanager
def temporary_node() -> Iterator[Node]:
    with tempfile.TemporaryDirectory() as folder:
        node = Node(Path(folder))
        try:
            yield node
        finally:
            node.close()


class Script:
    """One conversation's messages, cut and padded to the workload's token counts."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)
        self.messages: list[dict[str, str]] = []

    def _text(self, tokens: int) -> str:
        return self._random.randbytes(max(tokens, 1) * TOKEN_BYTES // 2).hex()

    def advance(self, turn: WorkloadRequest) -> None:
        messages = self.messages
        while messages and (excess := render(messages).tokens - 3 - turn.kept) > 0:
            last = messages.pop()
            if (length := len(last["content"]) - excess * TOKEN_BYTES) > 0:
                messages.append({**last, "content": last["content"][:length] + self._text(1)})
                break
        if not messages:
            messages.append({"role": "system", "content": self._text(turn.system - 1)})
        messages.append({"role": "user", "content": self._text(turn.prompt - render(messages).tokens - 1)})


def replay(turns: list[WorkloadRequest], policy: str) -> tuple[dict[str, int], dict[str, int]]:
    """The daemon's totals, and a simulation of the timeline as it really went."""
    with temporary_node() as node:
        for key, value in {"cache.budget": BUDGET, "cache.policy": policy, "server.ctx": CTX}.items():
            node.set(key, value)
        untuned = ("--kv-cache-continued-interval-tokens", "10000", "--kv-cache-cold-max-tokens", "30000")
        args = () if policy == "lineage" else untuned
        node.set("server.args", list(args))
        node.env |= SPEEDS if policy == "lineage" else {}
        node.up()
        scripts: dict[str, Script] = {}
        timeline, start = [], time.monotonic()
        for turn in turns:
            script = scripts.setdefault(turn.conversation, Script(turn.conversation))
            script.advance(turn)
            timeline.append(turn._replace(t=time.monotonic() - start))
            reply = chat(node.url, script.messages, max_tokens=turn.output)
            script.messages.append({"role": "assistant", "content": reply.text})
        until(lambda: node.status()["totals"]["requests"] == len(turns), "the log to be read")
        return node.status()["totals"], simulated(timeline, policy, ServerFlags.read(args, node.folder))


def simulated(timeline: list[WorkloadRequest], policy: str, flags: ServerFlags) -> dict[str, int]:
    lines = "\n".join(json.dumps(turn._asdict()) for turn in timeline)
    options = ("--budget", BUDGET, "--policy", "upstream" if policy == "server" else policy)
    options += ("--continued-interval", flags.continued, "--cold-max", flags.cold_max)
    return dict(ds4ctl_json("cache", "simulate", "-", *options, input=lines))


def compare(turns: list[WorkloadRequest]) -> bool:
    print(f"The first {len(turns)} requests of {WORKLOAD}, {BUDGET}")
    print(
        f"{'policy':9}{'prefilled':>12}{'simulated':>12}{'ratio':>7}"
        + "".join(f"{key:>11}" for key in COUNTS)
    )
    agrees = True
    for policy in ("server", "lineage"):
        totals, expected = replay(turns, policy)
        prefilled = totals["prompt_tokens"] - totals["cached_tokens"]
        ratio = prefilled / expected["prefilled_tokens"]
        counts = "".join(f"{f'{totals[key]}/{expected[key]}':>11}" for key in COUNTS)
        print(f"{policy:9}{prefilled:12,}{expected['prefilled_tokens']:12,}{ratio:7.2f}{counts}")
        agrees &= verdict(
            f"{policy} within {TOLERANCE:.0%} of its simulation", f"{ratio:.2f}", abs(ratio - 1) <= TOLERANCE
        )
    return agrees


def guard() -> bool:
    print(f"Guard scenario\n{'policy':9}{'overdraft':>10}{'pause':>8}{'follow-up hits':>16}{'evictions':>11}")
    holds = 0
    for policy, overdraft, pause in GUARD_RUNS:
        with temporary_node() as node:
            guard_scenario.prepare(node, policy, overdraft)
            node.up()
            time.sleep(1)
            hits = guard_scenario.follow_up_hits(node.url, lambda pause=pause: time.sleep(pause))
            node.call("cache")
            evictions = node.status()["totals"]["evictions"]
        print(f"{policy:9}{overdraft:>10}{pause:7}s{f'{hits}/{guard_scenario.FOLLOW_UPS}':>16}{evictions:11}")
        holds += hits == (guard_scenario.FOLLOW_UPS if policy == "lineage" else 0)
    target = "Every follow-up hits with the governor, and none without"
    return verdict(target, f"in {holds} of {len(GUARD_RUNS)} runs", holds == len(GUARD_RUNS))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    parser.add_argument("--requests", type=int, default=600, help="0 runs only the guard scenario")
    arguments = parser.parse_args()
    passed = guard()
    if arguments.requests and (workloads := load_workloads(arguments)):
        passed &= compare(workloads[WORKLOAD][: arguments.requests])
    return not passed


if __name__ == "__main__":
    sys.exit(main())
