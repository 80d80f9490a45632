"""Loads the preset that waiting requests name. The proxy's queue decides when."""

import time

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision.proxying.admission import SEE_STATUS
from ds4ctl.daemon.updates.loop import Temporary
from ds4ctl.daemon.updates.updater import Updater
from ds4ctl.errors import Failed
from ds4ctl.text import one_line

# A client that keeps asking for a preset that fails can then take a tenth of the node's time at most.
_REFUSED_FOR_ATTEMPTS = 9
_LEAST_REFUSED_SECONDS = 2


class PresetSwitcher:
    def __init__(self, node: Node, updater: Updater) -> None:
        self._node, self._updater, self._config = node, updater, node.config
        self._retry_at: dict[str, float] = {}

    def start(self) -> None:
        self._node.tasks.repeat("switch of presets for requests", self._switch, essential=True)

    async def _switch(self) -> None:
        node, failed = self._node, self._node.proxy.failed_presets
        for name, retry_at in list(self._retry_at.items()):
            if time.monotonic() >= retry_at or node.config != self._config:
                del self._retry_at[name], failed[name]
                node.changes.announce()
        self._config, wanted = node.config, node.proxy.wanted_preset
        if not wanted or wanted == node.preset or wanted in failed or node.holds:
            await node.changes.wait(1 if failed else None)
            return
        began = time.monotonic()
        try:
            is_configured = wanted == node.config.server.preset
            await self._updater.borrow(None if is_configured else Temporary(wanted), "a request names it")
            if node.preset != wanted:
                raise Failed("The server runs other settings.")
        except Failed as error:
            cause = one_line(error.message.partition("\n")[0]).removesuffix(".")
            failed[wanted] = f"The preset {wanted} cannot be loaded. {cause}. {error.hint or SEE_STATUS}"
            seconds = max(_REFUSED_FOR_ATTEMPTS * (time.monotonic() - began), _LEAST_REFUSED_SECONDS)
            self._retry_at[wanted], self._config = time.monotonic() + seconds, node.config
            node.changes.announce()
