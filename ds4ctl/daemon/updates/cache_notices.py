"""Keeps the caches' records up to date, and says what a change costs in checkpoints before it is made."""

import asyncio
from contextlib import suppress

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.updates.loop import Move
from ds4ctl.daemon.updates.own_cache import clear_slots
from ds4ctl.errors import Failed
from ds4ctl.server.cache_losses import find_loss
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.migrations import record_known_caches
from ds4ctl.server.unfit_checkpoints import end_check, is_in_check


class CacheNotices:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._has_recorded = False
        self._last_said: tuple[Move, str] | None = None

    async def record_once(self) -> None:
        """This comes before the first launch is planned, since a plan reads the records."""
        if self._has_recorded:
            return
        node, self._has_recorded = self._node, True
        if node.saved.copied_from:
            node.notice(f"This home is a copy of {node.saved.copied_from}, and starts as a new node.")
        if not node.saved.problem:
            node.saved.save()
            await node.supervisor.until_stored()
        if last := node.saved.launch:
            presets = [node.config.with_preset(name).server.model for name in (None, *node.config.presets)]
            with suppress(Failed):
                await node.on_disk(record_known_caches, node.home, last, presets)
            with suppress(Failed, OSError):
                if node.server.has_process and await node.on_disk(is_in_check, last):
                    async with asyncio.timeout(node.timings.load_timeout):
                        await clear_slots(node, last)
            with suppress(Failed, OSError):
                await node.on_disk(end_check, node.home, last)

    async def announce_loss(self, move: Move, wanted: LaunchSpec) -> None:
        node, last = self._node, self._node.saved.launch
        loss = await node.on_disk(find_loss, last, wanted) if last else None
        # A move that waits for an idle server is checked twice.
        if loss and (move, loss.message) != self._last_said:
            self._last_said = move, loss.message
            node.report(loss.message)
            node.notice(loss.message)
