"""Pins and builds through the commands. test_provision.py has the guard rails one by one."""

import shutil
import signal

import pytest

from ds4ctl.demo.repository import add_commit
from tests.support.repos import commit, git, head
from tests.support.soak import variants
from tests.support.waiting import until


class Compiler:
    """Adds a commit whose builds are counted, and wait to be released."""

    def __init__(self, node, fails=False):
        self._runs, self._gate = node.folder / "compiles", node.folder / "gate"
        self._runs.touch()
        recipe = f"echo run >> {self._runs}; until test -e {self._gate}; do sleep 0.02; done"
        makefile = (node.repo / "Makefile").read_text()
        makefile = makefile.replace("\ncpu:\n", f"\ncpu:\n\t{recipe}; exit {int(fails)}\n")
        self.commit = commit(node.repo, "Build slowly", {"Makefile": makefile})

    def runs(self):
        return self._runs.read_text().count("run")

    def release(self):
        self._gate.touch()


def test_without_a_daemon_the_commands_only_build(node):
    assert node.json("build")["built"]
    newer = add_commit(node.repo, "Second")
    assert [found["commit"] for found in node.json("update", "--check")["commits"]] == [newer]
    assert node.pin == node.first_commit
    assert node.json("update")["serving"] is False
    assert node.json("pin")["commit"] == newer
    assert node.json("pin", node.first_commit[:8])["built"] is False
    node.run("pin", "no-such-ref", expect=2)
    assert (node.pin, node.processes()) == (node.first_commit, [])


def test_with_a_daemon_they_wait_until_the_result_serves(node):
    node.up()
    newer = add_commit(node.repo, "Second")
    assert "Second" in node.run("update", "--check").stdout
    assert node.json("update")["serving"]
    server = node.server()
    assert (server["state"], server["commit"], node.pin) == ("serving", newer, newer)
    assert node.json("build")["built"] is False
    node.run("pin", "no-such-ref", expect=2)
    assert node.server()["pid"] == server["pid"]
    node.run("pin", node.first_commit[:8])
    assert node.server()["commit"] == head(node.home.checkout) == node.first_commit


def test_a_failed_build_leaves_pin_and_server(node):
    pid = node.up()["pid"]
    add_commit(node.repo, "Break it", broken_build=True)
    assert "does not compile" in node.run("update", expect=1).stderr
    assert (node.pin, node.server()["pid"]) == (node.first_commit, pid)


def test_an_interrupted_build_leaves_pin_and_server(node):
    pid = node.up()["pid"]
    compiler = Compiler(node)
    update = node.spawn("update")
    until(compiler.runs)
    assert node.status()["daemon"]["activity"]
    update.send_signal(signal.SIGINT)
    assert update.wait() == 130
    until(lambda: len(node.processes()) == 3, "only the daemon, the proxy and the server to be left")
    assert (node.pin, node.server()["pid"]) == (node.first_commit, pid)


@pytest.mark.soak
def test_a_restart_does_not_wait_for_an_update_that_is_compiling(node):
    pid = node.up()["pid"]
    compiler = Compiler(node)
    update = node.spawn("update")
    until(compiler.runs)
    server = node.call("restart")["server"]
    assert (server["commit"], server["pid"] != pid) == (node.first_commit, True)
    compiler.release()
    assert (update.wait(), node.server()["commit"]) == (0, compiler.commit)


@pytest.mark.soak
def test_a_failing_first_build_is_compiled_once_for_all_who_wait(node):
    compiler = Compiler(node, fails=True)
    up = node.spawn("up")
    until(compiler.runs)
    node.call("reload")
    compiler.release()
    assert up.wait() == 1
    assert (compiler.runs(), node.server()["failure"]["cause"], node.pin) == (1, "bad-build", None)


@pytest.mark.soak
def test_a_stop_ends_the_build_and_a_start_begins_it_again(node):
    compiler = Compiler(node)
    up = node.spawn("up")
    until(compiler.runs)
    node.call("stop")
    until(lambda: not node.status()["daemon"]["activity"])
    compiler.release()
    assert node.call("start")["server"]["commit"] == compiler.commit
    assert compiler.runs() == 2
    up.wait()


@pytest.mark.soak
def test_new_build_settings_replace_the_build_under_way(node):
    compiler = Compiler(node)
    up = node.spawn("up")
    until(compiler.runs)
    node.set("build.vars", {"FLAVOUR": "other"})
    node.call("reload")
    until(lambda: compiler.runs() == 2)
    compiler.release()
    assert up.wait() == 0
    assert len(node.logs()) == 1


@pytest.mark.soak
def test_down_calls_off_an_update_and_starts_nothing(node):
    node.up()
    node.ask()
    compiler = Compiler(node)
    update = node.spawn("update")
    until(compiler.runs)
    node.set_faults("slow-shutdown")
    down = node.spawn("down")
    node.until_state("stopping")
    compiler.release()
    assert (update.wait(), node.pin) == (1, node.first_commit)
    node.set_faults()
    assert down.wait() == 0
    assert (node.server_pids(), len(node.logs())) == ([], 1)


def test_a_dirty_tree_refuses_and_a_new_daemon_serves_the_last_good_build(node):
    node.up()
    newer = add_commit(node.repo, "Second")
    (node.home.checkout / "notes.txt").write_text("mine")
    refusal = node.run("update", expect=4).stderr
    assert "notes.txt" in refusal and "DS4_SUPPORT_PIN=" in refusal
    assert "notes.txt" in node.run("status").stdout
    assert node.pin == node.first_commit

    node.call("stop")
    node.kill_daemon()
    node.set("source.pin", newer)
    assert node.up()["commit"] == node.first_commit
    assert "notes.txt" in node.status()["pin"]["reason"]


@pytest.mark.soak
def test_a_tree_that_gets_dirty_during_the_build_only_warns(node):
    node.run("build")
    compiler = Compiler(node)
    node.set("source.pin", compiler.commit)
    node.start_daemon()
    until(compiler.runs)
    (node.home.checkout / "notes.txt").write_text("mine")
    compiler.release()
    assert node.until_state("serving")["commit"] == compiler.commit
    assert "notes.txt" in node.status()["pin"]["reason"]
    assert head(node.home.checkout) == node.first_commit


def test_a_dev_tree_runs_in_place(node):
    node.home.checkout.symlink_to(node.repo)
    old = node.up()["pid"]
    pin = node.status()["pin"]
    assert pin["mode"] == "dev" and str(node.repo) in pin["reason"]
    assert (node.repo / "ds4-server").exists()
    node.run("update", expect=4)
    assert node.json("build")["serving"]
    assert node.server()["pid"] != old


def test_a_dangling_link_is_a_clear_error(node):
    node.home.checkout.symlink_to(node.folder / "gone")
    assert "dangling" in node.run("up", expect=1).stderr
    assert "dangling" in node.server()["reason"]


@pytest.mark.parametrize(
    ("variable", "value", "mode", "runs_old"),
    variants(
        ("DS4_SUPPORT_PIN", "old", "override", True),
        ("DS4_SUPPORT_PIN", "", "frozen", False),
        ("DS4_SUPPORT_BRANCH", "old", "frozen", True),
    ),
)
def test_the_support_variables_show_in_status(node, variable, value, mode, runs_old):
    git(node.repo, "branch", "old")
    newer = add_commit(node.repo, "Second")
    node.env[variable] = value
    assert node.up()["commit"] == (node.first_commit if runs_old else newer)
    pin = node.status()["pin"]
    assert pin["mode"] == mode and variable in pin["reason"]
    node.run("update", expect=4)
    assert node.pin is None


def test_a_built_pin_starts_offline(node):
    node.run("build")
    shutil.rmtree(node.repo)
    assert node.up()["commit"] == node.first_commit
    assert node.status()["pin"]["reason"] is None
