"""Starting the daemon in the background, and waiting for it to come or go."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping

from ds4ctl.daemon.client import call
from ds4ctl.errors import Failed, NotRunning, from_exit_code
from ds4ctl.files import try_lock
from ds4ctl.home import Home

_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 60


def daemon_command(home: Home) -> list[str]:
    where = ["--home", str(home.state)] if home.is_one_folder else []
    return [sys.executable, "-m", "ds4ctl", *where, "daemon"]


def start_daemon(home: Home, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Returns once a daemon answers. That may be another command's, if two start one together."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            [*daemon_command(home), "--quiet"],
            cwd="/",
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,
        )
        while not (pid := _ping(home)):
            if child.poll() is not None and not _is_locked(home):
                errors.seek(0)
                message = errors.read().decode(errors="replace").strip().removeprefix("Error: ")
                raise from_exit_code(child.returncode, message or "The daemon exited as it started.", "")
            if time.monotonic() > deadline:
                raise _silent(home)
            time.sleep(_POLL_SECONDS)
    if pid != child.pid:
        # Ours lost the race. Left alone, it could take over after a prompt `down`.
        child.kill()
        child.wait()
    return child


def find_daemon(home: Home) -> int | None:
    """The daemon's pid. One that holds the lock but does not answer is coming or going, and is waited for."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (pid := _ping(home)) and home.daemon_lock.exists() and _is_locked(home):
        if time.monotonic() > deadline:
            raise _silent(home)
        time.sleep(_POLL_SECONDS)
    return pid


def _ping(home: Home) -> int | None:
    try:
        return int(call(home, "ping"))
    except NotRunning:
        return None


def _silent(home: Home) -> Failed:
    return Failed("The daemon does not answer.", f"Its log is {home.daemon_log}.")


def await_exit(home: Home, pid: int) -> None:
    """Wait until that daemon has given up its lock, and so a new one can start."""
    import psutil

    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                raise Failed(f"The daemon (pid {pid}) has not exited.", f"Its log is {home.daemon_log}.")
            time.sleep(_POLL_SECONDS)
    except psutil.NoSuchProcess:
        pass


def _is_locked(home: Home) -> bool:
    try:
        descriptor = try_lock(home.daemon_lock)
    except OSError:
        return False
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None
