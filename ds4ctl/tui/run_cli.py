"""The dashboard changes things only by running ds4ctl's own commands, so the two cannot differ."""

import asyncio
import shlex
import signal
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ds4ctl.control.spawn import own_command
from ds4ctl.errors import read_error
from ds4ctl.home import Home

_KEPT_LINES = 500
_LONGEST_LINE = 2**20
_ENDING_SECONDS = 5
_running: set[asyncio.subprocess.Process] = set()


@dataclass(frozen=True)
class Outcome:
    code: int
    summary: str
    """The error with its hint if there is one, or else the last line."""


def as_typed(arguments: Sequence[str]) -> str:
    return shlex.join(["ds4ctl", *arguments])


def _interrupt(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.send_signal(signal.SIGINT)


def interrupt_commands() -> None:
    """Each command runs in its own session, so it gets no signal when the terminal closes."""
    for process in _running:
        _interrupt(process)


async def wait_for_commands() -> None:
    """Gives interrupted commands time to end, because one that outlives the event loop prints a traceback."""
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(process.wait() for process in _running)), _ENDING_SECONDS)


async def run_command(home: Home, arguments: Sequence[str], on_line: Callable[[str], None]) -> Outcome:
    """Cancelling this sends Ctrl-C to the command."""
    process = await asyncio.create_subprocess_exec(
        *own_command(home),
        *arguments,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
        limit=_LONGEST_LINE,
    )
    assert process.stdout
    _running.add(process)
    lines: deque[str] = deque(maxlen=_KEPT_LINES)
    try:
        async for line in process.stdout:
            lines.append(line.decode(errors="replace").rstrip("\n"))
            on_line(lines[-1])
        return Outcome(await process.wait(), "\n".join(read_error(list(lines)) or list(lines)[-1:]))
    except asyncio.CancelledError:
        _interrupt(process)
        await process.communicate()
        raise
    finally:
        _running.discard(process)
