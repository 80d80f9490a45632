"""Running one command on a peer, and telling apart the ways in which that fails."""

import asyncio
import json
import os
import signal
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from ds4ctl.errors import BadInput, Failed, NotRunning, Refused, is_error_line, read_error
from ds4ctl.fleet.peers import NOT_INSTALLED, SSH_FAILED, Peer

T = TypeVar("T")

_KEPT_LINES = 60
_LONGEST_REPLY = 2**24
_SECONDS_TO_LEAVE = 5


class NodeFailed(Failed):
    """`cause` is unreachable, no-answer, no-ds4ctl, no-daemon or failed."""

    def __init__(self, cause: str, message: str, hint: str = "", exit_code: int = 1) -> None:
        super().__init__(message, hint)
        self.cause, self.exit_code = cause, exit_code

    def to_json(self) -> dict[str, str]:
        return {"cause": self.cause, "message": self.message, "hint": self.hint}


def not_started(peer: Peer, program: str, error: OSError) -> NodeFailed:
    message = f"Cannot run {program}: {error.strerror}."
    if peer.settings.ssh:
        return NodeFailed("unreachable", message, "Install OpenSSH's client on this machine.")
    return NodeFailed("no-ds4ctl", message, f"Check nodes.{peer.name}.command.")


def not_reached(peer: Peer, code: int, last_line: str = "") -> NodeFailed | None:
    """What an exit code means if it is ssh's or the far shell's, and not ds4ctl's."""
    if peer.settings.ssh and code == SSH_FAILED:
        hint = f"`ssh {peer.settings.ssh} true` must work without asking anything."
        return NodeFailed("unreachable", last_line or f"Cannot reach {peer.name} by ssh.", hint)
    if code in NOT_INSTALLED:
        hint = f"Install it there, or say where it is in nodes.{peer.name}.command."
        return NodeFailed("no-ds4ctl", f"ds4ctl was not found on {peer.name}.", hint)
    return None


def explain_exit(peer: Peer, code: int, stderr_lines: Sequence[str]) -> NodeFailed:
    last = stderr_lines[-1] if stderr_lines else ""
    if failure := not_reached(peer, code, last):
        return failure
    message, hint = read_error(stderr_lines) or (last or f"ds4ctl exited with code {code}.", "")
    return NodeFailed(
        "no-daemon" if code == NotRunning.exit_code else "failed",
        message,
        hint,
        code if code in (BadInput.exit_code, Refused.exit_code) else Failed.exit_code,
    )


def read_document(output: bytes, kind: type[T]) -> T:
    """A shell's start-up files may print before the JSON, and its exit hooks after."""
    text = output.decode(errors="replace")
    try:
        document, _ = json.JSONDecoder().raw_decode(text, text.rindex('{\n  "'))
    except (ValueError, RecursionError):
        raise NodeFailed("failed", "Its answer is not ds4ctl's JSON.", "Check its version.") from None
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise NodeFailed(
            "failed", f"Its answer cannot be read: {error}.", "Upgrade ds4ctl on both."
        ) from None


async def run_json(
    peer: Peer, args: Sequence[str], kind: type[T], progress: Callable[[str], None] | None = None
) -> T:
    output = bytearray()

    def keep(line: bytes) -> None:
        output.extend(line)
        del output[:-_LONGEST_REPLY]

    await run_on(peer, args, keep, progress)
    return read_document(bytes(output), kind)


async def run_on(
    peer: Peer,
    args: Sequence[str],
    on_output: Callable[[bytes], None],
    progress: Callable[[str], None] | None = None,
) -> None:
    """Raises `NodeFailed`. If cancelled, a command with `progress` gets Ctrl-C, and any other is killed."""
    argv = peer.argv(args)
    try:
        process = await asyncio.create_subprocess_exec(
            *argv,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
            # In its own session the command gets no signal if we are killed, so it watches its pipes.
            env={**os.environ, "DS4CTL_RELAYED": "1"},
            limit=_LONGEST_REPLY,
        )
    except OSError as error:
        raise not_started(peer, argv[0], error) from error
    stderr_lines: deque[str] = deque(maxlen=_KEPT_LINES)

    async def read_stderr() -> None:
        assert process.stderr
        has_failed = False
        async for raw in process.stderr:
            if line := raw.decode(errors="replace").rstrip():
                stderr_lines.append(line)
                # The caller shows the error, so its lines are not progress.
                has_failed = has_failed or is_error_line(line)
                if progress and not has_failed:
                    progress(line)

    async def read_stdout() -> None:
        assert process.stdout
        async for line in process.stdout:
            on_output(line)

    try:
        _, _, code = await asyncio.gather(read_stderr(), read_stdout(), process.wait())
    except ValueError:
        raise NodeFailed("failed", "It printed a line that is too long to be ds4ctl's.") from None
    finally:
        if process.returncode is None:
            await _end(process, gently=progress is not None)
    if code:
        raise explain_exit(peer, code, list(stderr_lines))


async def _end(process: asyncio.subprocess.Process, gently: bool) -> None:
    if gently:
        with suppress(ProcessLookupError, TimeoutError):
            process.send_signal(signal.SIGINT)
            await asyncio.wait_for(process.wait(), _SECONDS_TO_LEAVE)
    # The whole group is killed, since ssh may have started a proxy command.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(TimeoutError):
        await asyncio.wait_for(process.communicate(), 1)
