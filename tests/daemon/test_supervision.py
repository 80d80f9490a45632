"""Starting, stopping and failing, with real processes."""

import fcntl
import os
import signal
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ds4ctl.demo.repository import write_model
from tests.support.node import is_alive
from tests.support.soak import variants
from tests.support.waiting import until


def test_the_commands_from_up_to_down(node):
    node.run("status", expect=3)
    node.run("start", expect=3)
    first = node.json("up")
    server = first["server"]
    assert (server["state"], server["url"], server["commit"]) == ("serving", node.url, node.first_commit)
    assert node.pin == first["pin"]["commit"] == node.first_commit
    assert f"pid {server['pid']}" in node.run("up").stdout
    assert "serving" in node.run("status").stdout

    assert node.json("stop")["server"]["state"] == "stopped"
    assert node.server_pids() == []
    started = node.json("start")["server"]["pid"]
    restarted = node.json("restart")["server"]
    assert node.server_pids() == [restarted["pid"]] != [started]
    assert restarted["restarts"] == 0

    last = node.json("restart", "--daemon")
    assert last["daemon"]["pid"] != first["daemon"]["pid"]
    assert (last["server"]["state"], last["server"]["pid"]) == ("serving", restarted["pid"])

    node.ask()
    node.run("down")
    assert node.processes() == []
    assert "reason=shutdown" in node.logs()[-1]
    assert "Nothing is running" in node.run("down").stdout


def test_sigterm_to_the_daemon_stops_both(node):
    daemon = node.start_daemon()
    node.until_state("serving")
    daemon.terminate()
    assert daemon.wait() == 0
    assert node.processes() == []


def test_a_first_crash_restarts_at_once_and_a_second_backs_off(node):
    first = node.up()
    node.kill(first["pid"])
    second = node.until_state("serving", other_than=first["pid"])
    assert second["restarts"] == 1
    assert "SIGKILL" in second["reason"]
    assert "backoff" not in node.home.daemon_log.read_text()

    node.set_faults("crash-on-start")
    node.kill(second["pid"])
    assert node.until_state("backoff")["failure"]["cause"] == "crash"
    node.set_faults()
    node.until_state("serving")


def test_a_bad_flag_fails_after_one_launch(node):
    node.set("server.args", ["--no-such-flag"])
    assert "unknown option: --no-such-flag" in node.run("up", expect=1).stderr
    server = node.server()
    assert (server["state"], server["failure"]["cause"]) == ("failed", "bad-flag")
    assert "--no-such-flag" in server["failure"]["log"][-1]
    assert len(node.logs()) == 1

    node.set("server.args", [])
    assert node.call("start")["server"]["state"] == "serving"


@pytest.mark.soak
def test_a_bad_model_fails_before_it_is_loaded(node):
    node.model.write_bytes(b"not a model" * 100)
    assert "not a GGUF" in node.run("up", expect=1).stderr
    server = node.server()
    assert (server["failure"]["cause"], node.logs()) == ("bad-model", [])
    assert "not a GGUF" in server["reason"]


@contextmanager
def missing_model(node):
    node.model.unlink()
    yield
    write_model(node.folder / "download")
    (node.folder / "download").rename(node.model)


@contextmanager
def held_lock(node):
    with open(node.lock_file, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def taken_port(node):
    class Models(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"object": "list", "data": []}')

    with HTTPServer(("127.0.0.1", node.port), Models) as other:
        threading.Thread(target=other.serve_forever, args=(0.02,)).start()
        try:
            yield
        finally:
            other.shutdown()


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    variants((missing_model, "missing-model"), (held_lock, "lock-held"), (taken_port, "port-taken")),
)
def test_an_obstacle_fails_the_start_until_it_clears(node, obstacle, cause):
    with obstacle(node):
        assert "cannot start" in node.run("up", expect=1).stderr
        assert node.server()["failure"]["cause"] == cause
        assert node.logs() == []
    assert node.until_state("serving")["restarts"] == 0


def test_another_programs_answer_is_not_serving(node):
    node.set("proxy.enabled", False)
    node.set_faults("hold-load")
    node.start_daemon()
    until(node.server_pids)
    with taken_port(node):
        node.set_faults()
        assert node.until_state("failed")["failure"]["cause"] == "port-taken"
        assert "serving" not in node.home.daemon_log.read_text()
    node.until_state("serving")


def test_a_growing_save_is_waited_for_and_signalled_once(node):
    node.set_timings(stop_timeout=1)
    pid = node.up()["pid"]
    node.ask()
    node.set_faults("slow-shutdown")
    stop = node.spawn("stop")
    since = node.until_state("stopping")["since"]
    down = node.spawn("down")
    os.kill(node.call("ping"), signal.SIGTERM)
    until(lambda: time.time() > since + 2, "twice the timeout")
    assert is_alive(pid)
    node.set_faults()
    assert (stop.wait(), down.wait()) == (0, 0)
    assert "reason=shutdown" in node.logs()[-1]


def test_a_stop_without_progress_is_escalated(node):
    node.set_timings(stop_timeout=0.3)
    node.up()
    node.set_faults("ignore-sigterm")
    server = node.call("stop")["server"]
    assert server["state"] == "stopped"
    assert "without progress" in server["reason"]
    assert node.server_pids() == []


@pytest.mark.soak
def test_a_start_during_a_stop_waits_for_the_old_process(node):
    old = node.up()["pid"]
    node.ask()
    node.set_faults("slow-shutdown")
    node.spawn("stop")
    node.until_state("stopping")
    start = node.spawn("start")
    until(lambda: "started by the operator" in node.server()["reason"])
    assert node.server_pids() == [old]
    node.set_faults()
    assert start.wait() == 0
    assert node.server_pids() == [node.server()["pid"]] != [old]


def test_a_stop_holds_across_daemons_and_reloads(node):
    node.up()
    node.call("stop")
    assert node.json("restart", "--daemon")["server"]["state"] == "stopped"
    node.call("reload")
    node.call("change", command="build")
    assert (node.server()["state"], node.server_pids()) == ("stopped", [])
    node.run("down")
    assert node.json("up")["server"]["state"] == "serving"
