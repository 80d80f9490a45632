"""kill -9 at any moment, a pid that another program has taken, and a clock that steps."""

import json
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ds4ctl.control import client
from ds4ctl.control.messages import Restart
from tests.support.soak import SEED, times
from tests.support.waiting import until

DAY = 86400
# libfaketime would do this for the server too, but breaks Python's sleep.
STEPPING_CLOCK = """
import pathlib, time
true_time, true_localtime = time.time, time.localtime
time.time = lambda: true_time() + int(pathlib.Path({offset!r}).read_text())
time.localtime = lambda at=None: true_localtime(time.time() if at is None else at)
"""


@pytest.mark.timeout(3600)
def test_the_daemon_is_killed_at_random_moments(node, drill):
    chance = random.Random(SEED)
    node.set("cache.budget", "150 MiB")
    pid = drill.up()

    def traffic(done):
        while not done:
            drill.ask()
            time.sleep(0.02)

    def in_traffic():
        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(traffic, done := [])
            try:
                time.sleep(chance.uniform(0, 0.25))
                node.kill_daemon()
            finally:
                done.append(True)
        sending.result()
        drill.ask()

    def in_its_start():
        node.kill_daemon()
        drill.ask()
        daemon = node.spawn_daemon()
        # Until it has the lock it has changed nothing.
        until(lambda: node.home.daemon_lock.read_text().strip() == str(daemon.pid))
        time.sleep(chance.uniform(0, 0.1))
        node.kill(daemon.pid)

    def in_a_recovery():
        daemon = node.call("ping")
        node.kill(pid)
        time.sleep(chance.uniform(0, 0.2) ** 2)
        node.kill(daemon)

    def in_a_restart():
        daemon = node.call("ping")
        with client.connect(node.home, Restart()):
            time.sleep(chance.uniform(0, 0.4))
            node.kill(daemon)

    kinds = [in_traffic, in_its_start, in_a_recovery, in_a_restart]
    for turn in range(times(4, 40)):
        kill = kinds[turn % len(kinds)]
        kill()
        before, pid = pid, node.up()["pid"]
        assert node.server_pids() == [pid], kill.__name__
        assert pid == before or kill in (in_a_recovery, in_a_restart)
    print(f"{turn + 1} rounds, {len(drill.replies)} requests")
    drill.check(str(node.events("server")), "adopted pid")


def test_the_servers_pid_has_gone_to_another_program(node, drill):
    old = drill.up()
    node.kill_daemon()
    node.kill(old)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        saved = json.loads(node.home.record.read_text())
        saved["run"]["identity"] |= {"pid": stranger.pid, "command": ["cat"]}
        node.home.record.write_text(json.dumps(saved))
        node.home.daemon_lock.write_text(f"{stranger.pid}\n")
        node.up()
        drill.check(str(node.events("server")), f"pid {stranger.pid} ended while no daemon ran")
        node.call("down")
        assert stranger.poll() is None


@pytest.mark.soak
def test_the_clock_steps(node, drill, tmp_path):
    offset = tmp_path / "clock"

    def step(seconds):
        (draft := tmp_path / "draft").write_text(str(seconds))
        draft.replace(offset)

    step(0)
    drill.customize_python(STEPPING_CLOCK.format(offset=str(offset)))
    node.set("server.stall_seconds", "30")
    pid = drill.up()
    for seconds in (3600, -3600, 400 * DAY, -400 * DAY):
        step(seconds)
        drill.ask()
        assert abs(node.events("request")[-1]["time"] - time.time() - seconds) < 600
    node.kill_daemon()
    drill.ask()
    step(DAY)
    node.up()
    drill.check(node.status()["warnings"], None, pid)
