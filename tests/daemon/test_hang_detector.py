"""A server that is alive but useless is restarted, and a healthy one never is."""

import asyncio
import os
import random
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from ds4ctl.cache.event_builder import EventBuilder
from ds4ctl.control.client import daemon_pid
from ds4ctl.daemon.supervision.hang_detector import ignores_requests
from ds4ctl.ds4.flags import ServerFlags
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.server.logs import run_logs
from ds4ctl.server.process import OomWatch
from ds4ctl.server.stall import LoadStall, ProcessActivity, Sample, Stall, stall_limit
from tests.daemon.test_monitor import get, warning
from tests.support.captures import CAPTURES, DATA, capture_log
from tests.support.checkpoints import NOW, stamped
from tests.support.ports import free_port
from tests.support.soak import variants
from tests.support.waiting import until

STALL = 1


@pytest.fixture
def pid(node):
    node.set("server.stall_seconds", STALL)
    return node.up()["pid"]


def outlast_the_limit(node):
    """That nothing happens can only be seen by watching for longer than it would take."""
    deadline = time.monotonic() + 2.5 * STALL
    until(lambda: node.server()["state"] != "serving" or time.monotonic() > deadline)


def restart_reasons(node):
    return [event["reason"] for event in node.events("server") if event["state"] == "stopping"]


def test_a_hang_is_killed_and_restarted(node, pid):
    node.set_faults("hang")
    reply = node.ask_in_background()
    node.until_state("stopping")
    node.set_faults()
    assert node.until_state("serving", other_than=pid)["restarts"] == 1
    assert reply.result().text
    assert "stalled" in restart_reasons(node)[0]
    assert node.logs()[0].count("shutdown requested") == 1
    assert node.ask().completion_tokens == 5


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can change another process's limits")
def test_a_hang_is_still_found_after_the_daemon_ran_out_of_descriptors(node):
    node.set("server.stall_seconds", 4)
    pid, daemon = node.up()["pid"], daemon_pid(node.home)
    node.set_faults("hold")
    reply = node.ask_in_background()
    limits = resource.prlimit(daemon, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon, resource.RLIMIT_NOFILE, (3, limits[1]))
    restored_at = time.monotonic() + 1.5
    until(lambda: time.monotonic() > restored_at)
    resource.prlimit(daemon, resource.RLIMIT_NOFILE, limits)
    node.set_faults()
    assert (reply.result().completion_tokens, node.server()["pid"]) == (5, pid)
    node.set_faults("hang")
    node.ask_in_background(seed=1)
    until(lambda: restart_reasons(node))
    assert "stalled" in restart_reasons(node)[0]


def test_a_suspended_server_is_unhealthy_and_is_restarted_if_that_lasts(node):
    port = free_port()
    node.set("metrics.listen", f"127.0.0.1:{port}")
    node.set("server.stall_seconds", 8)
    pid = node.up()["pid"]
    os.kill(pid, signal.SIGSTOP)
    until(lambda: warning(node, "suspended"))
    assert (get(port, "/health")[0], node.server()["healthy"]) == (503, False)
    os.kill(pid, signal.SIGCONT)
    until(lambda: get(port, "/health")[0] == 200)
    assert (node.server()["pid"], node.status()["warnings"]) == (pid, [])

    node.set("server.stall_seconds", STALL)
    node.run("config", "reload")
    os.kill(pid, signal.SIGSTOP)
    # The server never accepts this client, so neither its log nor its sockets show it.
    with socket.create_connection(("127.0.0.1", node.port)) as client:
        client.sendall(b"GET /v1/models HTTP/1.1\r\n\r\n")
        assert node.until_state("serving", other_than=pid)["healthy"]
    assert "frozen" in restart_reasons(node)[0]


def test_only_a_connection_that_gets_no_reply_counts_as_being_ignored():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = ServerFlags.read(["--port", str(listener.getsockname()[1])], Path())
        assert asyncio.run(ignores_requests(flags, 0.5))
    assert not asyncio.run(ignores_requests(flags, 30))


def test_a_load_that_hangs_is_killed_and_restarted(node):
    node.set_timings(load_timeout=2)
    node.set_faults("hang-on-start")
    node.start_daemon()
    until(lambda: restart_reasons(node))
    node.set_faults()
    assert node.until_state("serving")["restarts"] >= 1
    assert "stalled while loading" in restart_reasons(node)[0]


@pytest.mark.soak
@pytest.mark.parametrize(("fault", "args"), [("hold-load", []), ("hang-on-start", ["--role", "coordinator"])])
def test_a_silent_load_that_keeps_reading_or_has_peers_to_wait_for_is_left_alone(node, fault, args):
    node.set_timings(load_timeout=STALL)
    node.set_faults(fault)
    node.set("server.args", args)
    node.start_daemon()
    pid = until(lambda: node.status()["server"]["pid"])
    deadline = time.monotonic() + 3 * STALL
    until(lambda: time.monotonic() > deadline)
    assert (node.server()["state"], node.server()["pid"]) == ("starting", pid)


@pytest.mark.parametrize(
    ("activity", "is_hung"),
    [
        (lambda second: ProcessActivity(5, (1, 2)), True),
        (lambda second: ProcessActivity(second * 0.0005, (1, 2)), True),
        (lambda second: ProcessActivity(second * 0.002, (1, 2)), False),
        (lambda second: ProcessActivity(5, (1, second // 590)), False),
        (lambda second: None, False),
    ],
    ids=["stuck", "ticking over", "a little CPU", "a rare read", "unknown"],
)
def test_any_sign_of_work_excuses_a_load(activity, is_hung):
    stall, longest = LoadStall(), 0
    for second in range(0, 7200, 5):
        stall = stall.after(activity(second), 5, 600)
        longest = max(longest, stall.seconds)
    assert (longest >= 600) == is_hung


@pytest.mark.parametrize(
    ("fault", "requests", "reason"), variants(("gpu-fault", 1, "GPU"), ("prefill-fails", 3, "prefills"))
)
def test_a_failing_engine_is_restarted(node, pid, fault, requests, reason):
    node.set_faults(fault)
    for seed in range(requests):
        assert node.server()["pid"] == pid
        with pytest.raises(OSError):
            node.ask(seed=seed)
    assert node.until_state("serving", other_than=pid)["restarts"] == 1
    assert reason in restart_reasons(node)[0]


@pytest.mark.soak
def test_a_fault_logged_while_no_daemon_ran_is_acted_on_once(node, pid):
    node.kill_daemon()
    node.set_faults("gpu-fault")
    with suppress(OSError):
        node.ask()
    node.set_faults()
    node.start_daemon()
    second = node.until_state("serving", other_than=pid)["pid"]
    node.ask()
    assert node.server()["pid"] == second


def test_a_long_prefill_that_shows_progress_is_left_alone(node, pid):
    node.set_faults("hold")
    reply = node.ask_in_background()
    outlast_the_limit(node)
    node.set_faults()
    assert (reply.result().completion_tokens, node.server()["pid"]) == (5, pid)


@pytest.mark.soak
def test_a_cancelled_request_is_no_hang_even_with_health_checks_passing(node, pid):
    node.set_faults("silent-cancel")
    with suppress(OSError):
        node.ask()
    deadline = time.monotonic() + 2.5 * STALL

    def check_health():
        with socket.create_connection(("127.0.0.1", node.port)) as connection:
            connection.sendall(b"GET /v1/models HTTP/1.1\r\n\r\n")
            connection.recv(1)
        return time.monotonic() > deadline

    until(check_health)
    assert node.status()["requests"]
    assert node.server()["pid"] == pid


@pytest.mark.soak
def test_a_log_that_is_gone_is_an_alert_and_no_hang(node, pid):
    node.set_faults("hang")
    run_logs(node.home.logs)[-1].unlink()
    node.ask_in_background()
    until(lambda: any("is gone" in warning for warning in node.status()["warnings"]))
    outlast_the_limit(node)
    assert node.server()["pid"] == pid


@pytest.mark.soak
def test_time_asleep_does_not_count(node, pid):
    daemon = node.call("ping")
    node.set_faults("hold")
    reply = node.ask_in_background()
    for sleeper in (daemon, pid):
        os.kill(sleeper, signal.SIGSTOP)
    asleep = time.monotonic()
    until(lambda: time.monotonic() > asleep + 2 * STALL)
    for sleeper in (daemon, pid):
        os.kill(sleeper, signal.SIGCONT)
    node.status()
    node.set_faults()
    assert (reply.result().completion_tokens, node.server()["pid"]) == (5, pid)


def test_a_worker_is_supervised_without_a_port(node):
    node.set("server.args", ["--role", "worker", "--coordinator", "127.0.0.1", "9"])
    server = node.up()
    assert server["url"] is None
    node.kill(server["pid"])
    node.until_state("serving", other_than=server["pid"])
    assert "killed after" not in node.call("stop")["server"]["reason"]


def test_a_memory_kill_counts_while_the_server_is_dying_and_no_longer(tmp_path):
    vmstat = tmp_path / "vmstat"
    vmstat.write_text("pgfault 12\noom_kill 3\nnuma_hit 4\n")
    watch = OomWatch(vmstat)
    assert not watch.struck_lately(0)
    vmstat.write_text("pgfault 12\noom_kill 4\nnuma_hit 4\n")
    watch.look(100)
    assert (watch.struck_lately(110), watch.struck_lately(200)) == (True, False)
    assert not OomWatch(tmp_path / "none").struck_lately(0)


def test_the_limit_is_learned_from_gaps_within_requests():
    event_builder, span = EventBuilder(), "chat ctx=0..9000:9000"
    lines = [(0, "prompt start"), (40, "prefill chunk 4096/9000 (45%)"), (95, "prompt done 95.0s")]
    lines += [(96, "gen=1 finish=stop 96.0s"), (900, "prompt start")]
    log = "".join(stamped(f"{span} {body}", at=NOW + offset) for offset, body in lines)
    event_builder.fold(LogParser(NOW + 1000).parse(log.splitlines()))
    assert [stall_limit(None, gap) for gap in (0, event_builder.gaps.longest)] == [300, 550]
    assert stall_limit(20, 55) == 20


def verdicts(text):
    event_builder = EventBuilder()
    for record in LogParser(NOW).parse(text.replace("\r", "\n").splitlines()):
        event_builder.fold([record])
        yield event_builder.health.verdict


@pytest.mark.parametrize("name", CAPTURES)
def test_no_capture_of_a_working_server_is_condemned(name):
    assert not any(verdicts(capture_log(name).decode()))


def test_reported_faults_are_recognised():
    assert any(verdicts((DATA / "reports/cuda-illegal-access.log").read_text()))
    loop = (DATA / "reports/prefill-failure-loop.log").read_text()
    assert (any(verdicts(loop)), any(verdicts(loop * 3))) == (False, True)


@pytest.mark.parametrize("seed", range(20))
def test_a_stall_needs_every_condition_for_the_whole_limit(seed):
    chance, stall, samples, size = random.Random(seed), Stall(), [], 0
    for _ in range(2000):
        size += chance.random() < 0.03
        clients = frozenset(["a"] if chance.random() > 0.05 else [])
        samples.append(Sample(chance.random() > 0.02, clients, size if chance.random() > 0.01 else None))
        stall = stall.after(samples[-1], 1, 10)
        recent = samples[-11:]
        quiet = all(s.request_open and s.log_size == size for s in recent) and len(recent) == 11
        if stall.seconds >= 10:
            assert quiet
        elif quiet:
            assert not all(sample.clients for sample in recent)
