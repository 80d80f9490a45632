"""Serves an ASGI app with uvicorn on the daemon's own event loop, within the limits of docs/limits.md."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import ASGIApp
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from ds4ctl.units import KIB

MOST_CLIENTS = 32
CLIENT_SECONDS = 5
LONGEST_HEAD = 16 * KIB
_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"connection", b"close"),
]


@asynccontextmanager
async def serving(
    app: ASGIApp, address: tuple[str, int], client_seconds: float = CLIENT_SECONDS
) -> AsyncIterator[None]:
    """Raises OSError if the address cannot be bound.

    `uvicorn.Server` is not used: it wakes ten times a second, takes over signals and exits on a busy port.
    """
    loop = asyncio.get_running_loop()
    config = Config(
        app,
        interface="asgi3",
        http="h11",
        ws="none",
        lifespan="off",
        proxy_headers=False,
        h11_max_incomplete_event_size=LONGEST_HEAD,
        log_config=None,
        # At a lower level, anyone who can reach the port could fill the daemon's log.
        log_level=logging.ERROR,
        access_log=False,
    )
    state = ServerState()
    state.default_headers = _HEADERS
    clients: list[asyncio.Transport] = []

    class Connection(H11Protocol):
        """uvicorn has no deadline for a request, and its own limit on clients refuses the newest."""

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            # The oldest client makes room, so that idle connections cannot shut a health check out.
            if len(clients) >= MOST_CLIENTS:
                clients.pop(0).abort()
            clients.append(transport)
            self._drop_timer = loop.call_later(client_seconds, transport.abort)

        def send_400_response(self, msg: str) -> None:
            # When a body turns out to be malformed, the app's own answer would fail, and log a traceback.
            if self.cycle:
                self.cycle.disconnected = True
            super().send_400_response(msg)

        def connection_lost(self, exc: Exception | None) -> None:
            self._drop_timer.cancel()
            if self.transport in clients:
                clients.remove(self.transport)
            super().connection_lost(exc)

    server = await loop.create_server(lambda: Connection(config, state, {}), *address)
    try:
        yield
    finally:
        server.close()
        for client in clients:
            client.abort()
