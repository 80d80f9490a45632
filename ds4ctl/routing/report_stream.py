"""Hearing from another ds4 node: one long-lived `ds4ctl warmth --follow`, or a single question."""

import asyncio
import os
import signal
import time
from asyncio.subprocess import PIPE
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ds4ctl.fleet.peers import Peer
from ds4ctl.routing.node_report import HEARTBEAT_SECONDS, NodeReport, apply_delta
from ds4ctl.text import one_line
from ds4ctl.units import KIB, MIB

STALE_SECONDS = 3 * HEARTBEAT_SECONDS
_FIRST_WORD_SECONDS = 15
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30
_LONGEST_LINE = 16 * MIB


async def ask(peer: Peer) -> NodeReport:
    heard = list[NodeReport]()
    ending = await _listen(peer.argv(["warmth"]), heard.append, STALE_SECONDS)
    return heard[-1] if heard else NodeReport(unknown=f"unreachable: {ending}")


async def follow(peer: Peer, tell: Callable[[NodeReport], None], patience: float = STALE_SECONDS) -> None:
    """Until cancelled. A node that falls silent keeps its last checkpoints, and is marked unknown."""
    last, pause = NodeReport(), _FIRST_PAUSE_SECONDS

    def heard(warmth: NodeReport) -> None:
        nonlocal last
        last = warmth
        tell(warmth)

    while True:
        began = time.monotonic()
        ending = await _listen(peer.argv(["warmth", "--follow"]), heard, patience)
        tell(replace(last, unknown=f"unreachable: {ending}", unfit=None, open=0))
        if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
            pause = _FIRST_PAUSE_SECONDS
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


async def _listen(argv: list[str], tell: Callable[[NodeReport], None], patience: float) -> str:
    """Returns why it ended."""
    try:
        # Its input stays open, since the far end takes the end of that for a hang-up.
        process = await asyncio.create_subprocess_exec(
            *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, limit=_LONGEST_LINE, start_new_session=True
        )
    except (OSError, ValueError) as error:
        return f"cannot run {argv[0]}: {getattr(error, 'strerror', error)}"
    assert process.stdin and process.stdout and process.stderr
    complaints = asyncio.create_task(_last_words(process.stderr))
    warmth, loop = None, asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_FIRST_WORD_SECONDS) as deadline:
            while line := await process.stdout.readline():
                if told := apply_delta(warmth, line):
                    deadline.reschedule(loop.time() + patience)
                    tell(warmth := told)
            code = await process.wait()
            return await complaints or f"it ended with exit code {code}"
    except TimeoutError:
        return f"no word for {patience if warmth else _FIRST_WORD_SECONDS:g} s"
    except ValueError:
        return "its report is too long"
    finally:
        complaints.cancel()
        process.stdin.close()
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 1)


async def _last_words(stream: asyncio.StreamReader) -> str:
    tail = b""
    while piece := await stream.read(4 * KIB):
        tail = (tail + piece)[-4 * KIB :]
    lines = tail.decode(errors="replace").strip().splitlines() or [""]
    said = next((line for line in lines if line.startswith("Error: ")), lines[-1])
    return one_line(said.removeprefix("Error: ").strip()[:300])
