"""The launchd job, and launchctl."""

import os
import plistlib
import re
import time
from pathlib import Path

from ds4ctl.control.spawn import handover_lock
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.service.definition import Definition
from ds4ctl.service.manager import NoManager, Service, ServiceStatus, command_failed, error_text, run_command

_SYSTEM_JOBS = Path("/Library/LaunchDaemons")
_OUTPUT = "service.log"
_EXIT_SECONDS = 600
_POLL_SECONDS = 0.2
# bootstrap exits with these codes while launchd is still removing the job's previous run.
_BUSY = (5, 37)
_BOOTSTRAP_TRIES = 25


def render_plist(definition: Definition) -> str:
    job = {
        "Label": definition.name,
        **({"UserName": definition.user} if definition.user else {}),
        # launchd never rotates its output file, so only what precedes the daemon's own log goes there.
        "ProgramArguments": [*definition.program, "daemon", "--quiet"],
        "EnvironmentVariables": dict(definition.environment),
        "WorkingDirectory": "/",
        "StandardErrorPath": str(definition.logs / _OUTPUT),
        "RunAtLoad": True,
        "KeepAlive": True,
        # Any other type throttles the server, which inherits it.
        "ProcessType": "Interactive",
        "AbandonProcessGroup": True,
        "ExitTimeOut": _EXIT_SECONDS,
        "SoftResourceLimits": {"NumberOfFiles": 10240},
    }
    return plistlib.dumps(job, sort_keys=False).decode()


def parse_job_status(printed: str) -> ServiceStatus:
    """From `launchctl print`. The job's own fields are one tab deep."""
    fields = dict(re.findall(r"^\t(\w[\w ]*) = (.*)$", printed, re.MULTILINE))
    pid = int(fields["pid"]) if fields.get("pid", "").isdecimal() else None
    code, failure = fields.get("last exit code", "0"), None
    if not pid and "last terminating signal" in fields:
        failure = f"was killed ({fields['last terminating signal']})"
    elif not pid and re.match(r"[1-9]", code):
        failure = f"exited with code {code}"
    return ServiceStatus(True, pid, failure, fields.get("runs", ""))


class LaunchdService(Service):
    kind = "launchd"
    render = staticmethod(render_plist)
    # launchd has been seen to clamp ExitTimeOut to 60 s.
    cuts_stops_short = True

    def __init__(self, home: Home, system: bool) -> None:
        super().__init__(home, system)
        self._domain = "system" if system else f"gui/{os.getuid()}"
        self.name = f"{self._domain}/{self.base_name}"
        folder = _SYSTEM_JOBS if system else Path.home() / "Library/LaunchAgents"
        self.file = folder / f"{self.base_name}.plist"

    def status(self) -> ServiceStatus:
        job = run_command("launchctl", "print", self.name)
        if not job.returncode:
            return parse_job_status(job.stdout)
        domain = run_command("launchctl", "print", self._domain)
        if domain.returncode:
            raise NoManager(
                f"Cannot reach launchd's {self._domain} domain: {error_text(domain)}.",
                "launchd is part of macOS. A user's service needs a login at the screen; "
                "on a Mac reached only by ssh, use --system.",
            )
        return ServiceStatus(active=False)

    def register(self, changed: bool) -> None:
        self.change("launchctl", "enable", self.name)
        if changed and self.status().active:
            # launchd reads the file only when it loads the job, and unloading sends SIGTERM.
            with handover_lock(self.home):
                self.stop()

    def unregister(self) -> None:
        self.remove(self.file)

    def start(self) -> None:
        if self.status().active:
            self.change("launchctl", "kickstart", self.name)
            return
        for _ in range(_BOOTSTRAP_TRIES):
            result = self.attempt("launchctl", "bootstrap", self._domain, str(self.file))
            if not result.returncode or self.status().active:
                return
            if result.returncode not in _BUSY:
                break
            time.sleep(_POLL_SECONDS)
        raise command_failed(result)

    def stop(self) -> None:
        result = self.attempt("launchctl", "bootout", self.name)
        # It may return, with or without "operation now in progress", while the daemon is still stopping.
        deadline = time.monotonic() + _EXIT_SECONDS + 30
        while self.status().active:
            if result.returncode not in (0, 36):
                raise command_failed(result)
            if time.monotonic() > deadline:
                raise Failed(f"launchd has not unloaded {self.name}.", self.log_hint())
            time.sleep(_POLL_SECONDS)

    def advice(self) -> str | None:
        if self.system:
            return None
        return (
            "The service runs only while you are logged in, and macOS may keep it from other machines on the "
            "local network. To run from boot, or for a fleet or a worker, install it with --system."
        )

    def log_hint(self) -> str:
        return f"See {self.home.logs / _OUTPUT}."
