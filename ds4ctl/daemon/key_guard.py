"""Keeps a server that runs without the proxy from serving, once the config names a key."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from ds4ctl.config.key_file import named_key_file
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.tasks import blocking_call
from ds4ctl.errors import BadInput
from ds4ctl.server.launch import uses_proxy

_LOOK_SECONDS = 1


class KeyGuard:
    """A proxy reads the config's key itself, so there is nothing to do where one runs."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def start(self) -> None:
        self._node.tasks.repeat("watch for a key", self._guard, essential=True)

    def _is_open(self) -> bool:
        launch, is_stopping = self._node.supervisor.launch, self._node.server.state == State.STOPPING
        return bool(launch and not (launch.is_proxied or launch.flags.is_worker or is_stopping))

    async def _guard(self) -> None:
        node = self._node
        await node.changes.until(self._is_open)
        if not node.config.proxy.api_key_file:
            # The key counts even if the file has not been reloaded, or has been rejected.
            with suppress(BadInput, TimeoutError):
                if file := await blocking_call(node.timings.disk_timeout, named_key_file, node.home.config):
                    node.configure(replace(node.config, proxy=replace(node.config.proxy, api_key_file=file)))
        if self._is_open() and node.config.proxy.api_key_file and uses_proxy(node.config):
            node.supervisor.dispatch(m.Restart("the config names a key, which only the proxy can check"))
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS):
                await node.changes.until(lambda: self._is_open() and node.config.proxy.api_key_file)
