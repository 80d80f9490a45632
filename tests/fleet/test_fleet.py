"""`fleet` and `fleet update`, on real nodes."""

import asyncio
import json
import signal
import sys

import pytest

from ds4ctl.config.settings import NodeSettings
from ds4ctl.demo.repository import add_commit
from ds4ctl.fleet import poll
from ds4ctl.fleet.peers import Peer, local_peer
from ds4ctl.fleet.rollout import Rollout
from ds4ctl.home import Home
from tests.support.command import ds4ctl, ds4ctl_json
from tests.support.fleet import beside, over_ssh
from tests.support.node import is_alive
from tests.support.vllm import StandInVllm, stored
from tests.support.waiting import until


@pytest.fixture
def second(node):
    with beside(node, "second") as other:
        yield other


@pytest.fixture
def spark(node, monkeypatch):
    with over_ssh(node, "spark", monkeypatch) as other:
        yield other


def test_each_way_of_being_away_is_told_apart(node, second, spark):
    spark.up()
    node.set("nodes.gone.ssh", "refusing")
    node.set("nodes.idle.ssh", "far")
    node.set("nodes.bare.ssh", "far")
    node.set("nodes.bare.command", ["absent-ds4ctl"])
    node.set("nodes.gpu.vllm_events", f"ipc://{node.folder}/kv")
    (spark.sshd.user_home / ".bashrc").write_text("echo '{ Welcome'\n")
    rows = {row["name"]: row for row in node.json("fleet")}
    assert [
        (name, row["reachable"], row["error"] and row["error"]["cause"]) for name, row in rows.items()
    ] == [
        ("local", False, "no-daemon"),
        ("second", False, "no-daemon"),
        ("spark", True, None),
        ("gone", False, "unreachable"),
        ("idle", False, "no-daemon"),
        ("bare", False, "no-ds4ctl"),
        ("gpu", False, "no-daemon"),
    ]
    assert rows["spark"]["status"]["server"]["url"] == spark.url
    assert "Connection refused" in rows["gone"]["error"]["message"]
    assert "`ds4ctl --node second up`" in rows["second"]["error"]["hint"]


def test_silent_nodes_are_given_up_together(node, spark, monkeypatch):
    node.up()
    spark.up()
    monkeypatch.setattr(poll, "ANSWER_SECONDS", 2)
    nodes = {"mute": NodeSettings(ssh="silent"), "frozen": NodeSettings(home=str(spark.home.state))}
    pid = spark.call("ping")
    frozen = next(process for process in spark.processes() if process.pid == pid)
    frozen.suspend()
    node_statuses = asyncio.run(poll.ask_fleet(node.home, {"local": NodeSettings(), **nodes}))
    frozen.resume()
    assert [node_status.state for node_status in node_statuses] == ["serving", "no answer", "no answer"]


@pytest.mark.parametrize("answer", ["hello", "[1]", json.dumps({"server": {"state": 1}}, indent=2)])
def test_a_strange_answer_is_that_nodes_error(node, spark, answer):
    settings = NodeSettings(ssh="far", command=(sys.executable, "-c", f"print({answer!r})"))
    node_status = asyncio.run(poll.ask_node(node.home, "odd", settings))
    assert (node_status.state, node_status.status) == ("error", None)


def test_a_vllm_node_is_listed_from_the_daemon(node):
    def gpu():
        return node.json("fleet")[1]

    with StandInVllm() as vllm:
        vllm.publish(stored(list(range(8))))
        for key in ("vllm_events", "vllm_replay", "url"):
            node.set(f"nodes.gpu.{key}", getattr(vllm.settings(), key))
        node.start_daemon()
        row = until(lambda: (row := gpu())["reachable"] and row["status"]["blocks"] and row, "its blocks")
        assert (row["kind"], row["error"], row["status"]["groups"][0]["coverage"]) == ("vllm", None, 1)
        assert "2 blocks" in node.run("fleet").stdout
    assert until(lambda: gpu()["error"], "its absence")["cause"] == "unreachable"


def test_differing_pins_are_pointed_out_and_an_update_ends_that(node, second, spark):
    node.up()
    second.up()
    commit = add_commit(node.repo, "Newer")
    pid = spark.up()["pid"]
    difference = f"Pins differ: {node.first_commit[:10]} on local, second; {commit[:10]} on spark."
    assert difference in node.run("fleet").stdout

    result = node.json("fleet", "update", "--now")
    assert result["commit"] == commit
    assert [(row["name"], row["outcome"]) for row in result["nodes"]] == [
        (name, "serving") for name in ("local", "second", "spark")
    ]
    assert {each.server()["commit"] for each in (node, second, spark)} == {commit}
    assert spark.server()["pid"] == pid
    assert "differ" not in node.run("fleet").stdout


@pytest.mark.soak
def test_a_branch_that_moves_does_not_split_the_fleet(node, second):
    moved = []

    def progress(name, _line):
        if name == "second" and not moved:
            moved.append(add_commit(node.repo, "Too late"))

    peers = [local_peer(node.home), Peer("second", NodeSettings(home=str(second.home.state)))]
    rollout = Rollout(peers, "main", now=True)
    asyncio.run(rollout.run(progress))
    assert moved
    assert node.pin == second.pin == node.first_commit
    assert [step.outcome for step in rollout.steps] == ["built", "built"]


@pytest.mark.soak
def test_the_first_failure_stops_the_update(node, second, spark):
    for each in (node, second, spark):
        each.up()
    old, new = node.first_commit, add_commit(node.repo, "Newer")
    (second.home.checkout / "Makefile").write_text("an edit\n")
    result = node.run("fleet", "update", "--now", expect=4)
    assert [line.split() for line in result.stdout.splitlines()[1:]] == [
        ["local", new[:10], "serving"],
        ["second", old[:10], "failed"],
        ["spark", old[:10], "untouched"],
    ]
    assert "Stopped at second" in result.stderr
    assert "Makefile" in result.stderr
    assert (second.pin, spark.pin) == (old, old)

    node.run("fleet", "update", new, "--now", "--skip", "second")
    assert (second.pin, spark.pin) == (old, new)


@pytest.mark.soak
def test_a_commit_that_cannot_generate_goes_no_further_than_one_node(node, second):
    node.up()
    pid = second.up()["pid"]
    add_commit(node.repo, "Break inference", fault="error-on-request")
    rows = json.loads(node.run("fleet", "update", "--now", "--json", expect=1).stdout)["nodes"]
    old = node.first_commit
    assert [(row["outcome"], row["pin"]) for row in rows] == [("failed", old), ("untouched", old)]
    assert (node.server()["commit"], second.server()["pid"]) == (old, pid)


def test_bad_input_moves_nothing(node, second):
    assert "no-such-ref" in node.run("fleet", "update", "no-such-ref", expect=2).stderr
    assert "local, second" in node.run("fleet", "update", "--skip", "third", expect=2).stderr
    node.run("fleet", "update", "--skip", "local", "--skip", "second", expect=2)
    assert node.pin is second.pin is None


def test_an_interrupted_update_says_where_the_nodes_are(node, second):
    started = node.folder / "started"
    endless = (
        "import os, sys, time\n"
        f"if '--' in sys.argv: open({str(started)!r}, 'w').write(str(os.getpid())); time.sleep(600)"
    )
    (script := node.folder / "endless.py").write_text(endless)
    node.set("nodes.second.command", [sys.executable, str(script)])
    command = node.spawn("fleet", "update", "--json")
    pid = int(until(lambda: started.exists() and started.read_text(), "the second node's turn"))
    command.send_signal(signal.SIGINT)
    rows = json.loads(command.communicate(timeout=60)[0])["nodes"]
    assert [(row["outcome"], row["pin"]) for row in rows] == [
        ("built", node.first_commit),
        ("interrupted", None),
    ]
    assert command.returncode == 130
    assert not is_alive(pid)


def test_the_halves_of_a_pair_move_only_together_and_while_stopped(node, second):
    node.set("server.args", ["--role", "coordinator"])
    second.set("presets.half.args", ["--role", "worker"])
    second.set("server.preset", "half")
    assert "without the other half" in node.run("fleet", "update", "--skip", "second", expect=4).stderr
    second.start_daemon()
    assert "Stop second" in node.run("fleet", "update", expect=4).stderr
    assert node.pin is None
    second.call("stop")
    node.run("fleet", "update")
    assert node.pin == second.pin == node.first_commit


def test_a_config_with_only_nodes_is_enough(node, tmp_path):
    node.up()
    laptop = Home(tmp_path / "laptop")
    env = node.env | {"DS4CTL_HOME": str(laptop.state)}
    ds4ctl("config", "set", "nodes.box.url", node.url, env=env, expect=2)
    assert not laptop.config.exists()
    assert not ds4ctl("config", "set", "nodes.box.home", node.home.state, env=env).stderr
    assert [(row["name"], row["reachable"]) for row in ds4ctl_json("fleet", env=env)] == [("box", True)]
    assert ds4ctl_json("--node", "box", "status", env=env)["server"]["url"] == node.url
    assert "--url" in ds4ctl("--node", "box", "launch", "pi", env=env, expect=2).stderr
    assert list(laptop.state.iterdir()) == [laptop.config]
    laptop.config.write_text("[nodes.box]\nshh = 'me@box'\n")
    assert "line 2" in ds4ctl("fleet", env=env, expect=2).stderr
