"""What each habit of a client costs, live through the proxy and beside the server alone.

python benchmarks/live_governor.py [PART ...] [--folder WORKLOADS] [--workload NAME] [--requests N]

habits     The start of a workload at 128 GiB, without its pauses. Half of each reply is reasoning.
rotations  Conversations that take turns and do not quite fit.
guard      Five short new conversations take turns in a 4 GiB cache that is full of hour-old files.

The server is the simulated one. Alone, it has its own flags and eviction, and no proxy.
"""

import argparse
import http.client
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from make_workloads import MEAN_GAP_SECONDS, add_workload_options, load_workloads
from targets import run_parts

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ds4ctl.cache.simulation.workload import WorkloadRequest
from ds4ctl.demo.server.transcript import TOKEN_BYTES
from ds4ctl.ds4.flags import COLD_MAX_FLAG, CONTINUED_FLAG, DEFAULT_COLD_MAX, DEFAULT_CONTINUED
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.server.logs import run_logs
from ds4ctl.units import GIB
from tests.support import guard_scenario
from tests.support.node import Node
from tests.support.waiting import until
from tests.support.workloads import Rotation

RECORDED, DROPPED, STOPPED, PLAN = "as recorded", "dropped reasoning", "one turn in ten stopped", "plan mode"
ROTATION = "rotation"
# The most prefill that each habit may take, as a multiple of the traffic as recorded.
TARGETS = {DROPPED: 1.05, STOPPED: 1.15, PLAN: 1.05}
NEVER_WORSE, HISTORY_TOLERANCE = 1.1, 0.1
ROTATIONS = ((Rotation(3, 80_000), 4), (Rotation(16, 40_000, rounds=5, order="shuffled", spread=0.2), 8))
DEFAULTS, SERVER_POLICY = {}, {"cache.policy": "server"}
ALONE = SERVER_POLICY | {
    "proxy.enabled": False,
    "server.args": [CONTINUED_FLAG, str(DEFAULT_CONTINUED), COLD_MAX_FLAG, str(DEFAULT_COLD_MAX)],
}
# These are about a thousand times a real server's speeds, but saves are only ten times as fast.
SPEEDS = {
    "DS4_SIM_PREFILL_TPS": "400000",
    "DS4_SIM_DECODE_TPS": "30000",
    "DS4_SIM_SAVE_MIB_PER_SECOND": "20000",
}
# In a tight cache the governor has to act between any two stores, which a real server leaves seconds for.
ROTATION_SPEEDS = {"DS4_SIM_PREFILL_TPS": "50000", "DS4_SIM_DECODE_TPS": "400"}
TOOLS = [{"type": "function", "function": {"name": "read"}}]
HEADERS = {"Content-Type": "application/json", "User-Agent": "claude-cli/2"}
MARKER_TOKENS = 2
"""What the template adds to each message."""
LONGEST_VISIBLE_REPLY = 1024
PLAN_TURNS, PLAN_TOKENS = 10, 100


class Script:
    """One conversation's messages, cut and padded to the workload's token counts."""

    def __init__(self, seed: str) -> None:
        self._random, self._tokens = random.Random(seed), 0
        self.messages: list[dict[str, str]] = []

    def text(self, tokens: int) -> str:
        return self._random.randbytes(max(tokens, 1) * TOKEN_BYTES // 2).hex()

    def advance(self, turn: WorkloadRequest, order: str = "") -> None:
        """`order` opens the new message, and tells the simulated server how to reply."""
        messages, tokens = self.messages, self._tokens
        while messages and tokens > turn.kept:
            last = messages.pop()
            tokens -= (len(last["content"]) + len(last.get("reasoning_content", ""))) // TOKEN_BYTES
            tokens -= MARKER_TOKENS
            if (left := turn.kept - tokens - MARKER_TOKENS) > 0:
                start = (last.get("reasoning_content", "") + last["content"])[: left * TOKEN_BYTES]
                messages.append({"role": last["role"], "content": start + self.text(1)})
                tokens = turn.kept
        if not messages:
            messages.append({"role": "system", "content": self.text(turn.system)})
            tokens = turn.system
        text = self.text(turn.prompt - tokens - 2 * MARKER_TOKENS)
        messages.append({"role": "user", "content": order + text[len(order) :]})
        self._tokens = turn.prompt + turn.output

    def lose_reply(self, turn: WorkloadRequest) -> None:
        self._tokens = turn.prompt


class Result(NamedTuple):
    prefilled_tokens: int
    gib_a_request: float
    estimate: float
    """What `cache simulate` makes of the node's history, as a multiple of the truth."""

    def beside(self, floor: int) -> str:
        return f"{self.prefilled_tokens / floor:.2f} times the floor, {self.gib_a_request:.2f} GiB a request"


@contextmanager
def temporary_node() -> Iterator[Node]:
    with tempfile.TemporaryDirectory() as folder, closing(Node(Path(folder))) as node:
        yield node


def send(node: Node, body: dict, stop: str | None) -> dict[str, str] | None:
    """Returns the reply. `stop` is the phase in which the client leaves."""
    log = run_logs(node.home.logs)[-1]
    offset = log.stat().st_size
    with closing(http.client.HTTPConnection("127.0.0.1", node.port, timeout=120)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body | {"stream": bool(stop)}), HEADERS)
        if stop == "prefill":
            with open(log, "rb") as lines:
                lines.seek(offset)
                until(lambda: any(b"prompt start" in line for line in lines), "the prefill")
            return None
        with connection.getresponse() as response:
            assert response.status == 200, response.read()
            if stop:
                next(line for line in response if line.startswith(b"data:"))
                return None
            return json.load(response)["choices"][0]["message"]


def play(node: Node, turns: list[WorkloadRequest], habit: str) -> None:
    scripts: dict[str, Script] = {}
    for number, turn in enumerate(turns, 1):
        script = scripts.setdefault(turn.conversation, Script(turn.conversation))
        visible = min(max(turn.output // 2, 1), LONGEST_VISIBLE_REPLY)
        script.advance(turn, f"THINK {max(turn.output - visible, 1)} ")
        messages, question = script.messages, script.messages[-1]
        is_under_way = any(message["role"] == "assistant" for message in messages)
        if habit == PLAN and number % PLAN_TURNS == 0 and is_under_way:
            # The change of mode takes the place of as much of the question, so the floor stays the same.
            cut = max(len(question["content"]) - (PLAN_TOKENS + MARKER_TOKENS) * TOKEN_BYTES, 16)
            question["content"], mode = question["content"][:cut], question["content"][cut:]
            messages.append({"role": "system", "content": mode or script.text(1)})
        if habit == DROPPED:
            messages = [{"role": each["role"], "content": each["content"]} for each in messages]
        stop = ("prefill", "reply")[number // 10 % 2] if habit == STOPPED and number % 10 == 5 else None
        if reply := send(node, {"messages": messages, "tools": TOOLS, "max_tokens": visible}, stop):
            script.messages.append(reply)
        else:
            script.lose_reply(turn)


def run(turns: list[WorkloadRequest], budget: int, settings: dict, habit: str = RECORDED) -> Result:
    with temporary_node() as node:
        for key, value in ({"cache.budget": f"{budget}GiB", "server.ctx": 250_000} | settings).items():
            node.set(key, value)
        # Speeds matter only to a governor, which has to keep up, and to a client that stops a turn.
        node.env |= SPEEDS if settings is DEFAULTS or habit == STOPPED else {}
        node.env |= ROTATION_SPEEDS if settings is DEFAULTS and habit == ROTATION else {}
        node.up()
        play(node, turns, habit)

        def requests() -> list:
            with open_ledger(node.home.database) as ledger:
                return [each for each in ledger.events(kinds=["request"]) if not each.is_verification]

        until(lambda: len(requests()) >= len(turns), "the log to be read")
        prefilled = sum(each.prefilled_tokens for each in requests())
        policy = "lineage" if settings is DEFAULTS else "upstream"
        estimate = node.json("cache", "simulate", "--budget", f"{budget}GiB", "--policy", policy)
        written = node.status()["totals"]["stored_bytes"] / GIB / len(turns)
        return Result(prefilled, written, estimate["prefilled_tokens"] / prefilled)


def side_by_side(
    turns: list[WorkloadRequest], budget: int, *setups: dict, habit: str = RECORDED
) -> list[Result]:
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda settings: run(turns, budget, settings, habit), setups))


def floor_of(turns: list[WorkloadRequest]) -> int:
    return sum(turn.prompt - turn.kept for turn in turns)


def estimated(name: str, result: Result) -> tuple:
    target = f"{name}: `cache simulate` within {HISTORY_TOLERANCE:.0%} of the node's prefill"
    return target, f"{result.estimate:.3f}", abs(result.estimate - 1) <= HISTORY_TOLERANCE


def habits(options: argparse.Namespace) -> Iterator[tuple]:
    if not (workloads := load_workloads(options)):
        return
    turns = workloads[options.workload][: options.requests]
    floor, prefilled = floor_of(turns), {}
    for habit in (RECORDED, *TARGETS):
        ours, alone = side_by_side(turns, 128, DEFAULTS, ALONE, habit=habit)
        prefilled[habit] = ours.prefilled_tokens
        yield habit, f"{ours.beside(floor)}; the server alone {alone.beside(floor)}"
        if most := TARGETS.get(habit):
            ratio = prefilled[habit] / prefilled[RECORDED]
            yield f"{habit}: at most {most} times the prefill as recorded", f"{ratio:.3f}", ratio <= most
        yield estimated(habit, ours)
        yield f"{habit}: `cache simulate` on the bare log of the server alone", f"{alone.estimate:.3f}"


def rotations(_options: argparse.Namespace) -> Iterator[tuple]:
    for rotation, budget in ROTATIONS:
        name = f"rotation of {rotation.conversations} with {rotation.tokens:,} tokens in {budget} GiB"
        turns = rotation.requests()
        ours, alone, ungoverned = side_by_side(turns, budget, DEFAULTS, ALONE, SERVER_POLICY, habit=ROTATION)
        yield name, f"{ours.beside(floor_of(turns))}; the server alone {alone.beside(floor_of(turns))}"
        ratio = ours.prefilled_tokens / min(alone.prefilled_tokens, ungoverned.prefilled_tokens)
        target = f"{name}: at most {NEVER_WORSE} times the server, with its own flags or ours"
        yield target, f"{ratio:.3f}", ratio <= NEVER_WORSE
        yield estimated(name, ours)
        yield estimated(f"{name}, with no governor", ungoverned)


def guard(_options: argparse.Namespace) -> Iterator[tuple]:
    for policy, wanted in (("server", 0), ("lineage", guard_scenario.FOLLOW_UPS)):
        with temporary_node() as node:
            guard_scenario.prepare(node, policy)
            node.env |= SPEEDS
            node.up()
            node.call("cache")
            hits = guard_scenario.follow_up_hits(node.url)
        target = f"guard scenario: {wanted} follow-ups hit under the policy {policy}"
        yield target, f"{hits} of {guard_scenario.FOLLOW_UPS}", hits == wanted


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    add_workload_options(parser)
    parser.add_argument("--workload", choices=MEAN_GAP_SECONDS, default="solo")
    parser.add_argument("--requests", type=int, default=300)
    run_parts(__doc__, (habits, rotations, guard), parser)
