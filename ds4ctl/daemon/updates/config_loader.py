"""Gives the node its edited config, unless that would cost it a running server."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config
from ds4ctl.daemon.node import Node
from ds4ctl.errors import BadInput, Failed
from ds4ctl.server.last_good_config import keep_copy, read_copy
from ds4ctl.server.presets import require_preset
from ds4ctl.server.stop_check import WouldNotStart, check_may_stop


class ConfigLoader:
    def __init__(self, node: Node) -> None:
        self._node = node
        # Without this lock, a slow check could install an older reading of the file over a newer one.
        self._lock = asyncio.Lock()

    async def reload(self, confirmed: bool, for_new_build: bool) -> tuple[str, ...]:
        """Returns the settings that need a new server process."""
        node = self._node
        async with self._lock:
            try:
                config = load_config(node.home.config)
                pending = await self._check(config, node.config, confirmed, for_new_build)
            except Failed as error:
                self._warn_of_rejection(error)
                raise
            self._install(config)
            node.warn("config", None)
            await node.proxy.settle()
            return pending

    async def check_first(self) -> None:
        """Holds the config that a new daemon has read to the same test as a reload."""
        node = self._node
        async with self._lock:
            previous = read_copy(node.home) or node.config
            try:
                await self._check(node.config, previous, confirmed=False, for_new_build=False)
            except Failed as error:
                previous = replace(previous, source=node.config.source)
                if previous != node.config:
                    node.configure(previous)
                    self._warn_of_rejection(error)
            else:
                keep_copy(node.home, node.config)

    async def reload_pin(self) -> None:
        """Takes the pin and the patches that were just written, and no other edit."""
        async with self._lock:
            config = self._node.config
            with suppress(BadInput):
                written = load_config(self._node.home.config).source
                self._install(replace(config, source=config.source.with_pin_of(written)))

    async def take_preset(self, name: str) -> None:
        """Takes the preset that was just written, and no other edit."""
        async with self._lock:
            self._install(require_preset(self._node.config, name))

    def _install(self, config: Config) -> None:
        self._node.configure(config)
        keep_copy(self._node.home, config)

    def _warn_of_rejection(self, error: Failed) -> None:
        self._node.warn("config", f"The edited config was rejected, and the old one stays. {error}")

    async def _check(
        self, config: Config, previous: Config, confirmed: bool, for_new_build: bool
    ) -> tuple[str, ...]:
        node = self._node
        await node.proxy.check(config)
        # A sleeping server has to be able to wake, and takes up the new settings when it does.
        if not (running := node.saved.launch if node.server.is_asleep else node.supervisor.launch):
            return ()
        wanted = await node.plan_launch(config, running.build)
        pending = await node.on_disk(running.differences, wanted)
        if pending:
            # New flags may be meant for a new build, which is asked about them before the switch.
            ask_build = not for_new_build and (config.source, config.build) == (
                previous.source,
                previous.build,
            )
            try:
                await node.on_disk(
                    check_may_stop, node.home, running, wanted, confirmed, node.proxy.port, ask_build
                )
            except WouldNotStart as error:
                message = f"The server would not start: {error.failure.reason}."
                raise BadInput(message, "Correct the config, and reload it.") from error
        return () if node.server.is_asleep else tuple(pending)
