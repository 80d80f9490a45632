"""Homes, the daemon's lock and its socket."""

import json
import socket
import stat
from contextlib import closing, suppress

import pytest

from ds4ctl.daemon.control_server import LONGEST_REQUEST
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from tests.support.command import ds4ctl
from tests.support.node import Node


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_two_ups_at_once_make_one_daemon_and_one_server(node):
    ups = [node.spawn("up", "--json") for _ in range(2)]
    first, second = (json.loads(up.communicate()[0]) for up in ups)
    assert first["server"]["pid"] == second["server"]["pid"]
    pids = {process.pid for process in node.processes()}
    assert pids == {first[part]["pid"] for part in ("daemon", "proxy", "server")}
    assert f"pid {first['daemon']['pid']}" in node.run("daemon", expect=1).stderr
    assert node.server()["state"] == "serving"


def test_a_home_too_long_for_a_socket_address(tmp_path):
    with closing(Node(tmp_path, Home(tmp_path / ("long " * 40) / "home"))) as node:
        assert node.up()["state"] == "serving"
        assert (mode(node.home.state), mode(node.home.socket)) == (0o700, 0o600)
        node.run("down")
        assert not node.home.socket.exists()


def test_xdg_folders(tmp_path, monkeypatch):
    monkeypatch.delenv("DS4CTL_HOME")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    with closing(Node(tmp_path, Home.find())) as node:
        node.run("up")
        assert node.first_commit in (tmp_path / "config/ds4ctl/config.toml").read_text()
        assert mode(tmp_path / "state/ds4ctl") == 0o700


def test_bad_requests_get_errors_and_disturb_nothing(node):
    pid = node.up()["pid"]
    lines = [b"", b"\xff\x00", b"[]", b'{"operation": 1}', b"[" * 100_000, b"x" * (LONGEST_REQUEST + 1)]
    for line in lines:
        with socket.socket(socket.AF_UNIX) as connection, pytest.MonkeyPatch.context() as patch:
            patch.chdir(node.home.state)
            connection.connect(node.home.socket.name)
            with suppress(ConnectionError):
                connection.sendall(line + b"\n")
            assert json.loads(connection.recv(4096))["error"]["code"] == 2
    for operation, arguments in [("nonsense", {}), ("_stop_server", {}), ("begin", {}), ("down", {"x": 1})]:
        with pytest.raises(Failed, match="The daemon"):
            node.call(operation, **arguments)
    for directory in ("a\0b", "\ud800", 7):
        with pytest.raises(Failed, match="cannot take this request"):
            node.call("delete", directory=directory, reasons={})
    assert node.server()["pid"] == pid


def test_status_imports_nothing_heavy(node):
    node.start_daemon()
    report = ds4ctl("status", env=node.env | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "ds4ctl.control.client" in imported
    heavy = {
        "asyncio",
        "numpy",
        "psutil",
        "rich",
        "sqlite3",
        "textual",
        "tomlkit",
        "watchdog",
        "ds4ctl.api.events",
    }
    assert not imported & heavy
