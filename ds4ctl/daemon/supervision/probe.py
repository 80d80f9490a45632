"""The little HTTP that the daemon speaks to its server. No proxy setting applies."""

import asyncio
from contextlib import suppress

from ds4ctl.ds4.flags import ServerFlags

_PROBE_SECONDS = 5
_LONGEST_REPLY = 2**20


async def request(flags: ServerFlags, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    """Status and body. Raises OSError if there is no HTTP reply."""
    reader, writer = await asyncio.open_connection(flags.local_host, flags.port)
    try:
        head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: {flags.local_host}:{flags.port}\r\n"
        if body:
            head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        writer.write(f"{head}Connection: close\r\n\r\n".encode() + (body or b""))
        reply = b""
        while len(reply) < _LONGEST_REPLY and (chunk := await reader.read(_LONGEST_REPLY)):
            reply += chunk
    finally:
        writer.close()
    if not (reply.startswith(b"HTTP/1.") and reply[9:12].isdigit()):
        raise ConnectionError("the connection closed without a reply")
    return int(reply[9:12]), reply.partition(b"\r\n\r\n")[2]


async def lists_models(flags: ServerFlags) -> bool:
    """This route logs nothing and skips the inference queue, so it disturbs no conversation."""
    with suppress(OSError):
        async with asyncio.timeout(_PROBE_SECONDS):
            return (await request(flags, "/v1/models"))[0] == 200
    return False
