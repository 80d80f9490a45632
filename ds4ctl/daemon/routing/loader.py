"""Runs the scorer while the config has nodes. With none, its modules are never imported."""

import asyncio
from typing import TYPE_CHECKING

from ds4ctl.daemon.http import Route
from ds4ctl.daemon.monitoring.health import HealthCheck
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.tasks import start_task

if TYPE_CHECKING:
    from ds4ctl.daemon.routing.scorer import Scorer


class ScorerLoader:
    def __init__(self, node: Node, health: HealthCheck, routes: dict[str, Route]) -> None:
        self._node, self._health, self._routes = node, health, routes
        self._routing: Scorer | None = None
        self._applied: object = None
        self._closed = False
        self._turn = asyncio.Lock()
        start_task(self._keep_up())

    async def current(self) -> "Scorer | None":
        """As the loaded config has it."""
        async with self._turn:
            config = self._node.config
            if self._closed or not config.nodes:
                routing, self._routing = self._routing, None
                if routing:
                    await routing.close()
            elif config is not self._applied:
                from ds4ctl.daemon.routing.scorer import Scorer

                self._routing = self._routing or Scorer(self._node, self._health, self._routes)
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
