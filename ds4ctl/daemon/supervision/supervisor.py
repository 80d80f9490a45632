"""Carries out the state machine's decisions on the real process."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.probe import lists_models
from ds4ctl.daemon.supervision.state_machine import Action, State, SupervisorState
from ds4ctl.daemon.tasks import start_task
from ds4ctl.daemon.timings import Timings
from ds4ctl.ds4.failures import Cause, Failure, explain_exit, out_of_memory
from ds4ctl.ds4.log.phrases import says_listening, says_worker_connected
from ds4ctl.ds4.log.reader import last_lines
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.logs import create_log
from ds4ctl.server.preflight import find_obstacle
from ds4ctl.server.process import Identity, OomWatch, ServerProcess
from ds4ctl.server.state_file import RunningServer, SavedState

# Enough to reach back past the usage text that follows a bad flag.
_EXIT_LINES = 400
_LONGEST_PROBE_PAUSE = 0.5
_STOP_POLL_SECONDS = 1


class Supervisor:
    def __init__(
        self,
        record: SavedState,
        logs: Path,
        timings: Timings,
        plan: Callable[[], LaunchSpec],
        make_ready: Callable[[LaunchSpec], Failure | None],
        on_change: Callable[[m.Input, SupervisorState, SupervisorState], None],
    ) -> None:
        """`plan` is asked at each launch, so a restart for any reason applies the config of the moment."""
        self.phase = SupervisorState(State.STOPPED, "not started", time.time(), restarts=record.restarts)
        self.process: ServerProcess | None = None
        self._record, self._logs, self._timings = record, logs, timings
        self._plan, self._make_ready, self._on_change = plan, make_ready, on_change
        self.oom = OomWatch()
        self._last_log = record.run.log if record.run else ""
        self._action: asyncio.Task[None] | None = None

    @property
    def log(self) -> Path:
        return self._logs / self._last_log

    @property
    def launch(self) -> LaunchSpec | None:
        """How the running server was started."""
        return self._record.launch if self.process else None

    def adopt(self) -> None:
        """Take over the server that an earlier daemon left, if it is still there."""
        record = self._record
        if record.run and record.launch and (process := ServerProcess.find(record.run.identity)):
            self._watch(process)
            self.dispatch(m.Adopted(process.pid, record.run.stopping))
        else:
            record.run = None

    def dispatch(self, happening: m.Input) -> None:
        before = self.phase
        self.phase, action = m.step(before, happening, time.time())
        self._record.restarts = self.phase.restarts
        if action != Action.NONE and self._action:
            self._action.cancel()
        if self.phase != before:
            self._on_change(happening, before, self.phase)
        match action:
            case Action.LAUNCH:
                self.dispatch(self._launch())
            case Action.PROBE:
                self._act(self._probe())
            case Action.TERMINATE:
                self._terminate()
            case Action.WAIT:
                self._act(self._wait(m.delay(self.phase)))

    def clients(self) -> frozenset[object] | None:
        """None if the system will not say."""
        return self.process.clients(self.launch.flags.port) if self.process and self.launch else frozenset()

    def _act(self, work: Coroutine[Any, Any, None]) -> None:
        self._action = start_task(work)

    def _launch(self) -> m.Launched | m.Blocked:
        launch = self._plan()
        if obstacle := find_obstacle(launch, after_crash=self.phase.crashes > 0) or self._make_ready(launch):
            return m.Blocked(obstacle)
        self._last_log, output = create_log(self._logs, max(self._last_log, self._record.last_log))
        self._record.last_log = self._last_log

        def put_on_record(identity: Identity) -> None:
            run = RunningServer(identity, self._last_log, time.time(), log_inode=os.fstat(output).st_ino)
            self._record.run, self._record.launch = run, launch
            self._record.save()

        try:
            command = [str(launch.build.binary), *launch.args]
            process = ServerProcess.spawn(
                command, launch.build.dir, launch.environment, output, put_on_record
            )
        except (OSError, ValueError, psutil.Error) as error:
            return m.Blocked(Failure(Cause.CRASH, f"cannot start a process: {error}"))
        finally:
            os.close(output)
        self._watch(process)
        return m.Launched(process.pid)

    def _watch(self, process: ServerProcess) -> None:
        self.process, self.oom = process, OomWatch()
        start_task(self._await_exit(process))

    async def _await_exit(self, process: ServerProcess) -> None:
        code = await process.wait()
        run, self._record.run, self.process = self._record.run, None, None
        assert run
        failure = explain_exit(code, last_lines(self.log, _EXIT_LINES), run.answered)
        if code in (None, -signal.SIGKILL) and self.oom.struck_lately(time.monotonic()):
            failure = out_of_memory("out of memory: the kernel killed the server", failure.log)
        self.dispatch(m.Exited(failure))
        if not self.process:
            self._record.save()

    async def _wait(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self.dispatch(m.TimerFired())

    async def _probe(self) -> None:
        assert self.process and self._record.run
        run, pause = self._record.run, 0.02
        while not await self._answers():
            await asyncio.sleep(pause)
            pause = min(pause * 1.2, _LONGEST_PROBE_PAUSE)
        run.answered, run.identity.command = True, self.process.command() or None
        self.dispatch(m.Ready())
        self._record.save()

    async def _answers(self) -> bool:
        """Whatever else may listen on the port, only our own child's answer counts."""
        assert self.launch and self.process and self._record.run
        flags = self.launch.flags
        if flags.is_worker:
            return self._record.run.answered or self._has_logged(says_worker_connected)
        listens = self.process.listens(flags.port)
        if listens is None:
            listens = self._has_logged(says_listening)
        return listens and await lists_models(flags)

    def _has_logged(self, says_so: Callable[[str], bool]) -> bool:
        return any(says_so(line) for line in last_lines(self.log, _EXIT_LINES))

    def _terminate(self) -> None:
        assert self.process and self._record.run
        signalled_before = self._record.run.stopping
        self._record.run.stopping = True
        self._record.save()
        if not signalled_before:
            self.process.terminate()
        self._act(self._see_out(self.process, self.phase.failure is not None, signalled_before))

    async def _see_out(self, process: ServerProcess, hung: bool, maybe_signalled: bool) -> None:
        patience = self._timings.hung_patience if hung else self._timings.stop_patience
        if self.launch and self.launch.flags.is_worker:
            # A worker only ends on a second signal, and has nothing to save.
            await asyncio.sleep(min(patience / 10, _STOP_POLL_SECONDS))
            process.terminate()
        progress, quiet_since = self._written(process), time.monotonic()
        while time.monotonic() - quiet_since < patience:
            await asyncio.sleep(min(patience / 10, _STOP_POLL_SECONDS))
            # The last daemon died about when it signalled. A server that got the signal stops listening,
            # and one that is still loading shows which it is only later.
            if maybe_signalled and await self._answers():
                maybe_signalled, quiet_since = False, time.monotonic()
                process.terminate()
            if not hung and (written := self._written(process)) != progress:
                progress, quiet_since = written, time.monotonic()
        self.dispatch(m.Overdue(patience))
        process.kill()

    def _written(self, process: ServerProcess) -> list[int]:
        """Changes while the server is finishing a prefill or saving its conversation."""
        cache = self.launch.flags.cache_dir if self.launch else None
        sizes = [process.staged_bytes()]
        with suppress(OSError):
            sizes.append(self.log.stat().st_size)
        with suppress(OSError):
            sizes += [path.stat().st_size for path in sorted(cache.glob("*.kv.tmp.*"))] if cache else []
        return sizes
