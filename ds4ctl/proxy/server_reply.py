"""Asking the server, and what can be learnt from a reply while its bytes pass unchanged."""

import asyncio
import re
import socket
from collections.abc import AsyncGenerator
from contextlib import suppress

import h11
import msgspec

from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.own_replies import MODELS_PATH, Headers
from ds4ctl.units import KIB, MIB

Address = tuple[str, int]

_CONNECT_SECONDS = 2
_PIECE_BYTES = 64 * KIB
_LONGEST_ERROR = 16 * KIB
_LONGEST_MODEL_LIST = MIB
_MODEL_LIST_SECONDS = 10
_LAST_EVENT = re.compile(
    rb"\n(?:data: ?\[DONE\]|event: ?(?:message_stop|error)"
    rb'|(?:event: ?|data: ?\{"type": ?")response\.(?:completed|incomplete|failed))'
)
# The start of the last event can be split between two reads.
_OVERLAP_BYTES = 48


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


class _ErrorDetails(msgspec.Struct):
    n_prompt_tokens: int | None = None
    n_ctx: int | None = None


class _ErrorReply(msgspec.Struct):
    error: _ErrorDetails


class ServerReply:
    def __init__(self, *, keep_bytes: int = 0) -> None:
        """A reply's body is not kept unless it is an error, or `keep_bytes` asks for it."""
        self._parser = h11.Connection(h11.CLIENT)
        self._keep_bytes = keep_bytes
        self._tail = b"\n"
        self._is_event_stream = self._has_last_event = self._has_ended = False
        self.has_begun = False
        self.status: int | None = None
        self.headers: Headers = ()
        self.body = b""

    async def ask(self, server: socket.socket, head: h11.Request, body: bytes | bytearray) -> None:
        loop = asyncio.get_running_loop()
        # A server that stops reading may have sent an error first.
        with suppress(OSError):
            await loop.sock_sendall(server, self._parser.send(head) or b"")
            await loop.sock_sendall(server, body)

    async def pieces(self, server: socket.socket) -> AsyncGenerator[bytes]:
        """The reply's bytes as they come. The caller hands each piece to `read`, after passing it on."""
        while not self._has_ended:
            try:
                piece = await asyncio.get_running_loop().sock_recv(server, _PIECE_BYTES)
            except OSError:
                return
            if not piece:
                self.read(b"")
                return
            self.has_begun = True
            yield piece
            # A server that never pauses must not keep the other clients waiting.
            await asyncio.sleep(0)

    def read(self, piece: bytes) -> None:
        if self._parser.their_state is h11.ERROR:
            return
        self._parser.receive_data(piece)
        with suppress(h11.RemoteProtocolError):
            while isinstance(event := self._parser.next_event(), h11.Event) and not self._has_ended:
                if isinstance(event, h11.Response):
                    self._read_head(event)
                elif isinstance(event, h11.Data):
                    self._read_data(bytes(event.data))
                elif not isinstance(event, h11.InformationalResponse):
                    self._has_ended = True

    def _read_head(self, head: h11.Response) -> None:
        self.status, self.headers = head.status_code, head.headers.raw_items()
        self._is_event_stream = dict(head.headers).get(b"content-type", b"").startswith(b"text/event-stream")
        if self.status >= 400:
            self._keep_bytes = _LONGEST_ERROR

    def _read_data(self, data: bytes) -> None:
        self.body += data[: max(self._keep_bytes - len(self.body), 0)]
        if not self._is_event_stream:
            return
        recent = self._tail + data
        self._has_last_event = self._has_last_event or bool(_LAST_EVENT.search(recent))
        self._tail = recent[-_OVERLAP_BYTES:]

    @property
    def is_complete(self) -> bool:
        """A stream has no length, so only its last event tells its end from the server's death."""
        return self._has_last_event if self._is_event_stream else self._has_ended

    def error(self) -> tuple[ErrorKind | None, int | None, int | None]:
        """What the server reported; and for a full context, the tokens of the prompt and of the context."""
        if (self.status or 0) < 400:
            return None, None, None
        with suppress(ValueError, RecursionError):
            details = msgspec.json.decode(self.body, type=_ErrorReply).error
            if details.n_prompt_tokens is not None and details.n_ctx is not None:
                return ErrorKind.CONTEXT_FULL, details.n_prompt_tokens, details.n_ctx
        return ErrorKind.REJECTED, None, None


async def fetch_model_list(address: Address) -> ServerReply | None:
    """None if the server gives no whole answer."""
    if not (server := await connect(address)):
        return None
    reply = ServerReply(keep_bytes=_LONGEST_MODEL_LIST)
    headers = [("Host", f"{address[0]}:{address[1]}"), ("Connection", "close")]
    with server, suppress(TimeoutError):
        async with asyncio.timeout(_MODEL_LIST_SECONDS):
            await reply.ask(server, h11.Request(method="GET", target=MODELS_PATH, headers=headers), b"")
            async for piece in reply.pieces(server):
                reply.read(piece)
    return reply if reply.is_complete and len(reply.body) < _LONGEST_MODEL_LIST else None
