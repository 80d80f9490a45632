"""Brings the running server in line with the pin and the config."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from ds4ctl.daemon import machine as m
from ds4ctl.daemon.launch import Launch
from ds4ctl.daemon.machine import State
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.provision import Prepared, Provisioner
from ds4ctl.daemon.tasks import in_thread, start_task
from ds4ctl.ds4.faults import Cause, Failure
from ds4ctl.errors import Failed, Refused
from ds4ctl.job import Job

log = logging.getLogger(__name__)


class Updater:
    def __init__(self, node: Node, reload_pin: Callable[[], None]) -> None:
        self._node, self._reload_pin = node, reload_pin
        self.prepared: Prepared | None = None
        self.refusal: str | None = None
        self.activity: str | None = None
        self.closed = False
        """The daemon is leaving, so nothing may start the server."""
        self._turn = asyncio.Lock()
        self._converging: asyncio.Task[None] | None = None
        self._build_inputs: object = None
        self._restart_reason: str | None = None
        self._applying: asyncio.Task[None] | None = None
        self._outdated: Launch | None = None
        self._differences: list[str] = []

    @property
    def pending(self) -> list[str]:
        """The settings that wait for a restart. Any restart applies them, even one after a crash."""
        return self._differences if self._node.supervisor.launch is self._outdated else []

    def converge(self, reason: str, restart: bool = False) -> None:
        """Get what the config asks for built and running.

        There is one such task at most. A second call joins it, or replaces it if its build is out of date.
        """
        node = self._node
        if restart:
            self._restart_reason = reason
        self._review_pending()
        inputs = (node.config.source, node.config.build, node.config.server.env)
        if self._converging and not self._converging.done():
            if inputs == self._build_inputs:
                return
            self._converging.cancel()
        if node.record.wanted and not node.phase.has_process:
            node.supervisor.dispatch(m.Prepare(f"preparing the build; {reason}"))
        self._build_inputs, self._converging = inputs, start_task(self._converge(reason))

    async def until_serving(self) -> None:
        """Waits for the build too, and for pending settings if the server turns out to be idle."""
        node = self._node
        while self._converging and not self._converging.done():
            await asyncio.wait([self._converging])
        with suppress(TimeoutError):
            async with asyncio.timeout(node.timings.idle + 1):
                await node.changes.until(lambda: not self.pending or node.recorded.view["requests"])
        await node.until_serving()

    def abandon(self) -> None:
        for task in (self._converging, self._applying):
            if task:
                task.cancel()
        self._converging, self._restart_reason, self._differences = None, None, []
        self._node.changes.announce()

    def close(self) -> None:
        self.closed = True
        self.abandon()

    async def _converge(self, reason: str) -> None:
        node = self._node
        try:
            await self._prepare_start()
        except Exception as problem:
            # Whatever went wrong, the state must not stay `starting` with commands waiting on it.
            error = _readable(problem)
            if node.record.wanted and not node.phase.has_process:
                self._restart_reason = None
                if node.phase.state == State.STOPPED:
                    node.supervisor.dispatch(m.Prepare(reason))
                node.supervisor.dispatch(m.Blocked(Failure(Cause.BAD_BUILD, error.message, error.hint)))
                return
            self.refusal = str(error)
            node.report(f"Keeping the build that last ran. {error}")
        restart_reason, self._restart_reason = self._restart_reason, None
        self._apply(restart_reason or reason, restart=bool(restart_reason))

    async def _prepare_start(self) -> None:
        async with self.provisioner() as (provisioner, job):
            prepared = await in_thread(job, partial(provisioner.for_start, self._node.record.last_good))
            try:
                await in_thread(None, partial(provisioner.settle, prepared))
            except Failed as error:
                # The build is sound. Only the checkout or the config could not follow it.
                warnings = (prepared.warning, f"Serving the pin, built apart from the checkout. {error}")
                prepared = replace(prepared, warning="\n".join(filter(None, warnings)))
            self._take(prepared)

    async def change(self, reason: str, prepare: Callable[[Provisioner], Prepared]) -> Prepared:
        """Build beside the running server, then switch to the result."""
        node, loop = self._node, asyncio.get_running_loop()

        def switch() -> None:
            self._take(prepared)
            self._apply(reason)

        def settle() -> None:
            provisioner.settle(prepared)
            # Once the pin is written the server must follow it, even if the client has just hung up.
            loop.call_soon_threadsafe(switch)

        try:
            async with self.provisioner() as (provisioner, job):
                prepared = await in_thread(job, partial(prepare, provisioner))
                await in_thread(None, settle)
        except Refused as refusal:
            self.refusal = f"{reason} was refused. {refusal}"
            raise
        await node.changes.until(lambda: not self.pending)
        if node.record.wanted:
            await node.until_serving()
        return prepared

    def _take(self, prepared: Prepared) -> None:
        self._reload_pin()
        self.prepared, self.refusal, self._node.build = prepared, None, prepared.build

    @asynccontextmanager
    async def provisioner(self) -> AsyncIterator[tuple[Provisioner, Job]]:
        node, loop = self._node, asyncio.get_running_loop()

        def report(line: str) -> None:
            loop.call_soon_threadsafe(self._report, line)

        if self._turn.locked():
            node.report("Waiting for the fetch or build that is under way")
        async with self._turn:
            job = Job(report)
            provisioner = Provisioner(node.home, node.config, os.environ, job)
            try:
                await in_thread(job, provisioner.__enter__)
                yield provisioner, job
            finally:
                provisioner.__exit__()
                self.activity = None
                node.changes.announce()

    def _report(self, line: str) -> None:
        self.activity = line
        self._node.report(line)
        self._node.changes.announce()

    def _review_pending(self) -> None:
        """Works out what is pending, and calls off the wait for it until `_apply` renews that."""
        node = self._node
        if self._applying:
            self._applying.cancel()
        launch = self._outdated = node.supervisor.launch
        stays = node.phase.state != State.STOPPING
        self._differences = launch.differences(node.plan()) if launch and stays else []
        node.changes.announce()

    def _apply(self, reason: str, restart: bool = False) -> None:
        node = self._node
        self._review_pending()
        if self.closed or not node.record.wanted:
            return
        if restart:
            self._differences = []
            node.supervisor.dispatch(m.Restart(reason))
        elif not node.phase.has_process or node.phase.state == State.STOPPING:
            node.supervisor.dispatch(m.Start(reason))
        elif self.pending:
            self._applying = start_task(self._restart_when_idle())

    async def _restart_when_idle(self) -> None:
        await self._node.until_idle()
        pending, self._differences = self.pending, []
        if pending:
            self._node.supervisor.dispatch(m.Restart(f"to apply {', '.join(pending)}"))


def _readable(error: Exception) -> Failed:
    if isinstance(error, Failed):
        return error
    log.error("preparing the build failed", exc_info=error)
    return Failed(f"Cannot prepare the server: {error!r}.", "The daemon's log has the details.")
