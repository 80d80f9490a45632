"""The public port and the proxies on it: one that accepts clients, and any that are finishing requests."""

import logging
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ds4ctl import __version__
from ds4ctl.daemon.supervision.proxying.running_proxy import RunningProxy, connect_proxy, spawn_proxy
from ds4ctl.daemon.tasks import ChangeSignal, start_task
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.home import Home
from ds4ctl.proxy.messages import Report
from ds4ctl.server.addresses import Address
from ds4ctl.server.preflight import port_failure
from ds4ctl.server.process import Identity, ServerProcess
from ds4ctl.server.state_file import ProxyRecord, SavedState

_BACKLOG = 1024
_EXIT_SECONDS = 3

log = logging.getLogger(__name__)


class ProxyProcesses:
    """The daemon keeps the port open too, so that clients queue there while a proxy is replaced.

    Its coroutines must not overlap.
    """

    def __init__(
        self,
        home: Home,
        saved: SavedState,
        timeout: float,
        changes: ChangeSignal,
        on_message: Callable[[Report, Report | None], None],
        notice: Callable[[str], None],
    ) -> None:
        self._home, self._saved, self._timeout, self._changes = home, saved, timeout, changes
        self._on_message, self._notice = on_message, notice
        self.current: RunningProxy | None = None
        self._linked: list[RunningProxy] = []
        self._alive: dict[int, ServerProcess] = {}
        self._public: socket.socket | None = None
        self._has_adopted = False

    @property
    def record(self) -> ProxyRecord:
        return self._saved.proxy

    @property
    def connected(self) -> list[RunningProxy]:
        return [proxy for proxy in self._linked if proxy.is_connected]

    @property
    def is_due_for_upgrade(self) -> bool:
        """Whether the current proxy is of another install of ds4ctl. It then finishes its requests."""
        report = self.current.report if self.current else None
        return report is not None and (report.version, self.record.python) != (__version__, sys.executable)

    async def adopt(self) -> None:
        """Takes over the proxies that an earlier daemon left. Only the first call does anything."""
        if self._has_adopted:
            return
        record = self.record
        found = [process for identity in record.identities if (process := ServerProcess.find(identity))]
        self._has_adopted = True
        for process in found:
            self._watch(process)
        if current := next((process for process in found if process.identity == record.current), None):
            try:
                proxy, self._public = await connect_proxy(self._home, current, self._timeout)
                self._take(proxy)
                return
            except TimeoutError:
                current.kill()
            except OSError:
                current.terminate()
        self._save(current=None, address=None)

    async def serve_at(self, address: Address) -> Failure | None:
        """After a failure, a proxy that runs at another address goes on serving there."""
        current, is_moving = self.current, not self._public or address != self.record.address
        if is_moving:
            if failure := await self._move_port(address):
                return failure
        elif current and current.is_accepting and not self.is_due_for_upgrade:
            return None
        elif current and not current.is_accepting:
            self._notice(f"The proxy (pid {current.process.pid}) ended, and another takes its place.")
        # Clients that come before the new proxy runs wait in the port's queue.
        await self._retire_current()
        return await self._start()

    async def release_port(self) -> None:
        """Requests that the proxy has accepted are still served."""
        await self._retire_current()
        if self._public:
            self._public.close()
            self._public = None
            self._save(address=None)

    async def end_all(self) -> None:
        await self.release_port()
        for process in self._alive.values():
            process.terminate()
        await self._changes.until(lambda: not self._alive, _EXIT_SECONDS)
        for process in self._alive.values():
            process.kill()
        await self._changes.until(lambda: not self._alive, _EXIT_SECONDS)
        with suppress(OSError):
            self._home.proxy_socket.unlink()

    def leave_running(self) -> None:
        for proxy in self.connected:
            proxy.disconnect()
        if self._public:
            self._public.close()

    async def _move_port(self, address: Address) -> Failure | None:
        host, port = address
        if self.record.address and self.record.address[1] == port:
            # Two hosts may overlap, as 0.0.0.0 does with any other, so the old one has to go first.
            if failure := port_failure(host, port, only_address=True):
                return failure
            await self.release_port()
        try:
            public = socket.create_server(address, backlog=_BACKLOG)
        except OSError as error:
            reason = f"cannot listen on {host} port {port}: {error.strerror}"
            return port_failure(host, port) or Failure(Cause.PORT_TAKEN, reason)
        await self.release_port()
        self._public = public
        self._save(address=address)
        return None

    async def _start(self) -> Failure | None:
        assert self._public
        process = None

        def save(identity: Identity) -> Future[None]:
            self._save(current=identity, python=sys.executable)
            return self._saved.stored

        try:
            process = spawn_proxy(self._home, self._public, save)
            self._watch(process)
            proxy, second_handle = await connect_proxy(self._home, process, self._timeout)
        except OSError as error:
            if process:
                process.kill()
            reason = f"the proxy does not start: {error.strerror or str(error) or 'it stays silent'}"
            hint = f"See {self._home.proxy_log}, or run `ds4ctl config set proxy.enabled false`."
            return Failure(Cause.PROXY_FAILED, reason, hint, may_clear=True)
        second_handle.close()
        self._take(proxy)
        log.info("the proxy runs as pid %d", process.pid)
        return None

    async def _retire_current(self) -> None:
        """Returns once the proxy has let go of the port."""
        if not (proxy := self.current):
            return
        proxy.retire()
        await self._changes.until(lambda: not proxy.is_accepting, self._timeout)
        if proxy.is_accepting:
            proxy.process.kill()
        self.current = None
        self._save(current=None)

    def _take(self, proxy: RunningProxy) -> None:
        def on_message(message: Report, before: Report | None) -> None:
            if message.model_list and message.model_list != (before and before.model_list):
                self._save(model_list=message.model_list)
            self._on_message(message, before)
            self._changes.announce()

        async def listen() -> None:
            try:
                await proxy.listen(on_message)
            finally:
                self._linked.remove(proxy)
                self._changes.announce()

        self.current = proxy
        self._linked.append(proxy)
        start_task(listen())
        self._changes.announce()

    def _watch(self, process: ServerProcess) -> None:
        async def await_exit() -> None:
            await process.wait()
            del self._alive[process.pid]
            is_current = self.record.current == process.identity
            self._save(current=None if is_current else self.record.current)
            self._changes.announce()

        self._alive[process.pid] = process
        start_task(await_exit())

    def _save(self, **changes: Any) -> None:
        record = replace(self.record, **changes)
        others = (process.identity for process in self._alive.values() if process.identity != record.current)
        self._saved.change(proxy=replace(record, retiring=tuple(others)))
