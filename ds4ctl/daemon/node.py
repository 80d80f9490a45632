"""One node's live state: its config, its server and its recorder, wired together."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ds4ctl.build.history import editing
from ds4ctl.build.store import Build, BuildStore
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.indexer_thread import IndexerThread, IndexSnapshot
from ds4ctl.cache.ledger.events import Event
from ds4ctl.cache.target import CacheTarget
from ds4ctl.config.settings import Config
from ds4ctl.daemon.monitoring.findings import LiveFindings
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.state_machine import State, SupervisorState
from ds4ctl.daemon.supervision.supervisor import Supervisor
from ds4ctl.daemon.tasks import ChangeSignal, start_task
from ds4ctl.daemon.timings import Timings
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.ds4.log.reader import last_lines
from ds4ctl.errors import Failed, Refused
from ds4ctl.home import Home
from ds4ctl.server.cache_dirs import claim_cache_dir
from ds4ctl.server.launch import LaunchSpec, plan_launch, target_before_launch
from ds4ctl.server.logs import prune_logs, run_logs, trim_log
from ds4ctl.server.preflight import advisories
from ds4ctl.server.state_file import SavedState
from ds4ctl.text import one_line
from ds4ctl.units import format_duration

T = TypeVar("T")

_REMINDER_SECONDS = 10

log = logging.getLogger(__name__)


class Node:
    def __init__(self, home: Home, config: Config, record: SavedState) -> None:
        self.home, self.config, self.record = home, config, record
        self.timings = Timings.read(os.environ)
        self.started_at = time.time()
        self.build: Build | None = record.launch.build if record.launch else None
        """What the next launch runs."""
        self.working_args: dict[tuple[str, tuple[str, ...]], tuple[str, ...]] = {}
        """By build and the `server.args` that it refuses: those that it last ran with."""
        self.warnings: dict[str, str] = {}
        """By subject, so that each can be withdrawn."""
        self.changes = ChangeSignal()
        self.on_progress: set[Callable[[str], None]] = set()
        self.on_events: set[Callable[[list[Event]], None]] = set()
        self.on_alert: set[Callable[[str, str], None]] = set()
        self.on_input: set[Callable[[m.Input, SupervisorState], None]] = set()
        self.awaits_reply = False
        """Whether our own test completion is out."""
        self.unhealthy: str | None = None
        """Why a server that is running should get no traffic: it is not verified yet."""
        self.supervisor = Supervisor(
            record, home.logs, self.timings, self.plan, partial(claim_cache_dir, home), self._phase_changed
        )
        indexer = Indexer(home.database, lambda: run_logs(home.logs), self._scope())
        indexer.on_saved.append(trim_log)
        record.last_log = max(record.last_log, indexer.log.name if indexer.log else "")
        self.recorded = IndexSnapshot(indexer.view(), [], indexer.problem, indexer.request_seen_at)
        self.findings = LiveFindings(home, indexer, lambda: record.launch, self.alert)
        loop = asyncio.get_running_loop()

        def publish(update: IndexSnapshot) -> None:
            loop.call_soon_threadsafe(self._recorded, update)

        self.indexer_thread = IndexerThread(indexer, home.logs, publish)

    @property
    def phase(self) -> SupervisorState:
        return self.supervisor.phase

    def plan(self) -> LaunchSpec:
        assert self.build
        server = self.config.server
        args = self.working_args.get((self.build.id, server.args), server.args)
        return plan_launch(self.home, replace(self.config, server=replace(server, args=args)), self.build)

    def _scope(self) -> CacheTarget:
        cache = self.config.cache
        if self.record.launch:
            return self.record.launch.scope(cache, running=self.supervisor.process is not None)
        return target_before_launch(cache)

    def configure(self, config: Config) -> None:
        if config.cache.policy != self.config.cache.policy:
            self.note("policy", policy=config.cache.policy)
        self.config = config
        self._rescope()

    def _rescope(self) -> None:
        scope = self._scope()
        self.indexer_thread.submit(lambda indexer: indexer.set_target(scope))

    async def with_indexer(self, job: Callable[[Indexer], T]) -> T:
        return await asyncio.wrap_future(self.indexer_thread.submit(job))

    def report(self, line: str) -> None:
        """Progress, for the daemon's log and for every command that is waiting."""
        log.info("%s", one_line(line))
        for listener in list(self.on_progress):
            listener(line)

    def note(self, kind: str, **detail: object) -> None:
        event = Event(time.time(), kind, detail=detail)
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
        """Something happened that an operator would want to hear of."""
        log.warning("%s", one_line(message))
        self.note("alert", alert=subject, message=message)
        for listener in list(self.on_alert):
            listener(subject, message)

    def _recorded(self, update: IndexSnapshot) -> None:
        self.recorded = update
        if update.events:
            for listener in list(self.on_events):
                listener(update.events)
        if any(event.kind in ("miss", "store-failed") for event in update.events):
            self._restore_cache_dir()
        self.findings.review(update.events, update.view["cache"])
        self.changes.announce()

    def _restore_cache_dir(self) -> None:
        """The server makes its directory only at start-up, so after a wipe every store would fail."""
        launch = self.supervisor.launch
        if launch and launch.flags.cache_dir:
            with suppress(OSError):
                launch.flags.cache_dir.mkdir(mode=0o700)
                self.note("notice", message=f"{launch.flags.cache_dir} was gone, and has been made again.")

    def _phase_changed(self, happening: m.Input, before: SupervisorState, after: SupervisorState) -> None:
        launch, ended = self.supervisor.launch, self.supervisor.log
        if before.has_process != after.has_process:
            self._rescope()
        if isinstance(happening, m.Launched):
            self.indexer_thread.submit(lambda indexer: prune_logs(self.home.logs, indexer.log))
        elif isinstance(happening, m.Exited):
            self.indexer_thread.submit(lambda indexer: indexer.end_run(ended))
        elif isinstance(happening, m.Ready) and launch:
            self._note_serving(launch.build)
        if isinstance(happening, (m.Launched, m.Adopted)) and launch:
            start_task(self._advise(launch))
        if after.failure and after.failure != before.failure:
            self._alert_failure(after.failure, after)
        if (before.state, before.reason) != (after.state, after.reason):
            self.report(f"{after.state}: {after.reason}")
            self.note("server", state=after.state, previous=before.state, reason=after.reason)
        for listener in list(self.on_input):
            listener(happening, before)
        self.changes.announce()

    def _note_serving(self, build: Build) -> None:
        """Only a first build becomes the last good one this way. Later ones have to be verified."""
        with editing(self.home.build_history) as book:
            has_good = BuildStore(self.home.builds).get(book.current or "")
            if not build.is_dev and (not has_good or book.current == build.id):
                book.promote(build, "served")

    async def _advise(self, launch: LaunchSpec) -> None:
        for subject, message in (await asyncio.to_thread(advisories, launch)).items():
            self.warn(subject, message)

    def _alert_failure(self, failure: Failure, phase: SupervisorState) -> None:
        if failure.is_crash:
            self.alert(failure.cause, f"The server is being restarted: {failure.reason}.")
        elif phase.state == State.FAILED:
            self.alert("failed", f"The server cannot start: {failure.reason}. {failure.hint}".strip())

    async def until_serving(self) -> None:
        """Raises with the cause if the server fails, keeps crashing or is stopped instead."""
        reminded = began = time.monotonic()
        while (phase := self.phase).state in (State.STARTING, State.STOPPING):
            await self.changes.wait(_REMINDER_SECONDS)
            if phase.has_process and time.monotonic() - reminded >= _REMINDER_SECONDS:
                reminded = time.monotonic()
                latest = "".join(f": {line}" for line in last_lines(self.supervisor.log, 1))
                self.report(f"still {phase.state} after {format_duration(reminded - began)}{latest}")
        if phase.state != State.SERVING:
            raise not_serving(phase)

    def busy_with(self) -> str | None:
        """What a restart would interrupt, or None once no request has been open for a while."""
        if self.phase.state != State.SERVING:
            return None
        requests = self.recorded.view["requests"]
        # A cancelled request logs no end, so an open one counts only while its client is there.
        if requests and self.supervisor.clients() != frozenset():
            return f"a request of {requests[-1]['prompt_tokens']:,} tokens to finish"
        if time.monotonic() - self.recorded.request_seen_at < self.timings.idle:
            return f"{self.timings.idle:g} s without a request"
        return None

    async def until_idle(self) -> None:
        said, said_at = None, 0.0
        await self.with_indexer(lambda _: None)
        while what := self.busy_with():
            if what != said and time.monotonic() - said_at > self.timings.idle:
                said, said_at = what, time.monotonic()
                self.report(f"Waiting for {what}")
            await asyncio.sleep(self.timings.idle / 10)


def evidence(failure: Failure | None) -> str:
    return "".join(f"\n  | {line}" for line in failure.log) if failure else ""


def not_serving(phase: SupervisorState) -> Failed:
    failure = phase.failure
    verdict = {State.BACKOFF: "keeps crashing", State.FAILED: "cannot start"}.get(phase.state, "was stopped")
    kind = Refused if failure and failure.cause == Cause.CACHE_IN_USE else Failed
    return kind(f"The server {verdict}: {phase.reason}{evidence(failure)}", failure.hint if failure else "")
