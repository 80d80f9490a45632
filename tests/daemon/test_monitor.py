import asyncio
import http.client
import json
import shutil
import socket
import time
from contextlib import closing
from pathlib import Path

import psutil

from ds4ctl.api import events as ev
from ds4ctl.api.cache import CacheSummary
from ds4ctl.api.status import RunningRequest
from ds4ctl.cache.event_builder import ServerBanner
from ds4ctl.config.load import load_config
from ds4ctl.daemon.listener import Listener
from ds4ctl.daemon.monitoring import monitor
from ds4ctl.daemon.monitoring.warnings import ServerWarnings, disk_shortage
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision.state_machine import State, SupervisorState
from ds4ctl.server.state_file import SavedState
from ds4ctl.units import GIB
from tests.support.ports import free_port
from tests.support.waiting import until


def get(port, path):
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
    except ConnectionError:
        return None


def warning(node, words):
    return next((text for text in node.status()["warnings"] if words in text), None)


def test_health_and_metrics_follow_the_server(node):
    port = free_port()
    node.set("metrics.listen", f"127.0.0.1:{port}")
    node.set("cache.budget", "64 MiB")
    node.up()
    node.ask()
    until(lambda: "\nds4ctl_requests_total 1.0\n" in get(port, "/metrics")[1])
    until(lambda: node.status()["host"]["server"]["private_bytes"])
    assert get(port, "/health") == (200, '{"healthy": true, "state": "serving", "reason": null}\n')
    assert node.status()["warnings"] == []
    assert " available of " in node.run("status").stdout

    node.call("stop")
    status, body = get(port, "/health")
    assert (status, json.loads(body)["reason"]) == (503, "stopped: stopped by the operator")
    until(lambda: "server_private_bytes" not in get(port, "/metrics")[1])
    assert "\nds4ctl_healthy 0.0\n" in get(port, "/metrics")[1]


def test_the_listener_and_the_command_follow_a_reload(node):
    node.up()
    sockets = psutil.Process(node.call("ping")).net_connections()
    assert [s.laddr.port for s in sockets if s.status == "LISTEN"] == [node.port]
    alerts = node.home.config.parent / "alerts"
    node.set("alerts.command", ["sh", "-c", "cat >> alerts"])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        node.set("metrics.listen", f"127.0.0.1:{taken.getsockname()[1]}")
        node.call("reload")
        until(lambda: warning(node, "Address already in use"))
    until(lambda: alerts.exists() and '"alert": "metrics"' in alerts.read_text())

    port = free_port()
    node.set("metrics.listen", f"127.0.0.1:{port}")
    node.call("reload")
    assert until(lambda: get(port, "/health"))[0] == 200
    assert not warning(node, "metrics")
    node.set("metrics.listen", "")
    node.call("reload")
    until(lambda: get(port, "/health") is None)


def test_a_budget_beyond_the_disk_is_a_warning_until_it_is_lowered(node):
    node.set("cache.budget", f"{shutil.disk_usage(node.folder).total // GIB + 1} GiB")
    node.up()
    until(lambda: warning(node, "short of the cache's budget"))
    node.set("cache.budget", "1 MiB")
    node.call("reload")
    until(lambda: not warning(node, "short of the cache's budget"))


def test_a_cache_directory_that_became_a_file_is_a_warning_until_a_store_works(node):
    node.up()
    cache = Path(until(lambda: node.status()["cache"]["dir"]))
    shutil.rmtree(cache)
    cache.touch()
    node.ask(3000)
    until(lambda: warning(node, f"without its disk cache: the cache directory {cache} is not a folder"))
    cache.unlink()
    cache.mkdir()
    node.ask(3000, seed=1)
    until(lambda: not warning(node, "without its disk cache"))


def test_a_server_with_no_cache_banner_is_noticed_by_the_next_daemon_too(node):
    node.set("server.args", ["--kv-disk-dir", ""])
    pid = node.up()["pid"]
    until(lambda: warning(node, "it opened none"))
    node.kill_daemon()
    assert node.up()["pid"] == pid
    until(lambda: warning(node, "it opened none"))


def test_the_metric_agrees_with_the_health_check_while_a_restart_waits(node):
    port = free_port()
    node.set("metrics.listen", f"127.0.0.1:{port}")
    node.up()
    assert "\nds4ctl_healthy 1.0\n" in get(port, "/metrics")[1]
    node.set_faults("hold")
    node.ask_in_background()
    node.run("config", "set", "server.ctx", "4096")
    until(lambda: get(port, "/health")[0] == 503 and "\nds4ctl_healthy 0.0\n" in get(port, "/metrics")[1])


def test_the_health_check_fails_while_a_client_waits_in_silence(node):
    port = free_port()
    node.set("metrics.listen", f"127.0.0.1:{port}")
    node.set("server.stall_seconds", 4)
    node.up()
    node.set_faults("hang")
    node.ask_in_background()
    until(lambda: "may be hung" in get(port, "/health")[1], "the doubt")
    node.set_faults()
    until(lambda: get(port, "/health")[0] == 200, "the recovery")


def test_status_lists_past_readings_on_request(node):
    node.up()
    first = until(lambda: node.json("status", "--history")["host_history"])[0]
    assert first.keys() == node.status()["host"].keys() and first["memory_total_bytes"]
    assert (
        time.strftime("\n%H:%M:%S ", time.localtime(first["time"])) in node.run("status", "--history").stdout
    )
    assert "host_history" not in node.json("status")


def test_history_is_bounded_and_a_hang_fails_the_health_check(node, monkeypatch):
    monkeypatch.setattr(monitor, "KEPT_READINGS", 3)
    monkeypatch.setattr(Node, "server", SupervisorState(State.SERVING, "it answers", 0))
    port = free_port()
    node.set("metrics.listen", f"127.0.0.1:{port}")
    node.home.create()

    async def trial():
        live = Node(node.home, load_config(node.home.config), SavedState.load(node.home.record))
        watcher = monitor.Monitor(live, period=0.01)
        assert watcher.view().memory_total_bytes is None
        watcher.start()
        listening = asyncio.create_task(Listener(live, watcher, None, None).listen_until_changed())
        try:
            first = (await asyncio.to_thread(until, watcher.history))[0]
            await asyncio.to_thread(until, lambda: watcher.history()[0] != first)
            assert len(watcher.history()) == 3
            assert (await asyncio.to_thread(until, lambda: get(port, "/health")))[0] == 200
            live.hold("test", "it is hung")
            status, body = await asyncio.to_thread(get, port, "/health")
            assert (status, json.loads(body)["reason"]) == (503, "it is hung")
        finally:
            listening.cancel()
            await watcher.close()
            live.indexer_thread.close()

    asyncio.run(trial())


def test_the_disk_need_hold_only_what_the_cache_may_still_gain():
    cache = CacheSummary(dir="/kv", bytes=30 * GIB, budget_bytes=32 * GIB)
    assert "1.0 GiB is free, and /kv may grow by 2.0 GiB" in disk_shortage(GIB, cache, standing=False)
    assert not disk_shortage(2 * GIB + 1, cache, standing=False)
    assert disk_shortage(2 * GIB + 1, cache, standing=True)
    assert not disk_shortage(4 * GIB, cache, standing=True)


def test_stores_must_fail_twice_in_a_row():
    watch, banner = ServerWarnings(), ServerBanner(url="http://x", cache_dir="/kv")
    warned = []
    failed, stored = ev.StoreFailedEvent(time=0, message="No space left"), ev.StoreEvent(time=0)
    for event in (failed, stored, failed, ev.StoreSkippedEvent(time=0, message="short"), failed, stored):
        watch.on_event(event)
        warned.append("No space left" in (watch.missing_cache(banner, None) or ""))
    assert warned == [False, False, False, False, True, False]


def test_a_long_prefill_explains_growth_and_idleness_does_not():
    def verdict(tokens_a_minute):
        watch = ServerWarnings()
        for minute in range(240):
            request = RunningRequest(0, 0, 10**6, 0, "cold", prefilled_tokens=minute * tokens_a_minute)
            watch.measure(minute * 60, GIB + minute * GIB // 60, [request])
        return watch.memory_growth(ServerBanner())

    assert verdict(3000) is None
    assert "by 3.0 GiB in 3h 00m" in verdict(0)
