"""The proxy as a whole: it accepts clients, obeys a daemon while there is one, and reports to it."""

import asyncio
import os
import socket
import traceback
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ds4ctl import __version__
from ds4ctl.proxy.client import Client
from ds4ctl.proxy.daemon_watch import log, watch_daemon
from ds4ctl.proxy.exchange import Exchange
from ds4ctl.proxy.gate import Gate
from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.limits import Limits
from ds4ctl.proxy.link import LinkToDaemon, link_to_daemon
from ds4ctl.proxy.messages import Cancel, Mode, Orders, Report
from ds4ctl.proxy.own_replies import Refusal
from ds4ctl.proxy.recorder import Recorder
from ds4ctl.proxy.traffic import Traffic
from ds4ctl.units import MIB

_FIRST_ORDERS_SECONDS = 60
# Changes that come together make one report, and a request that goes straight through is not seen as held.
_REPORT_SECONDS = 0.005
_MOST_UNSENT_BYTES = MIB
_SLOW_DAEMON_SECONDS = 0.5
_ACCEPT_RETRY_SECONDS = 0.1
_SILENT_AT_RETIREMENT_SECONDS = 2
_CANCELLED = "The operator ended this request with `ds4ctl cancel`."


class Proxy:
    def __init__(self, public: socket.socket, control: socket.socket, limits: Limits) -> None:
        self._public, self._control, self._limits = public, control, limits
        self._loop = asyncio.get_running_loop()
        self._traffic: Traffic | None = None
        self._exchanges = dict[Exchange, asyncio.Task[None]]()
        self._gate = Gate()
        self._link: LinkToDaemon | None = None
        self._tasks = set[asyncio.Task[None]]()
        self._serial: int | None = None
        self._last_report: Report | None = None
        self._report_timer: asyncio.TimerHandle | None = None
        self._is_retiring = False
        self._done = asyncio.Event()

    async def run(self) -> None:
        """Returns when the proxy has retired."""
        self._listen(self._control, lambda connection: self._start(self._follow_daemon(connection)))
        self._loop.call_later(_FIRST_ORDERS_SECONDS, self._retire_unless_ordered)
        await self._done.wait()
        self._report()
        if self._link:
            self._link.close()

    def _retire_unless_ordered(self) -> None:
        if not self._traffic:
            self.retire()

    def retire(self) -> None:
        if not self._is_retiring:
            self._is_retiring = True
            for listener in (self._public, self._control):
                self._loop.remove_reader(listener)
                listener.close()
            self._loop.call_later(_SILENT_AT_RETIREMENT_SECONDS, self._drop_silent_clients)
            self._report()
            self._end_if_retired()

    def _drop_silent_clients(self) -> None:
        for exchange, task in self._exchanges.items():
            if not exchange.client.has_spoken or exchange.has_own_reply:
                task.cancel()

    def _end_if_retired(self) -> None:
        if self._is_retiring and not self._exchanges:
            self._done.set()

    def _listen(self, listener: socket.socket, on_connection: Callable[[socket.socket], None]) -> None:
        def accept() -> None:
            try:
                connection, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                # There is no descriptor left, and the connection waits in the system's queue.
                self._loop.remove_reader(listener)
                self._loop.call_later(_ACCEPT_RETRY_SECONDS, self._listen, listener, on_connection)
                return
            on_connection(connection)

        if not self._is_retiring:
            listener.setblocking(False)
            self._loop.add_reader(listener, accept)

    def _on_client(self, traffic: Traffic, recorder: Recorder, connection: socket.socket) -> None:
        if len(self._exchanges) >= self._limits.arriving:
            self._drop_quietest_client()
        exchange = Exchange(Client(connection, self._limits), traffic, self._gate, recorder)

        # A task that is cancelled before it starts runs no `finally`, so this is a callback.
        def clean_up(task: asyncio.Task[None]) -> None:
            connection.close()
            del self._exchanges[exchange]
            if not task.cancelled() and (error := task.exception()):
                # The error's own message is left out, because it could quote a prompt or a key.
                trace = "".join(traceback.format_tb(error.__traceback__))
                log(f"A request failed with {type(error).__name__}:\n{trace}")
            self._end_if_retired()

        self._exchanges[exchange] = asyncio.create_task(exchange.run())
        self._exchanges[exchange].add_done_callback(clean_up)

    def _drop_quietest_client(self) -> None:
        arriving = [e for e, task in self._exchanges.items() if not e.is_admitted and not task.cancelling()]
        if len(arriving) >= self._limits.arriving:
            self._exchanges[min(arriving, key=lambda exchange: exchange.client.last_heard)].cancel()

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _follow_daemon(self, connection: socket.socket) -> None:
        try:
            link = await link_to_daemon(connection, self._public)
        except OSError:
            connection.close()
            return
        # Only one daemon runs in a home, so an earlier link is dead.
        if self._link:
            self._link.close()
        self._link, self._serial = link, None
        self._report()
        while (message := await link.receive()) is not None and link is self._link:
            if isinstance(message, Orders):
                await self._gate.read_key(message)
                self._obey(message)
            elif isinstance(message, Cancel):
                self._cancel(message.request_id)
            else:
                self.retire()
        link.close()
        if link is self._link:
            self._link = None
            self._go_on_without_daemon()

    def _obey(self, orders: Orders) -> None:
        if self._traffic:
            self._traffic.obey(orders)
        else:
            self._traffic = Traffic(orders, self._limits, self._on_change)
            recorder = Recorder(Path(orders.journal))
            self._listen(self._public, partial(self._on_client, self._traffic, recorder))
            self._start(watch_daemon(self._traffic, lambda: bool(self._link), lambda: self._is_retiring))
        self._serial = orders.serial
        self._report()

    def _cancel(self, request_id: str | int) -> None:
        for exchange in self._exchanges:
            if exchange.request and exchange.request.entry.request_id == request_id:
                exchange.end_with(Refusal(400, ErrorKind.CANCELLED, _CANCELLED, is_final=True))

    def _go_on_without_daemon(self) -> None:
        """Nobody is left to end a hold, so requests go to the server if it is there and is verified."""
        if self._traffic and (orders := self._traffic.orders).mode in (Mode.HOLD, Mode.FORWARD):
            mode, problem = Mode.FORWARD, "does not take connections"
            if orders.is_server_unverified:
                mode, problem = Mode.HOLD, "has not been verified"
            cause = f"The server {problem}, and ds4ctl's daemon is not running."
            next_step = "Run `ds4ctl up` on the server's machine."
            self._traffic.obey(
                replace(orders, mode=mode, is_draining=False, cause=cause, next_step=next_step)
            )
        self._on_change()

    def _on_change(self) -> None:
        if self._link and not self._report_timer:
            self._report_timer = self._loop.call_later(_REPORT_SECONDS, self._report, True)

    def _report(self, only_if_changed: bool = False) -> None:
        if self._report_timer:
            self._report_timer.cancel()
        self._report_timer = None
        link, traffic = self._link, self._traffic
        if not link:
            return
        if link.unsent_bytes > _MOST_UNSENT_BYTES:
            self._report_timer = self._loop.call_later(_SLOW_DAEMON_SECONDS, self._report)
            return
        report = Report(
            pid=os.getpid(),
            version=__version__,
            serial=self._serial,
            mode=traffic.orders.mode if traffic else None,
            is_retiring=self._is_retiring,
            pending=traffic.pending if traffic else (),
            last_use=traffic.last_use if traffic else None,
            last_byte=traffic.last_byte if traffic else None,
            wanted_preset=traffic.wanted_preset if traffic else None,
            key=self._gate.state,
            model_list=traffic.model_list if traffic else None,
        )
        if report != self._last_report or not only_if_changed:
            self._last_report = report
            link.send(report)
