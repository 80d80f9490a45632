"""Long work (cloning, fetching, compiling) that reports progress and can be cancelled."""

import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.errors import Failed
from ds4ctl.files import take_lock
from ds4ctl.text import one_line
from ds4ctl.units import format_duration

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2
_KEPT_BYTES = 2**16
# Standard input is a pipe that only we hold open, so the watcher sees it close however we die.
# TERM comes before KILL because git removes its lock files on TERM.
_LIFELINE = f"""
exec 3<&0 </dev/null
(trap '' TERM; read _ <&3; kill -s TERM 0; sleep {_GRACE_SECONDS}; kill -s KILL 0) >/dev/null 2>&1 &
trap 'kill -s KILL 0' TERM
"$@" 3<&-
code=$?
{{ kill -s KILL $!; wait $!; }} 2>/dev/null
exit $code
"""
# These would aim git at the caller's repository, or pass the caller's make options to ours.
_MAKE_VARIABLES = {"MAKEFLAGS", "GNUMAKEFLAGS", "MFLAGS", "MAKELEVEL", "MAKEOVERRIDES", "MAKEFILES"}
_GIT_ACCESS_VARIABLES = (
    *("GIT_SSH", "GIT_SSL", "GIT_HTTP", "GIT_PROXY", "GIT_ALLOW_PROTOCOL", "GIT_EXEC_PATH"),
    *("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"),
    *("GIT_CONFIG_COUNT", "GIT_CONFIG_KEY_", "GIT_CONFIG_VALUE_"),
)


class Cancelled(Failed):
    def __init__(self, message: str = "Cancelled.", hint: str = "") -> None:
        super().__init__(message, hint)


class TimedOut(Failed):
    pass


@dataclass(frozen=True)
class Finished:
    code: int
    output: bytes
    """Standard output, unless it went to `on_output`."""
    errors: str
    """The end of standard error."""


class Job:
    def __init__(self, report: Callable[[str], None] = lambda line: None) -> None:
        self._report = report
        self._cancelled = threading.Event()

    def report(self, line: str) -> None:
        self._report(one_line(line))

    def cancel(self) -> None:
        """Safe from any thread. The work in hand ends with `Cancelled`."""
        self._cancelled.set()

    def check(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled

    def lock(self, descriptor: int, waiting: str) -> None:
        """Take an exclusive lock, reporting `waiting` once if someone else has it."""
        self.check()
        if take_lock(descriptor):
            return
        self.report(waiting)
        while not take_lock(descriptor):
            self._cancelled.wait(_POLL_SECONDS)
            self.check()

    def run(
        self,
        command: Sequence[str | Path],
        *,
        cwd: Path,
        env: Mapping[str, str],
        timeout: float,
        own: Mapping[str, str] | None = None,
        silence: float | None = None,
        on_output: Callable[[bytes], None] | None = None,
    ) -> Finished:
        """Run a command with no terminal and no input. Nothing that it starts outlives the call, or us.

        `env` is inherited, less the caller's git and make state; `own` is set as given. `silence` limits
        the time without output. `on_output` gets both streams as they come, and an empty chunk now and
        then while the command is quiet.
        """
        self.check()
        name = Path(command[0]).name
        try:
            process = subprocess.Popen(
                ["/bin/sh", "-c", _LIFELINE, "ds4ctl", *command],
                cwd=cwd,
                env={**_without_callers_state(env), **(own or {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if on_output else subprocess.PIPE,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise Failed(f"Cannot run {name}: {error}.") from error
        with process:
            try:
                return self._follow(process, name, timeout, silence, on_output)
            finally:
                _end_group(process)

    def _follow(
        self,
        process: subprocess.Popen[bytes],
        name: str,
        timeout: float,
        silence: float | None,
        on_output: Callable[[bytes], None] | None,
    ) -> Finished:
        output, errors = bytearray(), bytearray()
        started = heard = time.monotonic()
        with selectors.DefaultSelector() as selector:
            for stream in filter(None, (process.stdout, process.stderr)):
                selector.register(stream, selectors.EVENT_READ)
            while selector.get_map():
                if exited := process.poll() is not None:
                    _end_group(process)
                ready = selector.select(0 if exited else _POLL_SECONDS)
                # A process that left the group may hold the pipes open for ever.
                if exited and not ready:
                    break
                for key, _ in ready:
                    heard = time.monotonic()
                    if not (chunk := os.read(key.fd, _KEPT_BYTES)):
                        selector.unregister(key.fileobj)
                    elif on_output:
                        on_output(chunk)
                    elif key.fileobj is process.stdout:
                        output += chunk
                    else:
                        errors = (errors + chunk)[-_KEPT_BYTES:]
                if on_output and not ready:
                    on_output(b"")
                self.check()
                if time.monotonic() - started > timeout:
                    raise TimedOut(f"{name} did not finish within {format_duration(timeout)}.")
                if silence and time.monotonic() - heard > silence:
                    raise TimedOut(f"{name} made no progress for {format_duration(silence)}.")
        # The wrapping shell holds the pipes until it exits, so this cannot block for long.
        return Finished(process.wait(), bytes(output), errors.decode(errors="replace"))


def _without_callers_state(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in env.items()
        if name not in _MAKE_VARIABLES
        and (not name.startswith("GIT_") or name.startswith(_GIT_ACCESS_VARIABLES))
    }


def _end_group(process: subprocess.Popen[bytes]) -> None:
    try:
        if process.poll() is None:
            with suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(_GRACE_SECONDS)
    finally:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
