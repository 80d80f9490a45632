"""One proxy process, and the daemon's connection to it."""

import asyncio
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from ds4ctl import __version__
from ds4ctl.control.client import short_address
from ds4ctl.home import Home
from ds4ctl.proxy.link import LinkToProxy, link_to_proxy, proxy_command
from ds4ctl.proxy.messages import Cancel, Mode, Orders, Pending, Report, Retire
from ds4ctl.server.process import Identity, ServerProcess
from ds4ctl.units import MIB


class RunningProxy:
    def __init__(self, process: ServerProcess, link: LinkToProxy) -> None:
        self.process, self._link = process, link
        self.report: Report | None = None
        self.is_connected = True
        self.unanswered_checks = 0
        self._orders: Orders | None = None

    @property
    def pending(self) -> tuple[Pending, ...]:
        return self.report.pending if self.report and self.is_connected else ()

    @property
    def is_accepting(self) -> bool:
        return self.is_connected and not (self.report and self.report.is_retiring)

    @property
    def has_obeyed(self) -> bool:
        return bool(self._orders and self.report and self.report.serial == self._orders.serial)

    @property
    def is_drained(self) -> bool:
        """Whether no request of this proxy's is at the server, and none can get there."""
        report = self.report
        return bool(self.has_obeyed and report and report.mode != Mode.FORWARD and not report.open)

    def order(self, orders: Orders) -> None:
        """A proxy of another version may take them differently, so it gets none while it accepts clients."""
        report = self.report
        if orders != self._orders and report and (report.version == __version__ or report.is_retiring):
            self._orders = orders
            self._link.send(orders)

    def check_alive(self) -> None:
        """The proxy answers any orders with a report, also those that it has had before."""
        if self._orders:
            self.unanswered_checks += 1
            self._link.send(self._orders)

    def cancel(self, request: Pending) -> None:
        self._link.send(Cancel(request.request_id))

    def retire(self) -> None:
        if self.is_connected:
            self._link.send(Retire())
        else:
            self.process.terminate()

    def disconnect(self) -> None:
        self._link.close()

    async def listen(self, on_message: Callable[[Report, Report | None], None]) -> None:
        """Returns once the proxy has gone. `on_message` also gets the report that stood before."""
        try:
            while message := await self._link.receive():
                before, self.report, self.unanswered_checks = self.report, message, 0
                on_message(message, before)
        finally:
            self.is_connected = False
            self._link.close()


def spawn_proxy(home: Home, public: socket.socket, save: Callable[[Identity], Future[None]]) -> ServerProcess:
    """The proxy gets a control socket of its own, at the path that an earlier proxy may have had."""
    home.proxy_socket.unlink(missing_ok=True)
    is_long = home.proxy_log.exists() and home.proxy_log.stat().st_size > MIB
    with socket.socket(socket.AF_UNIX) as control, open(home.proxy_log, "wb" if is_long else "ab") as log:
        with short_address(home.proxy_socket) as address:
            control.bind(address)
        home.proxy_socket.chmod(0o600)
        control.listen()
        descriptors = (public.fileno(), control.fileno())
        command = proxy_command(*descriptors)
        return ServerProcess.spawn(command, Path("/"), os.environ, log.fileno(), save, descriptors)


async def connect_proxy(
    home: Home, process: ServerProcess, timeout: float
) -> tuple[RunningProxy, socket.socket]:
    """Also returns the proxy's public socket. Raises OSError if the proxy exits or stays silent."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        with short_address(home.proxy_socket) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    async with asyncio.timeout(timeout):
        link, public = await link_to_proxy(connection)
    return RunningProxy(process, link), public
