"""Brings the running server in line with the pin and the config."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from ds4ctl.daemon import machine as m
from ds4ctl.daemon.machine import State
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.provision import Prepared, Provisioner
from ds4ctl.daemon.tasks import in_thread, start_task
from ds4ctl.ds4.faults import Cause, Failure
from ds4ctl.errors import Failed, Refused
from ds4ctl.job import Job


class Updater:
    def __init__(self, node: Node, reload_pin: Callable[[], None]) -> None:
        self._node, self._reload_pin = node, reload_pin
        self.prepared: Prepared | None = None
        self.refusal: str | None = None
        self.activity: str | None = None
        self._turn = asyncio.Lock()
        self._converging: asyncio.Task[None] | None = None
        self._applying: asyncio.Task[None] | None = None
        self.pending: list[str] = []

    def converge(self, reason: str, restart: bool = False) -> asyncio.Task[None]:
        """Get what the config asks for built and running. Joins such work if it is under way."""
        node = self._node
        if node.record.wanted and not node.phase.has_process:
            node.supervisor.dispatch(m.Prepare(f"preparing the build; {reason}"))
        self._converging = start_task(self._converge(reason, restart, after=self._converging))
        return self._converging

    def abandon(self) -> None:
        for task in (self._converging, self._applying):
            if task:
                task.cancel()
        self.pending = []

    async def _converge(self, reason: str, restart: bool, after: asyncio.Task[None] | None) -> None:
        node = self._node
        if after and not after.done():
            await after
        try:
            await self._prepare(lambda provisioner: provisioner.for_start(node.record.last_good))
        except Failed as error:
            if not node.phase.has_process:
                node.supervisor.dispatch(m.Blocked(Failure(Cause.BAD_BUILD, error.message, error.hint)))
                return
            self.refusal = str(error)
            node.report(f"Keeping the running build. {error}")
        self._apply(reason, restart)

    async def change(self, reason: str, prepare: Callable[[Provisioner], Prepared]) -> Prepared:
        """Build beside the running server, then switch to the result."""
        node = self._node
        try:
            prepared = await self._prepare(prepare)
        except Refused as refusal:
            self.refusal = f"{reason} was refused. {refusal}"
            raise
        if node.record.wanted:
            self._apply(reason)
            await node.changes.until(lambda: not self.pending)
            await node.until_serving()
        return prepared

    async def _prepare(self, prepare: Callable[[Provisioner], Prepared]) -> Prepared:
        async with self.provisioner() as (provisioner, job):
            prepared = await in_thread(job, partial(prepare, provisioner))
            await in_thread(None, partial(provisioner.settle, prepared))
            self._reload_pin()
        self.prepared, self.refusal, self._node.build = prepared, None, prepared.build
        return prepared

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

    def _apply(self, reason: str, restart: bool = False) -> None:
        node = self._node
        if self._applying:
            self._applying.cancel()
        self.pending = []
        launch = node.supervisor.launch
        if not node.record.wanted:
            return
        if restart:
            node.supervisor.dispatch(m.Restart(reason))
        elif not launch or node.phase.state == State.STOPPING:
            node.supervisor.dispatch(m.Start(reason))
        elif differences := launch.differences(node.plan()):
            self.pending = differences
            self._applying = start_task(self._restart_when_idle())
        node.changes.announce()

    async def _restart_when_idle(self) -> None:
        node = self._node
        await node.until_idle()
        self.pending = []
        # A crash meanwhile has applied everything already.
        if (launch := node.supervisor.launch) and (differences := launch.differences(node.plan())):
            node.supervisor.dispatch(m.Restart(f"to apply {', '.join(differences)}"))
        node.changes.announce()
