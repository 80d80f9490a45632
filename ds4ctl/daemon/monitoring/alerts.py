"""Runs `alerts.command`: one at a time, for a limited time, and seldom for any one subject."""

import asyncio
import json
import logging
import math
import os
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ds4ctl.daemon.tasks import ChangeSignal, TaskKeeper, start_task
from ds4ctl.text import one_line, plain

_RUN_SECONDS = 30
_CLOSING_SECONDS = 2
_KEPT_STDERR = 300
_LONGEST_MESSAGE = 4000

log = logging.getLogger(__name__)


class Alert(msgspec.Struct):
    """The line that `alerts.command` reads."""

    time: float
    host: str
    alert: str
    message: str
    count: int


def make_alert(subject: str, message: str, count: int = 1) -> Alert:
    return Alert(
        round(time.time(), 3), socket.gethostname(), subject, plain(message)[:_LONGEST_MESSAGE], count
    )


class AlertSender:
    def __init__(
        self,
        command: Callable[[], Sequence[str]],
        folder: Path,
        tasks: TaskKeeper,
        limit: float = _RUN_SECONDS,
        quiet: float = 300,
    ) -> None:
        """A run is killed after `limit` seconds. A subject is sent at most once in `quiet` seconds."""
        self._command, self._folder, self._limit, self._quiet = command, folder, limit, quiet
        self._tasks = tasks
        self._waiting: dict[str, Alert] = {}
        self._sent_at: dict[str, float] = {}
        self._arrivals = ChangeSignal()
        self._closing = False
        self._task: asyncio.Task[None] | None = None

    def send(self, subject: str, message: str) -> None:
        """An alert that must wait its turn is merged with later ones, so that the latest message is sent."""
        if not self._command():
            return
        count = earlier.count + 1 if (earlier := self._waiting.get(subject)) else 1
        self._waiting[subject] = make_alert(subject, message, count)
        if self._task is None or self._task.done():
            self._task = start_task(self._tasks.retry("sending of alerts", self._deliver))
        self._arrivals.announce()

    def withdraw(self, subject: str) -> None:
        """Drops an alert that still waits its turn, because it has stopped being true."""
        self._waiting.pop(subject, None)

    async def close(self) -> None:
        """The alerts that still wait get a moment to go out."""
        self._closing = True
        self._arrivals.announce()
        if self._task:
            await asyncio.wait([self._task], timeout=_CLOSING_SECONDS)
            if self._task.cancel():
                log.warning("alerts.command was cut short, since the daemon is ending")
                await asyncio.wait([self._task])

    def _due(self, subject: str) -> float:
        return self._sent_at.get(subject, -math.inf) + self._quiet

    async def _deliver(self) -> None:
        while self._waiting:
            subject = min(self._waiting, key=self._due)
            if not self._closing and (wait := self._due(subject) - time.monotonic()) > 0:
                await self._arrivals.wait(wait)
                continue
            alert = self._waiting.pop(subject)
            if command := self._command():
                self._sent_at[subject] = time.monotonic()
                if failure := await run_alert_command(command, self._folder, alert, self._limit):
                    log.warning("alerts.command failed for the alert %s: %s", subject, one_line(failure))


async def run_alert_command(
    command: Sequence[str], folder: Path, alert: Alert, limit: float = _RUN_SECONDS
) -> str | None:
    """Returns what went wrong."""
    # With a pipe of its own, asyncio would also wait for any child that the command leaves in the background.
    loop, (reading, writing), stderr = asyncio.get_running_loop(), os.pipe(), deque[int](maxlen=_KEPT_STDERR)
    loop.add_reader(reading, lambda: stderr.extend(os.read(reading, 2**16)))
    process = None
    try:
        process = await asyncio.create_subprocess_exec(
            os.path.expanduser(command[0]),
            *command[1:],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=writing,
            cwd=folder,
            start_new_session=True,
        )
        line = json.dumps(msgspec.to_builtins(alert)).encode() + b"\n"
        await asyncio.wait_for(process.communicate(line), limit)
    except TimeoutError:
        return f"it was killed after {limit:g} s"
    except (OSError, ValueError) as error:
        return str(error)
    finally:
        loop.remove_reader(reading)
        os.close(reading)
        os.close(writing)
        if process and process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
                await asyncio.wait_for(process.wait(), 1)
    said = bytes(stderr).decode(errors="replace").strip()
    return f"exit code {process.returncode}{f': {said}' if said else ''}" if process.returncode else None
