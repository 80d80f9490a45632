"""Starting the daemon in the background, and waiting for it to come or go."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ds4ctl.control.client import daemon_pid
from ds4ctl.errors import Failed, from_exit_code, read_error
from ds4ctl.files import try_lock
from ds4ctl.home import Home

_POLL_SECONDS = 0.02
_TIMEOUT_SECONDS = 60


def own_command(home: Home) -> list[str]:
    where = ["--home", str(home.state)] if home.is_one_folder else []
    return [sys.executable, "-m", "ds4ctl", *where]


def daemon_command(home: Home) -> list[str]:
    return [*own_command(home), "daemon"]


def start_error_file(home: Home) -> Path:
    """Why the latest daemon refused to start. Under a service, its stderr does not reach `up`."""
    return home.logs / "start-error.txt"


def start_daemon(home: Home, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Returns once a daemon answers. That may be another command's, if two start one together."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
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
        while not (pid := daemon_pid(home)):
            if child.poll() is not None and not _is_locked(home.daemon_lock):
                errors.seek(0)
                output = errors.read().decode(errors="replace").strip()
                message, hint = read_error(output.splitlines()) or (output, "")
                raise from_exit_code(child.returncode, message or "The daemon exited as it started.", hint)
            if time.monotonic() > deadline:
                raise _no_answer(home)
            time.sleep(_POLL_SECONDS)
    if pid != child.pid:
        # Our daemon lost the race. If it were left alone, it could take over after a quick `down`.
        child.kill()
        child.wait()
    return child


def find_daemon(home: Home) -> int | None:
    """The daemon's pid. A daemon that holds the lock but is silent is starting or ending, so this waits."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (pid := daemon_pid(home)) and _is_locked(home.daemon_lock):
        if time.monotonic() > deadline:
            raise _no_answer(home)
        time.sleep(_POLL_SECONDS)
    return pid


def _no_answer(home: Home) -> Failed:
    return Failed("The daemon does not answer.", f"Its log is {home.daemon_log}.")


def await_exit(home: Home, pid: int) -> None:
    """Wait until that daemon has given up its lock, and so a new one can start."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while _is_running(home, pid):
        if time.monotonic() > deadline:
            raise Failed(f"The daemon (pid {pid}) has not exited.", f"Its log is {home.daemon_log}.")
        time.sleep(_POLL_SECONDS)


def _is_running(home: Home, pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except Exception:
        # When the system will not say, the lock does, since its holder writes its pid there.
        return _is_locked(home.daemon_lock) and home.daemon_lock.read_text().strip() == str(pid)


@contextmanager
def handover_lock(home: Home) -> Iterator[None]:
    """While this is held, SIGTERM ends the daemon and not the server. A lock cannot outlast its holder."""
    lock = try_lock(_handover_lock(home))
    if lock is None:
        raise Failed("Another command is replacing the daemon.", "Try again when it has finished.")
    try:
        yield
    finally:
        os.close(lock)


def is_keeping_server(home: Home) -> bool:
    return _is_locked(_handover_lock(home))


def _handover_lock(home: Home) -> Path:
    return home.state / "handover.lock"


def _is_locked(path: Path) -> bool:
    try:
        if not path.exists():
            return False
        descriptor = try_lock(path)
    except OSError:
        return False
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None
