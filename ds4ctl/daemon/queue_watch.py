"""Tells the governor which requests wait for the server, so that it spares their checkpoints."""

import asyncio

from ds4ctl.cache.eviction.prompt_samples import Samples, prompt_samples
from ds4ctl.daemon.node import Node
from ds4ctl.proxy.messages import Pending
from ds4ctl.units import MIB

_MOST_REQUESTS = 64
_LARGEST_BODY = 16 * MIB


class QueueWatch:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._samples: dict[int, Samples] = {}

    def start(self) -> None:
        self._node.tasks.repeat("watch on the queue", self._follow)

    def _waiting(self) -> dict[int, Pending]:
        """Oldest first."""
        if self._node.config.cache.policy != "lineage":
            return {}
        waiting = {}
        for request in self._node.proxy.pending:
            key = hash(request.request_id)
            # A request that finds the server free has done its lookup before its body could be read.
            has_to_wait = not request.is_sent or key in self._samples
            if has_to_wait and not request.is_answered and request.body_bytes <= _LARGEST_BODY:
                waiting[key] = request
            if len(waiting) == _MOST_REQUESTS:
                break
        return waiting

    async def _follow(self) -> None:
        node = self._node
        await node.changes.until(lambda: self._waiting().keys() != self._samples.keys())
        waiting = self._waiting()
        # Each round reads one body, because the queue can change during that wait.
        if (key := next((key for key in waiting if key not in self._samples), None)) is not None:
            body = await node.proxy.body_of(waiting[key])
            self._samples[key] = await asyncio.to_thread(prompt_samples, body) if body else ()
        self._samples = {key: self._samples[key] for key in waiting if key in self._samples}
        node.indexer_thread.set_queue(dict(self._samples))
