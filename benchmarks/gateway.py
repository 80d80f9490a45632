"""The gateway against round-robin and hashing, and what scoring costs.

python benchmarks/gateway.py [WORKLOADS_FOLDER] [--requests N|--whole] [--budget SIZE]

The replay sends the `team` workload, one request at a time and without its pauses, through real HAProxy to
three simulated nodes with 32 GiB each under the governor. The same bytes go to two more such fleets, behind
`balance roundrobin` and a hash of the conversation's id. By default only the workload's start is replayed.
The lead over hashing is too small to show in so few requests, so only `--whole` judges it.

The cost is the time of a 400 KB request through the printed config, less the median without the hook.
`--requests 0` measures only that.
"""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from make_workloads import FOLDER
from targets import report, verdict

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks.live_governor import Script  # noqa: E402
from ds4ctl.cache.simulation.workload import WorkloadRequest, read_workload  # noqa: E402
from tests.support.gateway import HAPROXY, NO_HAPROXY, Cluster, haproxy, post  # noqa: E402
from tests.support.ports import free_port  # noqa: E402
from tests.support.waiting import until  # noqa: E402

WORKLOAD = "team"
BALANCES = {"ds4ctl": None, "round-robin": "roundrobin", "hashing": "hdr(X-Conversation)"}
MOST_OF_ROUND_ROBIN = 0.6
# Half of an even share.
LEAST_SHARE = 1 / 6
PROBE_BYTES, PROBES = 400_000, 60
FIRST_REQUESTS = 400
# The governor works between stores, so neither a prefill nor the gap after it may be instant.
PREFILL_TPS, PAUSE_SECONDS = 1_000_000, 0.01

PLAIN = """\
defaults
    mode http
    timeout connect 5s
    timeout client 10m
    timeout server 10m
listen plain
    bind 127.0.0.1:{port}
    balance {balance}
"""


@contextmanager
def running(folder: Path, balance: str | None, budget: str) -> Iterator[tuple[Cluster, str]]:
    with Cluster(folder, "second", "third", linked=not balance) as cluster:
        for node in cluster.nodes.values():
            # The replay runs hundreds of times faster than the trace, so every file would be fresh.
            for key, value in {
                "cache.budget": budget,
                "server.ctx": 250_000,
                "cache.guard_seconds": 0,
            }.items():
                node.set(key, value)
            node.env["DS4_SIM_PREFILL_TPS"] = str(PREFILL_TPS)
        cluster.up()
        if balance:
            port = free_port()
            servers = "".join(f"    server {name} 127.0.0.1:{n.port}\n" for name, n in cluster.nodes.items())
            proxy = haproxy(folder, PLAIN.format(port=port, balance=balance) + servers, port)
        else:
            cluster.until_healthy()
            proxy = cluster.gateway()
        with proxy as url:
            yield cluster, url


def replay(turns: list[WorkloadRequest], urls: list[str]) -> None:
    """A reply depends only on its prompt, so every gateway gets the same bytes."""
    scripts: dict[str, Script] = {}
    with ThreadPoolExecutor(len(urls)) as pool:
        for number, turn in enumerate(turns, 1):
            script = scripts.setdefault(turn.conversation, Script(turn.conversation))
            script.advance(turn)
            request = {"model": "deepseek-chat", "messages": script.messages, "max_tokens": turn.output}
            body, headers = json.dumps(request).encode(), {"X-Conversation": turn.conversation}
            for sent in [pool.submit(post, url, body, headers=headers) for url in urls]:
                status, reply = sent.result()
                assert status == 200, f"request {number}: {status} {reply[:200]!r}"
            text = json.loads(reply)["choices"][0]["message"]["content"]
            script.messages.append({"role": "assistant", "content": text})
            time.sleep(PAUSE_SECONDS)
            if number % 500 == 0:
                print(f"{number} of {len(turns)}", file=sys.stderr, flush=True)


def compare(folder: Path, turns: list[WorkloadRequest], budget: str, is_whole: bool) -> bool:
    print(f"{len(turns):,} requests of {WORKLOAD}, on three simulated nodes with {budget} each", flush=True)
    prefilled, shares = {}, {}
    with ExitStack() as stack:
        fleets = {n: stack.enter_context(running(folder / n, how, budget)) for n, how in BALANCES.items()}
        replay(turns, [url for _, url in fleets.values()])
        print(f"{'routing':13}{'prefilled':>13}  requests by node")
        for name, (cluster, _) in fleets.items():
            until(lambda c=cluster: sum(c.requests().values()) == len(turns), "the logs to be read")
            totals = [node.status()["totals"] for node in cluster.nodes.values()]
            prefilled[name] = sum(total["prompt_tokens"] - total["cached_tokens"] for total in totals)
            shares[name] = [total["requests"] / len(turns) for total in totals]
            print(f"{name:13}{prefilled[name]:13,}  {' '.join(f'{share:.0%}' for share in shares[name])}")
    of_round_robin, of_hashing = (
        prefilled["ds4ctl"] / prefilled[name] for name in ("round-robin", "hashing")
    )
    least = min(shares["ds4ctl"])
    met = [
        verdict(
            f"at most {MOST_OF_ROUND_ROBIN} of round-robin",
            f"{of_round_robin:.3f}",
            of_round_robin <= MOST_OF_ROUND_ROBIN,
        ),
        verdict(
            f"each node has at least {LEAST_SHARE:.2f} of the requests", f"{least:.3f}", least >= LEAST_SHARE
        ),
    ]
    if is_whole:
        met.append(verdict("no more than hashing", f"{of_hashing:.3f}", of_hashing <= 1))
    else:
        report("share of hashing's tokens, which only --whole judges", f"{of_hashing:.3f}")
    return all(met)


class Sink(BaseHTTPRequestHandler):
    """Takes the nodes' place in the request path, so that their own time does not blur the figure."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_: object) -> None:
        pass


def source_code() -> str:
    return "".join(path.read_text() for path in sorted((ROOT / "ds4ctl").rglob("*.py")))


def chat_request(seed: int) -> dict[str, Any]:
    """Source code with its escapes, in turns of 4 KB."""
    source = source_code()
    messages, picks = [{"role": "system", "content": source[:20_000]}], random.Random(seed)
    while len(json.dumps(messages)) < PROBE_BYTES or messages[-1]["role"] != "user":
        at = picks.randrange(len(source) - 4000)
        role = "assistant" if messages[-1]["role"] == "user" else "user"
        messages.append({"role": role, "content": source[at : at + 4000]})
    return {"model": "deepseek-chat", "messages": messages}


def agent_request(result_bytes: int) -> dict[str, Any]:
    """Anthropic's form, with 30 tools and a call in every reply. The time goes by the number of calls."""
    source, picks = source_code(), random.Random(0)

    def text(size: int) -> str:
        return source[(at := picks.randrange(len(source) - size)) : at + size]

    schema = {"properties": {name: {"type": "string", "description": text(80)} for name in "abcdef"}}
    tools = [{"name": f"tool{n}", "description": text(400), "input_schema": schema} for n in range(30)]
    messages: list[dict[str, Any]] = [{"role": "user", "content": text(500)}]
    request = {"system": text(15_000), "tools": tools, "messages": messages}
    while len(json.dumps(request)) < PROBE_BYTES:
        name, given = f"call_{len(messages)}", {"path": text(30), "old": text(100), "limit": 3, "all": True}
        nested = {"edits": [{"new": text(50)}]} if picks.random() < 0.2 else {}
        call = {"type": "tool_use", "id": name, "name": "tool0", "input": given | nested}
        result = {"type": "tool_result", "tool_use_id": name, "content": text(result_bytes)}
        messages.append({"role": "assistant", "content": [{"type": "thinking", "thinking": text(150)}, call]})
        messages.append({"role": "user", "content": [result]})
    return request


def added_times(hooked: str, plain: str, path: str, body: bytes) -> list[float]:
    times: list[list[float]] = [[], []]
    for _ in range(PROBES):
        for url, taken in zip((hooked, plain), times, strict=True):
            began = time.perf_counter()
            assert post(url, body, path)[0] == 200
            taken.append((time.perf_counter() - began) * 1000)
    return [scored - median(times[1]) for scored in times[0]]


def latency(folder: Path) -> None:
    """The same request through the printed config, and through that config without its hook, in turn."""
    sink = ThreadingHTTPServer(("127.0.0.1", 0), Sink)
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    with running(folder, None, "256GiB") as (cluster, url), ExitStack() as stack:
        for seed in range(18):
            body = json.dumps(chat_request(seed)).encode()
            assert post(url, body)[0] == 200
        checkpoints = sum(node.status()["cache"]["entries"] for node in cluster.nodes.values())
        urls = []
        for hooked in (True, False):
            port = free_port()
            config = cluster.local.run("gateway", "--listen", f"127.0.0.1:{port}").stdout
            for node in cluster.nodes.values():
                config = config.replace(f":{node.port}\n", f":{sink.server_port}\n")
            lines = [line for line in config.splitlines(True) if hooked or "http-request lua" not in line]
            urls.append(stack.enter_context(haproxy(folder, "".join(lines), port)))
        probes = {"chat": ("/v1/chat/completions", body)}
        for result_bytes in (4000, 1000):
            request = agent_request(result_bytes)
            name = f"{len(request['messages']) // 2} tool calls"
            probes[name] = "/v1/messages", json.dumps(request).encode()
        added = {}
        for name, (path, body) in probes.items():
            added[name] = added_times(urls[0], urls[1], path, body)
            (folder / "probe.json").write_bytes(body)
            ranks = cluster.local.json("route", folder / "probe.json")
            assert any(rank["load"] > 1 for rank in ranks), "the scorer was not asked"
    sink.shutdown()
    for name, times in added.items():
        p95, size = quantiles(times, n=20)[-1], len(probes[name][1])
        figure = f"{p95:.1f} ms (median {median(times):.1f}; {size:,} bytes, {checkpoints} checkpoints)"
        report(f"scoring adds at p95: {name}", figure)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    parser.add_argument(
        "--requests", type=int, default=FIRST_REQUESTS, help="the first N; 0 measures only the cost"
    )
    parser.add_argument("--whole", action="store_true", help="replay every request")
    parser.add_argument("--budget", default="32GiB", help="of each node's cache; the files are sparse")
    arguments = parser.parse_args()
    if not HAPROXY:
        print(f"Skipped: {NO_HAPROXY}.")
        return 0
    path = arguments.folder / f"{WORKLOAD}.jsonl"
    with tempfile.TemporaryDirectory() as folder:
        latency(Path(folder, "latency"))
        passed = True
        if not path.exists():
            print(
                f"Skipped the replay: there is no {path}. docs/simulator.md says where workloads come from."
            )
        elif arguments.requests != 0:
            with path.open() as lines:
                turns = read_workload(lines, path.name)[: None if arguments.whole else arguments.requests]
            passed &= compare(Path(folder), turns, arguments.budget, arguments.whole)
    return not passed


if __name__ == "__main__":
    sys.exit(main())
