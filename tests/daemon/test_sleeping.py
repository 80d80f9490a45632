"""Idle unloading, with the faults that other model servers have had in theirs."""

import json
import os
import time

import pytest

from ds4ctl.clients.remote_node import ask_for_model
from ds4ctl.demo.repository import add_commit
from ds4ctl.demo.traffic import Conversation, filler
from ds4ctl.errors import BadInput
from ds4ctl.files import try_lock
from tests.support.ports import free_port
from tests.support.proxied import (
    ask_and_be_held,
    fetch,
    in_background,
    reload_with,
    report_to_routers,
    up_with_proxy,
)
from tests.support.waiting import until

IDLE = 0.5


def up_and_asleep(node):
    up_with_proxy(node)
    reload_with(node, proxy__idle_unload_seconds=IDLE)
    node.until_state("sleeping")


def test_it_sleeps_through_health_checks_and_wakes_from_disk_with_its_settings(node):
    metrics = free_port()
    node.set("metrics.listen", f"127.0.0.1:{metrics}")
    up_with_proxy(node)
    talk = Conversation(node.url)
    talk.say(filler(600), max_tokens=5)
    models = fetch(node.port, "/v1/models")
    reload_with(node, proxy__idle_unload_seconds=IDLE)

    def polled_asleep():
        assert fetch(node.port, "/v1/models") == models
        assert fetch(metrics, "/health")[0] == 200
        return node.server()["state"] == "sleeping"

    until(polled_asleep, "a sleep that the polling does not put off")
    assert node.server_pids() == []
    assert node.json("status")["server"]["healthy"]
    assert report_to_routers(node).unfit is None
    assert 'ds4ctl_server_state{state="sleeping"} 1.0' in fetch(metrics, "/metrics")[1]

    # Neither a new daemon, a new proxy nor a reload wakes it, and the model stays listed.
    node.kill_daemon()
    assert node.up()["state"] == "sleeping"
    node.kill(node.status()["proxy"]["pid"])
    assert fetch(node.port, "/v1/models") == models
    with pytest.raises(BadInput, match="does not exist"):
        reload_with(node, server__model=str(node.folder / "missing.gguf"))
    assert reload_with(node, server__model=str(node.model), server__ctx=120_000) == []
    assert node.call("start", retry=False)["server"]["state"] == "sleeping"
    until(lambda: ask_for_model(f"http://127.0.0.1:{node.port}", None, None).context_length == 120_000)

    first, second = in_background(talk.say, "Go on.", max_tokens=5), in_background(node.ask, 20, 1)
    assert first.result().cached_tokens >= 600 and second.result().text
    assert [event["ctx"] for event in node.events("listening")][:2] == [100_000, 120_000]
    assert node.server()["restarts"] == 0


def test_the_timer_runs_from_a_requests_end_and_a_request_during_the_stop_is_served(node):
    pid = up_with_proxy(node)["pid"]
    node.set_faults("hold", "slow-shutdown")
    reply = node.ask_in_background()
    reload_with(node, proxy__idle_unload_seconds=IDLE)
    began = time.monotonic()
    while time.monotonic() - began < 2 * IDLE:
        assert node.server()["state"] == "serving"
    node.set_faults("slow-shutdown")
    assert reply.result().text
    stopping = node.until_state("stopping")
    assert stopping["healthy"] and stopping["pid"] == pid
    assert stopping["since"] - node.events("proxied")[-1]["time"] >= IDLE * 0.9

    held_reply = ask_and_be_held(node)
    assert node.server_pids() == [pid]
    node.set_faults()
    assert held_reply.result().text
    assert node.ask(seed=2).text


@pytest.mark.soak
def test_a_wake_waits_for_another_program_and_starts_a_daemon_if_there_is_none(node):
    up_and_asleep(node)
    lock = try_lock(node.lock_file)
    held_reply = ask_and_be_held(node)
    assert node.until_state("failed")["failure"]["cause"] == "lock-held"
    os.close(lock)
    assert held_reply.result().text

    node.until_state("sleeping")
    node.kill_daemon()
    assert node.ask(seed=2).text


@pytest.mark.soak
def test_commands_while_it_sleeps_and_a_server_that_could_not_wake(node):
    up_and_asleep(node)
    newer = add_commit(node.repo, "Second")
    assert node.call("change", command="update")["serving"]
    assert node.until_state("sleeping")["commit"] == newer
    assert json.loads(node.home.build_history.read_text())["current"].startswith(newer[:7])

    reload_with(node, proxy__idle_unload_seconds=600)
    assert node.call("change", command="update")["serving"]
    assert node.server()["state"] == "sleeping"
    pid = node.call("start")["server"]["pid"]
    moved = node.model.rename(node.folder / "moved.gguf")
    reload_with(node, proxy__idle_unload_seconds=IDLE)
    until(lambda: any("was not unloaded" in warning for warning in node.status()["warnings"]))
    assert node.server()["pid"] == pid
    moved.rename(node.model)
    node.until_state("sleeping")

    reload_with(node, proxy__idle_unload_seconds=0)
    node.until_state("serving")
    assert node.status()["warnings"] == []
