"""Getting another ds4 node's reports: once, or from a long-lived `ds4ctl warmth --follow`."""

import asyncio
import os
import signal
import time
from asyncio.subprocess import PIPE
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ds4ctl.errors import read_error
from ds4ctl.fleet.peers import Peer
from ds4ctl.host.macos import local_network_hint
from ds4ctl.routing.node_report import HEARTBEAT_SECONDS, NodeReport, apply_delta
from ds4ctl.text import one_line
from ds4ctl.units import KIB, MIB

STALE_SECONDS = 3 * HEARTBEAT_SECONDS
_FIRST_REPORT_SECONDS = 15
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30
_LONGEST_LINE = 16 * MIB


async def ask(peer: Peer) -> NodeReport:
    reports = list[NodeReport]()
    ending = await _read_reports(peer.argv(["warmth"]), reports.append, STALE_SECONDS)
    return reports[-1] if reports else NodeReport(unknown=f"unreachable: {ending}")


async def follow(peer: Peer, on_report: Callable[[NodeReport], None], timeout: float = STALE_SECONDS) -> None:
    """Runs until cancelled. A node that falls silent keeps its last checkpoints, and is marked unknown."""
    last, pause = NodeReport(), _FIRST_PAUSE_SECONDS

    def keep(report: NodeReport) -> None:
        nonlocal last
        last = report
        on_report(report)

    while True:
        began = time.monotonic()
        ending = await _read_reports(peer.argv(["warmth", "--follow"]), keep, timeout)
        on_report(replace(last, unknown=f"unreachable: {ending}", unfit=None, open=0))
        if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
            pause = _FIRST_PAUSE_SECONDS
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


async def _read_reports(argv: list[str], on_report: Callable[[NodeReport], None], timeout: float) -> str:
    """Returns why the reports ended."""
    try:
        # The input stays open, since the remote command takes the end of its input for a hang-up.
        process = await asyncio.create_subprocess_exec(
            *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, limit=_LONGEST_LINE, start_new_session=True
        )
    except (OSError, ValueError) as error:
        return f"cannot run {argv[0]}: {getattr(error, 'strerror', error)}"
    assert process.stdin and process.stdout and process.stderr
    error_text = asyncio.create_task(_read_error(process.stderr))
    report, loop = None, asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_FIRST_REPORT_SECONDS) as deadline:
            while line := await process.stdout.readline():
                if updated := apply_delta(report, line):
                    deadline.reschedule(loop.time() + timeout)
                    on_report(report := updated)
            code = await process.wait()
            ending = await error_text or f"it ended with exit code {code}"
            return ending + local_network_hint(ending)
    except TimeoutError:
        return f"no word for {timeout if report else _FIRST_REPORT_SECONDS:g} s"
    except ValueError:
        return "its report is too long"
    finally:
        error_text.cancel()
        process.stdin.close()
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 1)


async def _read_error(stream: asyncio.StreamReader) -> str:
    tail = b""
    while piece := await stream.read(4 * KIB):
        tail = (tail + piece)[-4 * KIB :]
    lines = tail.decode(errors="replace").strip().splitlines() or [""]
    error = read_error(lines)
    return one_line((error[0] if error else lines[-1]).strip()[:300])
