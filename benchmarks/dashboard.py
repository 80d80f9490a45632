"""The dashboard against its targets: the real command on a 200x60 pseudo-terminal, and a real daemon.

    python benchmarks/dashboard.py                # about 3 minutes
    python benchmarks/dashboard.py keys memory    # some of: paint latency cpu keys memory

The server is the simulated one. Exits 1 if a target is missed.
"""

import argparse
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import termios
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from statistics import median, quantiles

import psutil
from msgspec.structs import replace
from targets import run_parts

sys.path.insert(0, str(Path(__file__).parent.parent))

from ds4ctl.cache.event_builder import EventBuilder
from ds4ctl.demo import traffic
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ledger.timeline import UnsavedBuckets
from ds4ctl.ledger.writer import LedgerWriter
from ds4ctl.server.logs import run_logs
from ds4ctl.tui.app import VIEWS
from ds4ctl.units import MIB
from tests.support.captures import capture_log
from tests.support.checkpoints import write_checkpoint
from tests.support.command import DS4CTL
from tests.support.node import Node
from tests.support.waiting import until

MINIMAL_APP = """
from textual.app import App
from textual.widgets import Static
class Minimal(App):
    def compose(self):
        yield Static("painted")
Minimal().run()
"""
# The lists and the libraries' caches are bounded, but take many minutes to fill. So this dashboard has short
# lists, and on SIGUSR1 it empties the caches and appends the count of Python's blocks to a file.
COUNTING_DASHBOARD = """
import functools, gc, signal, sys
from ds4ctl.tui.views.ledger import window
from ds4ctl.tui.views.log import reader
window.MOST_ROWS, window.PAGE, reader.MOST_LINES = 200, 100, 1000
counts = open(sys.argv.pop(1), "a")
def count(*_):
    for thing in gc.get_objects():
        if type(thing) is functools._lru_cache_wrapper:
            thing.cache_clear()
    gc.collect()
    print(sys.getallocatedblocks(), file=counts, flush=True)
signal.signal(signal.SIGUSR1, count)
import ds4ctl.__main__
"""
CHECKPOINTS, EVENTS, COPIED_EVENTS = 10_000, 1_000_000, 10_000
CPU_SECONDS, SETTLING_SECONDS = 8, 3
REQUESTS_A_VIEW = 10
BYTECODE = tempfile.TemporaryDirectory()
KEYS = {"Overview": "rrrrrr", **dict.fromkeys(("Requests", "Cache", "Events"), "jjkGg"), "Log": "??"}


class Terminal:
    def __init__(self, command, env):
        self._ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (60, 200))
        env = env | {"TERM": "xterm-256color", "COLUMNS": "200", "LINES": "60"}
        # An installed package has its bytecode.
        env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": BYTECODE.name}
        self._seen, self._arrived = b"", threading.Condition()
        self.began = time.perf_counter()
        self._child = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        self.process = psutil.Process(self._child.pid)
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with suppress(OSError):
            while chunk := os.read(self._ours, 2**16):
                with self._arrived:
                    self._seen = self._seen[-(2**18) :] + chunk
                    self._arrived.notify_all()

    def wait_for(self, text=""):
        """Seconds since `began`, once the text, or else anything, has been drawn."""
        with self._arrived:
            if not self._arrived.wait_for(lambda: self._seen and text.encode() in self._seen, 30):
                sys.exit(f"The dashboard never drew {text!r}.")
        return time.perf_counter() - self.began

    def settle(self):
        """Wait for a pause in drawing, and time from there."""
        with self._arrived:
            for _ in range(20):
                if not self._arrived.wait(0.15):
                    break
            self._seen, self.began = b"", time.perf_counter()

    def press(self, key, shows=""):
        self.settle()
        self.type(key)
        return self.wait_for(shows)

    def type(self, key):
        os.write(self._ours, key.encode())

    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])

    def close(self):
        self._child.kill()
        self._child.wait()
        self._reader.join()  # Or it might read the next terminal, which gets the same descriptor.
        os.close(self._ours)


@contextmanager
def dashboard(node, view="Overview", command=DS4CTL):
    with closing(Terminal([*command, "tui"], node.env)) as terminal:
        terminal.wait_for("pinned")
        if view != "Overview":
            terminal.press(str(VIEWS.index(view) + 1))
        yield terminal


@contextmanager
def serving(prepare=lambda node: None):
    with tempfile.TemporaryDirectory() as folder, closing(Node(Path(folder))) as node:
        node.env |= traffic.DEMO_ENV
        node.set("cache.budget", f"{traffic.DEMO_BUDGET_MIB}MiB")
        node.set("cache.guard_seconds", str(traffic.DEMO_GUARD_SECONDS))
        prepare(node)
        node.up()
        yield node


@contextmanager
def busy(node):
    """The demo's agents: about 2 requests and 7 events a second."""
    stop = threading.Event()
    agents = threading.Thread(target=traffic.run_traffic, args=(node.url, stop))
    agents.start()
    try:
        yield
    finally:
        stop.set()
        agents.join()


def p95(samples):
    return quantiles(samples, n=20, method="inclusive")[-1]


def paint(_options):
    with serving() as node:
        node.ask()
        programs = {"painted": [sys.executable, "-c", MINIMAL_APP], "pinned": [*DS4CTL, "tui"]}
        walls, cpus = {text: [] for text in programs}, {text: [] for text in programs}
        for _ in range(5):
            for text, command in programs.items():
                with closing(Terminal(command, node.env)) as terminal:
                    walls[text].append(terminal.wait_for(text))
                    cpus[text].append(terminal.cpu_seconds())
    least, ours = map(median, walls.values())
    in_cpu = median(cpus["pinned"]) / median(cpus["painted"])
    said = f"{ours:.2f} s against {least:.2f} s: {ours / least:.2f} times, or {in_cpu:.2f} in CPU time"
    yield "First paint with the node's state, against a minimal app's", said


def latency(_options):
    chance, delays = random.Random(0), []
    with serving() as node, dashboard(node, "Log") as terminal:
        for number in range(20):
            terminal.settle()
            time.sleep(chance.uniform(0, 0.2))
            with run_logs(node.home.logs)[-1].open("a") as log:
                terminal.began = time.perf_counter()
                log.write(f"ds4: marker{number}x\n")
            delays.append(terminal.wait_for(f"marker{number}x"))
    yield "A log line on screen (p95)", f"{p95(delays) * 1000:.0f} ms"


def shares(terminals):
    before, began = [terminal.cpu_seconds() for terminal in terminals], time.perf_counter()
    time.sleep(CPU_SECONDS)
    spent = [terminal.cpu_seconds() - start for terminal, start in zip(terminals, before, strict=True)]
    return [100 * seconds / (time.perf_counter() - began) for seconds in spent]


def by_view(figures, unit):
    return ", ".join(f"{view} {figure:.1f}{unit}" for view, figure in zip(VIEWS, figures, strict=True))


def cpu(_options):
    with serving() as node, ExitStack() as stack:
        terminals = [stack.enter_context(dashboard(node, view)) for view in VIEWS]
        with busy(node):
            time.sleep(SETTLING_SECONDS)
            steady = shares(terminals)
        # The Cache view counts down each guard, so it is not idle before they lapse.
        time.sleep(traffic.DEMO_GUARD_SECONDS + SETTLING_SECONDS)
        idle = shares(terminals)
    yield "Share of a core when idle", by_view(idle, "%")
    yield "Share of a core under steady traffic", by_view(steady, "%")


def fill(node):
    """A week's ledger, made of a capture's events over and over, and a large cache."""
    cache, now = node.folder / "kv", time.time()
    cache.mkdir()
    for key, value in {"dir": str(cache), "budget": "64GiB", "policy": "server"}.items():
        node.set(f"cache.{key}", value)
    for number in range(CHECKPOINTS):
        text = f"conversation {number // 4} " + "turn " * (1 + number % 4)
        write_checkpoint(cache, text, 1000 * (1 + number % 4), MIB, created=now - 3600 - number)
    event_builder = EventBuilder()
    sample = event_builder.fold(LogParser(now).parse(capture_log("may-mixed").decode().splitlines()))
    node.home.create()
    with closing(LedgerWriter(node.home.database)) as database:
        first = EVENTS - COPIED_EVENTS + 1
        events = [
            replace(sample[n % len(sample)], id=first + n, time=now - 7 * 86400 * (1 - n / COPIED_EVENTS))
            for n in range(COPIED_EVENTS)
        ]
        buckets = UnsavedBuckets()
        buckets.add(events, event_builder.usage)
        database.save({}, events, {}, (), buckets)
    # SQLite makes the older events as copies, which is many times faster than saving each.
    with closing(sqlite3.connect(node.home.database)) as connection, connection:
        names = ", ".join(row[1] for row in connection.execute("PRAGMA table_info(events)") if row[1] != "id")
        copy = f"INSERT INTO events (id, {names}) SELECT id - ?, {names} FROM events WHERE id >= {first}"
        connection.executemany(copy, [(shift,) for shift in range(first - 1, 0, -COPIED_EVENTS)])


def keys(_options):
    with serving(fill) as node, dashboard(node) as terminal:
        delays = {}
        for _ in range(2):
            for view in (*VIEWS[1:], VIEWS[0]):
                number = VIEWS.index(view) + 1
                delays.setdefault(f"{number} to {view}", []).append(terminal.press(str(number)))
                time.sleep(0.5)
                for key in KEYS.get(view, ""):
                    delays.setdefault(f"{key} in {view}", []).append(terminal.press(key))
    every = [delay for samples in delays.values() for delay in samples]
    slowest = sorted(delays, key=lambda name: -max(delays[name]))[:5]
    said = f"median {median(every) * 1000:.0f} ms, p95 {p95(every) * 1000:.0f} ms"
    said += "; slowest: " + ", ".join(f"{name} {max(delays[name]) * 1000:.0f}" for name in slowest)
    yield f"Answer to a key, with {CHECKPOINTS:,} checkpoints and {EVENTS:,} events", said


def at_full_speed(node):
    for name in traffic.DEMO_ENV:
        del node.env[name]


def memory(options):
    seeds = count()
    with serving(at_full_speed) as node:
        counts = node.folder / "counts"
        with dashboard(node, command=[sys.executable, "-c", COUNTING_DASHBOARD, counts]) as terminal:
            for quarter in range(4):
                for turn in range(options.laps * len(VIEWS)):
                    for seed in islice(seeds, REQUESTS_A_VIEW):
                        node.ask(600, seed % 50)
                    terminal.press(str((turn + 1) % len(VIEWS) + 1))
                terminal.settle()
                terminal.process.send_signal(signal.SIGUSR1)
                until(lambda done=quarter: len(counts.read_text().split()) > done, "the count")
            blocks, size = list(map(int, counts.read_text().split())), terminal.process.memory_info().rss
    yield (
        f"Memory flat (within 5%) over {next(seeds):,} requests and {4 * options.laps} laps of the views",
        f"by quarter, {', '.join(f'{each:,}' for each in blocks)} blocks; {size / MIB:.0f} MiB resident",
        blocks[3] <= 1.05 * blocks[1],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "--laps", type=int, default=3, help="laps of the views in each quarter of the memory run"
    )
    run_parts(__doc__, (paint, latency, cpu, keys, memory), parser)
