"""The daemon's own requests to its server. No proxy setting applies."""

import asyncio
import socket
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

from ds4ctl.ds4.flags import ServerFlags
from ds4ctl.units import MIB

_PROBE_SECONDS = 5
LONGEST_REPLY = MIB


async def request(flags: ServerFlags, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    """Returns the status and the body. Raises OSError if there is no HTTP reply."""
    connection = HTTPConnection(flags.local_host, flags.port)
    with socket.socket() as stream:
        stream.setblocking(False)
        await asyncio.get_running_loop().sock_connect(stream, (flags.local_host, flags.port))
        stream.setblocking(True)
        connection.sock = stream.dup()
        try:
            return await asyncio.to_thread(_exchange, connection, path, body)
        finally:
            # After a cancellation, this wakes the thread and tells the server to drop the request.
            with suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)


def _exchange(connection: HTTPConnection, path: str, body: bytes | None) -> tuple[int, bytes]:
    headers = {"Connection": "close"}
    if body:
        headers["Content-Type"] = "application/json"
    with closing(connection):
        try:
            connection.request("POST" if body else "GET", path, body, headers)
            with connection.getresponse() as response:
                return response.status, response.read(LONGEST_REPLY)
        except HTTPException as error:
            raise ConnectionError("the connection closed without a whole reply") from error


async def lists_models(flags: ServerFlags) -> bool:
    """This route logs nothing and skips the inference queue, so it disturbs no conversation."""
    with suppress(OSError):
        async with asyncio.timeout(_PROBE_SECONDS):
            return (await request(flags, "/v1/models"))[0] == 200
    return False
