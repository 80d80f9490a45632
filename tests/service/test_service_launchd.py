"""The job, against a stand-in for launchctl that records its calls. It proves nothing about launchd."""

import os
import plistlib
import sys

import pytest

from ds4ctl.service.install import choose_service
from ds4ctl.service.launchd import parse_job_status
from tests.support.node import is_alive

# Like launchd, it reads the file only at bootstrap, returns from bootout before the job has gone, and then
# refuses the first bootstrap. It respawns the job when it is next asked about it.
LAUNCHCTL = """
import json, os, pathlib, plistlib, subprocess, sys
import psutil

folder = pathlib.Path(__file__).parent
verb, target, *rest = sys.argv[1:]
with open(folder / "calls", "a") as calls:
    print(verb, target, *rest, file=calls)
saved, busy = folder / "job.json", folder / "busy"
job = json.loads(saved.read_text()) if saved.exists() else None

def runs():
    try:
        return psutil.Process(job["pid"]).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

def spawn():
    plist = job["plist"]
    own = {name: value for name, value in os.environ.items() if name.startswith("DS4CTL_T")}
    job["pid"] = subprocess.Popen(
        plist["ProgramArguments"], env=own | plist["EnvironmentVariables"], cwd=plist["WorkingDirectory"],
        stdout=subprocess.DEVNULL, stderr=open(plist["StandardErrorPath"], "a"),
    ).pid
    saved.write_text(json.dumps(job))

if verb == "bootstrap":
    if job or busy.exists():
        busy.unlink(missing_ok=True)
        sys.exit(5)
    job = {"plist": plistlib.loads(pathlib.Path(rest[0]).read_bytes())}
    spawn()
elif verb == "bootout":
    if runs():
        os.kill(job["pid"], 15)
    saved.write_text(json.dumps(job | {"leaving": True}))
    busy.touch()
    sys.exit(36)
elif verb == "print" and "ds4ctl" in target:
    if job and job.get("leaving") and not runs():
        saved.unlink()
        job = None
    if not job:
        sys.exit(113)
    if not job.get("leaving") and not runs():
        spawn()
    print(f"{target} = {{\\n\\tstate = running\\n\\tpid = {job['pid']}\\n}}")
"""


@pytest.fixture
def calls(node, tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    (tools / "launchctl").write_text(f"#!{sys.executable}{LAUNCHCTL}")
    (tools / "launchctl").chmod(0o755)
    node.env["PATH"] = f"{tools}:{node.env['PATH']}"
    return lambda: [line for line in (tools / "calls").read_text().splitlines() if "print" not in line[:5]]


def test_the_life_of_a_job(node, calls):
    service = choose_service(node.home, "launchd", system=False)
    install = ("service", "install", "--kind", "launchd")
    server, daemon = node.up()["pid"], node.call("ping")
    assert "logged in" in node.run(*install).stderr
    bootstrap = f"bootstrap gui/{os.getuid()} {service.file}"
    assert calls() == [f"enable {service.name}", bootstrap]
    assert plistlib.loads(service.file.read_bytes())["ProcessType"] == "Interactive"
    assert not is_alive(daemon) and node.until_state("serving")["pid"] == server

    daemon = node.call("ping")
    node.run(*install)
    assert node.call("ping") == daemon
    assert "already has a service" in node.run("service", "install", "--kind", "systemd", expect=4).stderr

    node.env["DS4_SUPPORT_PIN"] = ""
    node.run(*install)
    assert calls()[-3:] == [f"bootout {service.name}", bootstrap, bootstrap]
    assert (node.status()["pin"]["mode"], node.until_state("serving")["pid"]) == ("frozen", server)

    daemon, before = node.call("ping"), calls()
    status = node.json("restart", "--daemon")
    assert status["daemon"]["pid"] != daemon and status["server"]["pid"] == server
    assert calls() == before

    node.run("down")
    assert calls()[-1] == f"bootout {service.name}" and not is_alive(server)
    server = node.json("up")["server"]["pid"]
    assert calls()[-1] == bootstrap
    node.run("service", "uninstall")
    assert not service.file.exists() and not is_alive(server)


@pytest.mark.parametrize(
    ("fields", "pid", "failure"),
    [
        (["pid = 41", "last exit code = (never exited)"], 41, None),
        (["pid = 41", "last exit code = 1"], 41, None),
        (["last exit code = 0", "endpoints = {", "\tpid = 7", "}"], None, None),
        (["last exit code = 78: EX_CONFIG"], None, "exited with code 78: EX_CONFIG"),
        (["last terminating signal = Killed: 9"], None, "was killed (Killed: 9)"),
    ],
)
def test_reading_a_job(fields, pid, failure):
    standing = parse_job_status("gui/501/ds4ctl = {\n" + "".join(f"\t{field}\n" for field in fields) + "}\n")
    assert (standing.pid, standing.failure) == (pid, failure)
