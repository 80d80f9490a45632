"""Leak probes: each repeats one thing on a real daemon, and yields (target, figure, whether it is met)."""

import socket
import sqlite3
import time
from contextlib import closing
from itertools import count as counting
from itertools import cycle

from ds4ctl.build.history import KEPT_BUILDS
from ds4ctl.control import client
from ds4ctl.demo.repository import add_commit
from ds4ctl.demo.traffic import Conversation, filler
from ds4ctl.ledger.store import PRUNE_EVENTS
from ds4ctl.ledger.writer import KEPT_EVENTS
from ds4ctl.server.logs import KEPT_BYTES, KEPT_LOGS, KEPT_RUN_BYTES, bytes_on_disk, run_logs
from ds4ctl.units import MIB
from tests.support.captures import capture_log
from tests.support.ports import free_port
from tests.support.repos import git
from tests.support.waiting import until

READINGS = 24
# Growth that is not a leak: timers and cursors that await a sweep, a pool's next thread, and a passing task.
# RSS is only shown, since the allocator keeps memory that Python has freed.
SLACK = {"Python blocks": 600, "descriptors": 0, "threads": 2, "tasks": 2}
_EVENT_BYTES = 500
_MONTH = 30 * 86400
# A daemon that starts with this on its path runs a statement for each client and each request in the log.
_LEAK = """\
import asyncio, os, socket, threading
from ds4ctl.api.events import RequestEvent
kept = []
def leaky(call):
    def wrapper(self):
        result = call(self)
        {}
        return result
    return wrapper
socket.socket.accept = leaky(socket.socket.accept)
RequestEvent.to_json = leaky(RequestEvent.to_json)
"""
ONE_OBJECT = "kept.append(object())"
ONE_OF_EACH_KIND = (
    "threading.Thread(target=threading.Event().wait, daemon=True).start(); "
    "kept.append((asyncio.ensure_future(asyncio.Event().wait()), os.dup(0), [[n] for n in range(2000)]))"
)


def plant_leak(node, statement):
    (node.folder / "leak").mkdir()
    (node.folder / "leak/sitecustomize.py").write_text(_LEAK.format(statement))
    node.env["PYTHONPATH"] = str(node.folder / "leak")


def _holdings(node):
    node.status()
    found = node.call("profile", seconds=0)
    figures = (found["resident_bytes"] // 1024, found["python_blocks"], found["descriptors"])
    return dict(zip(["KiB", *SLACK], (*figures, len(found["threads"]), found["tasks"]), strict=True))


def repeat(node, what, count, step, rounds_a_step=1, filling_blocks=0):
    """The first third fills the caches. Then the least that is held in each of the others is compared.

    Those two are a third of the rounds apart, and may differ by half a block for each of these rounds.
    `filling_blocks` is what a round adds to bounded buffers that the first third is too short to fill.
    """
    readings = []
    for number in range(count):
        step(number)
        if (number + 1) * READINGS // count > number * READINGS // count:
            readings.append(_holdings(node))
    third = len(readings) // 3
    middle, last = (
        {kind: min(reading[kind] for reading in part) for kind in readings[0]}
        for part in (readings[third:-third], readings[-third:])
    )
    limits = SLACK | {"Python blocks": max(SLACK["Python blocks"], count * rounds_a_step // 6)}
    limits["Python blocks"] += filling_blocks * count // 3
    grown = [kind for kind, limit in limits.items() if last[kind] - middle[kind] > limit]
    figures = (f"{last[k]:,} {k} ({last[k] - middle[k]:+,}{', GROWING' * (k in grown)})" for k in last)
    yield f"Flat over {what}", ", ".join(figures), not grown
    yield retention(node)


def retention(node):
    home = node.home
    with closing(sqlite3.connect(f"{home.database.as_uri()}?mode=ro", uri=True)) as database:
        [events] = database.execute("SELECT count(*) FROM events").fetchone()
    stored = sum(path.stat().st_size for path in home.state.glob("index.db*"))
    logs = [bytes_on_disk(path.stat()) for path in run_logs(home.logs)]
    builds = [path for path in home.builds.iterdir() if path.name != "CACHEDIR.TAG"]
    pins = git(home.checkout, "for-each-ref", "refs/ds4ctl/pins").splitlines()
    limits = {
        "events": (events, KEPT_EVENTS + 2 * PRUNE_EVENTS),
        "MiB of database": (stored // MIB, 16 + events * _EVENT_BYTES // MIB),
        "logs": (len(logs), KEPT_LOGS + 1),
        "MiB in the current log": (logs[-1] // MIB, KEPT_RUN_BYTES * 5 // 4 // MIB + 1),
        "MiB in earlier logs": (sum(logs[:-1]) // MIB, KEPT_BYTES // MIB),
        # A folder and a log each, and one more pair while an update is under way.
        "build files": (len(builds), 2 * (KEPT_BUILDS + 1)),
        "pin refs": (len(pins), 1),
    }
    figures = (
        f"{held:,} {kind}{f' (OVER {most:,})' * (held > most)}" for kind, (held, most) in limits.items()
    )
    return "Inside retention", ", ".join(figures), all(held <= most for held, most in limits.values())


def month(node, requests):
    """Real servers' log lines, stamped across thirty days and added to one run's log."""
    node.up()
    lines = [line[13:] for line in capture_log("may-mixed").decode().splitlines(keepends=True)[3:]]
    lines = lines[: max(n for n, line in enumerate(lines) if " finish=" in line) + 1]
    each = sum("prompt start" in line for line in lines)
    copies, began = requests // each, time.time() - _MONTH

    def step(number):
        start, pace = began + _MONTH * number / copies, _MONTH / copies / len(lines)
        with run_logs(node.home.logs)[-1].open("a") as log:
            for first in range(0, len(lines), 20):
                stamp = time.strftime("%m%d %H:%M:%S", time.localtime(start + first * pace))
                log.write(stamp + stamp.join(lines[first : first + 20]))
        if (number + 1) * READINGS // copies > number * READINGS // copies:
            until(lambda: counted() >= (number + 1) * each, "the log to be read", timeout=300)

    def counted():
        return node.status()["totals"]["requests"]

    yield from repeat(node, f"a month of log with {copies * each:,} requests", copies, step, each)
    yield "Each request counted once", f"{counted():,}", counted() == copies * each


def requests(node, count):
    """Conversations that keep displacing each other, so that files are stored, hit and deleted."""
    node.set("cache.budget", "1GiB")
    node.set("cache.guard_seconds", 0)
    node.up()
    talks, seeds = {}, counting()

    def step(number):
        if number % 12 == 0:
            talks.clear()
        talk = talks.setdefault(number % 3, Conversation(node.url))
        talk.say(filler(600, next(seeds)), max_tokens=5)

    yield from repeat(node, f"{count:,} requests with a full cache", count, step)


def restarts(node, count):
    """Every other one is a crash."""
    node.up()

    def step(number):
        if number % 2:
            node.kill(pid := node.server()["pid"])
            node.until_state("serving", other_than=pid)
        else:
            node.call("restart")

    yield from repeat(node, f"{count:,} restarts", count, step)


def updates(node, count):
    node.up()

    def step(number):
        commit = add_commit(node.repo, f"Change {number}")
        assert node.call("change", command="update", now=True)["commit"] == commit

    # An update makes three requests and three stores, of which the daemon remembers the last 512 and 2,048.
    yield from repeat(node, f"{count:,} updates", count, step, filling_blocks=150)


def connections(node, count):
    """Clients that ask, follow, hang up early or send nonsense, on the socket and on the metrics port."""
    address = ("127.0.0.1", free_port())
    node.set("metrics.listen", "{}:{}".format(*address))
    node.up()

    def control(operation, reads):
        with client.connect(node.home, {"operation": operation}) as connection:
            assert not reads or connection.recv(100)

    def web(request):
        with socket.create_connection(address, timeout=15) as connection:
            connection.sendall(request)
            while request and connection.recv(2**16):
                pass

    kinds = cycle(
        [
            *((control, name, reads) for name in ("status", "watch", "nonsense") for reads in (True, False)),
            *((web, request) for request in (b"GET /metrics HTTP/1.0\r\n\r\n", b"nonsense\r\n\r\n", b"")),
        ]
    )

    def step(_number):
        connect, *arguments = next(kinds)
        connect(*arguments)

    yield from repeat(node, f"{count:,} connections", count, step)
