"""The unit, under a real user manager. Each test runs pytest again beside a manager of its own."""

import os
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import psutil
import pytest

from ds4ctl.home import Home
from ds4ctl.service.install import choose_service
from tests.support.node import Node, is_alive
from tests.support.waiting import until

WRAPPER = Path(__file__).parents[1] / "support" / "with-user-systemd"
INSIDE = "BESIDE_USER_SYSTEMD"


@cache
def obstacle():
    if not Path("/lib/systemd/systemd").exists():
        return "systemd is not installed"
    if os.geteuid() != 0:
        return "a private systemd needs root"
    if " cgroup2 " not in Path("/proc/mounts").read_text():
        return "a private systemd needs cgroup2"
    trial = subprocess.run(
        [WRAPPER, "systemctl", "--user", "is-active", "default.target"], capture_output=True, text=True
    )
    return f"a private systemd does not start here: {trial.stderr.strip()}" if trial.returncode else None


def beside_systemd(test):
    def run(request, tmp_path, monkeypatch):
        if INSIDE in os.environ:
            monkeypatch.setenv("HOME", "/run/home")
            monkeypatch.setenv("XDG_RUNTIME_DIR", "/run/user/0")
            # The node's processes all end with the manager's pid namespace.
            node = Node(tmp_path, Home(tmp_path / "my 100% $HOME %h 'a' \"b\" \\c é"))
            test(node, Unit(node))
            return
        if reason := obstacle():
            pytest.skip(reason)
        options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inside'}"]
        result = subprocess.run(
            [WRAPPER, sys.executable, "-m", "pytest", *options, f"{__file__}::{test.__name__}"],
            env={**os.environ, INSIDE: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr

    return run


def systemctl(*args):
    return subprocess.run(["systemctl", "--user", *args], check=True, capture_output=True, text=True).stdout


class Unit:
    def __init__(self, node):
        service = choose_service(node.home, "systemd", system=False)
        self.node, self.name, self.file = node, service.name, service.file
        systemctl("set-environment", f"DS4CTL_TIMINGS={node.env['DS4CTL_TIMINGS']}")

    def show(self, name):
        return systemctl("show", "--value", "-p", name, self.name).strip()

    def override(self, setting):
        folder = self.file.with_name(f"{self.name}.d")
        folder.mkdir(exist_ok=True)
        (folder / "test.conf").write_text(f"[Service]\n{setting}\n")
        systemctl("daemon-reload")

    def serve(self):
        self.node.run("service", "install")
        return self.node.until_state("serving")["pid"]

    def daemon(self, other_than=None):
        """The daemon's pid, once systemd has heard that it is ready."""

        def ready():
            pid = int(self.show("MainPID"))
            return pid != other_than and self.show("SubState") == "running" and pid

        return until(ready, "the unit to run")

    def stop_during_a_long_save(self, server):
        """The save outlasts the 4 s that the test has given the unit. A second signal would end it."""
        self.node.set_faults("slow-shutdown")
        with subprocess.Popen(["systemctl", "--user", "stop", self.name]) as stopping:
            until(lambda: "shutdown requested" in self.node.logs()[-1])
            began = time.monotonic()
            until(lambda: time.monotonic() > began + 4.5, "the unit's time limit to pass")
            was_waiting = is_alive(server) and stopping.poll() is None
            self.node.set_faults()
        assert was_waiting and stopping.returncode == 0
        assert not is_alive(server)
        assert "reason=shutdown" in self.node.logs()[-1]


@beside_systemd
def test_install_takes_over_and_up_down_and_uninstall_follow(node, unit):
    server = node.up()["pid"]
    installed = node.run("service", "install")
    assert "enable-linger" in installed.stderr
    daemon = unit.daemon()
    assert (node.call("ping"), node.until_state("serving")["pid"]) == (daemon, server)
    assert unit.show("UnitFileState") == "enabled"
    assert (unit.show("OOMPolicy"), unit.show("StartLimitIntervalUSec")) == ("continue", "0")

    assert "up to date" in node.run("service", "install").stdout
    assert unit.daemon() == daemon
    node.env |= {"DS4_SUPPORT_PIN": "", "DS4_NOTE": '50% of "$x" \\n'}
    node.run("service", "install")
    assert node.status()["pin"]["mode"] == "frozen"
    assert psutil.Process(unit.daemon(daemon)).environ()["DS4_NOTE"] == node.env["DS4_NOTE"]
    assert node.until_state("serving")["pid"] == server

    node.run("down")
    assert (unit.show("ActiveState"), is_alive(server)) == ("inactive", False)
    status = node.json("up")
    assert status["daemon"]["pid"] == unit.daemon()
    assert "NOTIFY_SOCKET" not in psutil.Process(status["server"]["pid"]).environ()

    node.run("service", "uninstall")
    assert not is_alive(status["server"]["pid"])
    assert unit.show("LoadState") == "not-found"
    assert not list(unit.file.parent.rglob("ds4ctl*"))
    assert "No such service" in node.run("service", "uninstall").stdout


@pytest.mark.soak
@beside_systemd
def test_the_server_outlives_each_end_of_the_daemon(node, unit):
    unit.override("WatchdogSec=4\nLimitCORE=0")
    server, daemon = unit.serve(), unit.daemon()
    pinged = unit.show("WatchdogTimestampMonotonic")
    until(lambda: int(unit.show("WatchdogTimestampMonotonic")) > int(pinged) + 4.2e6, "a watchdog period")
    systemctl("reload", unit.name)
    assert unit.daemon() == daemon
    for end in (
        lambda pid: os.kill(pid, signal.SIGKILL),
        lambda pid: os.kill(pid, signal.SIGSTOP),
        lambda _: node.run("restart", "--daemon"),
    ):
        end(daemon)
        daemon = unit.daemon(other_than=daemon)
        assert node.until_state("serving")["pid"] == server
    assert "shutdown requested" not in node.logs()[0]


@beside_systemd
def test_stopping_the_unit_waits_for_the_save(node, unit):
    unit.override("TimeoutStopSec=4")
    server = unit.serve()
    node.ask()
    unit.stop_during_a_long_save(server)
    assert (unit.show("ActiveState"), unit.show("Result")) == ("inactive", "success")


@pytest.mark.soak
@beside_systemd
def test_stopping_the_unit_between_daemons_stops_the_server(node, unit):
    unit.override("TimeoutStopSec=4")
    server = unit.serve()
    node.ask()
    node.kill_daemon()
    until(lambda: unit.show("SubState") == "stop-post")
    unit.stop_during_a_long_save(server)
    assert unit.show("MainPID") == "0"


@pytest.mark.soak
@beside_systemd
def test_up_says_why_the_unit_fails(node, unit):
    unit.serve()
    node.run("down")
    good = node.home.config.read_text()
    node.home.config.write_text("[server")
    node.run("up", expect=2)
    assert unit.show("ActiveState") == "inactive"
    node.home.config.write_text(good)

    unit.override("ExecStart=\nExecStart=/moved/away/python")
    assert "`ds4ctl service install` again" in node.run("up", expect=1).stderr
    unit.override("")
    node.home.record.write_text('{"format": 999}')
    assert "from a newer ds4ctl" in node.run("up", expect=1).stderr
    node.home.record.unlink()
    assert node.json("up")["daemon"]["pid"] == unit.daemon()
