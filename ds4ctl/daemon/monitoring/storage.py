"""Watches the work that needs a disk: the cache directory, the indexer's thread and the saved state."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.tasks import blocking_call
from ds4ctl.server.cache_mounts import unmounted_failure
from ds4ctl.units import format_duration


class StorageWatch:
    def __init__(self, node: Node) -> None:
        self._node, self._timeout = node, node.timings.disk_timeout

    def start(self) -> None:
        self._node.tasks.repeat("check of the cache's disk", self._check_cache_disk)
        self._node.tasks.repeat("indexing", self._check_indexer)
        self._node.tasks.repeat("saving of its state", self._save_again)

    async def _check_cache_disk(self) -> None:
        node, problem, unmounted = self._node, None, None
        launch = node.supervisor.launch
        if directory := launch and launch.flags.cache_dir:
            try:
                await blocking_call(self._timeout, _touch_disk, directory)
                unmounted = await blocking_call(self._timeout, unmounted_failure, node.home, directory)
            except TimeoutError:
                problem = (
                    f"The disk of the cache directory {directory} has not answered for over "
                    f"{format_duration(self._timeout)}, so requests may hang. Check that it is reachable."
                )
        node.warn("cache-disk", problem)
        lost = f"Checkpoints are not saved: {unmounted.reason}. {unmounted.hint}" if unmounted else None
        node.warn("cache-unmounted", lost)
        await asyncio.sleep(self._timeout / 2)

    async def _check_indexer(self) -> None:
        """Makes the failures of the indexer's thread those of a task, so that they show in the same way."""
        node, thread = self._node, self._node.indexer_thread
        if thread.has_died:
            node.tasks.give_up(f"The daemon's indexing has ended ({thread.error!r}).")
        if thread.error:
            raise thread.error.with_traceback(None)
        if node.is_indexer_stuck and "cache-disk" not in node.warnings:
            raise TimeoutError(f"one round has taken over {format_duration(node.timings.launch_timeout)}")
        await asyncio.sleep(self._timeout / 2)

    async def _save_again(self) -> None:
        """Until the state is saved, a new daemon would not find the server."""
        saved = self._node.saved
        await self._node.changes.until(lambda: saved.problem and saved.run)
        await asyncio.sleep(self._node.timings.retry)
        await asyncio.wrap_future(saved.save())


def _touch_disk(directory: Path) -> None:
    """An error is an answer too. Both calls are made, since a network mount may have either one cached."""
    with suppress(OSError):
        os.statvfs(directory)
        with os.scandir(directory) as entries:
            next(entries, None)
