"""A disk that is really full, and a home that really cannot be written."""

import os
import subprocess
from contextlib import closing, contextmanager

import pytest

from tests.support.drill import OBEYING_MODES, OWN_MOUNTS, Drill, confined
from tests.support.node import Node

with_own_mounts = confined(OWN_MOUNTS, "a mount namespace", probe=["mount", "-t", "tmpfs", "tmpfs", "."])


def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


def fill(path):
    with open(path, "ab", buffering=0) as file, pytest.raises(OSError, match="No space left"):
        while True:
            file.write(bytes(2**16))


@contextmanager
def on_small_disk(folder):
    """The server's log keeps its room, so that what was served is still known exactly."""
    (folder / "home").mkdir()
    mount("-t", "tmpfs", "-o", "size=16m", "tmpfs", folder / "home")
    (folder / "home" / "logs").mkdir()
    mount("-t", "tmpfs", "-o", "size=4m", "tmpfs", folder / "home" / "logs")
    with closing(Node(folder)) as node, closing(Drill(node)) as drill:
        node.set("server.stall_seconds", "5")
        yield node, drill


@with_own_mounts
def test_the_disk_fills_and_then_the_server_and_the_daemon_die(tmp_path):
    with on_small_disk(tmp_path) as (node, drill):
        old = drill.up()
        fill(filler := node.home.state / "filler")
        drill.ask(2)
        message = drill.warning("index.db")
        config = node.home.config.read_bytes()
        assert "No space left" in node.run("config", "set", "server.ctx", "4096", expect=1).stderr
        assert node.home.config.read_bytes() == config
        node.kill(old)
        pid = node.until_state("serving", other_than=old)["pid"]
        node.kill_daemon()
        assert node.up()["pid"] == pid
        drill.ask()
        filler.unlink()
        drill.check(message, "disk is full", pid)


@pytest.mark.soak
@with_own_mounts
def test_a_log_that_cannot_grow_is_no_reason_to_restart(tmp_path):
    with on_small_disk(tmp_path) as (node, drill):
        pid = drill.up()
        fill(filler := node.home.logs / "filler")
        message = drill.warning("go unseen")
        filler.unlink()
        drill.until_no_warning("go unseen")
        drill.check(message, "is full", pid)


@pytest.mark.soak
@with_own_mounts
def test_the_home_is_mounted_read_only(node, drill):
    pid = drill.up()
    node.kill_daemon()
    mount("--bind", "-o", "ro", node.home.state, node.home.state)
    message = node.run("up", expect=1).stderr
    assert "--home" in message
    drill.ask()
    subprocess.run(["umount", node.home.state], check=True)
    node.up()
    drill.check(message, "Read-only file system", pid)


@pytest.mark.soak
@confined(OBEYING_MODES, "setpriv, to give up root's right to write anywhere")
def test_the_home_loses_its_write_permission_and_the_server_dies(node, drill):
    node.set("server.stall_seconds", "5")
    old = drill.up()
    os.chmod(node.home.state, 0o500)
    try:
        node.kill(old)
        pid = node.until_state("serving", other_than=old)["pid"]
        message = drill.warning("node.json")
        drill.ask()
    finally:
        os.chmod(node.home.state, 0o700)
    drill.until_no_warning("node.json")
    node.kill_daemon()
    node.up()
    drill.check(message, "Permission denied", pid)
