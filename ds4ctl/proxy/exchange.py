"""One request's way through the proxy, from its first byte to the end of its reply."""

import asyncio
import socket
import time
from contextlib import aclosing, suppress
from functools import partial

from ds4ctl.proxy.client import Client, ClientGone
from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.keys import has_key
from ds4ctl.proxy.late_system_messages import inline_late_system_messages
from ds4ctl.proxy.messages import Finished
from ds4ctl.proxy.own_replies import OwnReply, Refusal, health_reply
from ds4ctl.proxy.request import Request
from ds4ctl.proxy.server_reply import ServerReply
from ds4ctl.proxy.traffic import Traffic

_NEEDS_KEY = (
    "The API key is missing or wrong. Send the key from proxy.api_key_file, "
    "as a bearer token or in the x-api-key header."
)
_DIED_TWICE = (
    "The server died twice before it answered this request, so the request is not sent again. "
    "Run `ds4ctl doctor` on the server's machine to see why."
)
_NOT_FOUND = (b"HTTP/1.1 404", b"HTTP/1.0 404")


class Exchange:
    """Cancelling `run` ends the request, and closes its connection to the server."""

    def __init__(self, request_id: int, client: Client, traffic: Traffic) -> None:
        self._request_id, self.client, self._traffic = request_id, client, traffic
        self._request: Request | None = None
        self._reply = ServerReply()
        self._own_status: int | None = None
        self._error: ErrorKind | None = ErrorKind.CLIENT_LEFT
        self.is_admitted = False

    async def run(self) -> None:
        try:
            self._request = request = Request(self._request_id, await self.client.read_head())
            try:
                await self._read(request)
                await self._serve(request)
            finally:
                self._traffic.replace_body(request, bytearray())
        except ClientGone as gone:
            self._error = gone.kind
        except Refusal as refusal:
            self._error = refusal.kind
            with suppress(ClientGone):
                await self._send_own(refusal.reply(self._request))

    async def _read(self, request: Request) -> None:
        traffic = self._traffic
        if (key_digest := traffic.orders.key_digest) and not has_key(request.head.headers, key_digest):
            raise Refusal(401, ErrorKind.BAD_KEY, _NEEDS_KEY)
        traffic.check_room(request, request.stated_length or 0)
        await self.client.read_body(request.stated_length, partial(traffic.add_to_body, request))
        if traffic.orders.inline_late_system_messages and request.is_completion:
            traffic.replace_body(request, inline_late_system_messages(request.path, request.body))

    async def _serve(self, request: Request) -> None:
        task = asyncio.current_task()
        assert task
        with self._traffic.admitted(request), self.client.on_leaving(task.cancel):
            self.is_admitted = True
            try:
                await self._forward(request)
            finally:
                self.is_admitted = False

    async def _forward(self, request: Request) -> None:
        while not isinstance(server := await self._traffic.wait_for_server(request), OwnReply):
            with server:
                await self._relay(request, server)
            if self.has_own_reply:
                return
            if self._reply.has_begun:
                self._error = ErrorKind.SERVER_DIED
                return
            if request.was_resent:
                raise Refusal(502, ErrorKind.SERVER_DIED, _DIED_TWICE)
            self._reply = ServerReply()
            self._traffic.hold_again(request)
        await self._send_own(server)

    async def _relay(self, request: Request, server: socket.socket) -> None:
        traffic, reply = self._traffic, self._reply
        # The event loop may not have seen it yet.
        if self.client.has_left():
            raise ClientGone
        head = request.head_for_server(without_keys=traffic.orders.key_digest is not None)
        await reply.ask(server, head, request.body)
        async with aclosing(reply.pieces(server)) as pieces:
            async for piece in pieces:
                if request.is_health_check and not request.is_answered and piece.startswith(_NOT_FOUND):
                    # ds4 has no such route, and a node must not look worse while it serves than asleep.
                    await self._send_own(health_reply("serving"))
                    return
                await self.client.send(piece)
                if not request.is_answered:
                    traffic.note_answer(request)
                reply.read(piece)
                if request.is_completion:
                    traffic.note_progress()

    async def _send_own(self, reply: OwnReply) -> None:
        self._own_status = reply.status
        await self.client.send(reply.encode(self._request, self._traffic.cors_headers))

    @property
    def has_own_reply(self) -> bool:
        return self._own_status is not None

    def finished(self) -> Finished | None:
        """The record of a completion that has ended."""
        if not (request := self._request) or not request.is_completion:
            return None
        error, prompt_tokens, context_tokens = self._reply.error()
        return Finished(
            request_id=request.request_id,
            path=request.path,
            client=request.client,
            arrived=request.arrived,
            held_seconds=request.held_seconds,
            forwarded=request.forwarded,
            ended=time.time(),
            status=self._own_status or self._reply.status,
            # Clients hang up as soon as they have read a stream's last event, and that is no error.
            error=error if self._reply.is_complete else self._error,
            prompt_tokens=prompt_tokens,
            context_tokens=context_tokens,
            was_resent=request.was_resent,
        )
