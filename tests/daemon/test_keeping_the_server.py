"""A server that works is not given up for one that cannot start, and a broken one is not left running."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ds4ctl
from ds4ctl.control import client, messages
from ds4ctl.demo.repository import add_commit, write_model
from ds4ctl.errors import Failed
from tests.support.node import is_alive
from tests.support.repos import git
from tests.support.soak import variants
from tests.support.waiting import until


def assert_still_serves(node, pid):
    server = node.server()
    assert (server["state"], server["pid"], server["pending"]) == ("serving", pid, [])
    assert len(node.logs()) == 1


def verdict_of(node, commit):
    return next(build["verdict"] for build in node.json("builds") if build["commit"] == commit)


def edit_the_server(node, file, old, new):
    """Commits a change to the simulated server's source."""
    source = node.repo / "sim" / file
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))
    git(node.repo, "commit", "-am", "Change the server")
    return add_commit(node.repo, "Second")


@pytest.mark.soak
def test_a_rejected_edit_stays_rejected_under_a_new_daemon(node):
    pid = node.up()["pid"]
    node.run("config", "set", "server.model", "typo.gguf", expect=2)
    node.kill_daemon()
    assert "typo.gguf does not exist" in node.run("up").stderr
    assert_still_serves(node, pid)
    node.kill(pid)
    node.until_state("serving", other_than=pid)


@pytest.mark.soak
def test_half_a_download_stops_neither_a_new_daemon_nor_a_restart(node):
    pid = node.up()["pid"]
    whole = node.model.read_bytes()
    node.model.write_bytes(whole[: len(whole) // 2])
    assert "is truncated" in node.run("restart", "--daemon").stderr
    assert "is truncated" in node.run("restart", expect=2).stderr
    assert_still_serves(node, pid)
    node.model.write_bytes(whole)
    node.call("reload")
    until(lambda: not node.status()["warnings"])


@pytest.mark.parametrize(
    ("gone", "problem"), variants(("model", "does not exist"), ("cache", "a link to nothing"))
)
def test_a_missing_model_or_cache_refuses_an_update_and_a_restart(node, gone, problem):
    disk, link = node.folder / "disk", node.folder / "kv"
    disk.mkdir()
    link.symlink_to(disk)
    node.set("cache.dir", link)
    pid = node.up()["pid"]
    newer = add_commit(node.repo, "Second")
    (node.model if gone == "model" else disk).rename(node.folder / "elsewhere")
    for command in ("update", "restart"):
        assert problem in node.run(command, expect=1).stderr
    assert_still_serves(node, pid)
    assert (node.pin, verdict_of(node, newer)) == (node.first_commit, "untried")


def test_a_taken_port_a_cache_that_is_a_file_and_a_held_lock_are_rejected(node):
    pid = node.up()["pid"]
    good = node.home.config.read_text()
    with socket.create_server(("127.0.0.1", 0)) as other:
        for key, value, problem in (
            ("server.port", other.getsockname()[1], "is in use"),
            ("cache.dir", node.model, "is not a folder"),
            ("server.env.DS4_LOCK_FILE", node.folder, "cannot be opened"),
        ):
            assert problem in node.run("config", "set", key, value, expect=2).stderr
            node.home.config.write_text(good)
    assert_still_serves(node, pid)


def test_the_next_start_is_checked_again_after_the_wait_for_idle(node):
    pid = node.up()["pid"]
    node.set_faults("hold")
    reply = node.ask_in_background()
    node.set("server.ctx", 50000)
    assert node.call("reload")["pending"] == ["server.ctx"]
    until(lambda: "Waiting for open requests" in node.home.daemon_log.read_text())
    node.model.unlink()
    node.set_faults()
    reply.result()
    until(lambda: any("does not exist" in warning for warning in node.status()["warnings"]))
    assert_still_serves(node, pid)


@pytest.mark.soak
def test_the_same_home_under_another_name_restarts_nothing(node):
    pid = node.up()["pid"]
    (node.folder / "link").symlink_to(node.home.state)
    node.run("restart", "--daemon", "--home", node.folder / "link")
    assert_still_serves(node, pid)


@pytest.mark.soak
def test_a_branch_in_the_variable_moves_only_at_a_restart(node):
    node.env["DS4_SUPPORT_PIN"] = "main"
    pid = node.up()["pid"]
    newer = add_commit(node.repo, "Second")
    node.kill_daemon()
    node.up()
    node.call("start")
    assert_still_serves(node, pid)
    assert node.call("restart")["server"]["commit"] == newer


@pytest.mark.soak
@pytest.mark.soak
@pytest.mark.parametrize(
    "stuck",
    [
        "listener = __import__('socket').create_server((options.host, options.port)); time.sleep(3600)",
        "while True: pass",
    ],
    ids=["listens and sleeps", "spins"],
)
def test_a_build_that_never_gets_ready_is_taken_back_at_the_deadline(node, stuck):
    node.set_timings(verify_timeout=5, stop_timeout=1)
    node.up()
    line = '    if "hang-on-start" in faults:\n'
    broken = edit_the_server(node, "main.py", line, f"    {stuck}\n{line}")
    assert "no token within 5" in node.run("update", expect=1).stderr
    assert node.until_state("serving")["commit"] == node.pin == node.first_commit
    assert verdict_of(node, broken) == "bad"


@pytest.mark.soak
@pytest.mark.soak
def test_one_gpu_fault_does_not_mark_a_commit_bad(node):
    node.up()
    marker = node.folder / "has-faulted"
    line = "        self._built_in = built_in.split()\n"
    once = (
        f"        if not os.path.exists({str(marker)!r}):\n"
        f"            open({str(marker)!r}, 'w').close()\n"
        "            self._built_in.append('gpu-fault')\n"
    )
    newer = edit_the_server(node, "faults.py", line, line + once)
    node.run("update")
    assert "illegal memory access" in node.logs()[1]
    assert (node.server()["commit"], verdict_of(node, newer)) == (newer, "verified")


@pytest.mark.soak
def test_an_update_ends_whole_after_the_package_has_moved(node):
    site = node.folder / "site"
    shutil.copytree(Path(ds4ctl.__file__).parent, site / "ds4ctl")
    node.env["PYTHONPATH"] = str(site)
    node.up()
    del node.env["PYTHONPATH"]
    site.rename(node.folder / "moved")
    newer = add_commit(node.repo, "Second")
    node.run("update")
    assert node.server()["commit"] == node.pin == newer


@pytest.mark.soak
@pytest.mark.soak
def test_overlapping_reloads_end_with_the_last_edit(node):
    asked, gate = node.folder / "asked", node.folder / "gate"
    line = "import sys\n"
    hold = (
        "import os\nif '--help' in sys.argv and '50000' in sys.argv:\n"
        f"    open({str(asked)!r}, 'w').close()\n"
        f"    while not os.path.exists({str(gate)!r}): __import__('time').sleep(0.02)\n"
    )
    edit_the_server(node, "options.py", line, line + hold)
    node.set_timings(idle=600)
    pid = node.up()["pid"]
    node.ask()
    node.set("server.ctx", 50000)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(node.call, "reload")
        until(asked.exists)
        node.set("server.ctx", 100_000)
        second = pool.submit(node.call, "reload")
        node.status()
        gate.touch()
        first.result(), second.result()
    until(lambda: not node.server()["pending"])
    assert_still_serves(node, pid)


def test_a_detach_whose_client_hangs_up_still_ends_the_daemon(node):
    alerted = node.folder / "alerted"
    node.set("alerts.command", ["sh", "-c", f"touch {alerted}; sleep 5"])
    pid = node.up()["pid"]
    node.kill(pid)
    pid = node.until_state("serving", other_than=pid)["pid"]
    until(alerted.exists)
    daemon = node.call("ping")
    with client.connect(node.home, messages.Detach()):
        until(lambda: is_leaving(node))
    until(lambda: not is_alive(daemon), "the daemon to exit")
    assert node.up()["pid"] == pid


def is_leaving(node):
    try:
        node.call("reload")
    except Failed:
        return True
    return False


def test_a_refused_preset_is_named_and_a_lost_cache_is_announced_once(node):
    write_model(node.folder / "other.gguf", seed=1)
    node.set("presets.other.model", node.folder / "other.gguf")
    node.set("presets.typo.args", ["--nope"])
    pid = node.up()["pid"]
    node.ask(2000)
    assert "Correct [presets.typo]" in node.run("use", "typo", expect=1).stderr
    assert node.server()["pid"] == pid
    assert node.run("use", "other").stderr.count("unusable") == 1
