"""The model and the cache are on a disk that stops answering."""

import json
import os
import signal
from pathlib import Path

import pytest

from ds4ctl.control import client, messages
from ds4ctl.demo.repository import add_commit, write_model
from tests.daemon.test_monitor import get, warning
from tests.support.node import is_alive
from tests.support.ports import free_port
from tests.support.waiting import until


class Disk:
    def __init__(self, node):
        self.path, self._flag, self._log = (node.folder / name for name in ("disk", "hang", "on-loop"))
        self.path.mkdir()
        write_model(self.path / "model.gguf")
        node.set("server.model", str(self.path / "model.gguf"))
        node.set("cache.dir", str(self.path / "cache"))
        node.set_timings(disk_timeout=1, launch_timeout=2, exit_timeout=1)
        node.env["DS4CTL_TEST_DISK"] = str(self.path)
        node.env["PYTHONPATH"] = str(Path(__file__).parents[1] / "support/slow_disk")

    def hang(self):
        self._flag.touch()

    def recover(self):
        self._flag.unlink()

    def calls_on_the_loop(self):
        return self._log.read_text() if self._log.exists() else ""


@pytest.fixture
def disk(node):
    disk = Disk(node)
    yield disk
    assert disk.calls_on_the_loop() == ""


def test_health_fails_while_the_disk_hangs_and_the_server_can_be_stopped(node, disk):
    port = free_port()
    node.set("metrics.listen", f"127.0.0.1:{port}")
    pid = node.up()["pid"]
    node.ask(3000)
    disk.hang()
    until(lambda: get(port, "/health")[0] == 503)
    assert "has not answered" in json.loads(get(port, "/health")[1])["reason"]
    assert (node.server()["healthy"], node.server()["pid"]) == (False, pid)
    disk.recover()
    until(lambda: get(port, "/health")[0] == 200 and not warning(node, "has not answered"))

    disk.hang()
    client.call(node.home, messages.Stop())
    assert not is_alive(pid)
    daemon = client.daemon_pid(node.home)
    os.kill(daemon, signal.SIGTERM)
    until(lambda: not is_alive(daemon), "the daemon to exit")


@pytest.mark.soak
def test_a_new_daemon_adopts_the_server_while_the_disk_hangs(node, disk):
    pid = node.up()["pid"]
    node.kill_daemon()
    disk.hang()
    node.start_daemon()
    until(lambda: warning(node, "has not answered"))
    assert node.until_state("serving")["pid"] == pid


@pytest.mark.soak
def test_a_reload_that_waits_on_the_disk_fails_and_leaves_the_server(node, disk):
    pid = node.up()["pid"]
    node.set("server.ctx", 8192)
    disk.hang()
    assert "has not answered" in node.run("config", "reload", expect=1).stderr
    assert node.server_pids() == [pid]
    node.run("down")
    assert node.server_pids() == []


@pytest.mark.soak
def test_a_restart_after_a_crash_waits_for_the_disk_and_says_so(node, disk):
    pid = node.up()["pid"]
    disk.hang()
    node.kill(pid)
    failed = node.until_state("failed")
    assert f"the disk of the model {disk.path}/model.gguf has not answered" in failed["reason"]
    disk.recover()
    assert [node.until_state("serving")["pid"]] == node.server_pids()


@pytest.mark.soak
def test_a_reload_an_update_and_a_wiped_cache_keep_the_loop_off_the_disk(node, disk):
    pid = node.up()["pid"]
    (disk.path / "cache").rename(disk.path / "wiped")
    node.ask(3000)
    until((disk.path / "cache").exists)
    node.run("config", "set", "server.ctx", "8192")
    node.until_state("serving", other_than=pid)
    add_commit(node.repo, "Change something")
    node.run("update", "--now")
    node.run("cache", "ls")


def test_status_answers_while_the_homes_disk_hangs_and_a_crash_is_mended_afterwards(node):
    node.env["DS4CTL_TEST_DISK"] = str(node.home.state)
    node.env["PYTHONPATH"] = str(Path(__file__).parents[1] / "support/slow_disk")
    pid = node.up()["pid"]
    (flag := node.home.state.parent / "hang").touch()
    try:
        assert warning(node, "The disk of the home")
        node.kill(pid)
        until(lambda: node.server()["pid"] is None)
    finally:
        flag.unlink()
    assert [node.until_state("serving", other_than=pid)["pid"]] == node.server_pids()
    assert not warning(node, "The disk of the home")
