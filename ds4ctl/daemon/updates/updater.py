"""Brings the running server in line with the pin and the config, one piece of work at a time."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from ds4ctl.build.history import BuildHistory
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.state_machine import State, SupervisorState
from ds4ctl.daemon.tasks import start_task
from ds4ctl.daemon.updates.build_worker import BuildWorker
from ds4ctl.daemon.updates.cutover import Cutover, Rejected
from ds4ctl.daemon.updates.pending_restart import PendingRestart
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.errors import Failed, Refused
from ds4ctl.update.provision import PreparedBuild, Provisioner
from ds4ctl.update.request import UpdateRequest

log = logging.getLogger(__name__)


class Updater:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.build_worker, self.pending = BuildWorker(node), PendingRestart(node)
        self.switch = Cutover(node, self.build_worker, self.pending)
        self.refusal: str | None = None
        self.closed = False
        """The daemon is leaving, so nothing may start the server."""
        self._turn = asyncio.Lock()
        self._turn_holder: asyncio.Task[object] | None = None
        self._converging: asyncio.Task[None] | None = None
        self._build_inputs: object = None
        self._restart_reason: str | None = None
        self._confirmed = False
        node.on_input.add(self._witness)

    def _witness(self, happening: m.Input, _before: SupervisorState) -> None:
        # A build that was blocked when its turn came has still to be verified.
        launch = self._node.supervisor.launch if isinstance(happening, m.Launched) else None
        if launch and not self._turn.locked() and self.switch.is_unproven(launch.build):
            self.converge("the pin has changed")

    def run_server(self, reason: str, restart: bool, confirmed: bool) -> None:
        """For an operator's `start` or `restart`, which must not queue behind someone's long update."""
        updating = self._turn.locked() and self._turn_holder is not self._converging
        if updating and self._node.build and not self.switch.committed:
            self._node.supervisor.dispatch(m.Restart(reason) if restart else m.Start(reason))
        else:
            self.converge(reason, restart, confirmed)

    def converge(self, reason: str, restart: bool = False, confirmed: bool = False) -> None:
        """Get what the config asks for built and running.

        A second call joins the first if that would come to the same, and otherwise replaces or follows it.
        """
        node = self._node
        self._restart_reason = reason if restart else self._restart_reason
        self._confirmed = self._confirmed or confirmed
        if not self._turn.locked():
            self.pending.review()
        inputs = (node.config.source, node.config.build, node.config.server.env)
        if self._converging and not self._converging.done():
            if inputs == self._build_inputs and not (restart and node.phase.has_process):
                return
            self._interrupt(self._converging)
        if node.record.wanted and not node.phase.has_process and not self._turn.locked():
            node.supervisor.dispatch(m.Prepare(f"preparing the build; {reason}"))
        self._build_inputs, self._converging = inputs, start_task(self._converge(reason))

    def _interrupt(self, task: asyncio.Task[object] | None) -> None:
        if task and not (task is self._turn_holder and self.switch.committed):
            task.cancel()

    async def until_serving(self) -> None:
        """Waits for the build too, and for pending settings if the server turns out to be idle."""
        node = self._node
        while self._converging and not self._converging.done():
            await asyncio.wait([self._converging])
        with suppress(TimeoutError):
            async with asyncio.timeout(node.timings.idle + 1):
                await node.changes.until(lambda: not self.pending.names or node.recorded.view["requests"])
        await node.until_serving()

    def abandon(self) -> None:
        self._interrupt(self._converging)
        self._converging, self._restart_reason = None, None
        self.pending.forget()

    def close(self) -> None:
        self.closed = True
        self.abandon()
        self._interrupt(self._turn_holder)

    @asynccontextmanager
    async def _my_turn(self) -> AsyncIterator[None]:
        async with self._turn:
            self._turn_holder = asyncio.current_task()
            await self.switch.begin()
            yield

    async def _converge(self, reason: str) -> None:
        node = self._node
        async with self._my_turn():
            try:
                prepared = await self.build_worker.do(self._prepare_start)
                # A server that was left in the middle of its verification gets no grace.
                launch = node.supervisor.launch
                if launch and launch.build.id != prepared.build.id and self.switch.is_unproven(launch.build):
                    self._restart_reason = "to undo an update that was interrupted"
                now, confirmed = bool(self._restart_reason), self._confirmed
                self.refusal, self._confirmed = None, False
                restarted = await self.switch.to(prepared, reason, now=now, confirmed=confirmed, pinned=True)
                goes_on = not (restarted and node.phase.state == State.FAILED)
            except Exception as problem:
                restarted = isinstance(problem, Rejected)
                goes_on = self._carry_on(_readable(problem), reason)
        restart_reason, self._restart_reason = None if restarted else self._restart_reason, None
        if goes_on:
            self._apply(restart_reason or reason, restart=bool(restart_reason))

    def _prepare_start(self, provisioner: Provisioner) -> PreparedBuild:
        last_good = self.switch.last_good()
        prepared = provisioner.for_start(last_good)
        is_bad = BuildHistory.read(self._node.home.build_history).verdicts.get(prepared.build.id) == "bad"
        # A pin can be put back after a failure, but a variable or a setting cannot, and would fail each time.
        if is_bad and last_good and (prepared.mode != "pinned" or prepared.commit == last_good.commit):
            warning = (
                "Serving the last good build, since the one asked for failed. `ds4ctl build` tries it again."
            )
            return replace(prepared, build=last_good, warning=warning)
        return prepared

    def _carry_on(self, error: Failed, reason: str) -> bool:
        """Whatever went wrong, the state must not stay `starting` with commands waiting on it."""
        node = self._node
        if node.phase.state == State.FAILED and node.build:
            self.refusal = str(error)
        elif node.record.wanted and not node.phase.has_process and not isinstance(error, Rejected):
            node.supervisor.dispatch(m.Prepare(reason))
            node.supervisor.dispatch(m.Blocked(Failure(Cause.BAD_BUILD, error.message, error.hint)))
        else:
            self.refusal = str(error)
            node.report(f"Keeping the build that last ran. {error}")
            return True
        return False

    async def change(self, change: UpdateRequest) -> PreparedBuild:
        """If the client hangs up this is called off, unless the server has been stopped for it already."""
        task = asyncio.create_task(self._change(change))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            self._interrupt(task)
            raise
        if task.cancelled():
            raise Failed("The daemon is shutting down, so nothing was changed.")
        prepared = task.result()
        await self._node.changes.until(lambda: not self.pending.names)
        if self._node.record.wanted:
            await self._node.until_serving()
        return prepared

    async def _change(self, change: UpdateRequest) -> PreparedBuild:
        node, reason = self._node, f"`ds4ctl {change.command}`"
        # An edited pin that only waits for the server to be idle gives way to this command.
        overrules = self._turn.locked() and self._turn_holder is self._converging and self.pending.names
        tried_against = self.switch.last_good() if self.switch.trying and not overrules else None
        if overrules:
            self.abandon()
        elif self._turn.locked():
            node.report("Waiting for the update that is under way")
        async with self._my_turn():
            settled = False
            if change.command == "rollback" and tried_against and tried_against == self.switch.last_good():
                # The update that it was to take back has come to nothing, so it must not go further back.
                change = replace(change, command="build")
            try:
                prepared = await self.build_worker.do(
                    lambda provisioner: change.prepare(provisioner, node.home)
                )
                await self.switch.to(prepared, reason, now=change.now, confirmed=change.yes, pinned=False)
                self.refusal, settled = None, True
            except Refused as refusal:
                self.refusal = f"{reason} was refused. {refusal}"
                raise
            finally:
                if settled or node.phase.has_process:
                    self._apply(reason, restart=settled and change.now and self._is_outdated())
                if overrules and not settled and node.record.wanted and not self.closed:
                    self.converge("the pin was edited")
        assert self.switch.prepared
        return self.switch.prepared

    def _is_outdated(self) -> bool:
        launch = self._node.supervisor.launch
        return bool(launch and launch.differences(self._node.plan()))

    def _apply(self, reason: str, restart: bool = False) -> None:
        node = self._node
        self.pending.review()
        self.switch.warn_of_refused_args()
        if self.closed or not node.record.wanted:
            return
        if restart:
            self.pending.forget()
            node.supervisor.dispatch(m.Restart(reason))
        elif not node.phase.has_process or (
            node.phase.state == State.STOPPING and not node.phase.start_again
        ):
            node.supervisor.dispatch(m.Start(reason))
        else:
            self.pending.schedule()


def _readable(error: Exception) -> Failed:
    if isinstance(error, Failed):
        return error
    log.error("preparing the build failed", exc_info=error)
    return Failed(f"Cannot prepare the server: {error!r}.", "The daemon's log has the details.")
