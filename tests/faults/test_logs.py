"""The server's log is cut, deleted, flooded or filled with noise."""

import os
import random

import psutil
import pytest

from ds4ctl.server.logs import run_logs
from ds4ctl.units import MIB
from tests.support.checkpoints import stamped
from tests.support.soak import SEED, times, variants
from tests.support.waiting import until


@pytest.mark.soak
def test_a_log_that_is_cut_short_and_then_emptied(node, drill):
    pid = drill.up()
    (log,) = run_logs(node.home.logs)
    # The first request stays in the file, and must not count again.
    for size in (log.read_bytes().rindex(b"prompt start"), 0):
        os.truncate(log, size)
        node.status()
        drill.ask(2)
        node.status()
    node.kill_daemon()
    node.up()
    drill.check(node.status()["warnings"], None, pid)


def test_a_deleted_log_is_still_read(node, drill):
    node.set("server.stall_seconds", "5")
    old = drill.up()
    run_logs(node.home.logs)[0].unlink()
    message = drill.warning("server-00000001.log")
    drill.ask(2)
    node.kill(old)
    node.until_state("serving", other_than=old)
    drill.check(message, "is gone")


@pytest.mark.soak
def test_every_log_is_deleted_between_two_daemons(node, drill):
    drill.up()
    node.call("restart")
    node.call("down")
    until(lambda: not node.processes())
    for path in (*run_logs(node.home.logs), node.home.record):
        path.unlink()
    node.up()
    drill.check(node.status()["warnings"], None)


def flood():
    line = stamped("a line that no release has printed").encode()
    return [line * 10_000] * times(10, 60)


def long_line():
    return [*[b"x" * MIB] * 100, b"\n"]


def noise():
    return [random.Random(SEED).randbytes(times(2, 30) * MIB), b"\n"]


@pytest.mark.parametrize("pieces", variants(noise, flood, long_line))
def test_a_log_full_of_junk(node, drill, pieces):
    pid = drill.up()
    daemon = psutil.Process(node.call("ping"))
    before = daemon.memory_info().rss
    with open(run_logs(node.home.logs)[0], "ab") as log:
        log.writelines(pieces())
    drill.check(node.status()["warnings"], None, pid)
    assert daemon.memory_info().rss - before < 25 * MIB
    assert "\x1b" not in node.run("logs").stdout
