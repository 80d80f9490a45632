"""The daemon and the proxy together. tests/proxy has the proxy alone."""

import json
import os
import signal
import socket
import subprocess
from contextlib import suppress

import pytest

from ds4ctl.demo.repository import add_commit
from ds4ctl.demo.traffic import ChatFailed
from ds4ctl.errors import BadInput
from ds4ctl.files import try_lock
from ds4ctl.server.launch import private_address
from tests.support.command import DS4CTL
from tests.support.node import is_alive
from tests.support.ports import free_port
from tests.support.proxied import (
    ask_and_be_held,
    fetch,
    in_background,
    reload_with,
    report_to_routers,
    until_draining,
    up_with_proxy,
)
from tests.support.soak import variants
from tests.support.waiting import until


def proxy_pid(node, other_than=None):
    def found():
        proxy = node.status()["proxy"]
        return proxy and proxy["pid"] != other_than and proxy["pid"]

    return until(found, "a proxy")


def test_the_proxy_and_the_server_outlive_each_other_and_the_daemon(node):
    node.set_timings(proxy_timeout=4)
    with socket.create_server(private_address(node.home)):
        server = up_with_proxy(node)
    first = proxy_pid(node)
    assert server["url"] == report_to_routers(node).url == node.url

    node.kill(first)
    # The daemon keeps the port open, so not even a client in the gap is refused.
    assert node.ask().text
    second = proxy_pid(node, other_than=first)

    node.kill_daemon()
    # Its sockets and its lock stay open until its last thread has gone.
    os.close(until(lambda: try_lock(node.home.daemon_lock), "the daemon's files to close"))
    assert node.ask(seed=1).text
    assert node.up()["pid"] == server["pid"]
    idle = {"pid": second, "held": 0, "open": 0, "key_file": None}
    until(lambda: node.status()["proxy"] == idle, "an idle proxy")
    until(lambda: [event["status"] for event in node.events("proxied")] == [200, 200], "both in the ledger")

    os.kill(second, signal.SIGSTOP)
    assert node.ask(seed=2).text
    assert not is_alive(second)
    assert (node.server()["pid"], node.server()["restarts"]) == (server["pid"], 0)

    node.call("stop")
    with pytest.raises(ChatFailed, match=r"503.*stopped by the operator.*ds4ctl up"):
        node.ask()
    node.kill_daemon()
    node.run("down")
    assert node.processes() == []


def test_an_upgrade_replaces_the_proxy_which_finishes_its_reply_and_a_reused_pid_is_left_alone(node):
    def edit_record(**changes):
        record = json.loads(node.home.record.read_text())
        record["proxy"] |= changes
        node.home.record.write_text(json.dumps(record))

    server = up_with_proxy(node)
    old = proxy_pid(node)
    node.set_faults("hold")
    reply = node.ask_in_background()
    node.kill_daemon()
    edit_record(python="/an/earlier/install", retiring=[{"pid": server["pid"], "started": "long ago"}])
    node.up()
    proxy_pid(node, other_than=old)
    node.set_faults()
    assert reply.result().text
    until(lambda: not is_alive(old), "the old proxy to end")
    assert node.ask(seed=1).text
    assert node.server()["pid"] == server["pid"]
    # This is how a service manager stops the node.
    os.kill(node.call("ping"), signal.SIGTERM)
    until(lambda: not node.processes(), "everything to end")


def test_an_update_holds_new_requests_and_keeps_them_from_a_build_that_fails(node):
    metrics = free_port()
    node.set("metrics.listen", f"127.0.0.1:{metrics}")
    up_with_proxy(node)
    add_commit(node.repo, "Cannot generate", fault="error-on-request")
    node.set_faults("hold")
    open_reply = node.ask_in_background()
    update = node.spawn("update")
    until(lambda: node.server()["pending"] and "draining" in fetch(metrics, "/health")[1], "the drain")
    held_reply = ask_and_be_held(node)
    assert "ds4ctl_requests_held 1.0" in fetch(metrics, "/metrics")[1]
    assert ", held: " in node.run("status").stdout

    node.set_faults()
    assert open_reply.result().text and held_reply.result().text
    assert update.wait() == 1
    assert node.server()["commit"] == node.first_commit
    # The new build saw its test completion and nothing else.
    assert node.logs()[1].count("prompt start") == 1
    until(lambda: len(node.events("proxied")) == 2)
    assert [event["held_seconds"] > 0.1 for event in node.events("proxied")] == [False, True]


@pytest.mark.soak
@pytest.mark.parametrize("change", ["build", "preset"])
def test_a_daemon_that_dies_in_a_verification_lets_no_request_reach_what_was_on_trial(node, change):
    (faults := node.folder / "faults-on-trial").write_text("hang")
    node.set("presets.new.env.DS4_SIM_FAULTS", str(faults))
    node.set_timings(stop_timeout=0.5)
    old = up_with_proxy(node)["pid"]
    add_commit(node.repo, "Never answers", fault="hang")
    node.spawn(*(["update"] if change == "build" else ["use", "new"]))
    trial = node.until_state("serving", other_than=old)["pid"]
    until(lambda: node.status()["requests"], "the test completion")
    held_reply = ask_and_be_held(node)
    node.kill_daemon()
    # The proxy starts the next daemon.
    assert held_reply.result(timeout=30).text
    assert not is_alive(trial)
    (event,) = until(lambda: node.events("proxied"))
    assert not event["resent"]


def test_the_proxy_is_turned_on_moved_locked_and_turned_off_with_no_request_lost(node):
    up_with_proxy(node, enabled=False)
    assert node.status()["proxy"] is None
    assert "unset proxy.enabled" in {c["name"]: c for c in node.json("doctor")["checks"]}["proxy"]["detail"]
    assert reload_with(node, proxy__enabled=True) == ["proxy.enabled"]
    proxy_pid(node)
    assert node.ask().text
    pid = node.until_state("serving")["pid"]

    node.set_faults("hold")
    reply = node.ask_in_background(seed=1)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(BadInput, match="is in use"):
        reload_with(node, server__port=taken.getsockname()[1])
    node.port = free_port()
    node.url = f"http://127.0.0.1:{node.port}"
    assert reload_with(node, server__port=node.port) == []
    assert reload_with(node, server__host="127.0.0.2") == reload_with(node, server__host="127.0.0.1") == []
    assert fetch(node.port, "/v1/models")[0] == 200
    node.set_faults()
    assert reply.result().text

    key_file = node.folder / "key"
    with pytest.raises(BadInput, match="Cannot read the key file"):
        reload_with(node, proxy__api_key_file=str(key_file))
    key_file.write_text("sesame\n")
    node.call("reload")
    assert fetch(node.port, "/v1/models")[0] == 401
    assert fetch(node.port, "/v1/models", headers={"x-api-key": "sesame"})[0] == 200
    reload_with(node, proxy__api_key_file="")
    assert (node.server()["pid"], node.server()["url"]) == (pid, node.url)

    node.set_faults("hold")
    reply = node.ask_in_background(seed=2)
    assert reload_with(node, proxy__enabled=False) == ["proxy.enabled"]
    until_draining(node)
    held_reply = ask_and_be_held(node, seed=3)
    node.set_faults()
    assert reply.result().text and held_reply.result().text
    until(lambda: len(node.processes()) == 2, "only the daemon and the server to be left")
    assert node.status()["proxy"] is None
    assert node.ask(seed=4).text
    assert node.events("alert") == [e for e in node.events("alert") if e["alert"] == "config"]


def test_a_key_that_the_config_names_shuts_a_server_that_runs_without_the_proxy(node):
    def status(**headers):
        with suppress(OSError):
            return fetch(node.port, "/v1/models", headers=headers)[0]

    node.set_timings(stop_timeout=0.5)
    up_with_proxy(node, enabled=False)
    node.set_faults("hold")
    node.ask_in_background()
    # The file is not there yet, the config is not reloaded, and the server is never idle.
    node.set("proxy.api_key_file", str(key_file := node.folder / "key"))
    until(lambda: status() == 503, "the node to shut")
    node.set_faults()
    key_file.write_text("sesame")
    node.until_state("serving")
    assert (status(), status(authorization="Bearer sesame")) == (401, 200)
    assert f"needs the key in {key_file}" in node.run("status").stdout


def test_a_rejected_config_does_not_fall_back_to_one_without_its_key(node):
    node.up()
    node.run("down")
    node.set("proxy.api_key_file", str(node.folder / "missing"))
    assert "cannot read the key file" in node.run("up", expect=1).stderr
    assert fetch(node.port, "/v1/models")[0] == 503


def test_status_lists_who_waits_and_cancel_ends_a_request(node):
    node.up()
    node.set_faults("hold")
    first = node.ask_in_background()
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]})
    second = in_background(fetch, node.port, "/v1/messages", body, {"User-Agent": "pi/1.10.0"})
    (waiting,) = until(lambda: node.status()["waiting"], "the second request")
    assert waiting["client"] == "pi/1.10.0" and waiting["reason"].startswith("queued behind")
    assert f"{waiting['request_id']} from pi/1.10.0" in node.run("status").stdout
    assert "pi/1.10.0" in node.run("cancel", waiting["request_id"]).stdout
    assert (second.result()[0], json.loads(second.result()[1])["type"]) == (400, "error")
    assert "ds4ctl status" in node.run("cancel", waiting["request_id"], expect=2).stderr
    node.set_faults()
    assert first.result().text


def test_a_request_resumes_a_daemon_that_was_stopped(node):
    up_with_proxy(node, idle_unload_seconds=0.2)
    node.until_state("sleeping")
    os.kill(node.call("ping"), signal.SIGSTOP)
    assert node.ask().text


def test_opening_the_address_without_a_key_is_said_in_a_script(node):
    assert "without a key" in node.run("config", "set", "server.host", "0.0.0.0").stderr
    assert "without a key" not in node.run("config", "set", "server.ctx", "4096").stderr


def test_clients_learn_why_and_the_ledger_has_what_the_server_never_logs(node):
    node.set("server.ctx", 500)
    with socket.create_server(("127.0.0.1", node.port)):
        node.set("proxy.enabled", True)
        assert f"port {node.port} is in use" in node.run("up", expect=1).stderr
    node.until_state("serving")
    body = json.dumps({"messages": [{"role": "user", "content": "word " * 2000}]})
    assert fetch(node.port, "/v1/chat/completions", body, {"User-Agent": "pi/1.10.0 (linux)"})[0] == 400
    (event,) = until(lambda: node.events("proxied"))
    assert (event["client"], event["status"], event["error"]) == ("pi/1.10.0", 400, "context-full")
    assert event["prompt_tokens"] > event["context_tokens"] == 500

    node.model.unlink()
    node.kill(node.server()["pid"])
    with pytest.raises(ChatFailed, match=r"503.*model\.gguf does not exist.*server\.model"):
        node.ask(tokens=10)


@pytest.mark.parametrize("proxy", variants(True, False))
def test_stop_and_restart_when_idle_let_the_open_reply_finish(node, proxy):
    pid = up_with_proxy(node, enabled=proxy)["pid"]
    for command in ("restart", "stop"):
        node.set_faults("hold")
        reply = node.ask_in_background(seed=command)
        done = in_background(node.call, command, **({"when_idle": True} if command == "stop" else {}))
        until_draining(node)
        held_reply = ask_and_be_held(node) if proxy else None
        assert node.server()["pid"] == pid
        node.set_faults()
        assert reply.result().text
        server = done.result()["server"]
        assert server["state"] == ("serving" if command == "restart" else "stopped")
        assert server["pid"] != pid
        pid = server["pid"]
        if held_reply and command == "restart":
            assert held_reply.result().text
        elif held_reply:
            assert "stopped by the operator" in str(held_reply.exception())


@pytest.mark.soak
def test_a_plain_stop_on_a_terminal_asks_before_it_cuts_a_reply(node):
    def stop(answer):
        terminal, side = os.openpty()
        os.write(terminal, answer)
        code = subprocess.run(
            [*DS4CTL, "stop"], stdin=side, stdout=side, stderr=side, env=node.env
        ).returncode
        shown = os.read(terminal, 4096).decode()
        os.close(terminal)
        os.close(side)
        return code, shown

    node.set_timings(stop_timeout=0.5)
    node.up()
    node.set_faults("hang")
    reply = node.ask_in_background()
    code, shown = stop(b"\n")
    assert (code, node.server()["state"]) == (1, "serving")
    assert "cuts 1 open request" in shown and "--when-idle" in shown
    assert (stop(b"y\n")[0], node.server()["state"]) == (0, "stopped")
    assert reply.exception()


@pytest.mark.soak
def test_up_names_the_key_file_and_an_interrupted_restart_says_that_it_goes_on(node):
    (key_file := node.folder / "key").write_text("s3cret")
    up_with_proxy(node, api_key_file=key_file)
    assert node.run("up").stdout.endswith(f"They need the key in {key_file}.\n")
    assert fetch(node.port, "/health", headers={"x-api-key": "s3cret"}) == (200, '{"status":"serving"}\n')
    node.run("config", "unset", "proxy.api_key_file")
    node.set_faults("hold")
    reply, pid = node.ask_in_background(), node.server()["pid"]
    restart = node.spawn("restart", "--when-idle")
    until_draining(node)
    restart.send_signal(signal.SIGINT)
    assert "still restarts" in restart.communicate()[1]
    node.set_faults()
    assert reply.result().text
    node.until_state("serving", other_than=pid)
