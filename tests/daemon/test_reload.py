import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.ports import free_port
from tests.support.waiting import until


def test_a_setting_is_pending_until_the_request_ends(node):
    old = node.up()["pid"]
    node.set_faults("hold")
    with ThreadPoolExecutor() as pool:
        try:
            reply = pool.submit(node.ask)
            until(lambda: node.status()["requests"])
            assert "server.ctx" in node.run("config", "set", "server.ctx", 50000).stdout
            assert "server.ctx" in node.run("up").stderr
            server = node.server()
            assert (server["state"], server["pid"], server["pending"]) == ("serving", old, ["server.ctx"])
        finally:
            node.set_faults()
        assert reply.result().completion_tokens == 5
    assert node.until_state("serving", other_than=old)["pending"] == []
    assert "ctx=50000" in node.logs()[-1]


@pytest.mark.soak
def test_an_edit_that_is_undone_restarts_nothing(node):
    node.set_timings(idle=60)
    pid = node.up()["pid"]
    node.ask()
    node.status()
    node.set("server.ctx", 50000)
    assert node.call("reload")["pending"] == node.server()["pending"] == ["server.ctx"]
    node.set("server.ctx", 100_000)
    server = node.call("start")["server"]
    assert (server["pid"], server["pending"]) == (pid, [])


def test_sighup_reloads(node):
    node.set("proxy.enabled", False)
    old, port = node.up()["pid"], free_port()
    node.set("server.port", port)
    os.kill(node.call("ping"), signal.SIGHUP)
    assert node.until_state("serving", other_than=old)["url"].endswith(f":{port}")


def test_an_invalid_edit_is_rejected_and_the_old_config_stays(node):
    old = node.up()["pid"]
    daemon, good = node.call("ping"), node.home.config.read_text()
    node.home.config.write_text(good.replace(f"port = {node.port}", 'port = "many"'))
    os.kill(daemon, signal.SIGHUP)
    assert "server.port" in until(lambda: node.status()["warnings"])[0]
    node.run("restart", "--daemon", expect=2)
    node.kill(old)
    assert node.until_state("serving", other_than=old)["url"] == node.url

    node.home.config.write_text(good)
    node.call("reload")
    assert (node.status()["warnings"], node.call("ping")) == ([], daemon)


@pytest.mark.soak
def test_a_reload_keeps_a_server_whose_model_has_left_the_disk(node):
    pid = node.up()["pid"]
    node.model.unlink()
    node.set("cache.guard_seconds", 5)
    assert node.call("reload")["pending"] == []
    assert node.call("start")["server"]["pid"] == pid


def test_up_applies_edits_made_while_no_daemon_ran(node):
    old = node.up()["pid"]
    node.kill_daemon()
    node.set("server.ctx", 50000)
    server = node.up()
    assert (server["state"], server["pending"]) == ("serving", [])
    assert server["pid"] != old
