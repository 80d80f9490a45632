"""Gives the node its edited config. Whether the server can run with it is for the loop to find out."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.tasks import blocking_call
from ds4ctl.errors import BadInput, Failed
from ds4ctl.proxy.keys import read_key
from ds4ctl.server.addresses import public_address
from ds4ctl.server.last_good_config import keep_copy
from ds4ctl.server.launch import uses_proxy
from ds4ctl.server.preflight import port_failure


class ConfigLoader:
    def __init__(self, node: Node) -> None:
        self._node = node
        # Without this lock, a slow check could install an older reading of the file over a newer one.
        self._lock = asyncio.Lock()

    async def reload(self) -> None:
        node = self._node
        async with self._lock:
            try:
                config = load_config(node.home.config)
                await self._check_key(config)
                self._check_port(config)
            except Failed as error:
                node.warn("config", f"The edited config was rejected, and the old one stays. {error}")
                raise
            self._install(config)
            node.warn("config", None)
            await node.proxy.settle()

    async def _check_key(self, config: Config) -> None:
        if uses_proxy(config) and (file := config.proxy.api_key_file):
            try:
                await blocking_call(self._node.timings.disk_timeout, read_key, file)
            except TimeoutError:
                problem = f"The disk of the key file {file} does not answer."
                raise BadInput(problem, "Check that it is mounted.") from None

    def _check_port(self, config: Config) -> None:
        """An address is never taken back, so a node does not give up its own for one that is taken."""
        node, (host, port), launch = self._node, public_address(config), self._node.supervisor.launch
        is_new = uses_proxy(config) or (host, port) != public_address(node.config)
        is_ours = port == node.proxy.port or bool(
            launch and not launch.is_proxied and port == launch.flags.port
        )
        if is_new and (launch or node.proxy.port) and (failure := port_failure(host, port, is_ours)):
            program = "proxy" if uses_proxy(config) else "server"
            raise BadInput(f"The {program} would not start: {failure.reason}.", failure.hint)

    async def reload_pin(self) -> None:
        await self.take(lambda old, written: replace(old, source=old.source.with_pin_of(written.source)))

    async def take(self, merge: Callable[[Config, Config], Config]) -> None:
        """Takes from the file what ds4ctl has just written to it, and no other edit."""
        async with self._lock:
            with suppress(BadInput):
                self._install(merge(self._node.config, load_config(self._node.home.config)))

    def _install(self, config: Config) -> None:
        self._node.configure(config)
        keep_copy(self._node.home, config)
