"""Verified updates: whatever goes wrong, the node ends on the new build or on the old one."""

import fcntl
import shutil
import signal
import socket

import pytest

from ds4ctl.build.history import KEPT_BUILDS
from ds4ctl.demo.repository import add_commit
from tests.support.repos import git, head
from tests.support.soak import variants
from tests.support.waiting import until


def verdicts(node):
    return {build["commit"]: build["verdict"] for build in node.json("builds")}


def is_on(node, commit):
    server = node.server()
    return (server["state"], server["commit"], node.pin, head(node.home.checkout)) == (
        "serving",
        *[commit] * 3,
    )


def test_only_an_update_is_verified_with_a_completion(node):
    node.up()
    assert node.status()["totals"]["requests"] == 0
    newer = add_commit(node.repo, "Second")
    node.run("update")
    assert is_on(node, newer)
    asked = len(node.events("request"))
    assert asked and all(event["is_verification"] for event in node.events("request"))
    assert verdicts(node) == {node.first_commit: "served", newer: "verified"}
    node.call("restart")
    assert len(node.events("request")) == asked


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        pytest.param("crash-on-start", "SIGABRT", marks=pytest.mark.soak),
        pytest.param("hang-on-start", "stalled while loading", marks=pytest.mark.soak),
        pytest.param("crash-on-request", "SIGABRT", marks=pytest.mark.soak),
        ("error-on-request", "HTTP 500"),
        pytest.param("gpu-fault", "illegal memory access", marks=pytest.mark.soak),
        pytest.param("hang", "stalled", marks=pytest.mark.soak),
    ],
)
def test_a_build_that_cannot_generate_is_taken_back_and_marked_bad(node, fault, evidence):
    node.set("server.stall_seconds", 1)
    node.set_timings(load_timeout=2)
    node.up()
    broken = add_commit(node.repo, "Break it", fault=fault)
    assert evidence in node.run("update", expect=1).stderr
    assert is_on(node, node.first_commit)
    assert node.ask().completion_tokens == 5
    assert verdicts(node)[broken] == "bad"
    assert "update-failed" in [event["alert"] for event in node.events("alert")]
    pid = node.server()["pid"]
    assert f"ds4ctl pin {broken[:10]}" in node.run("update", expect=4).stderr
    assert node.server_pids() == [pid]


@pytest.mark.parametrize("fault", ["gpu-fault", "error-on-request", "hang-on-start"])
@pytest.mark.soak
def test_a_fault_that_hits_the_old_build_too_marks_nothing_bad(node, fault):
    node.set_timings(load_timeout=2)
    node.up()
    newer = add_commit(node.repo, "Second")
    node.set_faults(fault)
    assert "not the change's fault" in node.run("update", expect=1).stderr
    assert (verdicts(node)[newer], node.pin) == ("untried", node.first_commit)
    node.set_faults()
    node.run("update")
    assert is_on(node, newer)


@pytest.mark.soak
def test_pinning_a_bad_commit_by_name_tries_it_again(node):
    node.up()
    newer = add_commit(node.repo, "Second")
    node.set_faults("hold")
    update = node.spawn("update")
    until_verifying(node, newer)
    node.kill(node.server()["pid"])
    node.set_faults()
    assert (update.wait(), verdicts(node)[newer]) == (1, "bad")
    node.run("pin", newer)
    assert is_on(node, newer)
    assert verdicts(node)[newer] == "verified"


@pytest.mark.soak
def test_a_slow_build_is_waited_for(node):
    node.set("server.stall_seconds", 1)
    node.up()
    newer = add_commit(node.repo, "Second")
    node.set_faults("hold")
    update = node.spawn("update")
    request = until(lambda: node.status()["requests"])[0]
    assert node.server()["healthy"] is False
    until(lambda: node.status()["requests"][0]["updated_at"] > request["started_at"] + 2)
    node.set_faults()
    assert update.wait() == 0
    assert is_on(node, newer)
    assert node.server()["healthy"]


def waiting_update(node, *args):
    update = node.spawn("update", *args)
    assert any("Waiting for open requests" in line for line in update.stderr)
    return update


def test_the_switch_waits_for_a_request_and_ctrl_c_calls_it_off(node):
    pid = node.up()["pid"]
    newer = add_commit(node.repo, "Second")
    node.set_faults("hold")
    reply = node.ask_in_background()
    update = waiting_update(node)
    assert node.server()["pending"] == ["build"]
    update.send_signal(signal.SIGINT)
    assert update.wait() == 130
    until(lambda: not node.server()["pending"])
    assert (node.server()["pid"], node.pin) == (pid, node.first_commit)
    update = waiting_update(node)
    node.set_faults()
    assert (reply.result().completion_tokens, update.wait()) == (5, 0)
    assert is_on(node, newer)


def test_now_does_not_wait(node):
    node.set_timings(idle=600)
    node.up()
    node.ask()
    newer = add_commit(node.repo, "Second")
    node.run("update", "--now")
    assert is_on(node, newer)


@pytest.mark.soak
def test_a_lock_that_is_taken_during_the_switch_marks_nothing_bad(node):
    node.up()
    newer = add_commit(node.repo, "Second")
    node.call("stop")
    with open(node.lock_file) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        node.run("start", expect=1)
        assert "not the change's fault" in node.run("update", expect=1).stderr
    assert node.until_state("serving")["commit"] == node.pin == node.first_commit
    assert verdicts(node)[newer] == "untried"
    node.run("update")


@pytest.mark.soak
@pytest.mark.parametrize("fault", [None, "error-on-request"])
def test_a_pin_made_offline_is_verified_once_it_can_start(node, fault):
    node.up()
    node.run("down")
    newer = add_commit(node.repo, "Second", fault=fault)
    node.run("update")
    with socket.create_server(("127.0.0.1", node.port)):
        assert "in use" in node.run("up", expect=1).stderr
        assert node.pin == newer
    until(lambda: verdicts(node)[newer] == ("bad" if fault else "verified"))
    until(lambda: is_on(node, node.first_commit if fault else newer))


@pytest.mark.parametrize("fault", variants(None, "crash-on-start"))
@pytest.mark.soak
def test_editing_the_pin_does_what_pin_does(node, fault):
    node.up()
    newer = add_commit(node.repo, "Second", fault=fault)
    node.run("config", "set", "source.pin", newer)
    until(lambda: verdicts(node).get(newer) == ("bad" if fault else "verified"))
    until(lambda: is_on(node, node.first_commit if fault else newer))
    if fault:
        assert "did not work" in until(lambda: node.status()["pin"]["reason"])


@pytest.mark.soak
def test_an_override_that_fails_is_not_tried_at_every_reload(node):
    node.up()
    node.run("down")
    node.env["DS4_SUPPORT_PIN"] = add_commit(node.repo, "Break it", fault="error-on-request")
    server = node.up()
    assert server["commit"] == node.first_commit
    assert node.call("start")["server"]["pid"] == server["pid"]
    assert "last good build" in node.status()["pin"]["reason"]


@pytest.mark.soak
def test_a_stop_during_verification_changes_nothing(node):
    node.up()
    newer = add_commit(node.repo, "Second", fault="hold-load")
    node.set_timings(stop_timeout=0.5)
    node.run("restart", "--daemon")
    update = node.spawn("update")
    until(lambda: node.server()["commit"] == newer and node.server()["pid"])
    node.call("stop")
    assert update.wait() == 1
    node.call("start")
    assert is_on(node, node.first_commit)
    assert verdicts(node)[newer] == "untried"


STEPS = {
    "waiting": ("hold", lambda status, newer: status["server"]["pending"]),
    "stopping": ("slow-shutdown", lambda status, newer: status["server"]["state"] == "stopping"),
    "loading": (
        "hold-load",
        lambda status, newer: status["server"]["commit"] == newer and status["server"]["pid"],
    ),
    "verifying": ("hold", lambda status, newer: status["server"]["commit"] == newer and status["requests"]),
    "settling": ("", lambda status, newer: status["totals"]["requests"] > 1),
}


@pytest.mark.soak
@pytest.mark.parametrize("power_cut", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_a_crash_at_any_step_ends_with_one_of_the_builds_serving(node, step, power_cut):
    fault, reached = STEPS[step]
    node.up()
    node.ask(3000)
    newer = add_commit(node.repo, "Second")
    node.set_faults(fault)
    if step == "waiting":
        node.ask_in_background(seed=1)
    node.spawn("update")
    until(lambda: reached(node.status(), newer), step)
    node.kill_daemon()
    for pid in node.server_pids() if power_cut else ():
        node.kill(pid)
    node.set_faults()
    node.up()
    until(lambda: is_on(node, node.pin) and node.server()["healthy"])
    assert node.pin in (node.first_commit, newer)
    assert node.ask(seed=2).completion_tokens == 5
    assert len(node.server_pids()) == 1


@pytest.mark.parametrize("online", variants(False, True))
def test_rollback_needs_no_compiler_or_network_and_leaves_a_dirty_tree(node, online):
    node.up()
    assert "no earlier build" in node.run("rollback", expect=1).stderr
    newer = add_commit(node.repo, "Second")
    node.run("update")
    shutil.rmtree(node.repo)
    notes = node.home.checkout / "README.md"
    notes.write_text("mine")
    if not online:
        node.run("down")
    assert node.json("rollback")["built"] is False
    node.run("restart" if online else "up")
    assert node.server()["commit"] == node.pin == node.first_commit
    assert (notes.read_text(), head(node.home.checkout)) == ("mine", newer)
    node.run("rollback")
    assert is_on(node, newer)


def test_old_builds_go_but_never_the_current_or_previous(node):
    node.up()
    good = add_commit(node.repo, "Good")
    node.call("change", command="update")
    node.call("stop")
    untried = [add_commit(node.repo, f"Untried {n}") for n in range(KEPT_BUILDS)]
    for commit in untried:
        node.call("change", command="pin", ref=commit)
    kept = verdicts(node)
    assert len(kept) == KEPT_BUILDS
    assert {node.first_commit, good, untried[-1]} < set(kept)


@pytest.mark.soak
def test_builds_flags_one_that_is_clearly_slower(node):
    node.set("server.env", {"DS4_SIM_DECODE_TPS": "200"})
    node.up()
    for fault in ("slow-decode", None):
        for seed in range(3):
            node.ask(seed=f"{fault}{seed}", max_tokens=10)
        if fault:
            slow = add_commit(node.repo, "Slow", fault=fault)
            node.run("update")
    node.status()
    builds = {build["commit"]: build for build in node.json("builds")}
    assert (builds[slow]["slower"], builds[node.first_commit]["decode_ratio"]) == (True, None)
    assert builds[slow]["decode_speed"] < builds[node.first_commit]["decode_speed"] / 2
    assert "slower than the build before" in node.run("builds").stdout


def test_a_config_that_the_server_would_refuse_does_not_cost_the_running_one(node):
    pid = node.up()["pid"]
    assert "--no-such" in node.run("config", "set", "server.args", '["--no-such"]', expect=2).stderr
    node.run("restart", expect=2)
    node.set("server.args", [])
    assert "does not exist" in node.run("config", "set", "server.model", "gone.gguf", expect=2).stderr
    assert node.server()["pid"] == pid
    node.kill(pid)
    node.until_state("serving", other_than=pid)


@pytest.mark.soak
@pytest.mark.parametrize("new_build", ["refuses them too", "does not compile", "cannot generate"])
def test_flags_meant_for_an_update_that_fails_do_not_take_the_old_build_down(node, new_build):
    node.up()
    if new_build == "cannot generate":
        options = node.repo / "sim/options.py"
        options.write_text(options.read_text().replace("flag not in _IGNORED_SWITCHES", "flag != '--new'"))
        git(node.repo, "commit", "-am", "Take a new flag")
    add_commit(node.repo, "Second", fault="error-on-request", broken_build=new_build == "does not compile")
    node.set("server.args", ["--new"])
    assert ("HTTP 500" in node.run("update", expect=1).stderr) == (new_build == "cannot generate")
    assert is_on(node, node.first_commit)
    assert not node.server()["pending"]
    until(lambda: any("--new" in warning for warning in node.status()["warnings"]))
    pid = node.server()["pid"]
    node.kill(pid)
    node.until_state("serving", other_than=pid)
    node.run("config", "set", "server.args", "[]")
    until(lambda: not node.status()["warnings"])


def until_verifying(node, commit):
    until(lambda: node.server()["commit"] == commit and node.status()["requests"])


@pytest.mark.soak
def test_a_pin_edited_during_an_update_stands(node):
    node.up()
    wanted, tip = add_commit(node.repo, "Second"), add_commit(node.repo, "Third")
    node.set_faults("hold")
    update = node.spawn("update")
    until_verifying(node, tip)
    node.run("config", "set", "source.pin", wanted)
    node.set_faults()
    update.wait()
    assert node.pin == wanted
    until(lambda: is_on(node, wanted))


@pytest.mark.soak
def test_a_rollback_typed_during_an_update_that_fails_goes_no_further_back(node):
    node.up()
    good = add_commit(node.repo, "Good")
    node.run("update")
    broken = add_commit(node.repo, "Break it", fault="hold")
    update = node.spawn("update")
    until_verifying(node, broken)
    rollback = node.spawn("rollback")
    assert any("Waiting for the update" in line for line in rollback.stderr)
    node.kill(node.server()["pid"])
    assert (update.wait(), rollback.wait()) == (1, 0)
    assert is_on(node, good)


@pytest.mark.soak
def test_a_command_that_fails_does_not_drop_an_edited_pin(node):
    node.up()
    newer = add_commit(node.repo, "Second")
    node.set_faults("hold")
    node.ask_in_background()
    node.run("config", "set", "source.pin", newer)
    until(lambda: node.server()["pending"])
    node.run("pin", "no-such-ref", expect=2)
    node.set_faults()
    until(lambda: is_on(node, newer))


@pytest.mark.soak
def test_a_build_that_hangs_is_killed_as_soon_as_any_hung_server(node):
    node.set("server.stall_seconds", 1)
    node.up()
    add_commit(node.repo, "Break it", fault="hang")
    node.run("update", expect=1)
    assert "killed after 0.5s" in node.home.daemon_log.read_text()
