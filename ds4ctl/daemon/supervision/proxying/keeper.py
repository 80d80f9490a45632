"""Keeps a proxy at the address that clients use, and keeps its orders in step with the server's state."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from msgspec.structs import replace

from ds4ctl.config.settings import Config
from ds4ctl.control.spawn import own_command
from ds4ctl.daemon.supervision.proxying.admission import Admission, decide_admission
from ds4ctl.daemon.supervision.proxying.processes import ProxyProcesses
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.supervision.supervisor import Supervisor
from ds4ctl.daemon.tasks import ChangeSignal, TaskKeeper, start_task
from ds4ctl.daemon.timings import Timings
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.ds4.flags import ServerFlags
from ds4ctl.errors import BadInput, Failed
from ds4ctl.home import Home
from ds4ctl.proxy.messages import KeyState, Mode, Orders, Pending, Report
from ds4ctl.server.addresses import Address, exposure_warning, open_address, public_address
from ds4ctl.server.launch import private_address, uses_proxy
from ds4ctl.server.stall import stall_limit
from ds4ctl.server.state_file import SavedState
from ds4ctl.text import plain

_CHECKS_BEFORE_KILL = 4
_HANDOVER_POLL_SECONDS = 0.02


class ProxyKeeper:
    def __init__(
        self,
        home: Home,
        saved: SavedState,
        timings: Timings,
        supervisor: Supervisor,
        changes: ChangeSignal,
        config: Callable[[], Config],
        preset: Callable[[], str | None],
        flags: Callable[[], ServerFlags],
        holds: Mapping[object, str],
        warn: Callable[[str, str | None], None],
        notice: Callable[[str], None],
        on_bytes: Callable[[], None],
    ) -> None:
        """`on_bytes` is called when a client has been sent more of a reply."""
        self._home, self._saved, self._timings, self._supervisor = home, saved, timings, supervisor
        self._changes, self._config, self._preset, self._holds = changes, config, preset, holds
        self._flags, self._warn, self._notice, self._on_bytes = flags, warn, notice, on_bytes
        self._processes = ProxyProcesses(
            home, saved, timings.proxy_timeout, changes, self._on_message, self._notice
        )
        self._orders = Orders(serial=0, mode=Mode.HOLD, server_port=0)
        self._lock = asyncio.Lock()
        self._loops: list[asyncio.Task[None]] = []
        self._is_paused = self._is_closed = False
        self.is_server_unverified = False
        """While this is so, the proxy keeps holding requests even if the daemon dies."""
        self.outage: str | None = None
        """Why clients cannot reach the server, though it may be running."""
        self.failed_presets: dict[str, str] = {}
        """What a request for each of these is told."""
        self.used_at = 0.0
        """When a completion last arrived or ended, on the monotonic clock."""

    @property
    def pid(self) -> int | None:
        current = self._processes.current
        return current.process.pid if current and current.is_connected else None

    @property
    def port(self) -> int | None:
        """The public port, if the proxy holds it."""
        address = self._processes.record.address
        return address[1] if address else None

    @property
    def pending(self) -> list[Pending]:
        """The completions that are held or open."""
        return [request for proxy in self._processes.connected for request in proxy.pending]

    @property
    def held(self) -> int:
        return sum(request.is_held for request in self.pending)

    @property
    def wanted_preset(self) -> str | None:
        reports = (proxy.report for proxy in self._processes.connected)
        return next((report.wanted_preset for report in reports if report and report.wanted_preset), None)

    @property
    def why_held(self) -> str:
        cause = self._orders.cause.removesuffix(".")
        return cause[:1].lower() + cause[1:]

    @property
    def key(self) -> KeyState | None:
        """The key that is asked for now."""
        current = self._processes.current
        return current.report.key if current and current.report else None

    @property
    def is_in_front(self) -> bool:
        """Whether the running server gets its requests from a proxy that this daemon directs."""
        launch = self._supervisor.launch
        return bool(launch and launch.is_proxied and self.pid)

    @property
    def is_drained(self) -> bool:
        """Whether the proxy has no request at the server, and has agreed to send no more."""
        # Orders go out a moment after the change that causes them, so those that are due count too.
        is_holding = Mode.FORWARD not in (self._orders.mode, self._admission().mode)
        return is_holding and all(proxy.is_drained for proxy in self._processes.connected)

    async def cancel(self, request_id: str) -> Pending:
        for proxy in self._processes.connected:
            if request := next((r for r in proxy.pending if r.request_id == request_id), None):
                proxy.cancel(request)
                break
        else:
            cause = "It may have ended." if self.pid else "Only requests that pass the proxy have an ID."
            raise BadInput(
                f"No request with the ID {request_id[:40]!r} waits or runs.",
                f"{cause} `ds4ctl status` lists the requests.",
            )

        def has_ended() -> bool:
            return all(other.request_id != request_id for other in self.pending)

        await self._changes.until(has_ended, self._timings.proxy_timeout)
        if not has_ended():
            raise Failed("The proxy has not ended the request.", f"See {self._home.proxy_log}.")
        return request

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Holds new requests for a moment. Unlike the node's holds, this does not make it unhealthy."""
        self._is_paused = True
        self._send_orders()
        try:
            yield
        finally:
            self._is_paused = False
            self._changes.announce()

    def note_unverified(self, is_unverified: bool) -> None:
        self.is_server_unverified = is_unverified

    def start(self, tasks: TaskKeeper) -> None:
        self._loops = [
            tasks.repeat("proxy supervision", self._keep_running, essential=True),
            tasks.repeat("proxy configuration", self._keep_ordering, essential=True),
            tasks.repeat("check for a frozen proxy", self._check_frozen),
        ]

    async def settle(self) -> Failure | None:
        """Brings the proxy in line with the config. Returns why clients cannot reach it, if they cannot."""
        # A launch that is called off must not leave a proxy half started.
        return await asyncio.shield(start_task(self._settle()))

    async def close(self, end_proxy: bool) -> None:
        """Held requests are told that the server has stopped before their proxy ends."""
        self._is_closed = True
        for loop in self._loops:
            loop.cancel()
        async with self._lock:
            if end_proxy:
                await self._processes.adopt()
                self._send_orders()
                await self._processes.end_all()
            else:
                self._processes.leave_running()

    def _wanted_address(self) -> Address | None:
        """A server that was launched behind the proxy keeps it, and one that was not holds the port."""
        config, launch = self._config(), self._supervisor.launch
        if launch and launch.is_proxied:
            return public_address(config)
        if launch and self._supervisor.current.state != State.STOPPING:
            return None
        return public_address(config) if uses_proxy(config) else None

    def _is_waiting_for_port(self) -> bool:
        """A server without a proxy closes the port early in its stop, and the proxy takes it from then on."""
        launch = self._supervisor.launch
        return bool(launch and not launch.is_proxied and self._wanted_address() and not self.port)

    async def _settle(self) -> Failure | None:
        async with self._lock:
            if self._is_closed:
                return None
            await self._processes.adopt()
            failure = None
            if address := self._wanted_address():
                failure = await self._processes.serve_at(address)
            else:
                await self._processes.release_port()
            self._send_orders(again=bool(_key_failure(self.key)))
            await self._changes.until(self._have_all_obeyed, self._timings.proxy_timeout)
            failure, self.outage = failure or _key_failure(self.key), None
            if failure and not self._is_waiting_for_port():
                self.outage = f"Clients cannot reach the server: {failure.reason}. {failure.hint}".strip()
            self._warn("proxy", self.outage)
            self._warn("key-file", _key_warning(self.key))
            self._warn("no-key", None if self.key else exposure_warning(self._open_address()))
            return failure

    def _open_address(self) -> Address | None:
        """Where requests are taken now, or will be at the next start."""
        launch, config = self._supervisor.launch, self._config()
        if launch and not launch.is_proxied:
            return None if launch.flags.is_worker else (launch.flags.host, launch.flags.port)
        return self._processes.record.address or open_address(config)

    def _have_all_obeyed(self) -> bool:
        return all(proxy.has_obeyed for proxy in self._processes.connected)

    def _situation(self) -> object:
        """Everything whose change may call for another proxy."""
        current = self._processes.current
        proxy = current and (current, current.is_accepting, self._processes.is_due_for_upgrade, self.key)
        return self._config(), self._supervisor.launch, self._supervisor.current.state, proxy

    async def _keep_running(self) -> None:
        before = self._situation()
        failure = await self.settle()
        if failure:
            await asyncio.sleep(
                _HANDOVER_POLL_SECONDS if self._is_waiting_for_port() else self._timings.retry
            )
        else:
            await self._changes.until(lambda: self._situation() != before)

    async def _keep_ordering(self) -> None:
        self._send_orders()
        await self._changes.wait()

    async def _check_frozen(self) -> None:
        """Checks are counted, because the clock also runs while the machine or the daemon is suspended."""
        await self._changes.until(lambda: self._processes.connected)
        await asyncio.sleep(self._timings.proxy_timeout / _CHECKS_BEFORE_KILL)
        for proxy in self._processes.connected:
            if proxy.unanswered_checks >= _CHECKS_BEFORE_KILL:
                self._notice(f"The proxy (pid {proxy.process.pid}) does not answer, and is killed.")
                proxy.process.kill()
            proxy.check_alive()

    def _admission(self) -> Admission:
        hold = "it is about to sleep" if self._is_paused else next(iter(self._holds.values()), None)
        return decide_admission(self._supervisor.current, hold)

    def _server_address(self) -> Address:
        """The last launch's address is of no use if the proxy has taken its port over since."""
        launch = self._saved.launch
        if launch and (launch.is_proxied or launch.flags.port != self.port):
            return launch.flags.local_host, launch.flags.port
        return private_address(self._home)

    def _send_orders(self, again: bool = False) -> None:
        """The proxy reads the key file before it obeys, so `again` makes it do that now."""
        if not (proxies := self._processes.connected):
            return
        admission, config, launch = self._admission(), self._config(), self._saved.launch
        settings, public = config.proxy, self._processes.record.address
        is_serving = self._supervisor.current.state == State.SERVING and not self.is_server_unverified
        host, port = self._server_address()
        orders = Orders(
            serial=self._orders.serial,
            mode=admission.mode,
            server_host=host,
            server_port=port,
            cause=plain(admission.cause),
            next_step=plain(admission.next_step),
            hold_seconds=settings.hold_seconds,
            slots=launch.flags.slots if launch else 1,
            is_draining=admission.mode == Mode.HOLD and is_serving,
            journal=str(self._home.journal),
            server_log=str(self._supervisor.log),
            cache_dir=str(launch.flags.cache_dir) if launch and launch.flags.cache_dir else None,
            config_file=str(self._home.config),
            key_file=str(settings.api_key_file) if settings.api_key_file else None,
            key_digest=b"none" if settings.api_key_file else None,
            listens_on=public[0] if public else "127.0.0.1",
            allowed_hosts=settings.allowed_hosts,
            allowed_origins=("*",)
            if "--cors" in (config.written_server or config.server).args + config.server.args
            else settings.allowed_origins,
            inline_late_system_messages=bool(settings.inline_late_system_messages),
            inline_for_agents=settings.inline_late_system_messages is None,
            restore_reasoning=settings.restore_reasoning,
            ctx=self._flags().ctx,
            model_list=self._processes.record.model_list,
            daemon_command=(*own_command(self._home), "up"),
            daemon_environment=dict(os.environb),
            daemon_pid=os.getpid(),
            presets={name: config.with_preset(name).server.ctx for name in config.presets},
            preset=self._preset(),
            failed_presets={name: plain(why) for name, why in self.failed_presets.items()},
            load_seconds=self._saved.load_seconds or 0,
            stall_seconds=stall_limit(config.server.stall_seconds, 0),
            is_server_unverified=self.is_server_unverified,
        )
        if again or orders != self._orders:
            self._orders = replace(orders, serial=orders.serial + 1)
        for proxy in proxies:
            proxy.order(self._orders)

    def _on_message(self, message: Report, before: Report | None) -> None:
        if before:
            if message.last_use != before.last_use:
                self.used_at = time.monotonic()
            if message.last_byte != before.last_byte:
                self._on_bytes()


def _key_failure(key: KeyState | None) -> Failure | None:
    """Set if a key is asked for and none is known. Nobody is let in then."""
    if not key or key.is_known:
        return None
    problem = key.problem.removesuffix(".") or f"the key file {key.file} has not been read"
    return Failure(Cause.PROXY_FAILED, problem[0].lower() + problem[1:], key.hint, may_clear=True)


def _key_warning(key: KeyState | None) -> str | None:
    if not (key and key.is_known and key.problem):
        return None
    return f"{key.problem} The key that was last read still applies. {key.hint}"
