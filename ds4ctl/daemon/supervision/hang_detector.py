"""Restarts a server that is alive but useless. It only watches, since a probe costs a conversation."""

import asyncio
import os
import tempfile
import time
from pathlib import Path

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.ds4.log.reader import last_lines
from ds4ctl.server.stall import LoadStall, Sample, Stall, stall_limit
from ds4ctl.units import MIB, format_duration

_LONGEST_PAUSE_SECONDS = 5
_SHOWN_LINES = 20


async def detect_hangs(node: Node) -> None:
    await asyncio.gather(_watch_loading(node), _watch_engine(node), _watch_silence(node))


def _report_hang(node: Node, reason: str) -> None:
    log = tuple(last_lines(node.supervisor.log, _SHOWN_LINES))
    node.supervisor.dispatch(m.Hung(Failure(Cause.HUNG, reason, "`ds4ctl logs` shows its last words.", log)))


async def _pause(limit: float) -> float:
    """Sleep until the next look, and return the time spent awake."""
    pause, began = min(limit / 10, _LONGEST_PAUSE_SECONDS), time.monotonic()
    await asyncio.sleep(pause)
    # A pause that ran far over was the machine asleep, or this process stopped.
    return min(time.monotonic() - began, 2 * pause)


async def _watch_loading(node: Node) -> None:
    stall, supervisor, limit = LoadStall(), node.supervisor, node.timings.load_patience
    while True:
        await node.changes.until(lambda: node.phase.state == State.STARTING and node.phase.has_process)
        elapsed = await _pause(limit)
        process, launch = supervisor.process, supervisor.launch
        # One part of a distributed server may wait any time for the others.
        if not (process and launch) or "--role" in launch.args or node.phase.state != State.STARTING:
            continue
        stall = stall.after(process.effort(supervisor.log), elapsed, limit)
        if stall.seconds >= limit and process.listens(launch.flags.port) is False:
            silence = format_duration(stall.seconds)
            _report_hang(node, f"stalled while loading: no log line, CPU time or reading for {silence}")


async def _watch_engine(node: Node) -> None:
    while True:
        await node.changes.wait()
        recorded = node.recorded
        if recorded.verdict and node.phase.state == State.SERVING and recorded.log == node.supervisor.log:
            _report_hang(node, recorded.verdict)


async def _watch_silence(node: Node) -> None:
    stall, supervisor = Stall(), node.supervisor
    while True:
        configured = node.config.server.stall_seconds
        limit = stall_limit(configured, node.recorded.longest_gap)
        elapsed = await _pause(limit)
        run = node.record.run
        if not run or node.phase.state != State.SERVING:
            stall = Stall()
            await node.changes.until(lambda: node.phase.state == State.SERVING)
            continue
        supervisor.oom.look(time.monotonic())
        if node.record.problem:
            node.record.save()  # Until that works, a new daemon would not find this server.
        in_doubt = stall.seconds > 0 or "log-silenced" in node.warnings
        size, trouble = _look_at_log(supervisor.log, run.log_inode, try_writing=in_doubt)
        node.warn("log-silenced", trouble and f"{trouble}, so hangs and cache events go unseen.")
        is_open = bool(node.recorded.view["requests"]) or node.awaits_reply
        clients = (supervisor.clients() if is_open else None) or frozenset()
        stall = stall.after(Sample(is_open, clients, size), elapsed, limit)
        if stall.seconds >= limit:
            _report_hang(
                node, f"stalled: a client has waited {format_duration(stall.seconds)} with no progress"
            )


def _look_at_log(log: Path, inode: int | None, try_writing: bool) -> tuple[int | None, str | None]:
    """Its size, or else why it cannot be trusted to grow."""
    try:
        status, disk = os.stat(log), os.statvfs(log)
        if status.st_ino != (inode or status.st_ino):
            return None, f"The server's log {log} was replaced"
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < MIB:
            return None, f"The disk that holds {log} is full"
        if not (os.access(log, os.W_OK) and status.st_mode & 0o200):
            return None, f"The server's log {log} is read-only"
        if try_writing:
            # A quota shows in no other way.
            with tempfile.TemporaryFile(dir=log.parent, buffering=0) as probe:
                probe.write(b"?" * 4096)
    except FileNotFoundError:
        return None, f"The server's log {log} is gone until the next restart"
    except OSError as error:
        return None, f"The server's log {log} cannot be written ({error.strerror})"
    return status.st_size, None
