"""The HTTP port of `metrics.listen`, within the limits of docs/limits.md. A connection gets one answer."""

import asyncio
import json
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

import h11

from ds4ctl.api.status import DaemonStatus
from ds4ctl.daemon.monitoring.health import unhealthy_reason
from ds4ctl.daemon.monitoring.monitor import Monitor
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.routing.scorer import Scorer
from ds4ctl.proxy.web_guard import why_refused
from ds4ctl.routing.envelope import LONGEST_ENVELOPE, SCORER_PATH, label, read_envelope
from ds4ctl.units import KIB

MOST_CLIENTS = 32
CLIENT_SECONDS = 5
LONGEST_HEAD = 16 * KIB
_RETRY_SECONDS = 15

log = logging.getLogger(__name__)


class _Answer(NamedTuple):
    status: int
    text: str
    content_type: str = "text/plain; charset=utf-8"
    allow: bytes = b""


class _Client:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._http = h11.Connection(h11.SERVER, LONGEST_HEAD)

    async def next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            if self._http.they_are_waiting_for_100_continue:
                self._send(h11.InformationalResponse(status_code=100, headers=[]))
            self._http.receive_data(await self._reader.read(64 * KIB))
        return event

    async def read_body(self, head: h11.Request, limit: int) -> bytes | None:
        """None if the body is over the limit."""
        if int(dict(head.headers).get(b"content-length", 0)) > limit:
            return None
        body = bytearray()
        while len(body) <= limit and isinstance(event := await self.next_event(), h11.Data):
            body += event.data
        return bytes(body) if len(body) <= limit else None

    def answer(self, answer: _Answer, with_body: bool) -> None:
        body = answer.text.encode(errors="replace")
        headers = [
            (b"content-type", answer.content_type.encode()),
            (b"content-length", b"%d" % len(body)),
            (b"cache-control", b"no-store"),
            (b"x-content-type-options", b"nosniff"),
            (b"connection", b"close"),
            *([(b"allow", answer.allow)] if answer.allow else []),
        ]
        self._send(
            h11.Response(status_code=answer.status, headers=headers, reason=HTTPStatus(answer.status).phrase)
        )
        if with_body:
            self._send(h11.Data(body))

    def _send(self, event: h11.Event) -> None:
        self._writer.write(self._http.send(event) or b"")


class Listener:
    def __init__(
        self, node: Node, monitor: Monitor, scorer: Scorer, status: Callable[[], Awaitable[DaemonStatus]]
    ) -> None:
        self._node, self._monitor, self._scorer, self._status = node, monitor, scorer, status
        self._host = ""
        self._clients: list[asyncio.StreamWriter] = []
        # Each path has its methods, the limit for its body, and its handler.
        self._routes = {
            "/health": ((b"GET", b"HEAD"), 0, self._health),
            "/metrics": ((b"GET", b"HEAD"), 0, self._metrics),
            SCORER_PATH: ((b"POST",), LONGEST_ENVELOPE, self._route),
        }

    async def listen_until_changed(self) -> None:
        """Returns when the setting changes, or when it is time to try a busy port again."""
        node, server, problem = self._node, None, None
        if address := node.config.metrics.listen:
            self._host = address[0]
            try:
                server = await asyncio.start_server(self._serve, *address)
            except (OSError, ValueError) as error:
                problem = _cannot_listen(address, error)
        try:
            node.warn("metrics", problem)
            timeout = _RETRY_SECONDS if problem else None
            await node.changes.until(lambda: node.config.metrics.listen != address, timeout)
        finally:
            if server:
                server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The oldest client makes room, so that idle connections cannot shut a health check out.
        if len(self._clients) >= MOST_CLIENTS:
            self._clients.pop(0).transport.abort()
        self._clients.append(writer)
        with suppress(OSError, asyncio.CancelledError):
            async with asyncio.timeout(CLIENT_SECONDS):
                await self._converse(_Client(reader, writer))
                writer.close()
                await writer.wait_closed()
        writer.transport.abort()
        with suppress(ValueError):
            self._clients.remove(writer)

    async def _converse(self, client: _Client) -> None:
        with_body = True
        try:
            if not isinstance(head := await client.next_event(), h11.Request):
                return
            with_body = head.method != b"HEAD"
            answer = await self._answer(client, head)
        except h11.RemoteProtocolError:
            answer = _Answer(400, "This is not a valid HTTP request\n")
        except ConnectionError:
            return
        except Exception:
            log.exception("an HTTP request failed")
            answer = _Answer(500, "The daemon's log has the cause\n")
        client.answer(answer, with_body)

    async def _answer(self, client: _Client, head: h11.Request) -> _Answer:
        if refusal := self._why_refused(head):
            return _Answer(403, f"{refusal}\n")
        if not (route := self._routes.get(head.target.decode("latin-1").partition("?")[0])):
            return _Answer(404, "Try /health or /metrics\n")
        methods, limit, handler = route
        if head.method not in methods:
            return _Answer(405, "This path does not take that method\n", allow=b", ".join(methods))
        if (body := await client.read_body(head, limit)) is None:
            return _Answer(413, f"The body is over the limit of {limit} bytes\n")
        return await handler(body)

    def _why_refused(self, head: h11.Request) -> str | None:
        headers = {name: value.decode("latin-1") for name, value in head.headers}
        host, origin, proxy = headers.get(b"host"), headers.get(b"origin"), self._node.config.proxy
        return why_refused(host, origin, self._host, proxy.allowed_hosts, proxy.allowed_origins)

    async def _health(self, _body: bytes) -> _Answer:
        reason = unhealthy_reason(self._node)
        text = json.dumps({"healthy": reason is None, "state": self._node.server.state, "reason": reason})
        return _Answer(200 if reason is None else 503, f"{text}\n", "application/json")

    async def _metrics(self, _body: bytes) -> _Answer:
        from ds4ctl.daemon.monitoring.metrics import CONTENT_TYPE, render_metrics

        status, node, monitor = await self._status(), self._node, self._monitor
        healthy = unhealthy_reason(node) is None
        text = render_metrics(status, healthy, list(node.warnings), monitor.alert_counts, node.index.work)
        return _Answer(200, text.decode(), CONTENT_TYPE)

    async def _route(self, body: bytes) -> _Answer:
        if not await self._scorer.has_nodes():
            return _Answer(404, "The config has no [nodes]\n")
        try:
            envelope = read_envelope(body)
        except ValueError:
            return _Answer(400, "The first line is not the gateway's\n")
        chosen, is_any_known = await self._scorer.route(envelope)
        if not chosen:
            return _Answer(503 if is_any_known else 404, "No node can take it\n")
        return _Answer(200, f"{label(chosen)}\n")


def _cannot_listen(address: tuple[str, int], error: Exception) -> str:
    # asyncio's own message repeats the address. A failed lookup has a negative number, with no text.
    number = getattr(error, "errno", None) or 0
    cause = os.strerror(number) if number > 0 else error
    return (
        f"Cannot serve metrics on {address[0]} port {address[1]}: {cause}. "
        "The daemon keeps trying; free the port, or change metrics.listen."
    )
