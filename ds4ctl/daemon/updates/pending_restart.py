"""Settings that need a new server process wait here until the server is idle."""

import asyncio

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.tasks import start_task
from ds4ctl.server.launch import LaunchSpec


class PendingRestart:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._outdated: LaunchSpec | None = None
        self._names: list[str] = []
        self._waiting: asyncio.Task[None] | None = None

    @property
    def names(self) -> list[str]:
        """Any restart applies them, even one after a crash."""
        return self._names if self._node.supervisor.launch is self._outdated else []

    def review(self, wanted: LaunchSpec | None = None) -> None:
        """Work out what is pending, and call off the wait for it until `schedule` renews that."""
        node = self._node
        self.forget()
        launch = self._outdated = node.supervisor.launch
        if launch and node.phase.state != State.STOPPING:
            self._names = launch.differences(wanted or node.plan())

    def forget(self) -> None:
        if self._waiting:
            self._waiting.cancel()
        self._names = []
        self._node.changes.announce()

    def schedule(self) -> None:
        if self.names:
            self._waiting = start_task(self._restart_when_idle())

    async def _restart_when_idle(self) -> None:
        await self._node.until_idle()
        names, self._names = self.names, []
        if names:
            self._node.supervisor.dispatch(m.Restart(f"to apply {', '.join(names)}"))
