"""Keeps the build that the config asks for, and writes the pin once a build has proved itself."""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import psutil

from ds4ctl.build.history import BuildHistory, remove_old_builds
from ds4ctl.build.store import Build, BuildStore
from ds4ctl.control.messages import Change
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.tasks import start_task, uninterrupted
from ds4ctl.daemon.updates.config_loader import ConfigLoader
from ds4ctl.errors import Failed
from ds4ctl.host.system import attempt
from ds4ctl.job import Job
from ds4ctl.pin.mode import PIN_VARIABLE
from ds4ctl.server.state_file import last_good_build
from ds4ctl.update.prepared import PreparedBuild
from ds4ctl.update.provision import Provisioner
from ds4ctl.update.request import prepare_change

T = TypeVar("T")

log = logging.getLogger(__name__)


class Builds:
    def __init__(self, node: Node, config: ConfigLoader) -> None:
        self._node, self._config = node, config
        self.activity: str | None = None
        """The latest line of progress, while there is work."""
        self.prepared: PreparedBuild | None = None
        """What the config asks for, or the build that stands in for it."""
        self.error: Failed | None = None
        """Why the last try to prepare it failed."""
        self._prepared_for: object = None
        self._task: asyncio.Task[None] | None = None

    async def run(self, work: Callable[[Provisioner], T], cancellable: bool = True) -> T:
        """Runs the work in a thread, under the build lock, and passes its progress on."""
        node, loop = self._node, asyncio.get_running_loop()

        def report(line: str) -> None:
            loop.call_soon_threadsafe(self._report, line)

        job = Job(report)
        provisioner = Provisioner(node.home, node.config, os.environ, job, node.server.has_process)

        def locked() -> T:
            with provisioner:
                return work(provisioner)

        try:
            # A cancellation waits for the thread, so that no work outlasts its locks.
            return await uninterrupted(loop.run_in_executor(None, locked), job if cancellable else None)
        finally:
            self.activity = None
            node.changes.announce()

    def _report(self, line: str) -> None:
        self.activity = line
        self._node.report(line)
        self._node.changes.announce()

    @property
    def is_outdated(self) -> bool:
        return self._prepared_for != self._settings()

    def _settings(self) -> object:
        config = self._node.config
        return config.source, config.build, config.server.env, config.server.binary

    def begin(self, moves_override: bool) -> None:
        """Joins the work that is under way, unless the build's settings have changed since it began."""
        if self._task and not self._task.done() and not self.is_outdated:
            return
        self.call_off()
        self._prepared_for = self._settings()
        self._task = start_task(self._prepare(None if moves_override else self._commit_of_same_override()))

    def call_off(self) -> None:
        if self._task and self._task.cancel():
            self._prepared_for = None

    async def until_prepared(self) -> None:
        while self._task and not self._task.done():
            await asyncio.wait([self._task])

    async def _prepare(self, keep: str | None) -> None:
        try:
            prepared = await self.run(partial(self._for_start, keep=keep))
            worked = self._node.saved.trials.worked
            if not worked or worked.build.id == prepared.build.id:
                prepared = await self._write_or_warn(prepared)
            self.prepared, self.error = prepared, None
        except Failed as error:
            self.error = error
        except Exception as error:
            log.exception("cannot prepare the build")
            self.error = Failed(f"Cannot prepare the server: {error!r}.", "The daemon's log has the details.")

    def _commit_of_same_override(self) -> str | None:
        """The running commit, if the server was started under the DS4_SUPPORT_PIN that this daemon has."""
        process, running = self._node.supervisor.process, self._node.supervisor.launch
        if not (process and running and (override := os.environ.get(PIN_VARIABLE))):
            return None
        is_same = attempt(lambda: psutil.Process(process.pid).environ().get(PIN_VARIABLE)) == override
        return running.build.commit if is_same else None

    def _for_start(self, provisioner: Provisioner, keep: str | None) -> PreparedBuild:
        last_good = last_good_build(self._node.home)
        if keep:
            provisioner.hold_override_at(keep)
        prepared = self._tidied(provisioner.for_start(last_good))
        # A pin is put back after a failure, but a variable or a setting cannot be, and would fail each time.
        is_pin = prepared.mode == "pinned" and last_good and prepared.build.source_key != last_good.source_key
        if last_good and not is_pin and self.is_bad(prepared.build):
            warning = "Serving the last good build, since the one asked for failed."
            return replace(prepared, build=last_good, warning=f"{warning} `ds4ctl build` tries it again.")
        return prepared

    def is_bad(self, build: Build) -> bool:
        return BuildHistory.read(self._node.home.build_history).verdicts.get(build.id) == "bad"

    async def for_command(self, command: Change) -> PreparedBuild:
        home = self._node.home
        return await self.run(lambda provisioner: self._tidied(prepare_change(command, provisioner, home)))

    def _tidied(self, prepared: PreparedBuild) -> PreparedBuild:
        node = self._node
        if prepared.built:
            held = (prepared, self.prepared, node.setup, node.saved.launch, node.saved.trials.worked)
            in_use = {holder.build.id for holder in held if holder}
            remove_old_builds(BuildStore(node.home.builds), node.home.build_history, in_use)
        return prepared

    async def commit(self, prepared: PreparedBuild, pin_before: str | None) -> None:
        """Makes a command's build the configured one. A pin that was edited meanwhile stands."""
        self.call_off()
        is_edited = self._node.config.source.pin != pin_before
        self.prepared = await self._write(replace(prepared, writes_pin=False) if is_edited else prepared)
        self.error = None
        if is_edited:
            self._prepared_for = None

    async def settle_pin(self, error: Failed | None) -> None:
        """After a start on a pin that was edited: moves the checkout to it, or puts the old pin back."""
        prepared, worked = self.prepared, self._node.saved.trials.worked
        if not (prepared and worked and prepared.changes_pin) or self.is_outdated:
            return
        if prepared.build.id == worked.build.id:
            self.prepared = await self._write_or_warn(prepared)
        elif error and self.is_bad(prepared.build):
            await self.return_to(worked.build)
            self.error = error

    async def return_to(self, build: Build) -> None:
        way_back = await self.run(partial(Provisioner.for_return_to, build=build))
        self.prepared = await self._write_or_warn(way_back)

    async def _write(self, prepared: PreparedBuild) -> PreparedBuild:
        if prepared.changes_pin:
            write = partial(Provisioner.commit_pin_or_warn, prepared=prepared)
            prepared = await self.run(write, cancellable=False)
        if prepared.writes_pin:
            await self._config.reload_pin()
            self._prepared_for = self._settings()
        return replace(prepared, moves=False, writes_pin=False)

    async def _write_or_warn(self, prepared: PreparedBuild) -> PreparedBuild:
        """For a build that runs whether or not the config can follow it."""
        try:
            return await self._write(prepared)
        except Failed as error:
            prepared = prepared.with_warning(f"The pin cannot be recorded. {error}")
            return replace(prepared, moves=False, writes_pin=False)
