"""Makes the three workloads from the public traces of callanjfox/kv-cache-tester (Apache-2.0).

python benchmarks/make_workloads.py CLONE [FOLDER]    # the benchmarks look in benchmarks/workloads

Half of the conversations are left out, so that a policy can be checked on some that it was not tuned on.

Only token counts and times are kept. Sub-agent calls are dropped, as are conversations with fewer than 5
turns, a first prompt over 60,000 tokens or a length over 200,000, and the 29 traces that are listed below.
"""

import argparse
import json
import random
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

from ds4ctl.cache.simulation.workload import WorkloadRequest, read_workload

FOLDER = Path(__file__).resolve().parent / "workloads"
COMMIT = "94f6046dfd9c0c8bc0cdb24a5aa6579bac8669bf"
MEAN_GAP_SECONDS = {"solo": 3600, "busy": 1200, "team": 400}
# The published figures were made without these traces, and adding one would change the whole draw.
LEFT_OUT = {
    f"traces/trace_{int(number):04}.json"
    for number in [
        "5",
        "25",
        "31",
        "88",
        "168",
        "203",
        "241",
        "285",
        "370",
        "378",
        "379",
        "383",
        "385",
        "390",
        "391",
        "395",
        "401",
        "405",
        "407",
        "418",
        "424",
        "425",
        "429",
        "431",
        "433",
        "439",
        "442",
        "444",
        "451",
    ]
}


def kept_tokens(before, now):
    """How much of the previous prompt and its reply the new prompt starts with."""
    old, new = before["hash_ids"], now["hash_ids"]
    pairs = enumerate(zip(old, new, strict=False))
    common = next((i for i, (a, b) in pairs if a != b), min(len(old), len(new)))
    if common < len(old):
        return min(common * 64, now["in"])
    whole = before["in"] + before["out"]
    return whole if now["in"] > whole else min(before["in"], now["in"])


def git(clone, *args):
    done = subprocess.run(["git", "-C", clone, *args], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{clone} is not a full clone of callanjfox/kv-cache-tester: {done.stderr.strip()}")
    return done.stdout


def conversations(clone):
    for name in git(clone, "ls-tree", "--name-only", COMMIT, "traces/").split():
        if name in LEFT_OUT:
            continue
        trace = json.loads(git(clone, "show", f"{COMMIT}:{name}"))
        turns = [r for r in trace["requests"] if r.get("type") != "subagent" and r.get("hash_ids")]
        if len(turns) < 5 or max(r["in"] + r["out"] for r in turns) > 200_000 or turns[0]["in"] > 60_000:
            continue
        system = min(trace["tool_tokens"] + trace["system_tokens"], turns[0]["in"])
        kept = [0, *(kept_tokens(a, b) for a, b in pairwise(turns))]
        yield trace["id"], system, [(r["t"], r["in"], k, r["out"]) for r, k in zip(turns, kept, strict=True)]


def make_workloads(clone: Path, folder: Path) -> None:
    pool, rng = list(conversations(clone)), random.Random(1)
    rng.shuffle(pool)
    share = len(pool) // (2 * len(MEAN_GAP_SECONDS))
    folder.mkdir(parents=True, exist_ok=True)
    for i, (name, gap) in enumerate(MEAN_GAP_SECONDS.items()):
        start, rows = 0.0, []
        for conversation, system, turns in pool[i * share : (i + 1) * share]:
            start += rng.expovariate(1 / gap)
            rows += [
                {
                    "t": round(start + t, 1),
                    "conversation": conversation,
                    "system": system,
                    "prompt": p,
                    "kept": k,
                    "output": o,
                }
                for t, p, k, o in turns
            ]
        rows.sort(key=lambda row: row["t"])
        lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
        (folder / f"{name}.jsonl").write_text("".join(lines))


def add_workload_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", type=Path, default=FOLDER, help="that holds the workloads")
    parser.add_argument(
        "--traces", type=Path, metavar="CLONE", help="first make the workloads from this clone"
    )


def load_workloads(options: argparse.Namespace) -> dict[str, list[WorkloadRequest]]:
    """None at all, with a line that says why, unless all three are there."""
    if options.traces:
        make_workloads(options.traces, options.folder)
    paths = {name: options.folder / f"{name}.jsonl" for name in MEAN_GAP_SECONDS}
    if absent := [path for path in paths.values() if not path.is_file()]:
        print(f"Skipped: there is no {absent[0]}. The traces are not shipped; see docs/simulator.md.")
        return {}
    return {name: read_workload(path.read_text().splitlines(), name) for name, path in paths.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    make_workloads(arguments.clone, arguments.folder)
