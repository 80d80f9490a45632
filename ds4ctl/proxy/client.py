"""The connection to one client. It carries one request, as a connection to ds4 does."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import h11

from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.limits import Limits
from ds4ctl.proxy.own_replies import Refusal
from ds4ctl.proxy.server_reply import reset_on_close
from ds4ctl.units import KIB, MIB

_PIECE_BYTES = MIB
_CHUNKED_PIECE_BYTES = 16 * KIB


class ClientGone(Exception):
    def __init__(self, kind: ErrorKind = ErrorKind.CLIENT_LEFT) -> None:
        self.kind = kind


class Client:
    def __init__(self, connection: socket.socket, limits: Limits) -> None:
        self._socket, self._limits = connection, limits
        self._loop = asyncio.get_running_loop()
        self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=limits.head_bytes)
        self.last_heard = self._loop.time()
        self.has_spoken = False
        connection.setblocking(False)
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    async def read_head(self) -> h11.Request:
        room, seconds = self._limits.head_bytes, self._limits.head_seconds
        deadline = self._loop.time() + seconds
        while not isinstance(head := self._next_event(), h11.Request):
            if not room:
                limit = f"{self._limits.head_bytes // KIB} KiB"
                raise Refusal(431, ErrorKind.TOO_LARGE, f"The headers are over {limit}. Send fewer.")
            try:
                data = await self._receive(room, deadline)
            except TimeoutError:
                raise _too_slow(f"The headers took over {seconds:g} s to arrive.") from None
            self._parser.receive_data(data)
            room -= len(data)
        return head

    async def read_body(self, length: int | None, on_piece: Callable[[bytes], None]) -> None:
        """`length` is None for a chunked body."""
        if self._parser.they_are_waiting_for_100_continue:
            await self.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        deadline = self._loop.time() + self._limits.body_seconds
        if length is not None:
            # These bytes need no parsing, and the parser would copy each of them twice.
            on_piece(piece := self._parser.trailing_data[0][:length])
            while length := length - len(piece):
                on_piece(piece := await self._receive_body(min(length, _PIECE_BYTES), deadline))
            return
        while not isinstance(event := self._next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                on_piece(bytes(event.data))
            else:
                # Small chunks are slow to parse, and must not keep the other clients waiting.
                await asyncio.sleep(0)
                self._parser.receive_data(await self._receive_body(_CHUNKED_PIECE_BYTES, deadline))

    def _next_event(self) -> object:
        try:
            return self._parser.next_event()
        except (h11.RemoteProtocolError, ValueError):
            # The parser's own message quotes the request, which may hold a key.
            message = "This is not a valid HTTP/1.1 request. Use an http:// address, as there is no TLS."
            raise Refusal(400, ErrorKind.BAD_REQUEST, message) from None

    async def _receive_body(self, most: int, deadline: float) -> bytes:
        silent, whole = self._limits.silent_seconds, self._limits.body_seconds
        try:
            return await self._receive(most, min(deadline, self._loop.time() + silent))
        except TimeoutError:
            raise _too_slow(f"The body paused for {silent:g} s, or took over {whole:g} s.") from None

    async def _receive(self, most: int, deadline: float) -> bytes:
        """Raises TimeoutError."""
        try:
            try:
                data = self._socket.recv(most)
            except BlockingIOError:
                async with asyncio.timeout_at(deadline):
                    data = await self._loop.sock_recv(self._socket, most)
        except TimeoutError:
            raise
        except OSError:
            raise ClientGone from None
        if not data:
            raise ClientGone
        self.last_heard, self.has_spoken = self._loop.time(), True
        return data

    async def send(self, data: bytes) -> None:
        try:
            async with asyncio.timeout(self._limits.silent_seconds):
                await self._loop.sock_sendall(self._socket, data)
        except TimeoutError:
            raise ClientGone(ErrorKind.CLIENT_STALLED) from None
        except OSError:
            raise ClientGone from None

    def has_left(self) -> bool:
        """Whatever follows the request is thrown away, since the reply closes the connection."""
        try:
            return not self._socket.recv(64 * KIB)
        except BlockingIOError:
            return False
        except OSError:
            return True

    @contextmanager
    def on_leaving(self, callback: Callable[[], object], after_seconds: float = 0) -> Iterator[None]:
        timers: list[asyncio.TimerHandle] = []

        def check() -> None:
            if self.has_left():
                self._loop.remove_reader(descriptor)
                timers.append(self._loop.call_later(after_seconds, callback))

        descriptor = self._socket.fileno()
        self._loop.add_reader(descriptor, check)
        try:
            yield
        finally:
            self._loop.remove_reader(descriptor)
            for timer in timers:
                timer.cancel()

    def reset_on_close(self) -> None:
        """A reply that breaks off must not look whole."""
        reset_on_close(self._socket)

    async def discard_the_rest(self) -> None:
        """Closing with bytes unread would reset the connection, and the client could lose its refusal."""
        left = asyncio.Event()
        with suppress(OSError), self.on_leaving(left.set):
            self._socket.shutdown(socket.SHUT_WR)
            await asyncio.wait_for(left.wait(), self._limits.discard_seconds)


def _too_slow(cause: str) -> Refusal:
    return Refusal(408, ErrorKind.CLIENT_STALLED, f"{cause} Check the network, and send the request again.")
