"""Asking the server, and reading its reply."""

import asyncio
import socket
import struct
from contextlib import suppress

import h11

from ds4ctl.proxy.request import MODELS_PATH, encode_head
from ds4ctl.units import KIB, MIB

Address = tuple[str, int]

_CONNECT_SECONDS = 2
_PIECE_BYTES = 64 * KIB
_LONGEST_MODEL_LIST = MIB
_MODEL_LIST_SECONDS = 10


class ServerGone(Exception):
    """The connection broke before the end of the reply."""


async def connect(address: Address) -> socket.socket | None:
    """None if no server listens there."""
    server, is_connected = socket.socket(), False
    try:
        with suppress(OSError):
            server.setblocking(False)
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(_CONNECT_SECONDS):
                await asyncio.get_running_loop().sock_connect(server, address)
            # The system may pick the free port as the source too, and the socket then talks to itself.
            is_connected = server.getsockname() != server.getpeername()
    finally:
        if not is_connected:
            server.close()
    return server if is_connected else None


def reset_on_close(connection: socket.socket) -> None:
    """On a Mac, ds4 may notice only a reset, and would go on with a reply that nobody reads."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class ServerReply:
    """Its coroutines raise ServerGone."""

    def __init__(self, server: socket.socket) -> None:
        self._server, self._parser = server, h11.Connection(h11.CLIENT)
        self._loop = asyncio.get_running_loop()
        self.has_ended = self._has_read = False

    async def send(self, *pieces: bytes | memoryview) -> None:
        # A server that stops reading may have sent an error first.
        with suppress(OSError):
            for piece in pieces:
                await self._loop.sock_sendall(self._server, piece)

    async def read_head(self) -> h11.Response:
        while not isinstance(event := await self._next_event(), h11.Response):
            pass
        return event

    async def read(self, at_least: int = 1) -> bytes:
        """The next part of the body. It is shorter than `at_least` only at the end."""
        data = bytearray()
        while len(data) < at_least and not self.has_ended:
            if isinstance(event := await self._next_event(), h11.Data):
                data += event.data
            else:
                self.has_ended = True
        return bytes(data)

    async def _next_event(self) -> object:
        try:
            while (event := self._parser.next_event()) is h11.NEED_DATA:
                if self._has_read:
                    # A server that never pauses must not keep the other clients waiting.
                    await asyncio.sleep(0)
                self._parser.receive_data(await self._loop.sock_recv(self._server, _PIECE_BYTES))
                self._has_read = True
        except (OSError, h11.RemoteProtocolError):
            raise ServerGone from None
        if isinstance(event, h11.ConnectionClosed) or event is h11.PAUSED:
            raise ServerGone
        return event


async def fetch_model_list(address: Address) -> bytes | None:
    """None if the server gives no whole answer, and empty if it has no list."""
    if not (server := await connect(address)):
        return None
    host = (b"Host", f"{address[0]}:{address[1]}".encode())
    with server, suppress(TimeoutError, ServerGone):
        async with asyncio.timeout(_MODEL_LIST_SECONDS):
            reply = ServerReply(server)
            await reply.send(encode_head(f"GET {MODELS_PATH} HTTP/1.1".encode(), [host]))
            head, body = await reply.read_head(), await reply.read(_LONGEST_MODEL_LIST)
            return body if head.status_code == 200 and reply.has_ended else b""
    return None
