"""The requests inside the proxy, and when each of them may go to the server."""

import asyncio
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.limits import Limits
from ds4ctl.proxy.messages import Mode, Orders
from ds4ctl.proxy.own_replies import Headers, OwnReply, Refusal, reply_without_server
from ds4ctl.proxy.request import Request
from ds4ctl.proxy.server_reply import Address, connect, fetch_model_list
from ds4ctl.units import MIB, format_size

_RETRY_SECONDS = 0.1
_MODEL_LIST_RETRY_SECONDS = 0.5
# A dying server's port can take one more connection, which would use up the only resend.
_RESEND_SECONDS = 0.25
# ds4 queues a request once it has tokenized it, so a short one could pass a long one that was sent first.
_HEAD_START_SECONDS = 0.05
_HEAD_START_SECONDS_PER_BYTE = 0.5 / MIB
_TRY_LATER = "Try again when `ds4ctl status` shows fewer."


class Traffic:
    def __init__(self, orders: Orders, limits: Limits, on_change: Callable[[], None]) -> None:
        self.orders, self.limits, self._on_change = orders, limits, on_change
        self.model_list: bytes | None = None
        self.cors_headers: Headers = ()
        self.last_use: float | None = None
        self.last_byte: float | None = None
        self._requests = dict[Request, asyncio.Event]()
        """In order of arrival, each with the event that makes it look at the orders again."""
        self._kept_bytes = 0
        self._is_unreachable = False
        self._delayed = set[Request]()
        """The completions that have waited for a server that was away."""
        self._ahead: Request | None = None
        self._not_before = 0.0
        self._model_list_fetch: asyncio.Task[None] | None = None
        self.obey(orders)

    def obey(self, orders: Orders) -> None:
        before, self.orders = self.orders, orders
        self.model_list = self.model_list or orders.model_list
        if _target(before) != _target(orders) or not self._model_list_fetch:
            self._is_unreachable = False
            if self._model_list_fetch:
                self._model_list_fetch.cancel()
            if orders.mode is Mode.FORWARD:
                self._model_list_fetch = asyncio.create_task(self._fetch_model_list())
        self._wake_all()

    async def _fetch_model_list(self) -> None:
        while not (reply := await fetch_model_list(_address(self.orders))):
            await asyncio.sleep(_MODEL_LIST_RETRY_SECONDS)
        if reply.status == 200:
            self.model_list = reply.body
            self.cors_headers = [h for h in reply.headers if h[0].lower().startswith(b"access-control-")]
            self._on_change()

    @property
    def completions(self) -> list[Request]:
        return [request for request in self._requests if request.is_completion]

    @property
    def is_server_away(self) -> bool:
        return self.orders.mode is not Mode.FORWARD or self._is_unreachable

    def check_room(self, request: Request, more_bytes: int) -> None:
        limits = self.limits
        if len(request.body) + more_bytes > limits.body_bytes:
            message = f"The body is over {format_size(limits.body_bytes)}. Shorten the conversation."
            raise Refusal(413, ErrorKind.TOO_LARGE, message)
        if len(self._requests) >= limits.requests:
            message = f"{limits.requests} requests are held or open, which is the limit. {_TRY_LATER}"
            raise Refusal(503, ErrorKind.OVERLOADED, message)
        if self._kept_bytes + more_bytes > limits.kept_bytes:
            message = f"Waiting requests would take over {format_size(limits.kept_bytes)}. {_TRY_LATER}"
            raise Refusal(503, ErrorKind.OVERLOADED, message)

    def add_to_body(self, request: Request, data: bytes) -> None:
        self.check_room(request, len(data))
        request.body += data
        self._kept_bytes += len(data)

    def replace_body(self, request: Request, body: bytearray) -> None:
        self._kept_bytes += len(body) - len(request.body)
        request.body = body

    @contextmanager
    def admitted(self, request: Request) -> Iterator[None]:
        self.check_room(request, 0)
        request.body_bytes = len(request.body)
        self._requests[request] = asyncio.Event()
        self._note_use(request)
        try:
            yield
        finally:
            del self._requests[request]
            self._delayed.discard(request)
            self._make_way(request)
            self._note_use(request)

    def _note_use(self, request: Request) -> None:
        if request.is_completion:
            self.last_use = time.time()
            self._on_change()

    async def wait_for_server(self, request: Request) -> socket.socket | OwnReply:
        """A connection on which the request counts as open, or the proxy's own answer. Raises Refusal."""
        began, held_before = time.monotonic(), request.held_seconds
        try:
            while True:
                self._requests[request].clear()
                if self._may_go(request) and (server := await self._connect()):
                    self._open(request)
                    return server
                seconds_left = self.orders.hold_seconds - held_before - (time.monotonic() - began)
                if self.is_server_away and (reply := self._without_server(request, seconds_left)):
                    return reply
                # Only the first completion tries the port. The others sleep until they are first.
                is_trying = self.orders.mode is Mode.FORWARD and self._is_next(request)
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._pause() if is_trying else max(seconds_left, 0.01)):
                        await self._requests[request].wait()
        finally:
            request.held_seconds = held_before + time.monotonic() - began

    def _is_next(self, request: Request) -> bool:
        return not request.is_completion or request is self._first_held()

    def _first_held(self) -> Request | None:
        return next((r for r in self._requests if r.is_completion and not r.is_open), None)

    def _may_go(self, request: Request) -> bool:
        is_time = time.monotonic() >= self._not_before or not (request.is_completion or request.was_resent)
        return self.orders.mode is Mode.FORWARD and is_time and self._is_next(request)

    def _pause(self) -> float:
        early = self._not_before - time.monotonic()
        return min(early, _RETRY_SECONDS) if early > 0 else _RETRY_SECONDS

    async def _connect(self) -> socket.socket | None:
        orders = self.orders
        server = await connect(_address(orders))
        # The daemon may have been told meanwhile that the server is drained. From this check until the
        # request counts as open, nothing is awaited.
        if _target(orders) != _target(self.orders):
            if server:
                server.close()
            return None
        if not server and not self._is_unreachable:
            self._wake_all()
        self._is_unreachable = not server
        return server

    def _without_server(self, request: Request, seconds_left: float) -> OwnReply | None:
        orders = self.orders
        next_step = orders.next_step or "Run `ds4ctl status` on the server's machine."
        if orders.mode is Mode.REFUSE:
            raise Refusal(503, ErrorKind.REFUSED, f"{orders.cause or 'The server is stopped.'} {next_step}")
        if reply := reply_without_server(request, orders.mode, self.model_list):
            return reply
        if seconds_left <= 0:
            cause = orders.cause or "The server does not take connections."
            waited = f"The request waited for {orders.hold_seconds:g} s, which is proxy.hold_seconds."
            raise Refusal(503, ErrorKind.WAIT_RAN_OUT, f"{waited} {cause} {next_step}")
        if request.is_completion and request not in self._delayed:
            self._delayed.add(request)
            self._on_change()
        return None

    def _open(self, request: Request) -> None:
        request.is_open, request.forwarded = True, time.time()
        if request in self._delayed:
            head_start = _HEAD_START_SECONDS + request.body_bytes * _HEAD_START_SECONDS_PER_BYTE
            self._ahead, self._not_before = request, time.monotonic() + head_start
        self._wake_first()
        self._on_change()

    def note_answer(self, request: Request) -> None:
        request.is_answered = True
        self.replace_body(request, bytearray())
        self._make_way(request)
        self._on_change()

    def hold_again(self, request: Request) -> None:
        """The request keeps its place, ahead of those that came after it."""
        request.is_open, request.was_resent = False, True
        self._ahead, self._not_before = None, time.monotonic() + _RESEND_SECONDS
        self._on_change()

    def note_progress(self) -> None:
        before, self.last_byte = self.last_byte, time.time()
        if before is None or int(before) != int(self.last_byte):
            self._on_change()

    def _make_way(self, request: Request) -> None:
        if request is self._ahead:
            self._ahead, self._not_before = None, 0
        self._wake_first()

    def _wake_first(self) -> None:
        if first := self._first_held():
            self._requests[first].set()

    def _wake_all(self) -> None:
        for event in self._requests.values():
            event.set()


def _address(orders: Orders) -> Address:
    return orders.server_host, orders.server_port


def _target(orders: Orders) -> tuple[Mode, Address]:
    return orders.mode, _address(orders)
