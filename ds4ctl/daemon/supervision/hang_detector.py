"""Restarts a server that is alive but useless. It asks for no completion, which would cost a conversation."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from ds4ctl.cache.snapshot import IndexSnapshot
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.probe import request
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.supervision.supervisor import Supervisor
from ds4ctl.daemon.tasks import ChangeSignal, TaskKeeper, blocking_call
from ds4ctl.daemon.timings import Timings
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.ds4.flags import ServerFlags
from ds4ctl.host.sent_bytes import sent_bytes
from ds4ctl.server.logs import check_log
from ds4ctl.server.stall import LoadStall, Sample, Stall, has_sent_more, stall_limit
from ds4ctl.units import format_duration

DOUBT_SHARE = 0.25
"""The share of the stall limit after which a server gets no traffic. Only a restart needs certainty."""
_LONGEST_PAUSE_SECONDS = 5
_LONGEST_REPLY_SECONDS = 5
_LONGEST_READ_SECONDS = 30
# The server sends a keep-alive every 5 seconds, and it may take one pause to notice that.
_LONGEST_KEEP_ALIVE_GAP = 12
_SHOWN_LINES = 20


class HangDetector:
    def __init__(
        self,
        supervisor: Supervisor,
        timings: Timings,
        changes: ChangeSignal,
        index: Callable[[], IndexSnapshot],
        stall_seconds: Callable[[], float | None],
        warn: Callable[[str, str | None], None],
    ) -> None:
        self._supervisor, self._timings, self._changes = supervisor, timings, changes
        self._index, self._stall_seconds, self._warn = index, stall_seconds, warn
        self._load_stall, self._stall = LoadStall(), Stall()
        self._frozen_seconds = 0.0
        self.prefill_chunk = 0
        """That of the running model's family, or 0 if it is not known."""
        self._sent: dict[int, int] = {}
        self._sent_at = -math.inf
        self._asked_at = time.monotonic()
        self.log_problem: str | None = None
        """Why the server's log cannot be trusted to grow, so that its silence says nothing."""

    def start(self, tasks: TaskKeeper) -> None:
        tasks.repeat("check for a stalled load", self._check_loading, essential=True)
        tasks.repeat("check for a dead engine", self._check_engine, essential=True)
        tasks.repeat("check for a stalled request", self._check_requests, essential=True)
        tasks.repeat("check for a frozen server", self._check_frozen, essential=True)

    @property
    def limit(self) -> float:
        """How long the server may make no progress before it is restarted."""
        return stall_limit(self._stall_seconds(), self._index().longest_gap, self.prefill_chunk)

    @property
    def is_in_doubt(self) -> bool:
        """Whether a client waits in silence, and has not lately been sent even a prefill's keep-alive."""
        is_sending = time.monotonic() - self._sent_at < max(self.limit * DOUBT_SHARE, _LONGEST_KEEP_ALIVE_GAP)
        return self._stall.seconds > 0 and not self._stall.unattended and not is_sending

    def note_prefill_chunk(self, tokens: int) -> None:
        self.prefill_chunk = tokens

    def note_sent(self) -> None:
        """The server has sent a waiting client something, so it is working however silent its log is."""
        self._sent_at = time.monotonic()

    async def _read_sent_bytes(self) -> None:
        """The kernel is asked only without a proxy and while the log is silent. It is costly on macOS."""
        before, self._sent = self._sent, {}
        index, launch = self._index(), self._supervisor.launch
        is_open = bool(index.requests) or self._supervisor.has_own_request
        is_silent = is_open and time.monotonic() - index.request_seen_at > self.limit / 20
        if launch and not launch.is_proxied and is_silent:
            with suppress(TimeoutError):
                self._sent = await blocking_call(_LONGEST_READ_SECONDS, sent_bytes, launch.flags.port)
        if has_sent_more(before, self._sent):
            self.note_sent()

    def _is_serving(self) -> bool:
        return self._supervisor.current.state == State.SERVING

    def _is_loading(self) -> bool:
        return self._supervisor.current.state == State.STARTING and self._supervisor.current.has_process

    async def _report_hang(self, reason: str) -> None:
        process = self._supervisor.process
        log = tuple(await self._supervisor.last_lines(_SHOWN_LINES))
        hint = "`ds4ctl logs` shows its last words."
        if self._supervisor.process is process:
            self._supervisor.dispatch(m.Hung(Failure(Cause.HUNG, reason, hint, log)))

    async def _check_loading(self) -> None:
        supervisor, limit = self._supervisor, self._timings.load_timeout
        await self._changes.until(self._is_loading)
        elapsed = await _pause(limit)
        process, launch = supervisor.process, supervisor.launch
        # One part of a distributed server may wait any time for the others.
        if not (process and launch and self._is_loading()) or "--role" in launch.args:
            return
        activity = None
        with suppress(TimeoutError):
            activity = await blocking_call(_LONGEST_READ_SECONDS, process.activity, supervisor.log)
        self._load_stall = self._load_stall.after(activity, elapsed, limit)
        if self._load_stall.seconds >= limit and process.listens(launch.flags.port) is False:
            silence = format_duration(self._load_stall.seconds)
            await self._report_hang(f"stalled while loading: no log line, CPU time or reading for {silence}")

    async def _check_engine(self) -> None:
        index = self._index()
        if index.verdict and self._is_serving() and index.log == self._supervisor.log:
            await self._report_hang(index.verdict)
        await self._changes.wait()

    async def _check_requests(self) -> None:
        supervisor, limit = self._supervisor, self.limit
        elapsed = await _pause(limit)
        await self._read_sent_bytes()
        if not (supervisor.run and self._is_serving()):
            self._stall = Stall()
            return await self._changes.until(self._is_serving)
        supervisor.oom.look(time.monotonic())
        in_doubt = self._stall.seconds > 0 or self.log_problem is not None
        size, log = None, (supervisor.log, supervisor.run.log_inode)
        with suppress(TimeoutError):
            size, self.log_problem = await blocking_call(_LONGEST_READ_SECONDS, check_log, *log, in_doubt)
        unseen = self.log_problem and f"{self.log_problem}, so hangs and cache events go unseen."
        self._warn("log-silenced", unseen)
        is_open = bool(self._index().requests) or supervisor.has_own_request
        clients = (supervisor.clients() if is_open else None) or frozenset()
        self._stall = self._stall.after(Sample(is_open, clients, size, self._sent_at), elapsed, limit)
        if self._stall.seconds >= limit:
            waited = format_duration(self._stall.seconds)
            await self._report_hang(f"stalled: a client has waited {waited} with no progress")
        return None

    async def _check_frozen(self) -> None:
        """A frozen server logs no request and accepts no client, so the check of requests sees nothing."""
        supervisor, limit = self._supervisor, self.limit
        elapsed = await _pause(limit)
        process, launch, logged_at = supervisor.process, supervisor.launch, self._index().request_seen_at
        if not (process and launch and self._is_serving()):
            self._note_frozen(0, None)
            return await self._changes.until(self._is_serving)
        if process.is_suspended():
            self._note_frozen(self._frozen_seconds + elapsed, "is suspended by a signal")
        elif launch.flags.is_worker or time.monotonic() - logged_at < limit / 10:
            self._note_frozen(0, None)
        elif self._frozen_seconds or time.monotonic() - self._asked_at >= limit / 10:
            self._asked_at, timeout = time.monotonic(), min(limit * DOUBT_SHARE, _LONGEST_REPLY_SECONDS)
            is_frozen = await ignores_requests(launch.flags, timeout) and supervisor.process is process
            seconds = self._frozen_seconds + elapsed + timeout if is_frozen else 0
            # One late reply may only mean a busy machine.
            in_doubt = self._frozen_seconds > 0 and seconds >= limit * DOUBT_SHARE
            self._note_frozen(seconds, "answers no request" if in_doubt else None)
        if self._frozen_seconds >= limit:
            await self._report_hang(
                f"frozen: it has answered nothing for {format_duration(self._frozen_seconds)}"
            )
            self._note_frozen(0, None)
        return None

    def _note_frozen(self, seconds: float, symptom: str | None) -> None:
        self._frozen_seconds = seconds
        self._warn("frozen", symptom and f"The server {symptom}. If that lasts, it is restarted.")


async def _pause(limit: float) -> float:
    """Sleep until the next look, and return the time spent awake."""
    pause, began = min(limit / 10, _LONGEST_PAUSE_SECONDS), time.monotonic()
    await asyncio.sleep(pause)
    # A pause that ran far over means that the machine was asleep, or that the daemon was suspended.
    return min(time.monotonic() - began, 2 * pause)


async def ignores_requests(flags: ServerFlags, timeout: float) -> bool:
    """Whether a connection is made and gets no reply. A failure to connect may be the network's fault."""
    try:
        async with asyncio.timeout(timeout):
            await request(flags, "/v1/models")
    except TimeoutError:
        with suppress(OSError):
            async with asyncio.timeout(timeout):
                _, writer = await asyncio.open_connection(flags.local_host, flags.port)
            writer.close()
            return True
    except OSError:
        pass
    return False
