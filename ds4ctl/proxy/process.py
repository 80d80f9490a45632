"""The proxy as a whole: it accepts clients, obeys a daemon while there is one, and reports to it."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from msgspec.structs import replace

from ds4ctl import __version__
from ds4ctl.proxy.client import Client
from ds4ctl.proxy.exchange import Exchange
from ds4ctl.proxy.limits import Limits
from ds4ctl.proxy.link import LinkToDaemon, link_to_daemon
from ds4ctl.proxy.messages import Body, BodyWanted, Finished, Mode, ModelList, Orders, Report
from ds4ctl.proxy.traffic import Traffic
from ds4ctl.units import MIB

_FIRST_ORDERS_SECONDS = 60
# Changes that come together make one report, and a request that goes straight through is not seen as held.
_REPORT_SECONDS = 0.005
_KEPT_RECORDS = 1000
_MOST_UNSENT_BYTES = MIB
_SLOW_DAEMON_SECONDS = 0.5
_ACCEPT_RETRY_SECONDS = 0.1
_SILENT_AT_RETIREMENT_SECONDS = 2
# A daemon that is being replaced, or that a service manager restarts, comes back by itself.
_DAEMON_RETURN_SECONDS = 3
_DAEMON_RETRY_SECONDS = 30


class Proxy:
    def __init__(self, public: socket.socket, control: socket.socket, limits: Limits) -> None:
        self._public, self._control, self._limits = public, control, limits
        self._loop = asyncio.get_running_loop()
        self._traffic: Traffic | None = None
        self._exchanges = dict[Exchange, asyncio.Task[None]]()
        self._request_ids = count(1)
        self._link: LinkToDaemon | None = None
        self._link_tasks = set[asyncio.Task[None]]()
        self._serial: int | None = None
        self._records = deque[Finished](maxlen=_KEPT_RECORDS)
        self._reported_model_list: bytes | None = None
        self._report_timer: asyncio.TimerHandle | None = None
        self._daemon_starter: asyncio.Task[None] | None = None
        self._is_retiring = False
        self._done = asyncio.Event()

    async def run(self) -> None:
        """Returns when the proxy has retired."""
        self._listen(self._control, self._on_daemon)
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

    def _on_client(self, connection: socket.socket) -> None:
        assert self._traffic
        if len(self._exchanges) >= self._limits.arriving:
            self._drop_quietest_client()
        exchange = Exchange(next(self._request_ids), Client(connection, self._limits), self._traffic)

        # A task that is cancelled before it starts runs no `finally`, so this is a callback.
        def clean_up(task: asyncio.Task[None]) -> None:
            connection.close()
            del self._exchanges[exchange]
            if not task.cancelled() and (error := task.exception()):
                # The error's own message is left out, because it could quote a prompt or a key.
                trace = "".join(traceback.format_tb(error.__traceback__))
                _log(f"A request failed with {type(error).__name__}:\n{trace}")
            self._end_if_retired()

        self._exchanges[exchange] = asyncio.create_task(self._serve(exchange))
        self._exchanges[exchange].add_done_callback(clean_up)

    def _drop_quietest_client(self) -> None:
        arriving = [e for e, task in self._exchanges.items() if not e.is_admitted and not task.cancelling()]
        if len(arriving) >= self._limits.arriving:
            self._exchanges[min(arriving, key=lambda exchange: exchange.client.last_heard)].cancel()

    async def _serve(self, exchange: Exchange) -> None:
        try:
            await exchange.run()
        finally:
            if record := exchange.finished():
                self._records.append(record)
                self._on_change()
        if exchange.has_own_reply:
            await exchange.client.discard_the_rest()

    def _on_daemon(self, connection: socket.socket) -> None:
        task = asyncio.create_task(self._follow_daemon(connection))
        self._link_tasks.add(task)
        task.add_done_callback(self._link_tasks.discard)

    async def _follow_daemon(self, connection: socket.socket) -> None:
        try:
            link = await link_to_daemon(connection, self._public)
        except OSError:
            connection.close()
            return
        # Only one daemon runs in a home, so an earlier link is dead.
        if self._link:
            self._link.close()
        self._link, self._serial, self._reported_model_list = link, None, None
        self._report()
        while (message := await link.receive()) is not None and link is self._link:
            if isinstance(message, Orders):
                self._obey(message)
            elif isinstance(message, BodyWanted):
                link.send(self._body(message.request_id))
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
            self._listen(self._public, self._on_client)
        self._serial = orders.serial
        self._report()

    def _body(self, request_id: int) -> Body:
        for request in self._traffic.completions if self._traffic else ():
            if request.request_id == request_id and not request.is_answered:
                return Body(request_id, bytes(request.body))
        return Body(request_id, None)

    def _go_on_without_daemon(self) -> None:
        """Nobody is left to end a hold, so requests go to the server if it is there and is verified."""
        if self._traffic and (orders := self._traffic.orders).mode in (Mode.HOLD, Mode.FORWARD):
            mode, problem = Mode.FORWARD, "does not take connections"
            if orders.is_server_unverified:
                mode, problem = Mode.HOLD, "has not been verified"
            cause = f"The server {problem}, and ds4ctl's daemon is not running."
            next_step = "Run `ds4ctl up` on the server's machine."
            self._traffic.obey(replace(orders, mode=mode, cause=cause, next_step=next_step))
        self._on_change()

    def _on_change(self) -> None:
        if self._link:
            self._report_timer = self._report_timer or self._loop.call_later(_REPORT_SECONDS, self._report)
        elif self._wanted_daemon_command() and (not self._daemon_starter or self._daemon_starter.done()):
            self._daemon_starter = asyncio.create_task(self._start_daemon())

    def _wanted_daemon_command(self) -> tuple[str, ...]:
        """Empty unless a completion waits for a server that only a daemon can start."""
        traffic = self._traffic
        if self._link or self._is_retiring or not traffic or not traffic.is_server_away:
            return ()
        if all(request.is_open for request in traffic.completions):
            return ()
        return traffic.orders.daemon_command

    async def _start_daemon(self) -> None:
        await asyncio.sleep(_DAEMON_RETURN_SECONDS)
        while command := self._wanted_daemon_command():
            _log("A request waits for the server and no daemon runs, so one is started.")
            try:
                daemon = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
                )
                threading.Thread(target=daemon.wait, daemon=True).start()
            except OSError as error:
                _log(f"Cannot run {command[0]}: {error.strerror}.")
            retry_at = time.monotonic() + _DAEMON_RETRY_SECONDS
            while self._wanted_daemon_command() and time.monotonic() < retry_at:
                await asyncio.sleep(_SLOW_DAEMON_SECONDS)

    def _report(self) -> None:
        if self._report_timer:
            self._report_timer.cancel()
        self._report_timer = None
        link, traffic = self._link, self._traffic
        if not link:
            return
        if link.unsent_bytes > _MOST_UNSENT_BYTES:
            self._report_timer = self._loop.call_later(_SLOW_DAEMON_SECONDS, self._report)
            return
        if traffic and traffic.model_list and traffic.model_list != self._reported_model_list:
            self._reported_model_list = traffic.model_list
            link.send(ModelList(traffic.model_list))
        while self._records:
            link.send(self._records.popleft())
        link.send(
            Report(
                pid=os.getpid(),
                version=__version__,
                serial=self._serial,
                mode=traffic.orders.mode if traffic else None,
                server_port=traffic.orders.server_port if traffic else None,
                is_retiring=self._is_retiring,
                pending=tuple(request.as_pending() for request in traffic.completions) if traffic else (),
                last_use=traffic.last_use if traffic else None,
                last_byte=traffic.last_byte if traffic else None,
            )
        )


def _log(message: str) -> None:
    with suppress(OSError):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), "proxy:", message, file=sys.stderr, flush=True)
