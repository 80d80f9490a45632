"""A home that is moved keeps its server, builds and cache. A copy is a new node."""

import json
import os
import pty
import subprocess
from copy import copy

import pytest

from ds4ctl.home import Home
from ds4ctl.server.state_file import SavedState
from tests.support.command import DS4CTL
from tests.support.ports import free_port


def at(node, folder):
    other = copy(node)
    other.home, other.env = Home(folder), node.env | {"DS4CTL_HOME": str(folder)}
    return other


def copied(node, name):
    subprocess.run(["cp", "-pRP", node.home.state, node.folder / name], check=True)
    return at(node, node.folder / name)


def test_a_copy_leaves_the_original_alone_and_a_moved_home_stays_warm(node):
    pid = node.up()["pid"]
    node.ask(3000)
    second, late, old = copied(node, "second"), copied(node, "late"), copied(node, "as-0.1.0-wrote-it")
    document = json.loads(old.home.record.read_text())
    del document["home"]
    old.home.record.write_text(json.dumps(document))
    assert "Nothing is running" in old.run("down").stdout
    second.set("server.port", free_port())
    second.set("server.env.DS4_LOCK_FILE", str(node.folder / "second.lock"))
    assert second.up()["pid"] != pid
    assert second.status()["cache"]["dir"].startswith(str(second.home.state))
    second.call("down")
    assert node.server()["pid"] == pid

    builds = node.json("builds")
    node.kill_daemon()
    moved = at(node, node.home.state.rename(node.folder / "moved"))
    # The original has left the place that this copy knows, so only the server's open log tells them apart.
    assert SavedState.load(late.home.record).run is None
    assert SavedState.load(moved.home.record).run.identity.pid == pid
    moved.up()
    assert node.server_pids() == [moved.until_state("serving", other_than=pid)["pid"]]
    assert moved.ask(3000).cached_tokens > 0
    assert [build["built_at"] for build in moved.json("builds")] == [builds[0]["built_at"]]
    assert not node.home.state.exists()


@pytest.mark.soak
def test_a_lower_context_is_announced_first_and_only_a_terminal_is_asked(node):
    pid = node.up()["pid"]
    node.ask(3000)
    count, before = len(node.json("cache", "ls")), node.home.config.read_text()
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    command = [*DS4CTL, "config", "set", "server.ctx", "9000"]
    assert subprocess.run(command, env=node.env, stdin=theirs, stderr=theirs, timeout=120).returncode == 4
    os.close(ours)
    os.close(theirs)
    assert (node.home.config.read_text(), node.server()["pid"]) == (before, pid)
    assert count and f"{count} checkpoint" in node.run("config", "set", "server.ctx", "9000").stderr
    node.until_state("serving", other_than=pid)
    node.ask(3000, seed=1)
    node.set("server.ctx", 8000)
    assert "context above 8,000" in node.run("restart").stderr


@pytest.mark.soak
def test_a_daemon_whose_home_has_moved_says_what_to_do(node):
    node.up()
    moved = at(node, node.home.state.rename(node.folder / "moved"))
    assert "`ds4ctl restart --daemon`" in moved.status()["warnings"][0]
    assert "`ds4ctl restart --daemon`" in moved.run("restart", expect=1).stderr
    moved.run("restart", "--daemon")
    assert moved.status()["warnings"] == []
    assert not node.home.state.exists()
