"""One node's live state: its config, its server and the index of its log and cache."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ds4ctl.api import events as ev
from ds4ctl.api.events import Event
from ds4ctl.api.status import RunningRequest
from ds4ctl.build.store import Build
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.indexer_thread import IndexerThread
from ds4ctl.cache.snapshot import IndexSnapshot
from ds4ctl.cache.target import CacheTarget
from ds4ctl.config.settings import Config
from ds4ctl.daemon.findings import LiveFindings
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.hang_detector import HangDetector
from ds4ctl.daemon.supervision.launch_checks import LaunchChecks
from ds4ctl.daemon.supervision.proxying.keeper import ProxyKeeper
from ds4ctl.daemon.supervision.state_machine import State, SupervisorState
from ds4ctl.daemon.supervision.supervisor import Supervisor
from ds4ctl.daemon.tasks import ChangeSignal, TaskKeeper, start_task
from ds4ctl.daemon.timings import Timings
from ds4ctl.doctor.pipeline import LogAnalysis
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.ds4.flags import ServerFlags
from ds4ctl.ds4.model_file import inspect_model
from ds4ctl.ds4.spare_links import add_spare
from ds4ctl.errors import Failed, Refused
from ds4ctl.home import Home
from ds4ctl.server.cache_dirs import restore_cache_dir
from ds4ctl.server.launch import LaunchSpec, configured_flags, plan_launch, target_before_launch
from ds4ctl.server.logs import prune_logs, run_logs, trim_log
from ds4ctl.server.preflight import advisories
from ds4ctl.server.presets import preset_of
from ds4ctl.server.setup import Setup
from ds4ctl.server.state_file import SavedState
from ds4ctl.text import one_line
from ds4ctl.units import format_duration

T = TypeVar("T")

_REMINDER_SECONDS = 10

log = logging.getLogger(__name__)


class Node:
    """Other modules read its fields, and change them only through its methods."""

    def __init__(self, home: Home, config: Config, saved: SavedState) -> None:
        self.home, self.config, self.saved = home, config, saved
        self.timings = Timings.read(os.environ)
        self.started_at = time.time()
        self.setup: Setup | None = None
        """What the next launch runs."""
        self._is_cache_hidden = False
        self.warnings: dict[str, str] = {}
        """The lasting conditions that `status` shows, by subject."""
        self.holds: dict[object, str] = {}
        """Why the server should be sent no new request, by who says so."""
        self.families: dict[Path, str | None] = {}
        """The family of each model that this daemon has seen run."""
        self.changes = ChangeSignal()
        self.on_progress: set[Callable[[str], None]] = set()
        self.on_events: set[Callable[[list[Event]], None]] = set()
        self.on_revised: set[Callable[[list[Event]], None]] = set()
        self.on_alert: set[Callable[[str, str], None]] = set()
        self.on_input: set[Callable[[m.Input, SupervisorState], None]] = set()
        self.tasks = TaskKeeper(self.warn, self.timings)
        self._checks = LaunchChecks(home, self.timings.launch_timeout)
        self.on_disk = self._checks.on_disk
        self.supervisor = Supervisor(
            saved,
            home.logs,
            self.timings,
            self.tasks,
            self._prepare_launch,
            self._on_transition,
            self._spare_checkpoints,
        )
        self.hangs = HangDetector(
            self.supervisor,
            self.timings,
            self.changes,
            lambda: self.index,
            lambda: self.config.server.stall_seconds,
            self.warn,
        )
        self.proxy = ProxyKeeper(
            home,
            saved,
            self.timings,
            self.supervisor,
            self.changes,
            lambda: self.config,
            lambda: self.preset,
            lambda: self.flags,
            self.holds,
            self.warn,
            self.notice,
            self.hangs.note_sent,
        )
        analysis = LogAnalysis(lambda setup, target: setup.on_node(saved.launch, target, self.config))
        indexer = Indexer(
            home.database,
            lambda: run_logs(home.logs),
            self._cache_target(),
            analysis,
            scan=False,
            journal=home.journal,
        )
        indexer.on_saved.append(trim_log)
        saved.note_log(indexer.log.name if indexer.log else "")
        self.index = indexer.snapshot()
        self.findings = LiveFindings(
            home,
            self.index,
            analysis.alerted,
            lambda: self.with_indexer(lambda indexer: [*indexer.index.files.values()]),
            self.alert,
        )
        loop = asyncio.get_running_loop()

        def publish(snapshot: IndexSnapshot) -> None:
            with suppress(RuntimeError):  # The daemon has stopped waiting for a thread that hung.
                loop.call_soon_threadsafe(self._on_snapshot, snapshot)

        self.indexer_thread = IndexerThread(indexer, home.logs, publish)

    @property
    def server(self) -> SupervisorState:
        return self.supervisor.current

    @property
    def fault(self) -> str | None:
        """Why a server that counts as serving cannot be expected to serve a request."""
        faults = (self.warnings.get(subject) for subject in ("frozen", "cache-disk", "wake-blocked"))
        return next(filter(None, faults), self.proxy.outage)

    @property
    def is_indexer_stuck(self) -> bool:
        began = self.indexer_thread.round_began
        return began is not None and time.monotonic() - began > self.timings.launch_timeout

    def select(self, setup: Setup | None) -> None:
        self.setup = setup

    @property
    def next_config(self) -> Config:
        """The config as the next launch has it."""
        return self.setup.on(self.config) if self.setup else self.config

    @property
    def preset(self) -> str | None:
        """The preset that is loaded, or else the one that the next launch loads."""
        launch, config = self.supervisor.launch, self.config
        preset = self.next_config.server.preset
        return preset_of(launch, config.with_preset(preset)) if launch else preset

    @property
    def flags(self) -> ServerFlags:
        """Those of the running server, or else of the next launch."""
        launch = self.supervisor.launch
        return launch.flags if launch else configured_flags(self.next_config, self.home.state)

    def _next_launch(self) -> tuple[Config, Build]:
        assert self.setup
        return self.next_config, self.setup.build

    async def plan_launch(self, setup: Setup | None = None) -> LaunchSpec:
        """Plans a launch of this setup, or else the next launch."""
        inputs = (setup.on(self.config), setup.build) if setup else self._next_launch()
        return await self.on_disk(plan_launch, self.home, *inputs)

    async def _prepare_launch(self, after_crash: bool) -> LaunchSpec | Failure:
        while True:
            inputs = self._next_launch()
            # The proxy takes the public port first, or gives it up to a server that runs without it.
            prepared = await self.proxy.settle() or await self._checks.prepare(*inputs, after_crash)
            # A reload or a rollback may have come in the meantime.
            if inputs == self._next_launch():
                return prepared

    async def _spare_checkpoints(self) -> None:
        """A stop cancels a prefill too, which then deletes the checkpoint that it began from."""
        directory = self.index.target.directory
        for request in self.index.requests:
            if directory and request.file and request.phase == "prefill":
                with suppress(Failed):
                    await self.on_disk(add_spare, directory / request.file)

    def _cache_target(self) -> CacheTarget:
        cache = self.config.cache
        if self._is_cache_hidden:
            return CacheTarget(build=self.saved.launch.build.id if self.saved.launch else None)
        if self.saved.launch:
            return self.saved.launch.cache_target(cache, running=self.supervisor.process is not None)
        return target_before_launch(cache)

    async def hide_cache(self, is_hidden: bool) -> None:
        """Keeps the index and the governor away from the cache directory, while its files are set aside."""
        await self.catch_up()
        self._is_cache_hidden = is_hidden
        self._retarget()
        await self.catch_up()

    def configure(self, config: Config) -> None:
        if config.cache.policy != self.config.cache.policy:
            self._add_event(ev.PolicyEvent(time=time.time(), policy=config.cache.policy))
        self.config = config
        self._retarget()
        self.changes.announce()

    def _retarget(self) -> None:
        target = self._cache_target()
        self.indexer_thread.submit(lambda indexer: indexer.set_target(target))

    async def with_indexer(self, job: Callable[[Indexer], T]) -> T:
        return await asyncio.wrap_future(self.indexer_thread.submit(job))

    async def catch_up(self) -> None:
        """Waits for `index` to include all that has been logged, unless the indexer is stuck on a disk."""
        if self.is_indexer_stuck:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(self.timings.disk_timeout):
                await self.with_indexer(lambda _: None)

    def report(self, line: str) -> None:
        """Progress, for the daemon's log and for every command that is waiting."""
        log.info("%s", one_line(line))
        _notify(self.on_progress, line)

    def notice(self, message: str) -> None:
        """Something for the ledger that needs no attention."""
        self._add_event(ev.NoticeEvent(time=time.time(), message=message))

    def _add_event(self, event: Event) -> None:
        self.indexer_thread.submit(lambda indexer: indexer.add([event]))

    def warn(self, subject: str, message: str | None) -> None:
        """A lasting condition, shown in `status` until it is withdrawn with None. Its onset is an alert."""
        if message == self.warnings.get(subject):
            return
        if message:
            if subject not in self.warnings:
                self.alert(subject, message)
            self.warnings[subject] = message
        else:
            self.warnings.pop(subject, None)
        self.changes.announce()

    def alert(self, subject: str, message: str) -> None:
        """Tells the operator of something that has happened, by the log, the ledger and `alerts.command`."""
        log.warning("%s", one_line(message))
        self._add_event(ev.AlertEvent(time=time.time(), alert=subject, message=message))
        _notify(self.on_alert, subject, message)

    def _on_snapshot(self, snapshot: IndexSnapshot) -> None:
        self.index = snapshot
        self.changes.announce()
        if snapshot.events:
            _notify(self.on_events, snapshot.events)
        if self.server.crashes and any(map(self._is_whole_reply, snapshot.events)):
            self.supervisor.dispatch(m.Answered())
        if snapshot.revised:
            _notify(self.on_revised, snapshot.revised)
        if any(isinstance(event, (ev.MissEvent, ev.StoreFailedEvent)) for event in snapshot.events):
            start_task(self._restore_cache_dir())
        self.findings.review(snapshot)

    def _is_whole_reply(self, event: Event) -> bool:
        """Whether the running server gave it, and to a client."""
        if not (isinstance(event, ev.RequestEvent) and (run := self.saved.run)):
            return False
        return (
            event.outcome in ev.GOOD_OUTCOMES and not event.is_verification and event.time >= run.started_at
        )

    async def _restore_cache_dir(self) -> None:
        """The server makes its directory only at start-up, so after a wipe every store would fail."""
        launch = self.supervisor.launch
        if launch and launch.flags.cache_dir:
            with suppress(OSError, Failed):
                if await self.on_disk(restore_cache_dir, self.home, launch):
                    self.notice(f"{launch.flags.cache_dir} was gone, and has been made again.")

    def _on_transition(self, given: m.Input, before: SupervisorState, after: SupervisorState) -> None:
        self.changes.announce()
        launch, ended = self.supervisor.launch, self.supervisor.log
        if before.has_process != after.has_process:
            self._retarget()
        if isinstance(given, m.Launched):
            self.indexer_thread.submit(lambda indexer: prune_logs(self.home.logs, indexer.log))
        elif isinstance(given, m.Exited):
            self.indexer_thread.submit(lambda indexer: indexer.end_run(ended))
        if isinstance(given, (m.Launched, m.Adopted)) and launch:
            start_task(self._advise(launch))
        if after.failure and after.failure != before.failure:
            self._alert_failure(after.failure, after)
        if (before.state, before.reason) != (after.state, after.reason):
            log.info("%s: %s", after.state, one_line(after.reason))
            if line := _progress_line(given, before, after, self.saved.trials.is_open):
                _notify(self.on_progress, line)
            state, previous = after.state.value, before.state.value
            model = launch.flags.model.name if launch else None
            preset = self.preset if launch else None
            # A hung server's exit is no second failure.
            has_failed = isinstance(given, (m.Exited, m.Hung, m.Blocked)) and before.state != State.STOPPING
            event = ev.ServerEvent(
                time=time.time(),
                state=state,
                previous=previous,
                reason=after.reason,
                model=model,
                preset=preset,
                failure=after.failure.cause.value if has_failed and after.failure else None,
            )
            self._add_event(event)
        _notify(self.on_input, given, before)

    async def _advise(self, launch: LaunchSpec) -> None:
        with suppress(Failed):
            family = (await self.on_disk(inspect_model, launch.flags.model)).family
            self.families[launch.flags.model] = family.name if family else None
            self.hangs.note_prefill_chunk(family.prefill_chunk if family else 0)
            self.changes.announce()
        with suppress(Failed):
            for subject, message in (await self.on_disk(advisories, launch)).items():
                self.warn(subject, message)

    def _alert_failure(self, failure: Failure, server: SupervisorState) -> None:
        if failure.is_crash:
            self.alert(failure.cause, f"The server is being restarted: {failure.reason}.")
        elif server.state == State.FAILED:
            self.alert("failed", f"The server cannot start: {failure.reason}. {failure.hint}".strip())

    async def until_serving(self) -> None:
        """Raises with the cause if the server fails, keeps crashing or is stopped instead."""
        reminded = began = time.monotonic()
        while (server := self.server).state in (State.STARTING, State.STOPPING):
            await self.changes.wait(_REMINDER_SECONDS)
            if server.has_process and time.monotonic() - reminded >= _REMINDER_SECONDS:
                reminded = time.monotonic()
                latest = "".join(f": {line}" for line in await self.supervisor.last_lines(1))
                self.report(f"still {server.state} after {format_duration(reminded - began)}{latest}")
        if server.state not in (State.SERVING, State.SLEEPING):
            raise not_serving(server)

    def hold(self, holder: object, reason: str | None) -> None:
        """Keeps new requests from the server, until the holder withdraws its reason with None."""
        if reason == self.holds.get(holder):
            return
        if reason:
            self.holds[holder] = reason
        else:
            del self.holds[holder]
        self.changes.announce()

    @contextmanager
    def holding(self, reason: str) -> Iterator[None]:
        holder = object()
        self.hold(holder, reason)
        try:
            yield
        finally:
            self.hold(holder, None)

    def running_requests(self) -> list[RunningRequest]:
        """What the server works on. With no proxy to tell, a cancelled request shows only by its socket."""
        requests = self.index.requests
        if requests and self.supervisor.clients() == frozenset():
            return [request for request in requests if request.client_left]
        return requests

    def busy_with(self) -> str | None:
        """What a restart would interrupt, or None once no request has been open for a while."""
        if self.server.state != State.SERVING:
            return None
        if self.proxy.is_in_front and not self.proxy.is_drained:
            return "open requests to finish; new ones are held"
        if requests := self.running_requests():
            return f"a request of {requests[-1].prompt_tokens:,} tokens to finish"
        # Without a proxy to hold it, a client's next request follows its last within moments.
        if not self.proxy.is_in_front and time.monotonic() - self.index.request_seen_at < self.timings.idle:
            return f"{self.timings.idle:g} s without a request"
        return None

    async def until_idle(self, unless: Callable[[], bool] = lambda: False) -> None:
        reported, reported_at = None, 0.0
        await self.catch_up()
        # An idle proxy agrees to hold within a moment, which is not worth a line of progress.
        await self.changes.until(
            lambda: not self.proxy.is_in_front or self.proxy.is_drained, self.timings.idle / 10
        )
        while (what := self.busy_with()) and not unless():
            if what != reported and time.monotonic() - reported_at > self.timings.idle:
                reported, reported_at = what, time.monotonic()
                self.report(f"Waiting for {what}")
            await asyncio.sleep(self.timings.idle / 10)


def _progress_line(
    given: m.Input, before: SupervisorState, after: SupervisorState, is_trial: bool
) -> str | None:
    """What a waiting command says of a change of state. It reports the end and a failed trial by itself."""
    if isinstance(given, m.Launched):
        purpose = f", {before.reason.partition(';')[0]}" if before.reason.startswith("to ") else ""
        return f"Loading the model (pid {given.pid}){purpose}"
    if after.failure and after.failure != before.failure:
        return f"Trying again: {after.failure.reason}" if after.failure.is_crash and not is_trial else None
    return "Stopping the server" if after.state == State.STOPPING != before.state else None


def _notify(listeners: Iterable[Callable[..., None]], *args: object) -> None:
    """One listener's error must not keep the news from the others."""
    for listener in list(listeners):
        try:
            listener(*args)
        except Exception:
            log.exception("a listener failed")


def evidence(failure: Failure | None) -> str:
    return "".join(f"\n  | {line}" for line in failure.log) if failure else ""


def not_serving(server: SupervisorState) -> Failed:
    failure = server.failure
    verdict = {State.BACKOFF: "keeps crashing", State.FAILED: "cannot start"}.get(server.state, "was stopped")
    kind = Refused if failure and failure.cause == Cause.CACHE_IN_USE else Failed
    return kind(f"The server {verdict}: {server.reason}{evidence(failure)}", failure.hint if failure else "")
