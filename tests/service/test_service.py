"""Service files, and what needs no manager."""

import os
import plistlib
import pwd
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from ds4ctl.errors import BadInput
from ds4ctl.home import Home
from ds4ctl.service import systemd
from ds4ctl.service.definition import Definition, search_path, service_name
from ds4ctl.service.install import choose_service, install_service
from ds4ctl.service.launchd import render_plist
from tests.support.command import ds4ctl
from tests.support.waiting import until

PACKAGING = Path(__file__).parents[2] / "packaging"


def example(kind, user):
    home = Path(user, ".ds4ctl")
    program = (f"{user}/.local/share/pipx/venvs/ds4ctl/bin/python", "-m", "ds4ctl", "--home", str(home))
    return Definition("ds4ctl", program, {"PATH": search_path(kind, "")}, home / "logs")


EXAMPLES = {
    "ds4ctl.service": systemd.render_unit(example("systemd", "/home/me")),
    "ds4ctl-system.service": systemd.render_unit(replace(example("systemd", "/home/me"), user="me")),
    "ds4ctl.plist": render_plist(example("launchd", "/Users/me")),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_are_current(name, request):
    if request.config.getoption("--snapshot-update", False):
        (PACKAGING / name).write_text(EXAMPLES[name])
    assert (PACKAGING / name).read_text() == EXAMPLES[name], "run pytest with --snapshot-update"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
@pytest.mark.parametrize("system", [False, True])
def test_systemd_accepts_the_unit(tmp_path, system):
    unit = tmp_path / "ds4ctl.service"
    printed = ds4ctl(
        "--home", tmp_path / "a b %z", "service", "print", "--kind=systemd", *["--system"] * system
    )
    unit.write_text(printed.stdout)
    assert (f"\nUser={pwd.getpwuid(os.getuid()).pw_name}\n" in printed.stdout) == system
    verified = subprocess.run(
        ["systemd-analyze", "--system" if system else "--user", "verify", "--recursive-errors=no", unit],
        env={**os.environ, "XDG_RUNTIME_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert verified.returncode == 0, verified.stderr


def test_the_environment_leads_back_to_the_same_home(tmp_path):
    env = {"PATH": "/my/cc:.:", "HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path / "<state> & co")}
    env |= {"DS4_SUPPORT_PIN": "", "DS4_SUPPORT_BRANCH": "next", "API_TOKEN": "private"}
    job = plistlib.loads(ds4ctl("service", "print", "--kind", "launchd", env=env).stdout.encode())
    carried = job["EnvironmentVariables"]
    assert (carried["DS4_SUPPORT_PIN"], carried["DS4_SUPPORT_BRANCH"]) == ("", "next")
    assert carried["PATH"].startswith("/my/cc:/opt/homebrew/bin:") and "API_TOKEN" not in carried
    assert str(tmp_path / "<state> & co/ds4ctl") in ds4ctl("status", env=carried, expect=3).stderr


def test_a_file_that_the_operator_wrote_outlives_an_install_and_an_uninstall(tmp_path):
    service = choose_service(Home(tmp_path / "node"), "launchd", system=False)
    service.file.parent.mkdir(parents=True)
    service.file.write_text("written by hand")
    service.write("ours")
    service.file.write_text("edited by hand")
    service.remove(service.file)
    kept = {file.read_text() for file in (tmp_path / "node/old-services").iterdir()}
    assert kept == {"written by hand", "edited by hand"}


def test_a_line_break_cannot_add_a_setting(monkeypatch):
    monkeypatch.setenv("DS4_SUPPORT_PIN", "main\nUser=root")
    assert "control character" in ds4ctl("service", "print", expect=2).stderr


def test_each_home_has_one_name_of_its_own(tmp_path, monkeypatch):
    monkeypatch.delenv("DS4CTL_HOME")
    (tmp_path / "link").symlink_to("a/node")
    a, b, link = (service_name(Home(tmp_path / name), False) for name in ("a/node", "b/node", "link"))
    assert a == link != b
    assert service_name(Home.find(), False) == "ds4ctl" != service_name(Home.find(), True)


@pytest.mark.parametrize("kind", ["systemd", "launchd"])
def test_without_a_manager_nothing_is_installed(node, tmp_path, kind):
    node.env["PATH"] = str(tmp_path)
    assert "Cannot reach" in node.run("service", "install", "--kind", kind, expect=1).stderr
    assert not choose_service(node.home, kind, system=False).file.exists()


def test_a_service_can_be_removed_when_its_manager_is_gone(node, tmp_path):
    node.up()
    file = choose_service(node.home, "systemd", system=False).file
    link = file.parent / "default.target.wants" / file.name
    link.parent.mkdir(parents=True)
    file.touch()
    link.symlink_to(file)
    node.env["PATH"] = str(tmp_path)
    assert "Cannot reach" in node.run("service", "uninstall").stderr
    assert not file.exists() and not link.is_symlink() and not node.server_pids()


def test_a_system_service_is_written_through_sudo_and_not_under_it(node, tmp_path, monkeypatch):
    sudo = tmp_path / "sudo"
    sudo.write_text('#!/bin/sh\necho "$1" >>"$0.calls"\nexec "$@"\n')
    sudo.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(systemd, "_SYSTEM_UNITS", tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    service = choose_service(node.home, "systemd", system=True)
    assert service.write("text") and not service.write("text")
    assert (tmp_path / "sudo.calls").read_text() == "install\n"

    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setenv("SUDO_USER", "me")
    with pytest.raises(BadInput, match="without sudo"):
        install_service(service)


def test_a_bad_config_does_not_orphan_a_running_server(node):
    server = node.up()["pid"]
    node.set("cache.guard_seconds", "77")
    node.call("reload")
    copy = node.home.state / "last-good-config.toml"
    until(lambda: copy.read_text() == node.home.config.read_text())
    node.kill_daemon()
    node.home.config.write_text("[server")

    status = node.json("up")
    assert (status["server"]["pid"], status["server"]["pending"]) == (server, [])
    assert any("last good" in warning for warning in status["warnings"])
    node.kill(server)
    node.until_state("serving", other_than=server)
    node.run("down")
    node.run("up", expect=2)
    assert node.home.config.read_text() == "[server"
