"""Carries out the state machine's decisions on the real process."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.probe import lists_models
from ds4ctl.daemon.supervision.state_machine import Action, State, SupervisorState
from ds4ctl.daemon.tasks import TaskKeeper, blocking_call, start_task
from ds4ctl.daemon.timings import Timings
from ds4ctl.ds4.failures import Cause, Failure, explain_exit, out_of_memory
from ds4ctl.ds4.log.phrases import says_listening, says_worker_connected
from ds4ctl.ds4.log.reader import last_lines
from ds4ctl.server.card_checks import card_holders
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.logs import create_log
from ds4ctl.server.process import Identity, OomWatch, ServerProcess
from ds4ctl.server.state_file import RunningServer, SavedState

# This many lines reach back past the usage text that follows a bad flag.
_EXIT_LINES = 400
_LONGEST_PROBE_PAUSE = 0.5
_STOP_POLL_SECONDS = 1
_GPU_READ_SECONDS = 5

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        saved: SavedState,
        logs: Path,
        timings: Timings,
        tasks: TaskKeeper,
        prepare: Callable[[bool], Awaitable[LaunchSpec | Failure]],
        on_change: Callable[[m.Input, SupervisorState, SupervisorState], None],
        before_stop: Callable[[], Awaitable[None]],
    ) -> None:
        """`prepare` runs before each launch, and is told whether a crash came before.

        So a restart for any reason applies the config of the moment.
        """
        self.current = SupervisorState(State.STOPPED, "not started", time.time(), restarts=saved.restarts)
        self.process: ServerProcess | None = None
        self.oom = OomWatch()
        self.has_own_request = False
        self._saved, self._logs, self._timings, self._tasks = saved, logs, timings, tasks
        self._prepare, self._on_change, self._before_stop = prepare, on_change, before_stop
        self._log_name = saved.run.log if saved.run else ""
        self._action: asyncio.Task[None] | None = None
        self._expects_signal = self._has_spawned = False

    @property
    def log(self) -> Path:
        return self._logs / self._log_name

    @property
    def run(self) -> RunningServer | None:
        return self._saved.run

    @property
    def launch(self) -> LaunchSpec | None:
        """How the running server was started."""
        return self._saved.launch if self.process else None

    def adopt(self) -> None:
        """Take over the server that an earlier daemon left, if it is still there."""
        run = self.run
        if run and self._saved.launch and (process := ServerProcess.find(run.identity)):
            self._watch(process)
            self.dispatch(m.Adopted(process.pid, run.stopping, self._saved.asleep))
            return
        if run:
            self._saved.change(run=None)
        if self._saved.asleep:
            self.dispatch(m.Sleep("it was idle, and the next completion wakes it"))

    def dispatch(self, given: m.Input) -> None:
        """A launch takes time, so its `Launched` or `Blocked` comes after this has returned."""
        before = self.current
        self.current, action = m.step(before, given, time.time())
        if (self.current.restarts, self.current.is_asleep) != (before.restarts, self._saved.asleep):
            self._saved.change(restarts=self.current.restarts, asleep=self.current.is_asleep)
        if action != Action.NONE and self._action:
            self._action.cancel()
        match action:
            case Action.LAUNCH:
                self._action = start_task(self._launch())
            case Action.PROBE:
                self._action = start_task(self._tasks.retry("start-up probe", self._probe, essential=True))
            case Action.TERMINATE:
                assert self.run
                signalled_before = self.run.stopping
                self._saved.change(run=replace(self.run, stopping=True))
                self._action = start_task(self._terminate(signalled_before))
            case Action.WAIT:
                self._action = start_task(self._wait(m.delay(self.current)))
        if self.current != before:
            try:
                self._on_change(given, before, self.current)
            except Exception:
                log.exception("cannot tell of the server's new state")

    def expect_signal_from_outside(self) -> None:
        """A reboot or a logout signals the server too, and a second SIGTERM would lose its conversation."""
        self._expects_signal = True

    @contextmanager
    def own_request(self) -> Iterator[None]:
        """Has hang detection count a request of the daemon's as open, even if the server never logs it."""
        self.has_own_request = True
        try:
            yield
        finally:
            self.has_own_request = False

    def clients(self) -> frozenset[object] | None:
        """None if the system will not say."""
        return self.process.clients(self.launch.flags.port) if self.process and self.launch else frozenset()

    async def until_stored(self) -> None:
        """Waits for node.json to hold every change so far, unless its disk hangs."""
        if not self._saved.stored.done():
            await asyncio.wait([asyncio.wrap_future(self._saved.stored)], timeout=self._timings.disk_timeout)

    async def last_lines(self, count: int) -> list[str]:
        """The end of the server's log, or nothing if its disk hangs."""
        with suppress(TimeoutError):
            return await blocking_call(self._timings.disk_timeout, last_lines, self.log, count)
        return []

    async def _launch(self) -> None:
        try:
            await self.until_stored()  # The checks read the file.
            launch = await self._prepare(self.current.crashes > 0)
            outcome = m.Blocked(launch) if isinstance(launch, Failure) else m.Launched(self._spawn(launch))
        except Exception as error:
            log.exception("cannot start the server")
            outcome = m.Blocked(Failure(Cause.CRASH, f"cannot start a process: {error}"))
        self.dispatch(outcome)

    def _spawn(self, launch: LaunchSpec) -> int:
        self._log_name, output = create_log(self._logs, max(self._log_name, self._saved.last_log))

        def save(identity: Identity) -> Future[None]:
            run = RunningServer(identity, self._log_name, time.time(), log_inode=os.fstat(output).st_ino)
            self._saved.change(run=run, launch=launch, last_log=self._log_name)
            return self._saved.stored

        try:
            command = [str(launch.build.binary), *launch.args]
            process = ServerProcess.spawn(command, launch.build.dir, launch.environment, output, save)
        finally:
            os.close(output)
        self._watch(process)
        self._has_spawned = True
        return process.pid

    def _watch(self, process: ServerProcess) -> None:
        self.process, self.oom = process, OomWatch()
        start_task(self._tasks.retry("exit watch", partial(self._await_exit, process), essential=True))

    async def _await_exit(self, process: ServerProcess) -> None:
        code = await process.wait()
        lines = await self.last_lines(_EXIT_LINES)
        failure = explain_exit(code, lines, bool(self.run and self.run.answered))
        if code in (None, -signal.SIGKILL) and self.oom.struck_lately(time.monotonic()):
            failure = out_of_memory("out of memory: the kernel killed the server", failure.log)
        elif failure.cause == Cause.OUT_OF_MEMORY and self.launch:
            with suppress(TimeoutError):
                holders = await blocking_call(_GPU_READ_SECONDS, card_holders, self.launch)
                failure = replace(failure, hint=holders or failure.hint)
        self.process = None
        self._saved.change(run=None)
        self.dispatch(m.Exited(failure))

    async def _wait(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self.dispatch(m.TimerFired())

    async def _probe(self) -> None:
        pause = 0.02
        while not await self._answers():
            await asyncio.sleep(pause)
            pause = min(pause * 1.2, _LONGEST_PROBE_PAUSE)
        assert self.process and self.run
        run, identity = self.run, replace(self.run.identity, command=self.process.command() or None)
        seconds = time.time() - run.started_at if self._has_spawned else self._saved.load_seconds
        self._saved.change(run=replace(run, answered=True, identity=identity), load_seconds=seconds)
        self.dispatch(m.Ready())

    async def _answers(self) -> bool:
        """Whatever else may listen on the port, only our own child's answer counts."""
        assert self.launch and self.process and self.run
        flags = self.launch.flags
        if flags.is_worker:
            return self.run.answered or await self._has_logged(says_worker_connected)
        listens = self.process.listens(flags.port)
        if listens is None:
            listens = await self._has_logged(says_listening)
        return listens and await lists_models(flags)

    async def _has_logged(self, says_so: Callable[[str], bool]) -> bool:
        return any(says_so(line) for line in await self.last_lines(_EXIT_LINES))

    async def _terminate(self, signalled_before: bool) -> None:
        process, launch, run = self.process, self.launch, self.run
        if not (process and launch and run):
            return
        kill = partial(self._kill_when_overdue, process, self.current.failure is not None, signalled_before)
        if not self.current.failure:
            await self._before_stop()
        # The next daemon must know of this signal, since a second one would lose the conversation.
        await self.until_stored()
        if not signalled_before and self._expects_signal and run.answered and not launch.flags.is_worker:
            await asyncio.sleep(self._timings.second_signal)
            # A server that got a SIGTERM stops listening at once.
            listens = process.listens(launch.flags.port)
            if listens or (listens is None and await lists_models(launch.flags)):
                process.terminate()
        elif not signalled_before:
            process.terminate()
        await self._tasks.retry("stop timer", kill, essential=True)

    async def _kill_when_overdue(self, process: ServerProcess, hung: bool, maybe_signalled: bool) -> None:
        timeout = self._timings.hung_timeout if hung else self._timings.stop_timeout
        pause = min(timeout / 10, _STOP_POLL_SECONDS)
        if self.launch and self.launch.flags.is_worker:
            # A worker only ends on a second signal, and has nothing to save.
            await asyncio.sleep(pause)
            process.terminate()
        quiet_since = time.monotonic()
        progress = None if hung else await self._progress(process)
        while time.monotonic() - quiet_since < timeout:
            await asyncio.sleep(pause)
            # The last daemon may have died just before or just after it signalled. A server that got the
            # signal stops listening, so one that answers did not get it.
            if maybe_signalled and await self._answers():
                maybe_signalled, quiet_since = False, time.monotonic()
                process.terminate()
            if not hung and (latest := await self._progress(process)) != progress:
                progress, quiet_since = latest, time.monotonic()
        process.kill()
        self.dispatch(m.Overdue(timeout))

    async def _progress(self, process: ServerProcess) -> tuple[int | None, list[int] | None]:
        """Changes while the server is finishing a prefill or saving its conversation."""
        cache = self.launch.flags.cache_dir if self.launch else None
        log_size = checkpoint_sizes = None
        timeout = min(self._timings.disk_timeout, self._timings.stop_timeout)
        # OSError covers the TimeoutError from a disk that does not answer.
        with suppress(OSError):
            log_size = await blocking_call(timeout, os.path.getsize, self.log)
        with suppress(OSError):
            checkpoint_sizes = await blocking_call(timeout, _unsaved_sizes, process, cache)
        return log_size, checkpoint_sizes


def _unsaved_sizes(process: ServerProcess, cache: Path | None) -> list[int]:
    """The sizes of the checkpoints that the server is still writing."""
    unfinished = sorted(cache.glob("*.kv.tmp.*")) if cache else []
    return [process.staged_bytes(), *(path.stat().st_size for path in unfinished)]
