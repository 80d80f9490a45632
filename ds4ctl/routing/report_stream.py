"""Getting another ds4 node's reports: once, or from a long-lived `ds4ctl warmth --follow`."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from ds4ctl.fleet.peers import Peer
from ds4ctl.fleet.remote import NodeFailed, run_on
from ds4ctl.host.macos import local_network_hint
from ds4ctl.routing.node_report import HEARTBEAT_SECONDS, NodeReport, read_report
from ds4ctl.text import one_line

STALE_SECONDS = 3 * HEARTBEAT_SECONDS
_FIRST_REPORT_SECONDS = 15
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30


async def ask(peer: Peer) -> NodeReport:
    reports = list[NodeReport]()
    ending = await _read_reports(peer, ["warmth"], reports.append, STALE_SECONDS)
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
        ending = await _read_reports(peer, ["warmth", "--follow"], keep, timeout)
        on_report(replace(last, unknown=f"unreachable: {ending}", unfit=None, open=0))
        if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
            pause = _FIRST_PAUSE_SECONDS
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


async def _read_reports(
    peer: Peer, args: list[str], on_report: Callable[[NodeReport], None], timeout: float
) -> str:
    """Returns why the reports ended."""
    patience: float = _FIRST_REPORT_SECONDS

    def read(line: bytes) -> None:
        nonlocal patience
        if not deadline.expired() and (report := read_report(line)):
            patience = timeout
            deadline.reschedule(asyncio.get_running_loop().time() + timeout)
            on_report(report)

    try:
        async with asyncio.timeout(patience) as deadline:
            await run_on(peer, args, read)
    except TimeoutError:
        return f"no word for {patience:g} s"
    except NodeFailed as error:
        return one_line(error.message[:300]) + local_network_hint(error.message)
    return "its reports have ended"
