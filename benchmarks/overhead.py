"""What ds4ctl costs, beside supervisord running the same server.

python benchmarks/overhead.py [PART ...]    # about 90 s

supervisord runs with `autorestart = true`. The measures are:

- `status`: the command's wall time, as the median of 11.
- A restart: from SIGKILL at a random moment to the new server's exec, as the median of 5.
- RSS: with default settings, on a home that has its pin, after one request. A daemon that has written a pin
  holds about 2 MiB more, for the TOML editor. Heavy imports are looked for in what `profile` lists.
- Idle CPU: over 15 s, which is one period of the readings.
- The log: the CPU time of `report` on 300,000 lines of real servers' logs. Scaling includes start-up.
- The index: the CPU time to scan and save, against a stat and a header read of each file, as the best of 5.
  Scaling compares 1,000 files with 10,000, and saving 10,000 events with 100,000.
- Queries: the `status` call on the socket, and a week's chart with three pages of the ledger. Median of 41.
- A full cache: each request stores two files, and the governor makes room. Most of that CPU goes to listing
  the directory after each store, since the server does not name the file that it wrote.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from shlex import join
from statistics import median

import psutil
from msgspec.structs import replace
from targets import run_parts

sys.path.insert(0, str(Path(__file__).parent.parent))

from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.ledger.timeline import UnsavedBuckets
from ds4ctl.ledger.writer import LedgerWriter
from ds4ctl.server.state_file import SavedState
from ds4ctl.units import MIB
from tests.support.captures import CAPTURES, capture_log
from tests.support.checkpoints import fold, write_checkpoint
from tests.support.node import Node
from tests.support.ports import free_port
from tests.support.waiting import until

BIN = Path(sys.executable).parent
HEAVY = {"textual", "rich", "tiktoken"}
FILES, EVENTS, LINES = 10_000, 100_000, 300_000
IDLE_SECONDS = 15
# An installed package has its bytecode.
BYTECODE = tempfile.TemporaryDirectory()
os.environ |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": BYTECODE.name}

SUPERVISORD = """\
[supervisord]
nodaemon = true
silent = true
logfile = %(here)s/supervisord.log
pidfile = %(here)s/supervisord.pid
childlogdir = %(here)s
[unix_http_server]
file = %(here)s/supervisord.sock
[rpcinterface:supervisor]
supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface
[supervisorctl]
serverurl = unix://%(here)s/supervisord.sock
[program:ds4]
command = {command}
directory = {directory}
autorestart = true
"""


@contextmanager
def new_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def new_node():
    with new_folder() as folder, closing(Node(folder)) as node:
        del node.env["DS4CTL_TIMINGS"]
        yield node


@contextmanager
def supervisord(node):
    """Its process and its status command. It runs the node's build on another port."""
    build, config = SavedState.load(node.home.record).launch.build, node.folder / "supervisord.conf"
    command = join([str(build.binary), "-m", str(node.model), "--port", str(free_port())])
    config.write_text(SUPERVISORD.format(command=command, directory=build.dir))
    env = node.env | {"DS4_LOCK_FILE": str(node.folder / "other.lock")}
    with subprocess.Popen([BIN / "supervisord", "-c", config], env=env) as child:
        try:
            yield psutil.Process(child.pid), [BIN / "supervisorctl", "-c", config, "status"]
        finally:
            child.terminate()


def succeeds(command, env):
    return not subprocess.run(command, env=env, capture_output=True).returncode


def timed(work, clock=time.perf_counter):
    began = clock()
    work()
    return clock() - began


def in_turns(rounds, *measures, pick=median):
    """Turn about, so that a busy spell falls on all alike."""
    return [*map(pick, zip(*([measure() for measure in measures] for _ in range(rounds)), strict=True))]


def ratio(ours, theirs, unit="ms", scale=1000):
    return f"{ours / theirs:.2f} times ({ours * scale:.1f} {unit} against {theirs * scale:.1f})"


def at_most(what, limit, ours, theirs, *units):
    return what.format(limit), ratio(ours, theirs, *units), ours <= limit * theirs


def cpu_percent(processes, meanwhile):
    before = [sum(process.cpu_times()[:2]) for process in processes]
    seconds = timed(meanwhile)
    return [
        100 * (sum(p.cpu_times()[:2]) - start) / seconds for p, start in zip(processes, before, strict=True)
    ]


def revival(parent):
    """Seconds from killing its server until a new child has become one."""

    def server(pids):
        for pid in pids:
            with suppress(psutil.Error):
                # The simulated server's last exec gives its interpreter this flag.
                if (process := psutil.Process(pid)).ppid() == parent.pid and "-S" in process.cmdline()[:3]:
                    return process
        return None

    time.sleep(random.random())  # supervisord looks once a second, so the moment matters.
    known = set(psutil.pids())
    victim, began = server(known), time.perf_counter()
    victim.kill()
    while not server(set(psutil.pids()) - known):
        assert time.perf_counter() - began < 30, "the server never came back"
        time.sleep(0.001)
    return time.perf_counter() - began


def beside_supervisord(_options):
    with new_node() as node:
        node.up()
        node.call("down")  # The first daemon had to compile its modules, which costs memory.
        until(lambda: not node.processes())
        node.up()
        subprocess.run([BIN / "supervisord", "--version"], check=True, capture_output=True)
        with supervisord(node) as (theirs, their_status):
            ours = psutil.Process(node.call("ping"))
            node.ask()
            commands = [BIN / "ds4ctl", "status"], their_status
            until(lambda: all(succeeds(command, node.env) for command in commands))
            run = partial(subprocess.run, env=node.env, capture_output=True, check=True)
            walls = in_turns(11, *(partial(timed, partial(run, command)) for command in commands))
            yield at_most("`status` at most {} times `supervisorctl status`", 1, *walls)

            idle, their_idle = cpu_percent([ours, theirs], lambda: time.sleep(IDLE_SECONDS))
            yield "Idle CPU, as a share of a core", f"{idle:.2f}% (supervisord {their_idle:.2f}%)"
            sizes = (process.memory_info().rss for process in (ours, theirs))
            yield at_most("RSS at most {} times supervisord", 2, *sizes, "MiB", 1 / MIB)
            loaded = node.call("profile", seconds=0)["packages"]
            yield "No Textual or tokenizer loaded", ", ".join(loaded), HEAVY.isdisjoint(loaded)

            def our_revival():
                node.call("restart")  # A second crash in a row would be backed off from.
                return revival(ours)

            def their_revival():
                until(lambda: succeeds(their_status, node.env))
                return revival(theirs)

            delays = in_turns(5, our_revival, their_revival)
            yield "From a killed server to a new process, against supervisord", ratio(*delays)


def run_report(log):
    """CPU seconds, start-up included, and the highest RSS seen."""
    before, peak = sum(os.times()[2:4]), 0
    with subprocess.Popen([BIN / "ds4ctl", "report", log], stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, psutil.Process(child.pid).memory_info().rss)
            time.sleep(0.05)
    assert not child.returncode
    return sum(os.times()[2:4]) - before, peak


def logs(_options):
    sample = b"".join(capture_log(name) for name in CAPTURES if name.endswith(("mixed", "pr159")))
    copies = round(LINES / 10 / sample.count(b"\n"))
    lines = 10 * copies * sample.count(b"\n")
    with new_folder() as folder:
        for name, count in (("short", copies), ("long", 10 * copies)):
            (folder / name).write_bytes(sample * count)
        (short, small), (long, large) = (run_report(folder / name) for name in ("short", "long"))
    yield "Log lines a second", f"{lines / long:,.0f} over {lines:,}"
    yield at_most("Ten times the log in at most {} times the memory", 1.1, large, small, "MiB", 1 / MIB)
    yield at_most("Ten times the log in at most {} times the time", 12, long, short)


def write_cache(directory, count):
    directory.mkdir()
    for number in range(count):
        text = f"conversation {number // 4}<｜Assistant｜>" + "turn " * (1 + number % 4)
        write_checkpoint(
            directory, text, 1000 * (1 + number % 4), 32 * MIB, created=time.time() - 3600 - number
        )
    return directory


def bare_loop(directory):
    for entry in os.scandir(directory):
        entry.stat()
        with open(entry.path, "rb", buffering=0) as file:
            file.read(52)


def first_index(directory):
    with new_folder() as folder:
        Indexer(folder / "index.db", list, CacheTarget(directory)).close()


def files(_options):
    with new_folder() as folder:
        few, many = write_cache(folder / "few", FILES // 10), write_cache(folder / "many", FILES)
        # Ten of the small job are timed together, since one alone can fit in a quiet moment.
        jobs = (
            partial(bare_loop, many),
            partial(first_index, many),
            lambda: [*map(first_index, [few] * 10)],
        )
        bare, large, small = in_turns(5, *(partial(timed, job, time.process_time) for job in jobs), pick=min)
    yield f"First index of {FILES:,} checkpoints, against a bare loop", ratio(large, bare)
    yield at_most("Ten times the files in at most {} times the time", 12, large, small / 10)


def write_ledger(path, count):
    """A week of a capture's events, over and over. Yields the CPU seconds that saving each part took."""
    (event_builder, sample), now = fold(capture_log("may-mixed").decode()), time.time()
    with closing(LedgerWriter(path)) as database:
        for first in range(0, count, 1000):
            events = [
                replace(sample[n % len(sample)], id=n + 1, time=now - 7 * 86400 * (1 - n / count))
                for n in range(first, first + 1000)
            ]
            buckets, began = UnsavedBuckets(), time.process_time()
            buckets.add(events, event_builder.usage)
            database.save({}, events, {}, (), buckets)
            yield time.process_time() - began


def dashboard_queries(node):
    with open_ledger(node.home.database) as history:
        history.timeline(time.time(), 7 * 86400)
        for kinds in ((), ("request",), ("eviction", "deletion")):
            history.page(kinds, 2**62, 500, older=True)


def a_request_a_second(node, seconds):
    for seed in range(seconds):
        time.sleep(max(1 - timed(partial(node.ask, 1500, seed)), 0))


def large_node(_options):
    with new_node() as small, new_node() as large:
        ledgers = []
        for node, share in ((large, 1), (small, 10)):
            node.set("cache.dir", str(write_cache(node.folder / "kv", FILES // share)))
            node.set("cache.budget", f"{32 * FILES // share}MiB")
            node.home.create()
            ledgers.append(write_ledger(node.home.database, EVENTS // share))
        # Turn about: ten parts of the long ledger, then one of the short.
        rounds = list(zip(*[ledgers[0]] * 10, ledgers[1], strict=True))
        saving = sum(sum(parts[:-1]) for parts in rounds), sum(parts[-1] for parts in rounds)
        yield at_most("Ten times the events in at most {} times the time", 12, *saving)
        for node in (large, small):
            node.up()
            node.call("cache")
            node.ask(1500, "first")
        sizes = "with ten times the files and events, at most {} times"
        for what, query in (("`status` query", Node.status), ("Dashboard queries", dashboard_queries)):
            walls = in_turns(41, *(partial(timed, partial(query, node)) for node in (large, small)))
            yield at_most(f"{what} flat {sizes}", 2, *walls)
        daemon = psutil.Process(large.call("ping"))
        [share] = cpu_percent([daemon], partial(a_request_a_second, large, 10))
        figure = f"{share:.1f}%, in {daemon.memory_info().rss / MIB:.0f} MiB"
        yield f"Share of a core at a request a second, with a full cache of {FILES:,}", figure


if __name__ == "__main__":
    if not (BIN / "supervisord").exists():
        sys.exit("supervisord is not installed here. Run `make bench`, or install the `bench` extra.")
    run_parts(__doc__, (beside_supervisord, logs, files, large_node))
