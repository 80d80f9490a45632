"""A home's service: finding it, installing it, and getting a daemon from it."""

import os
import sys
import time
from contextlib import suppress

from ds4ctl.config.load import load_config
from ds4ctl.control.client import call
from ds4ctl.control.messages import Detach
from ds4ctl.control.spawn import await_exit, find_daemon, start_error_file
from ds4ctl.errors import BadInput, Failed, Refused
from ds4ctl.home import Home
from ds4ctl.service.definition import define, sudo_user
from ds4ctl.service.launchd import LaunchdService
from ds4ctl.service.manager import Service
from ds4ctl.service.systemd import SystemdService

KINDS: dict[str, type[Service]] = {"systemd": SystemdService, "launchd": LaunchdService}
_START_TIMEOUT_SECONDS = 120
_POLL_SECONDS = 0.1


def choose_service(home: Home, kind: str | None, system: bool) -> Service:
    return KINDS[kind or ("launchd" if sys.platform == "darwin" else "systemd")](home, system)


def find_service(home: Home) -> Service | None:
    candidates = (kind(home, system) for kind in KINDS.values() for system in (False, True))
    return next((service for service in candidates if os.path.lexists(service.file)), None)


def service_text(service: Service) -> str:
    return service.render(define(service.home, service.kind, service.system, os.environ))


def install_options(service: Service) -> str:
    """What `service install` needs to install the same service again."""
    return f"--kind {service.kind}{' --system' if service.system else ''}"


def install_service(service: Service) -> bool:
    """Ends with the service's daemon in charge of any running server. Returns whether the file changed."""
    home = service.home
    if user := sudo_user(os.environ):
        raise BadInput(
            f"Under sudo, the service would get root's home and environment instead of {user}'s.",
            "Run it without sudo. With --system, it calls sudo for the steps that need it.",
        )
    load_config(home.config)
    if (other := find_service(home)) and other.file != service.file:
        raise Refused(
            f"This home already has a service: {other.file}.",
            f"To renew it, repeat the command with `{install_options(other)}`. "
            "To have another kind, first run `ds4ctl service uninstall`.",
        )
    text = service_text(service)
    service.status()
    home.create()
    changed = service.write(text)
    try:
        service.register(changed)
    except Failed:
        if not other:
            service.unregister()
        raise
    pid = find_daemon(home)
    if pid and (changed or pid != service.status().pid):
        replace_daemon(service, pid)
    elif not pid:
        start_service(service)
    return changed


def replace_daemon(service: Service, pid: int) -> None:
    """A service manager restarts its own daemon without being asked, so replacing that one needs no root."""
    is_managed = service.status().pid == pid
    call(service.home, Detach())
    await_exit(service.home, pid)
    start_service(service, ask=not is_managed)


def start_service(service: Service, ask: bool = True) -> None:
    """Returns once a daemon answers, and raises with the cause as soon as one fails to start."""
    home, earlier = service.home, service.status()
    home.create()
    start_error_file(home).unlink(missing_ok=True)
    if ask:
        service.start()
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while not find_daemon(home):
        now = service.status()
        if now.failure and (not earlier.failure or now.run != earlier.run):
            raise _not_started(service, f"the daemon {now.failure}", now.active)
        if not now.active:
            raise _not_started(service, "it was stopped, or one of its conditions is not met", False)
        if time.monotonic() > deadline:
            raise _not_started(service, f"no daemon has answered in {_START_TIMEOUT_SECONDS} s", True)
        time.sleep(_POLL_SECONDS)


def _not_started(service: Service, why: str, retries: bool) -> Failed:
    log_tail = ""
    with suppress(OSError):
        lines = start_error_file(service.home).read_text(errors="replace").splitlines()
        log_tail = "".join(f"\n  | {line}" for line in lines)
    again = f" {service.kind} keeps trying until `ds4ctl down`." if retries else ""
    return Failed(f"The service {service.name} did not start: {why}.{log_tail}", service.log_hint() + again)
