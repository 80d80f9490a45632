"""Single calls that behave differently on another system, imitated in this process."""

import asyncio
import errno
import fcntl
import os
import queue
import socket
import time
from collections import namedtuple
from types import SimpleNamespace

import psutil
import pytest

from ds4ctl import files
from ds4ctl.api.cache import CacheSummary
from ds4ctl.build import memory_guard
from ds4ctl.cache import growth_watch, watcher
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.config.settings import Config, NodeSettings, ProxySettings, ServerSettings
from ds4ctl.daemon.keep_awake import KeepAwake
from ds4ctl.daemon.monitoring import warnings
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.fleet.peers import Peer
from ds4ctl.home import Home
from ds4ctl.host import macos, system
from ds4ctl.routing import report_stream
from ds4ctl.routing.vllm import tokens
from ds4ctl.server import preflight
from ds4ctl.server.process import Identity, ServerProcess
from ds4ctl.service.systemd import SystemdService
from ds4ctl.units import GIB
from tests.support.checkpoints import stamped
from tests.support.platforms import as_darwin, write_tool
from tests.support.waiting import until

VM_STAT = """Mach Virtual Memory Statistics: (page size of 16384 bytes)
Pages free:                               16384.
Pages active:                            900000.
Pages inactive:                           32768.
Pages speculative:                        16384.
Pages wired down:                       5000000.
"""


def raising(error):
    def call(*_, **__):
        raise error

    return call


def test_a_build_is_guarded_by_vm_stat_when_psutil_fails_on_a_mac(monkeypatch):
    as_darwin(monkeypatch, system)
    monkeypatch.setattr(psutil, "virtual_memory", raising(RuntimeError("array not large enough")))
    monkeypatch.setattr(memory_guard, "cgroup_headroom", lambda *_: [])
    monkeypatch.setattr(system, "command_output", {"/usr/bin/vm_stat": VM_STAT}.get)
    assert memory_guard.available_memory() == GIB
    assert system.available_in_vm_stat("") is None


@pytest.mark.parametrize(("taken", "wanted"), [("127.0.0.1", "0.0.0.0"), ("0.0.0.0", "127.0.0.1")])
def test_a_port_that_macos_would_share_counts_as_taken(monkeypatch, taken, wanted):
    class BsdSocket(socket.socket):
        def bind(self, address):
            if address == (taken, 8123):
                raise OSError(errno.EADDRINUSE, "Address already in use")

    as_darwin(monkeypatch, preflight)
    monkeypatch.setattr(socket, "socket", BsdSocket)
    monkeypatch.setattr(psutil, "pids", raising(SystemError()))
    assert preflight.port_failure(wanted, 8123).reason == "port 8123 is in use by another process"
    assert preflight.port_failure(wanted, 8124) is None


def test_a_cache_behind_the_privacy_settings_names_them(monkeypatch, tmp_path):
    as_darwin(monkeypatch, macos)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", raising(PermissionError(errno.EPERM, "Operation not permitted")))
        assert "Privacy & Security" in preflight.cache_failure(tmp_path / "kv").hint
        patch.setattr(os, "open", raising(PermissionError(errno.EACCES, "Permission denied")))
        assert "Privacy" not in preflight.model_refusal(tmp_path / "model").hint


def test_no_route_to_host_names_local_network_privacy(monkeypatch):
    as_darwin(monkeypatch, macos)
    unreachable = OSError(errno.EHOSTUNREACH, "Connect call failed")

    async def ask_both():
        monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", raising(unreachable))
        with pytest.raises(tokens.NoTokens, match="Local Network"):
            await tokens.tokens_of("http://127.0.0.1:1", {"prompt": "x"}, "/v1/completions", 30)
        ssh = ("sh", "-c", "echo 'ssh: connect to host spark port 22: No route to host' >&2; exit 255")
        assert "Local Network" in (await report_stream.ask(Peer("far", NodeSettings(command=ssh)))).unknown

    asyncio.run(ask_both())
    assert macos.local_network_hint("Connection refused") == ""


def test_time_asleep_within_a_request_does_not_raise_the_hang_limit(monkeypatch, tmp_path):
    log, clocks = tmp_path / "1.log", {"wall": time.time(), "awake": 0}
    fake = SimpleNamespace(time=lambda: clocks["wall"], monotonic=lambda: clocks["awake"])
    monkeypatch.setattr("ds4ctl.cache.log_follower.time", fake)
    log.touch()
    indexer = Indexer(tmp_path / "index.db", lambda: [log], CacheTarget(None, None))

    def log_after(body, awake=0, asleep=0):
        clocks.update(wall=clocks["wall"] + awake, awake=clocks["awake"] + awake)
        until(indexer.read_log)
        clocks["wall"] += asleep
        with log.open("a") as file:
            file.write(stamped(f"chat ctx=0..9000:9000 {body}"))
        until(indexer.read_log)
        return round(indexer.snapshot().longest_gap)

    log_after("prompt start")
    assert log_after("prefill chunk 2048/9000 (22%)", awake=20) == 20
    assert log_after("prefill chunk 4096/9000 (45%)", awake=5, asleep=1500) == 20
    log_after("prefill chunk 6144/9000 (68%)", awake=1)
    assert log_after("prefill chunk 8192/9000 (91%)", awake=40) == 40
    indexer.close()


@pytest.mark.parametrize(("refusal", "expected"), [(None, ["full"]), (errno.ENOTSUP, ["full", "fsync"])])
def test_a_mac_flushes_the_drive_too(monkeypatch, tmp_path, refusal, expected):
    calls = []

    def full_sync(_descriptor, command):
        calls.append("full" if command == 51 else command)
        if refusal:
            raise OSError(refusal, "refused")

    monkeypatch.setattr(files, "fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=full_sync))
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    files.write_atomically(tmp_path / "file", b"text")
    assert calls == expected


def test_a_folder_is_watched_under_its_own_spelling(monkeypatch, tmp_path):
    for name in ("typed", "Stored"):
        (tmp_path / name).mkdir()
    stored = os.fsencode((tmp_path / "Stored").resolve())
    monkeypatch.setattr(fcntl, "F_GETPATH", 50, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _descriptor, _command, room: stored.ljust(len(room), b"\0"))
    names = []
    watch = watcher.DirectoryWatch(names.append)
    watch.follow(tmp_path / "typed")
    (tmp_path / "Stored/new.kv").touch()
    until(lambda: "new.kv" in names)
    watch.close()


def test_kqueue_tells_of_a_growing_log_and_a_failure_ends_the_watch(monkeypatch, tmp_path):
    kernel, hints, watched = queue.SimpleQueue(), queue.SimpleQueue(), []

    def control(changes, _most, _timeout=None):
        if changes:
            return watched.extend(changes)
        if isinstance(event := kernel.get(), OSError):
            raise event
        return [event]

    bsd = SimpleNamespace(KQ_EV_ADD=1, KQ_EV_CLEAR=32, KQ_NOTE_WRITE=2, KQ_NOTE_EXTEND=4, KQ_FILTER_VNODE=-4)
    bsd.kqueue = lambda: SimpleNamespace(control=control, close=lambda: None)
    bsd.kevent = lambda descriptor, *rest: (os.fstat(descriptor).st_ino, *rest)
    monkeypatch.setattr(growth_watch, "_bsd", bsd)
    (log := tmp_path / "log").touch()
    watch = growth_watch.FileGrowthWatch(lambda: hints.put(True))
    watch.follow(log)
    kernel.put("grew")
    assert hints.get(timeout=30) and hints.get(timeout=30) and watch.active
    assert watched == [(log.stat().st_ino, -4, 33, 6)]
    kernel.put(OSError())
    until(lambda: not watch.active)


def test_page_faults_are_a_sign_of_work_under_psutil_8(monkeypatch, tmp_path):
    faults = namedtuple("faults", "minor major")
    monkeypatch.setattr(psutil.Process, "page_faults", lambda _: faults(7, 987_654_321), raising=False)
    assert 987_654_321 in ServerProcess(Identity(os.getpid(), "")).activity(tmp_path).counters


def test_vllm_gets_the_fields_that_its_templates_use():
    request = {"messages": [], "reasoning_effort": "high", "response_format": {"type": "json_object"}}
    body = tokens.tokenize_body(request, "/v1/chat/completions")
    assert body == request | {"chat_template_kwargs": {"reasoning_effort": "high"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shown", "warns"), [("5s", True), ("2min", False), ("infinity", False), ("", False)]
)
def test_a_user_manager_that_cuts_the_save_short_is_reported(monkeypatch, tmp_path, shown, warns):
    write_tool(tmp_path, "loginctl", "echo Linger=yes")
    monkeypatch.setenv("PATH", str(write_tool(tmp_path, "systemctl", f"echo {shown}")))
    advice = SystemdService(Home.find(), system=False).advice()
    assert "after 5s" in advice and "--system" in advice if warns else advice is None


def test_a_short_disk_on_a_mac_mentions_purgeable_space(monkeypatch):
    as_darwin(monkeypatch, warnings)
    assert "purgeable" in warnings.disk_shortage(GIB, CacheSummary(budget_bytes=8 * GIB), standing=False)


@pytest.mark.parametrize(
    ("state", "settings", "expected"),
    [
        (State.SERVING, {"host": "localhost"}, False),
        (State.SERVING, {"host": "192.168.1.5"}, True),
        (State.SERVING, {"args": ("--host", "0.0.0.0")}, True),
        (State.SERVING, {"args": ("--role", "worker")}, True),
        (State.SLEEPING, {"host": "0.0.0.0"}, True),
        (State.STOPPED, {"host": "0.0.0.0"}, False),
    ],
)
def test_behind_the_proxy_the_public_address_says_who_is_served(tmp_path, state, settings, expected):
    private = SimpleNamespace(flags=SimpleNamespace(host="127.0.0.1", is_worker=False))
    node = SimpleNamespace(
        config=Config(ServerSettings(tmp_path, **settings), proxy=ProxySettings(enabled=True)),
        home=Home.find(),
        server=SimpleNamespace(state=state),
        supervisor=SimpleNamespace(launch=private),
    )
    assert KeepAwake(node)._serves_others() is expected
