"""The HTTP listener of `metrics.listen`: one small request a connection, answered from a table of routes."""

import asyncio
import json
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from ds4ctl.units import KIB

MOST_CLIENTS = 32
_LONGEST_HEAD = 16 * KIB
_REQUEST_LINE = re.compile(rb"([A-Z]{1,16}) (/[^\s?]*)\S* HTTP/1\.[01]\r?\n")
_LENGTH = re.compile(rb"[0-9]{1,12}")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Response:
    status: int
    body: str
    content_type: str = "text/plain; charset=utf-8"
    allow: str | None = None

    @classmethod
    def json(cls, status: int, document: object) -> "Response":
        return cls(status, json.dumps(document) + "\n", "application/json")

    def head(self, length: int) -> bytes:
        lines = [
            f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}",
            f"Content-Type: {self.content_type}",
            f"Content-Length: {length}",
            "Cache-Control: no-store",
            "X-Content-Type-Options: nosniff",
            "Connection: close",
            *([f"Allow: {self.allow}"] if self.allow else []),
        ]
        return "\r\n".join([*lines, "", ""]).encode()


@dataclass(frozen=True)
class Route:
    method: str
    answer: Callable[[bytes], Awaitable[Response]]
    """Is given the request's body."""
    longest_body: int = 0


class WebServer:
    def __init__(self, routes: Mapping[str, Route], patience: float = 5) -> None:
        """A client has `patience` seconds for the whole exchange."""
        self._routes, self._patience = routes, patience
        self._server: asyncio.Server | None = None
        self._clients: list[asyncio.StreamWriter] = []
        self.address: tuple[str, int] | None = None

    async def open(self, address: tuple[str, int]) -> None:
        """Raises OSError if the address cannot be had."""
        self.close()
        self._server = await asyncio.start_server(self._serve, *address, limit=_LONGEST_HEAD)
        self.address = address

    def close(self) -> None:
        if self._server:
            self._server.close()
        for client in self._clients:
            client.transport.abort()
        self._server = self.address = None

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The oldest makes room, so that idle connections cannot shut a health check out.
        if len(self._clients) >= MOST_CLIENTS:
            self._clients.pop(0).transport.abort()
        self._clients.append(writer)
        try:
            with suppress(OSError, EOFError, asyncio.CancelledError):
                async with asyncio.timeout(self._patience):
                    await self._exchange(reader, writer)
        finally:
            writer.transport.abort()
            if writer in self._clients:
                self._clients.remove(writer)

    async def _exchange(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            method, path, headers = await _read_head(reader)
        except ValueError as error:
            method, response = "", Response(400, f"{error}\n")
        else:
            response = await self._respond(method, path, headers, reader)
        body = response.body.encode(errors="replace")
        writer.write(response.head(len(body)) + (b"" if method == "HEAD" else body))
        writer.write_eof()
        # Closing with input unread would reset the connection, and the answer could be lost.
        for _ in range(64):
            if not await reader.read(_LONGEST_HEAD):
                break
        writer.close()
        await writer.wait_closed()

    async def _respond(
        self, method: str, path: str, headers: Mapping[bytes, bytes], reader: asyncio.StreamReader
    ) -> Response:
        route = self._routes.get(path)
        if route is None:
            return Response(404, f"Try {' or '.join(self._routes)}\n")
        methods = ["GET", "HEAD"] if route.method == "GET" else [route.method]
        if method not in methods:
            return Response(405, f"Use {route.method}\n", allow=", ".join(methods))
        length = headers.get(b"content-length", b"0")
        if b"transfer-encoding" in headers or not _LENGTH.fullmatch(length):
            return Response(411, "A body needs a Content-Length\n")
        if int(length) > route.longest_body:
            return Response(413, f"The body may be at most {route.longest_body} bytes\n")
        body = await reader.readexactly(int(length))
        try:
            return await route.answer(body)
        except Exception:
            log.exception("%s failed", path)
            return Response(500, "The daemon's log has the cause\n")


async def _read_head(reader: asyncio.StreamReader) -> tuple[str, str, dict[bytes, bytes]]:
    """Raises ValueError for what is not HTTP, or too long."""
    request = _REQUEST_LINE.fullmatch(await reader.readline())
    if not request:
        raise ValueError("This is not an HTTP request")
    headers, size = {}, 0
    while (line := await reader.readline()).strip():
        if (size := size + len(line)) > _LONGEST_HEAD:
            raise ValueError("The headers are too long")
        name, _, value = line.partition(b":")
        headers[name.lower()] = value.strip()
    return request[1].decode(), request[2].decode(errors="replace"), headers
