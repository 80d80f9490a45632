"""Keeps the port of `metrics.listen` open. The HTTP libraries are loaded only once that setting is set."""

import os
from collections.abc import Callable
from contextlib import AsyncExitStack

from ds4ctl.api.status import DaemonStatus
from ds4ctl.daemon.monitoring.monitor import Monitor
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.routing.loader import ScorerLoader

_RETRY_SECONDS = 15


async def listen_until_changed(
    node: Node, monitor: Monitor, routing: ScorerLoader, status: Callable[[], DaemonStatus]
) -> None:
    """Returns when the setting changes, or when it is time to try a busy port again."""
    address, problem = node.config.metrics.listen, None
    async with AsyncExitStack() as stack:
        if address:
            from ds4ctl.daemon.http import serving
            from ds4ctl.daemon.http_routes import build_app

            try:
                await stack.enter_async_context(serving(build_app(node, monitor, routing, status), address))
            except (OSError, ValueError) as error:
                problem = _cannot_listen(address, error)
        node.warn("metrics", problem)
        timeout = _RETRY_SECONDS if problem else None
        await node.changes.until(lambda: node.config.metrics.listen != address, timeout)


def _cannot_listen(address: tuple[str, int], error: Exception) -> str:
    # asyncio's own message repeats the address. A failed lookup has a negative number, with no text.
    number = getattr(error, "errno", None) or 0
    cause = os.strerror(number) if number > 0 else error
    return (
        f"Cannot serve metrics on {address[0]} port {address[1]}: {cause}. "
        "The daemon keeps trying; free the port, or change metrics.listen."
    )
