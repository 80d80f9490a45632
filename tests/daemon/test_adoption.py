"""The server outlives the daemon."""

import json
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from ds4ctl.server.state_file import SavedState
from tests.support.node import is_alive
from tests.support.soak import variants
from tests.support.waiting import until


@pytest.mark.parametrize("moment", variants("logs/server-*", "checkout*", "builds/*"))
@pytest.mark.soak
def test_killed_during_the_first_start(node, moment):
    chance = random.Random(moment)
    daemon = node.spawn_daemon()
    until(lambda: any(node.home.state.glob(moment)) or any(node.home.state.glob(f".{moment}")))
    time.sleep(chance.uniform(0, 0.03))
    node.kill(daemon.pid)
    server = node.up()
    assert node.server_pids() == [server["pid"]]
    assert server["commit"] == node.pin == node.first_commit
    assert sum("listening on" in log for log in node.logs()) == 1


def test_killed_while_the_model_loads(node):
    node.set_faults("hold-load")
    node.start_daemon()
    pid = until(lambda: node.server()["pid"])
    node.kill_daemon()
    node.start_daemon()
    assert (node.server()["state"], node.server()["pid"]) == ("starting", pid)
    node.set_faults()
    assert node.until_state("serving")["pid"] == pid


@pytest.mark.soak
def test_killed_during_traffic_it_counts_each_request_once(node):
    chance, pid, replies, done = random.Random(1), node.up()["pid"], [], []

    def traffic():
        while not done:
            replies.append(node.ask(seed=len(replies) % 7))
            time.sleep(0.02)

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(traffic)
        try:
            for _ in range(4):
                time.sleep(chance.uniform(0, 0.2))
                node.kill_daemon()
                node.start_daemon()
        finally:
            done.append(True)
        sending.result()
    assert node.server_pids() == [node.until_state("serving")["pid"]] == [pid]
    totals = node.status()["totals"]
    assert totals["requests"] == len(replies)
    assert totals["prompt_tokens"] == sum(reply.prompt_tokens for reply in replies)
    assert totals["cached_tokens"] == sum(reply.cached_tokens for reply in replies)
    assert totals["stores"] == node.logs()[0].count("kv cache stored")


def test_killed_during_a_stop_the_next_daemon_sends_no_second_signal(node):
    node.set_timings(stop_timeout=1)
    pid = node.up()["pid"]
    node.ask()
    node.set_faults("slow-shutdown")
    node.spawn("stop")
    until(lambda: "shutdown requested" in node.logs()[0])
    node.kill_daemon()
    node.start_daemon()
    since = node.until_state("stopping")["since"]
    until(lambda: time.time() > since + 0.5, "the daemon to look at the server a few times")
    assert is_alive(pid)
    node.set_faults()
    node.until_state("stopped")
    assert "reason=shutdown" in node.logs()[0]


@pytest.mark.soak
def test_killed_just_before_it_signalled_a_loading_server(node):
    node.set_timings(stop_timeout=3)
    node.set_faults("hold-load")
    node.start_daemon()
    until(lambda: node.server()["pid"])
    node.kill_daemon()
    record = SavedState.load(node.home.record)
    record.change(wanted=False)
    record.change(run=replace(record.run, stopping=True))
    record.stored.result()
    node.start_daemon()
    since = node.until_state("stopping")["since"]
    until(lambda: time.time() > since + 1.2, "the daemon to look at the server a few times")
    node.set_faults()
    assert "killed" not in node.until_state("stopped")["reason"]
    assert "shutdown requested" in node.logs()[0]


def test_a_server_that_died_unwatched_is_replaced_and_its_log_read(node):
    old = node.up()["pid"]
    node.kill_daemon()
    node.ask()
    node.kill(old)
    assert node.up()["pid"] != old
    assert node.status()["totals"]["requests"] == 1
    assert f"pid {old} ended while no daemon ran" in node.run("events").stdout


def test_an_adopted_server_that_crashes_is_restarted(node):
    old = node.up()["pid"]
    node.kill_daemon()
    node.up()
    node.kill(old)
    assert node.until_state("serving", other_than=old)["restarts"] == 1


@pytest.mark.soak
def test_a_reused_pid_is_neither_adopted_nor_signalled(node):
    old = node.up()["pid"]
    node.kill_daemon()
    node.kill(old)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        saved = json.loads(node.home.record.read_text())
        saved["run"]["identity"] |= {"pid": stranger.pid, "command": None}
        node.home.record.write_text(json.dumps(saved))
        assert node.up()["pid"] != stranger.pid
        node.run("down")
        assert stranger.poll() is None


def test_losing_the_database_does_not_lose_the_server(node):
    pid = node.up()["pid"]
    node.ask()
    node.kill_daemon()
    for file in node.home.state.glob("index.db*"):
        file.unlink()
    assert node.up()["pid"] == pid
    assert node.status()["totals"]["requests"] == 1


def test_a_damaged_record_is_reported_and_starts_no_second_server(node):
    pid, proxy = node.up()["pid"], node.status()["proxy"]["pid"]
    node.kill_daemon()
    node.home.record.write_text("{")
    assert "damaged" in node.run("down", expect=1).stderr
    assert f"pid {proxy}" in node.run("up", expect=1).stderr
    node.kill(proxy)
    assert f"pid {pid}" in node.run("up", expect=1).stderr
    assert node.server_pids() == [pid]
    assert sum("damaged" in warning for warning in node.status()["warnings"]) == 1


@pytest.mark.parametrize("orphaned", variants(True, False))
def test_down_works_with_a_broken_config(node, orphaned):
    node.up()
    node.ask()
    if orphaned:
        node.kill_daemon()
    node.home.config.write_text("[server")
    node.run("down")
    assert node.processes() == []
    assert "reason=shutdown" in node.logs()[0]
    node.run("up", expect=2)
