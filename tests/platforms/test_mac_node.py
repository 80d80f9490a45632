"""A whole node on an imitated Mac, and at a reboot."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from ds4ctl.demo.repository import add_commit
from tests.support.node import is_alive
from tests.support.platforms import add_quirks, add_tool
from tests.support.waiting import until


@pytest.mark.soak
def test_no_command_fails_when_every_psutil_call_does(node):
    add_quirks(node, "psutil-fails")
    first = node.json("up")["server"]["pid"]
    host = until(lambda: (host := node.status()["host"])["time"] and host)
    assert host["memory_total_bytes"] == psutil.virtual_memory().total and host["swap_total_bytes"] is None
    assert all(check["ok"] for check in node.json("doctor")["checks"])
    node.run("doctor", "--markdown")
    node.run("profile", "--seconds", "1")
    assert node.json("restart", "--daemon")["server"]["pid"] == first
    commit = add_commit(node.repo, "A change")
    node.run("update", "--now")
    assert node.server()["commit"] == commit
    node.run("down")
    assert not node.server_pids()


@pytest.fixture
def assertions(node):
    """Gives the flags of the stand-ins for caffeinate that are running."""
    started = node.folder / "caffeinated"
    started.touch()
    add_tool(node, "caffeinate", f'echo "$$ $*" >>"{started}"; exec sleep 600')
    node.set_timings(awake_after_work=0)

    def running():
        lines = [line.split() for line in started.read_text().splitlines()]
        return sorted(flag for pid, flag, *_ in lines if is_alive(int(pid)))

    return running


def test_a_mac_is_kept_awake_for_a_load_a_request_and_other_machines(node, assertions):
    node.set_faults("hold-load")
    node.start_daemon()
    until(lambda: node.server()["pid"] and assertions() == ["-i"], "an assertion during the load")
    node.set_faults()
    node.until_state("serving")
    until(lambda: not assertions(), "an idle Mac to be let sleep")
    assert (node.folder / "caffeinated").read_text().endswith(f" -i -w {node.call('ping')}\n")

    # A proxy would move to the open address at once.
    pid = node.server()["pid"]
    node.run("config", "set", "proxy.enabled", "false")
    node.until_state("serving", other_than=pid)
    until(lambda: node.server()["healthy"] and not assertions(), "the Mac to be idle again")
    node.set_faults("hold")
    reply = node.ask_in_background()
    until(lambda: assertions() == ["-i"], "an assertion during the request")
    # The open request keeps the server from restarting, so it never listens beyond loopback.
    node.set("server.host", "0.0.0.0")
    node.call("reload")
    until(lambda: assertions() == ["-i", "-s"], "an assertion for other machines")
    node.set("server.keep_awake", False)
    node.call("reload")
    until(lambda: not assertions(), "the setting to end both")
    node.set("server.host", "127.0.0.1")
    node.call("reload")
    node.set_faults()
    reply.result()


def test_a_mac_is_kept_awake_for_a_build_with_no_daemon(node, assertions):
    gate = node.folder / "gate"
    add_tool(node, "make", f'[ "$1" = --version ] && exit; until [ -e "{gate}" ]; do sleep 0.1; done; exit 1')
    build = node.spawn("build")
    until(lambda: assertions() == ["-i"], "an assertion during the build")
    gate.touch()
    assert "The build of" in build.communicate()[1] and not assertions()


def test_the_cache_and_the_builds_are_left_out_of_backups(node):
    calls = node.folder / "tmutil-calls"
    calls.touch()
    add_tool(node, "tmutil", f'echo "$*" >>"{calls}"')
    node.up()
    folders = [node.home.builds, node.home.caches]
    until(lambda: all((folder / "CACHEDIR.TAG").exists() for folder in folders))
    assert sorted(calls.read_text().splitlines()) == [f"addexclusion {path.resolve()}" for path in folders]

    (own := node.folder / "kv").mkdir()
    (own / "thesis.txt").touch()
    node.set("cache.dir", str(own))
    node.call("restart")
    until(lambda: any("also holds 'thesis.txt'" in warning for warning in node.status()["warnings"]))
    assert str(own.resolve()) not in calls.read_text()
    (own / "thesis.txt").unlink()
    node.ask(tokens=2000)
    node.call("restart")
    until(lambda: not node.status()["warnings"])
    assert calls.read_text().splitlines()[2:] == [f"addexclusion {own.resolve()}"]


def test_a_logout_that_signals_every_process_still_saves_the_conversation(node):
    node.set_timings(second_signal=0.5)
    node.set("proxy.enabled", True)
    daemon = node.start_daemon()
    server = node.until_state("serving")["pid"]
    node.ask(tokens=2000)
    cache = Path(node.status()["cache"]["dir"])
    before = set(cache.glob("*.kv"))
    node.set_faults("slow-shutdown")
    pids = [daemon.pid, node.status()["proxy"]["pid"], server]
    for number in (signal.SIGTERM, signal.SIGHUP):
        for pid in pids:
            os.kill(pid, number)
    sizes = set()

    def has_saved_for_a_second():
        """The file grows ten times a second, so this outlasts the daemon's wait."""
        assert is_alive(server)
        sizes.update(path.stat().st_size for path in cache.glob("*.kv.tmp.*"))
        return len(sizes) > 10

    until(has_saved_for_a_second)
    node.set_faults()
    assert daemon.wait(60) == 0
    until(lambda: not node.processes(), "every process to end")
    assert set(cache.glob("*.kv")) - before and len(node.logs()) == 1


def test_stubs_of_the_command_line_tools_are_named(node):
    node.run("build")
    add_tool(node, "git", "echo 'xcrun: error: invalid active developer path' >&2; exit 1")
    assert node.json("up")["server"]["state"] == "serving"
    for command in ("update", "demo"):
        errors = node.run(command, expect=1).stderr
        assert "xcode-select --install" in errors and "xcrun: error" in errors and "network" not in errors
