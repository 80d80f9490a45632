"""Runs the scorer while the config has nodes. With none, its modules are never imported."""

import asyncio
from typing import TYPE_CHECKING

from ds4ctl.daemon.monitoring.health import HealthCheck
from ds4ctl.daemon.node import Node

if TYPE_CHECKING:
    from ds4ctl.daemon.routing.scorer import Scorer


class ScorerLoader:
    def __init__(self, node: Node, health: HealthCheck) -> None:
        self._node, self._health = node, health
        self._scorer: Scorer | None = None
        self._applied: object = None
        self._closed = False
        self._lock = asyncio.Lock()
        node.tasks.repeat("routing", self._apply_config)

    async def current(self) -> "Scorer | None":
        """The scorer, set up for the loaded config, or None if that config has no nodes."""
        async with self._lock:
            config = self._node.config
            if self._closed or not config.nodes:
                scorer, self._scorer = self._scorer, None
                if scorer:
                    await scorer.close()
            elif config is not self._applied:
                from ds4ctl.daemon.routing.scorer import Scorer

                self._scorer = self._scorer or Scorer(self._node, self._health)
                await self._scorer.configure()
            self._applied = config
            return self._scorer

    async def close(self) -> None:
        self._closed = True
        await self.current()

    async def _apply_config(self) -> None:
        await self.current()
        await self._node.changes.until(lambda: self._node.config is not self._applied)
