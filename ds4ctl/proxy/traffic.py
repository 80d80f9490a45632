"""The requests inside the proxy: the room that they take, and their wait for the server."""

import asyncio
import socket
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.limits import Limits
from ds4ctl.proxy.messages import Mode, Orders, Pending
from ds4ctl.proxy.own_replies import OwnReply, Refusal, reply_without_server, with_presets
from ds4ctl.proxy.queue import RETRY_SECONDS, Queue, Turn
from ds4ctl.proxy.reasoning import ReasoningMemory
from ds4ctl.proxy.request import ClientRequest
from ds4ctl.proxy.server_reply import connect, fetch_model_list
from ds4ctl.units import KIB, format_size

_MODEL_LIST_RETRY_SECONDS = 0.5
_TICK_SECONDS = 0.05
_TRY_LATER = "Try again when `ds4ctl status` shows fewer."


class Traffic:
    def __init__(self, orders: Orders, limits: Limits, on_change: Callable[[], None]) -> None:
        self.orders, self.limits, self._on_change = orders, limits, on_change
        self.model_list: bytes | None = None
        self.last_use: float | None = None
        self.last_byte: float | None = None
        self.active_at = time.monotonic()
        """When the server last got a completion or sent a part of one."""
        self.reasoning = ReasoningMemory()
        self.has_arrival = asyncio.Event()
        self._queue = Queue(orders, time.monotonic())
        self._requests = dict[Turn, tuple[ClientRequest, asyncio.Event]]()
        """In order of arrival, each with the event that makes it look at its turn again."""
        self._kept_bytes = 0
        self._tick: asyncio.TimerHandle | None = None
        self._model_list_fetch: asyncio.Task[None] | None = None
        self.obey(orders)

    def obey(self, orders: Orders) -> None:
        before, self.orders = self.orders, orders
        self.model_list = self.model_list or orders.model_list
        if not orders.restore_reasoning:
            self.reasoning = ReasoningMemory()
        if (before.mode, before.address) != (orders.mode, orders.address) or not self._model_list_fetch:
            if self._model_list_fetch:
                self._model_list_fetch.cancel()
            if orders.mode is Mode.FORWARD:
                self._model_list_fetch = asyncio.create_task(self._fetch_model_list())
        with self.changing() as queue:
            queue.obey(orders)
        for _, event in self._requests.values():
            event.set()

    async def _fetch_model_list(self) -> None:
        while (body := await fetch_model_list(self.orders.address)) is None:
            await asyncio.sleep(_MODEL_LIST_RETRY_SECONDS)
        self.model_list = body or self.model_list
        self._on_change()

    @contextmanager
    def changing(self) -> Iterator[Queue]:
        """Every change to the queue goes through here, so that a free slot is filled at once."""
        queue = self._queue
        queue.advance(time.monotonic())
        yield queue
        for turn in (*queue.give_slots(), *filter(queue.has_run_out, queue.turns)):
            self._requests[turn][1].set()
        if not self._tick and not all(turn.has_slot for turn in queue.turns):
            self._tick = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._on_tick)
        self._on_change()

    def hold_during(self, work: Coroutine[Any, Any, None], client: str | None) -> None:
        """Gives no slot until the work has ended. Meanwhile, requests wait behind that client."""

        def release(task: asyncio.Task[None]) -> None:
            with self.changing() as queue:
                queue.holds.pop(task, None)

        task = asyncio.create_task(work)
        self._queue.hold(task, client)
        task.add_done_callback(release)

    def _on_tick(self) -> None:
        self._tick = None
        with self.changing():
            pass

    @property
    def completions(self) -> list[ClientRequest]:
        return [self._requests[turn][0] for turn in self._queue.turns]

    @property
    def pending(self) -> tuple[Pending, ...]:
        queue, behind = self._queue, tuple(self._queue.holds.values())
        return tuple(request.as_pending(queue.is_held(request.turn), behind) for request in self.completions)

    @property
    def wanted_preset(self) -> str | None:
        return self._queue.wanted_preset

    def check_room(self, request: ClientRequest, more_bytes: int) -> None:
        limits = self.limits
        if request.body_bytes + more_bytes > limits.body_bytes:
            message = f"The body is over {format_size(limits.body_bytes)}. Shorten the conversation."
            raise Refusal(413, ErrorKind.TOO_LARGE, message)
        if len(self._requests) >= limits.requests:
            message = f"{limits.requests} requests are held or open, which is the limit. {_TRY_LATER}"
            raise Refusal(503, ErrorKind.OVERLOADED, message)
        if self._kept_bytes + more_bytes > limits.kept_bytes:
            message = f"Waiting requests would take over {format_size(limits.kept_bytes)}. {_TRY_LATER}"
            raise Refusal(503, ErrorKind.OVERLOADED, message)

    def add_to_body(self, request: ClientRequest, piece: bytes) -> None:
        """The pieces are not joined, since most bodies are only passed on. Tiny ones would waste memory."""
        self.check_room(request, len(piece))
        if request.body and len(request.body[-1]) < KIB:
            request.body[-1] += piece
        else:
            request.body.append(piece)
        request.body_bytes += len(piece)
        self._kept_bytes += len(piece)

    def replace_body(self, request: ClientRequest, body: bytes) -> None:
        self._kept_bytes += len(body) - request.body_bytes
        request.body, request.body_bytes = [body], len(body)

    @contextmanager
    def admitted(self, request: ClientRequest) -> Iterator[None]:
        self.check_room(request, 0)
        self._requests[request.turn] = request, asyncio.Event()
        self._note_use(request, self._queue.add)
        self.has_arrival.set()
        try:
            yield
        finally:
            self._note_use(request, self._queue.remove)
            del self._requests[request.turn]

    def _note_use(self, request: ClientRequest, change: Callable[[Turn], None]) -> None:
        if request.is_completion:
            self.last_use = time.time()
            with self.changing():
                change(request.turn)

    async def wait_for_server(self, request: ClientRequest) -> socket.socket | OwnReply:
        """A connection on which the request counts as sent, or the proxy's own answer. Raises Refusal."""
        if not request.is_completion:
            return await self._wait_beside_queue(request)
        turn, event = request.turn, self._requests[request.turn][1]
        while True:
            event.clear()
            if turn.has_slot:
                server = await connect(self.orders.address)
                with self.changing() as queue:
                    (queue.note_connected if server else queue.note_unreachable)(turn)
                if server:
                    self.active_at = time.monotonic()
                    return server
            if turn.preset != self.orders.preset and (
                why := self.orders.failed_presets.get(turn.preset or "")
            ):
                raise Refusal(503, ErrorKind.REFUSED, why, is_final=True)
            self._check_may_wait(self._queue.has_run_out(turn))
            await event.wait()

    async def _wait_beside_queue(self, request: ClientRequest) -> socket.socket | OwnReply:
        """The server answers everything but a completion without a slot."""
        began = time.monotonic()
        while True:
            orders = self.orders
            if orders.mode is Mode.FORWARD:
                if orders.presets and request.model_asked_for in ("", *orders.presets):
                    self.model_list = await fetch_model_list(orders.address) or self.model_list
                elif server := await connect(orders.address):
                    return server
            self._check_may_wait(False)
            model_list = self.model_list and with_presets(self.model_list, orders.presets, orders.ctx)
            if reply := reply_without_server(request, orders.mode, model_list):
                return reply
            self._check_may_wait(time.monotonic() - began >= self.orders.hold_seconds)
            await asyncio.sleep(RETRY_SECONDS)

    def _check_may_wait(self, has_run_out: bool) -> None:
        orders = self.orders
        next_step = orders.next_step or "Run `ds4ctl status` on the server's machine."
        if orders.mode is Mode.REFUSE:
            raise Refusal(503, ErrorKind.REFUSED, f"{orders.cause or 'The server is stopped.'} {next_step}")
        if has_run_out:
            cause = orders.cause or "The server does not take connections."
            waited = f"The request waited for {orders.hold_seconds:g} s, which is proxy.hold_seconds."
            raise Refusal(503, ErrorKind.WAIT_RAN_OUT, f"{waited} {cause} {next_step}", is_final=True)

    def note_answer(self, request: ClientRequest) -> None:
        request.entry.answered = time.time()
        self.replace_body(request, b"")
        self._on_change()

    def note_progress(self) -> None:
        before, self.last_byte, self.active_at = self.last_byte, time.time(), time.monotonic()
        if before is None or int(before) != int(self.last_byte):
            self._on_change()
