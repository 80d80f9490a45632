"""The systemd unit, and systemctl."""

import os
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from ds4ctl.home import Home, xdg_folder
from ds4ctl.service.definition import Definition
from ds4ctl.service.manager import NoManager, Service, ServiceStatus, error_text, run_command

_SYSTEM_UNITS = Path("/etc/systemd/system")
_PROPERTIES = "ActiveState,Job,MainPID,Result,ExecMainCode,ExecMainStatus,ExecMainExitTimestampMonotonic"
_EXITED = "1"
_CANNOT_EXECUTE = "203"
_POLL_SECONDS = 0.25

_UNIT = """\
# Written by `ds4ctl service install`, which replaces it. Put changes in a drop-in: `systemctl edit`.
[Unit]
Description=ds4ctl, supervising ds4-server
{after}StartLimitIntervalSec=0

[Service]
Type=notify
NotifyAccess=all
{user}WorkingDirectory=/
{environment}
ExecStart={start}
ExecReload=/bin/sh -c 'kill -HUP "$$MAINPID"'
WatchdogSec=60
# The server outlives a daemon that dies, and only the daemon signals it: a second SIGTERM loses its save.
KillMode=process
OOMPolicy=continue
# The daemon extends this for as long as the server is still saving.
TimeoutStopSec=120
# systemd runs nothing for a stop that comes during RestartSec. So this command makes the pause between
# daemons instead, and stops the server if the unit is stopped meanwhile. Leave RestartSec at 0.
ExecStopPost=/bin/sh -c '"$$@" || sleep 5' - {after_exit}
Restart=always
RestartSec=0
LimitNOFILE=65536
{memlock}
[Install]
WantedBy={target}
"""


def render_unit(definition: Definition) -> str:
    system = definition.user is not None
    after_exit = [*definition.program, "service", "after-exit"]
    if system:
        after_exit.append("--system")
    start = _words([*definition.program, "daemon"])
    if re.search(r"""[$"'\\]""", definition.program[0]):
        # systemd takes these in an argument, but not in the name of the program.
        start = f"""/bin/sh -c 'exec "$$@"' - {start}"""
    variables = (_quoted(f"{name}={value}") for name, value in definition.environment.items())
    return _UNIT.format(
        after="Wants=network-online.target\nAfter=network-online.target remote-fs.target\n" if system else "",
        user=f"User={definition.user}\n" if system else "",
        environment="\n".join(f"Environment={variable}" for variable in variables),
        start=start,
        after_exit=f"{_words(after_exit)} %n",
        # A user's manager cannot raise the limit on locked memory.
        memlock="LimitMEMLOCK=infinity\n" if system else "",
        target=_target(system),
    )


def _target(system: bool) -> str:
    return "multi-user.target" if system else "default.target"


def _words(command: Iterable[str]) -> str:
    return " ".join(_quoted(word).replace("$", "$$") for word in command)


def _quoted(text: str) -> str:
    if re.fullmatch(r"[\w/.:=-]+", text, re.ASCII):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _systemctl(system: bool) -> tuple[str, ...]:
    return ("systemctl",) if system else ("systemctl", "--user")


class SystemdService(Service):
    kind = "systemd"
    render = staticmethod(render_unit)

    def __init__(self, home: Home, system: bool) -> None:
        super().__init__(home, system)
        self.name = f"{self.base_name}.service"
        self.file = (
            _SYSTEM_UNITS if system else xdg_folder("XDG_CONFIG_HOME", ".config") / "systemd/user"
        ) / self.name
        self._systemctl = _systemctl(system)

    def status(self) -> ServiceStatus:
        shown = run_command(*self._systemctl, "show", f"--property={_PROPERTIES}", self.name)
        fields = dict(re.findall(r"^(\w+)=(.*)$", shown.stdout, re.MULTILINE))
        if shown.returncode or "ActiveState" not in fields:
            whose = "systemd" if self.system else "your systemd user manager"
            login = "" if self.system else "Log in directly, not through su or sudo, or use --system. "
            raise NoManager(
                f"Cannot reach {whose}: {error_text(shown)}.",
                f"{login}Without systemd, have your own supervisor run `ds4ctl daemon`.",
            )
        return ServiceStatus(
            active=fields["ActiveState"] not in ("inactive", "failed") or bool(fields.get("Job")),
            pid=int(fields.get("MainPID") or 0) or None,
            failure=_failure(fields),
            run=fields.get("ExecMainExitTimestampMonotonic", ""),
        )

    def register(self, changed: bool) -> None:
        # The unit is named by path, in case the manager has another XDG_CONFIG_HOME. `enable` also reloads.
        self.change(*self._systemctl, "enable", str(self.file))

    def unregister(self) -> None:
        disabled = self.attempt(*self._systemctl, "disable", self.name).returncode == 0
        if not disabled:
            self.remove(self.file.parent / f"{_target(self.system)}.wants" / self.name)
        self.remove(self.file)
        self.attempt(*self._systemctl, "reset-failed", self.name)
        self.attempt(*self._systemctl, "daemon-reload")

    def start(self) -> None:
        self.change(*self._systemctl, "start", "--no-block", self.name)

    def stop(self) -> None:
        self.change(*self._systemctl, "stop", self.name)

    def advice(self) -> str | None:
        if self.system:
            return None
        return "\n".join(filter(None, (_lingering_advice(), _stop_timeout_advice()))) or None

    def log_hint(self) -> str:
        return f"See `journalctl {'--unit' if self.system else '--user-unit'} {self.name}`."


def _lingering_advice() -> str | None:
    lingers = run_command("loginctl", "show-user", str(os.getuid()), "--property=Linger").stdout
    if lingers.strip() == "Linger=yes":
        return None
    return (
        "Without lingering, the service stops at your last logout and does not start at boot. "
        "Turn it on with `loginctl enable-linger`."
    )


def _stop_timeout_advice() -> str | None:
    """Ubuntu gives all of a user's services 5 s to stop, whatever their own units ask for."""
    manager = f"user@{os.getuid()}.service"
    shown = run_command("systemctl", "show", "--property=TimeoutStopUSec", "--value", manager).stdout.strip()
    # systemd writes a minute or more with `min` or a larger unit.
    if not re.fullmatch(r"[\d.]+m?s( \d+ms)?", shown):
        return None
    return (
        f"At a reboot, systemd kills your services after {shown}, which may cut the save of the live "
        f"conversation. Use --system, or set TimeoutStopSec=180 with `sudo systemctl edit {manager}`."
    )


def _failure(fields: Mapping[str, str]) -> str | None:
    status = fields.get("ExecMainStatus", "0")
    if status == "0":
        return None
    if fields.get("ExecMainCode") != _EXITED:
        return f"was killed by signal {status} ({fields.get('Result')})"
    if status == _CANNOT_EXECUTE:
        return "could not be run, as happens when ds4ctl has moved: run `ds4ctl service install` again"
    return f"exited with code {status}"


def pause_after(environ: Mapping[str, str]) -> float:
    """Seconds before the next daemon. A daemon that refused to start will probably refuse again."""
    if environ.get("EXIT_CODE") in ("killed", "dumped"):
        return 1
    return 0 if environ.get("EXIT_STATUS") == "0" else 5


def is_stopped_within(seconds: float, unit: str, system: bool) -> bool:
    """Whether the unit is being stopped for good, as opposed to getting a new daemon."""
    deadline = time.monotonic() + seconds
    while True:
        listed = run_command(*_systemctl(system), "list-jobs", "--no-legend", "--full", unit).stdout
        # Each line is: id, unit, type, state. A start that is `running` is the one that has just failed.
        jobs = [line.split()[2:4] for line in listed.splitlines()]
        if any(job[:1] == ["stop"] for job in jobs):
            return True
        if ["start", "waiting"] in jobs or time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
