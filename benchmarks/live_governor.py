"""The live daemon against its own simulation, and the guard scenario. docs/cache.md gives the method.

python benchmarks/live_governor.py [WORKLOADS_FOLDER] [--requests N]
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

from targets import verdict

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from ds4ctl.cache.simulation.workload import WorkloadRequest, read_workload  # noqa: E402
from ds4ctl.demo.server.transcript import TOKEN_BYTES, render  # noqa: E402
from ds4ctl.demo.traffic import chat  # noqa: E402
from tests.support import guard_scenario  # noqa: E402
from tests.support.command import ds4ctl_json  # noqa: E402
from tests.support.node import Node  # noqa: E402
from tests.support.waiting import until  # noqa: E402

WORKLOAD, BUDGET = "busy", "4GiB"
TOLERANCE = 0.15
PREFILL_TPS = 400_000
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


def replay(turns: list[WorkloadRequest], policy: str) -> tuple[dict[str, int], list[WorkloadRequest]]:
    """The daemon's totals, and the timeline as it really went."""
    with temporary_node() as node:
        for key, value in {"cache.budget": BUDGET, "cache.policy": policy, "server.ctx": 250_000}.items():
            node.set(key, value)
        # The replay runs hundreds of times faster than the trace, so every file would be fresh.
        node.set("cache.guard_seconds", 0)
        node.env["DS4_SIM_PREFILL_TPS"] = str(PREFILL_TPS if policy == "lineage" else 0)
        node.up()
        scripts: dict[str, Script] = {}
        timeline, start = [], time.monotonic()
        for turn in turns:
            script = scripts.setdefault(turn.conversation, Script(turn.conversation))
            script.advance(turn)
            timeline.append(turn._replace(t=time.monotonic() - start))
            reply = chat(node.url, script.messages, max_tokens=turn.output)
            script.messages.append({"role": "assistant", "content": reply.text})
            time.sleep(0.04 if policy == "lineage" else 0)
        until(lambda: node.status()["totals"]["requests"] == len(turns), "the log to be read")
        return node.status()["totals"], timeline


def simulated(timeline: list[WorkloadRequest], policy: str) -> dict[str, int]:
    lines = "\n".join(json.dumps(turn._asdict()) for turn in timeline)
    options = ("--budget", BUDGET, "--policy", policy, "--guard-seconds", 0)
    return dict(ds4ctl_json("cache", "simulate", "-", *options, input=lines))


def compare(path: Path, requests: int) -> bool:
    with path.open() as lines:
        turns = read_workload(lines, path.name)[:requests]
    print(f"The first {len(turns)} requests of {path.stem}, {BUDGET}")
    print(f"{'policy':9}{'prefilled':>12}{'simulated':>12}{'ratio':>7}{'evictions':>11}{'deletions':>11}")
    agrees = True
    for policy, model in (("server", "upstream"), ("lineage", "lineage")):
        totals, timeline = replay(turns, policy)
        expected = simulated(timeline, model)
        prefilled = totals["prompt_tokens"] - totals["cached_tokens"]
        ratio = prefilled / expected["prefilled_tokens"]
        counts = "".join(f"{f'{totals[key]}/{expected[key]}':>11}" for key in ("evictions", "deletions"))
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
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT.parent / "shared/data/workloads")
    parser.add_argument("--requests", type=int, default=400, help="0 runs only the guard scenario")
    arguments = parser.parse_args()
    passed, path = guard(), arguments.folder / f"{WORKLOAD}.jsonl"
    if not path.exists():
        print(f"Skipped the replay: there is no {path}. docs/simulator.md says where workloads come from.")
    elif arguments.requests:
        passed &= compare(path, arguments.requests)
    return not passed


if __name__ == "__main__":
    sys.exit(main())
