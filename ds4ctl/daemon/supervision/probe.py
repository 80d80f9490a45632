"""The daemon's own requests to its server. No proxy setting applies."""

import asyncio
from contextlib import suppress

from ds4ctl.ds4.flags import ServerFlags
from ds4ctl.proxy.server_reply import ServerGone, ServerReply, connect
from ds4ctl.units import MIB

_PROBE_SECONDS = 5
LONGEST_REPLY = MIB


async def request(flags: ServerFlags, path: str, body: bytes = b"") -> tuple[int, bytes]:
    """Returns the status and the body. Raises OSError if there is no HTTP reply."""
    if not (server := await connect((flags.local_host, flags.port))):
        raise ConnectionError("nothing listens on its port")
    lines = [f"{'POST' if body else 'GET'} {path} HTTP/1.1", f"Host: {flags.local_host}:{flags.port}"]
    lines += ["Content-Type: application/json", f"Content-Length: {len(body)}"] if body else []
    with server:
        reply = ServerReply(server)
        await reply.send("\r\n".join([*lines, "Connection: close\r\n\r\n"]).encode() + body)
        try:
            return (await reply.read_head()).status_code, (await reply.read(LONGEST_REPLY))[:LONGEST_REPLY]
        except ServerGone as error:
            raise ConnectionError("the connection closed without a whole reply") from error


async def lists_models(flags: ServerFlags) -> bool:
    """This route logs nothing and skips the inference queue, so it disturbs no conversation."""
    with suppress(OSError):
        async with asyncio.timeout(_PROBE_SECONDS):
            return (await request(flags, "/v1/models"))[0] == 200
    return False
