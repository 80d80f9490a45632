"""`ds4ctl usage` on a full ledger.

python benchmarks/usage.py    # about 40 s

The ledger has a million events over 90 days: half are requests, from eight clients that take turns, and the
others are their `proxied` events. That is the most work that a ledger can hold. A figure is the command's
wall time, start-up included, as the median of 5.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat

from targets import run_parts

from ds4ctl.api.events import ProxiedEvent, RequestEvent
from ds4ctl.home import Home
from ds4ctl.ledger.rows import event_row
from ds4ctl.ledger.usage import store_sums
from ds4ctl.ledger.writer import KEPT_EVENTS, KEPT_SECONDS, LedgerWriter

CLIENTS = 8
TOKENS = {"prompt_tokens": 30_000, "cached_tokens": 29_000, "output_tokens": 100}
SECONDS = {"wait_seconds": 1.5, "prefill_seconds": 4, "seconds": 9}


def write_ledger(path):
    """Returns the CPU seconds that summing it took, which a daemon spends once after an upgrade."""
    rows, now = [], time.time()
    for number in range(CLIENTS):
        both = {"time": 0, "started_at": 0, "client": f"agent{number}/1", "request_id": "0" * 12}
        rows.append(event_row(RequestEvent(source="live", model="a.gguf", **both, **TOKENS, **SECONDS)))
        rows.append(event_row(ProxiedEvent(path="/v1/messages", forwarded_at=0, **both)))
    events = (
        (
            now - KEPT_SECONDS * (1 - n / KEPT_EVENTS),
            rows[n % len(rows)]["kind"],
            rows[n % len(rows)]["detail"],
        )
        for n in range(KEPT_EVENTS)
    )
    with closing(LedgerWriter(path)) as writer:
        with writer.db.atomic():
            writer.db.conn.executemany("INSERT INTO events (time, kind, detail) VALUES (?, ?, ?)", events)
        began = time.process_time()
        while store_sums(writer.db):
            pass
        return time.process_time() - began


def full_ledger(_options):
    with tempfile.TemporaryDirectory() as folder:
        summing = write_ledger(Home(Path(folder)).database)
        yield "CPU time to sum a full ledger of an earlier release", f"{summing:.0f} s"
        # An installed package has its bytecode.
        env = os.environ | {"HOME": folder, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        command = [Path(sys.executable).with_name("ds4ctl"), "usage", "--json", "--home", folder]
        total = json.loads(subprocess.check_output(command, env=env))["total"]
        found = total["requests"], total["wait_seconds"] + total["prefill_seconds"] + total["decode_seconds"]
        is_exact = found == (KEPT_EVENTS // 2, KEPT_EVENTS // 2 * 10.5)
        yield "The parts add up to the whole", "{:,} requests, {:,.0f} s".format(*found), is_exact
        for options in ("--by day", "--by client", "--by model --since 60d"):
            run = partial(subprocess.check_output, [*command, *options.split()], env=env)
            seconds = median(repeat(run, number=1, repeat=5))
            yield f"`usage {options}` in under 1 s", f"{seconds:.2f} s", seconds < 1


if __name__ == "__main__":
    run_parts(__doc__, [full_ledger])
