"""The job, against a stand-in for launchctl that records its calls. That proves nothing about launchd.

One test uses the real launchd, and runs only on a hosted runner of the GitHub Actions workflow.
"""

import json
import os
import plistlib
import subprocess
import sys

import pytest

from ds4ctl.service.install import choose_service
from ds4ctl.service.launchd import parse_job_status
from tests.support.command import follow
from tests.support.node import is_alive
from tests.support.platforms import add_quirks, add_tool
from tests.support.waiting import until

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
    record = pathlib.Path(job["plist"]["StandardErrorPath"]).parent.with_name("node.json")
    (folder / "node-at-bootout.json").write_bytes(record.read_bytes())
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


@pytest.mark.soak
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
    other_kind = node.run("service", "install", "--kind", "systemd", expect=4).stderr
    assert "already has a service" in other_kind and "`--kind launchd`" in other_kind

    node.env["DS4_SUPPORT_PIN"] = ""
    refusal = node.run("restart", expect=4).stderr
    del node.env["DS4_SUPPORT_PIN"]
    follow(node.env, refusal, "service install")
    assert calls()[-3:] == [f"bootout {service.name}", bootstrap, bootstrap]
    assert (node.status()["pin"]["mode"], node.until_state("serving")["pid"]) == ("frozen", server)

    daemon, before = node.call("ping"), calls()
    status = node.json("restart", "--daemon")
    assert status["daemon"]["pid"] != daemon and status["server"]["pid"] == server
    assert calls() == before

    node.run("down")
    assert calls()[-1] == f"bootout {service.name}" and not is_alive(server)
    # launchd gives a stop a minute at most, so the server has saved before launchd is asked.
    at_bootout = json.loads((node.folder / "tools/node-at-bootout.json").read_text())
    assert at_bootout["launch"] and not at_bootout["run"] and at_bootout["wanted"]
    server = node.json("up")["server"]["pid"]
    assert calls()[-1] == bootstrap
    follow(node.env, other_kind, "service uninstall")
    assert not service.file.exists() and not is_alive(server)


def install_crash_and_adopt(node, system):
    service = choose_service(node.home, "launchd", system)
    install = ["service", "install", "--kind", "launchd"]
    if system:
        install.append("--system")
    try:
        node.run(*install)
        first = node.json("up")["server"]["pid"]
        print(subprocess.check_output(["launchctl", "print", service.name], text=True))
        node.kill(first)
        server = node.until_state("serving", other_than=first)["pid"]

        daemon = node.call("ping")
        node.kill(daemon)
        until(lambda: service.status().pid not in (None, daemon), "launchd to start another daemon")
        assert node.until_state("serving")["pid"] == server

        # A changed job is booted out and in again.
        node.env["DS4_SIM_LOAD_SECONDS"] = "0"
        assert "Installed" in node.run(*install).stdout
        assert node.until_state("serving")["pid"] == server
        node.ask()
        node.run("down")
        assert not is_alive(server) and not service.status().active
    finally:
        node.run("service", "uninstall")
    assert not service.file.exists()


def test_the_runners_steps_pass_on_the_stand_in(node, calls, monkeypatch):
    for name in ("PATH", "DS4CTL_TEST_NODE", "DS4CTL_TIMINGS"):
        monkeypatch.setenv(name, node.env[name])
    install_crash_and_adopt(node, system=False)


@pytest.mark.skipif(
    not os.environ.get("REAL_LAUNCHD"), reason="only the workflow's Macs use the real launchd"
)
@pytest.mark.parametrize("system", [False, True])
def test_under_the_real_launchd(node, system):
    if sys.platform != "darwin" or os.environ.get("RUNNER_ENVIRONMENT") != "github-hosted":
        pytest.fail("This installs real launchd jobs through sudo, so it runs only on a hosted macOS runner.")
    install_crash_and_adopt(node, system)


@pytest.mark.soak
def test_a_service_that_may_not_read_the_model_says_so_at_once(node, calls):
    add_quirks(node, "privacy")
    server = node.up()["pid"]
    errors = node.run("service", "install", "--kind", "launchd", expect=1).stderr
    assert f"{node.model} cannot be read" in errors
    assert "Privacy & Security" in errors and os.path.realpath(sys.executable) in errors
    checks = {check["name"]: check for check in node.json("doctor")["checks"]}
    assert checks["model"]["ok"] and "Full Disk Access" in checks["daemon"]["hint"]
    until(lambda: any("Full Disk Access" in warning for warning in node.status()["warnings"]))
    assert node.until_state("serving")["pid"] == server
    node.kill(server)
    assert "Full Disk Access" in node.until_state("failed")["failure"]["hint"]


@pytest.mark.soak
def test_with_nobody_at_the_screen_up_starts_a_plain_daemon(node):
    file = choose_service(node.home, "launchd", system=False).file
    file.parent.mkdir(parents=True)
    file.touch()
    add_tool(node, "launchctl", "echo 'Could not find domain' >&2; exit 112")
    result = node.run("up")
    assert "Serving" in result.stdout and "runs without its service" in result.stderr
    server = node.server()["pid"]
    assert node.json("restart", "--daemon")["server"]["pid"] == server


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
