"""Command lines for other nodes, and `--node`, through a real sshd."""

import json
import random
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from ds4ctl.cli.remote import split_node_options
from ds4ctl.config.settings import NodeSettings
from ds4ctl.demo.repository import add_commit
from ds4ctl.fleet.peers import Peer
from tests.support.command import ds4ctl
from tests.support.fleet import beside, over_ssh
from tests.support.soak import variants
from tests.support.waiting import until
from tests.tui.terminals import LEAVE_ALTERNATE_SCREEN, on_terminal


@pytest.fixture
def spark(node, monkeypatch):
    with over_ssh(node, "spark", monkeypatch) as other:
        yield other


def test_every_word_arrives_as_it_was(spark):
    chance = random.Random(7)
    words = ["", "~", "*", "$HOME", "$(echo no)", "a b", "-oProxyCommand=false"]
    words += ["".join(chance.choices("a '\"\\!$`;&|<>*~#\né", k=8)) for _ in range(200)]
    (spark.sshd.user_home / "my python").symlink_to(sys.executable)
    echo = ("$HOME/my python", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))")
    peer = Peer("spark", NodeSettings(ssh="far", home="${HOME}/x", command=echo))
    assert json.loads(subprocess.check_output(peer.argv(words))) == ["--home=~/x", *words]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("--node a --home h cache ls", "cache ls"),
        ("cache --node=a ls --home=h --json", "cache ls --json"),
        ("--home h pin --node a -- --node", "pin -- --node"),
    ],
)
def test_the_node_may_be_named_anywhere(typed, words):
    split = split_node_options(typed.split())
    assert (split.node, split.home, split.words) == ("a", "h", words.split())


def test_a_doubtful_name_never_falls_to_this_node(node):
    node.set("nodes.second.home", str(node.folder / "second"))
    node.set("nodes.gpu.vllm_events", f"ipc://{node.folder}/kv")
    for words, complaint in [
        (["down", "--node", "secnod"], "The nodes are: local, second."),
        (["down", "--node", "gpu"], "gpu is a vLLM node"),
        (["down", "--node", ""], "the name of one node"),
        (["down", "--node"], "the name of one node"),
        (["--node", "local", "down", "--node", "second"], "the name of one node"),
        (["--node", "second", "init"], "does not work with `init`"),
    ]:
        assert complaint in node.run(*words, expect=2).stderr
    assert "--node NAME" in node.run("cache", "ls", "--help").stdout


def test_a_node_on_this_machine(node):
    with beside(node, "second") as second:
        assert str(second.home.state) in node.run("status", "--node", "second", expect=3).stderr
        pid = second.up()["pid"]
        assert node.json("--node", "second", "status")["server"]["pid"] == pid
        assert str(node.home.state) in node.run("status", "--node", "local", expect=3).stderr


def test_a_node_is_run_over_ssh(node, spark):
    assert "daemon is not running" in node.run("--node", "spark", "status", expect=3).stderr
    assert node.json("up", "--node", "spark")["server"]["url"] == spark.url
    commit = add_commit(node.repo, "Newer")
    assert node.json("--node", "spark", "update", "--now")["commit"] == commit
    assert (spark.server()["commit"], node.pin) == (commit, None)
    node.run("pin", "no such; ref", "--node", "spark", expect=2)
    node.run("down", "--node", "spark")
    assert not spark.server_pids()


@pytest.mark.soak
def test_a_confirmation_is_answered_from_here(node, spark):
    spark.up()
    spark.ask(3000)
    spark.call("stop")
    name = node.json("cache", "ls", "--node", "spark")[0]["name"]
    prune = ("cache", "prune", "--node", "spark", "--max-size", "0")
    assert "[y/N]" in ds4ctl(*prune, env=node.env, input="n\n", expect=4).stderr
    assert name in spark.run("cache", "ls", "--json").stdout
    ds4ctl(*prune, env=node.env, input="y\n")
    assert spark.json("cache", "ls") == []


@pytest.mark.parametrize("number", variants(signal.SIGINT, signal.SIGTERM))
def test_an_interruption_ends_the_far_command(node, spark, number):
    def followers():
        found = []
        for process in spark.processes():
            with suppress(psutil.NoSuchProcess):
                found += [process] * (process.cmdline()[-2:] == ["logs", "-f"])
        return found

    spark.up()
    command = node.spawn("--node", "spark", "logs", "-f")
    assert command.stdout.readline()
    assert followers()
    command.send_signal(number)
    assert command.wait(30) == 128 + number
    until(lambda: not followers(), "the far command to end")
    assert spark.server()["state"] == "serving"


def test_failures_to_arrive_have_our_exit_code_and_a_remedy(node, spark):
    spark.sshd.ds4ctl.unlink()
    assert "nodes.spark.command" in node.run("status", "--node", "spark", expect=1).stderr
    node.set("nodes.spark.ssh", "refusing")
    assert "`ssh refusing true` must work" in node.run("status", "--node", "spark", expect=1).stderr


@pytest.mark.soak
def test_the_dashboard_opens_on_the_far_node(node, spark):
    spark.up()
    with on_terminal("tui", "--node", "spark") as terminal:
        terminal.shows("serving", spark.url)
        terminal.type("q")
        assert terminal.exit_code() == 0
        assert LEAVE_ALTERNATE_SCREEN in terminal.output
