"""Runs the provisioner's blocking work off the event loop, with its progress passed on."""

import asyncio
import os
from collections.abc import Callable
from typing import TypeVar

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.tasks import in_thread
from ds4ctl.job import Job
from ds4ctl.update.provision import Provisioner

T = TypeVar("T")


class BuildWorker:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.activity: str | None = None
        """The latest line of progress, while there is work."""

    async def run(self, work: Callable[[Provisioner], T], cancellable: bool = True) -> T:
        node, loop = self._node, asyncio.get_running_loop()

        def report(line: str) -> None:
            loop.call_soon_threadsafe(self._report, line)

        job = Job(report)
        provisioner = Provisioner(
            node.home, node.config, os.environ, job, beside_server=node.server.has_process
        )

        def locked() -> T:
            with provisioner:
                return work(provisioner)

        try:
            return await in_thread(job if cancellable else None, locked)
        finally:
            self.activity = None
            node.changes.announce()

    def _report(self, line: str) -> None:
        self.activity = line
        self._node.report(line)
        self._node.changes.announce()
