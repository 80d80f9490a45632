"""Runs the scorer while the config has nodes. With none, its modules are never imported."""

import asyncio
from typing import TYPE_CHECKING

from ds4ctl.daemon.monitoring.fitness import Fitness
from ds4ctl.daemon.monitoring.web import Route
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.tasks import start_task

if TYPE_CHECKING:
    from ds4ctl.daemon.routing.scorer import Routing


class RoutingSwitch:
    def __init__(self, node: Node, fitness: Fitness, routes: dict[str, Route]) -> None:
        self._node, self._fitness, self._routes = node, fitness, routes
        self._routing: Routing | None = None
        self._applied: object = None
        self._closed = False
        self._turn = asyncio.Lock()
        start_task(self._keep_up())

    async def current(self) -> "Routing | None":
        """As the loaded config has it."""
        async with self._turn:
            config = self._node.config
            if self._closed or not config.nodes:
                routing, self._routing = self._routing, None
                if routing:
                    await routing.close()
            elif config is not self._applied:
                from ds4ctl.daemon.routing.scorer import Routing

                self._routing = self._routing or Routing(self._node, self._fitness, self._routes)
                await self._routing.configure()
            self._applied = config
            return self._routing

    async def close(self) -> None:
        self._closed = True
        await self.current()

    async def _keep_up(self) -> None:
        while not self._closed:
            await self.current()
            await self._node.changes.until(lambda: self._node.config is not self._applied)
