"""The work of each stage of the update machine. Each returns a result, and the machine decides on it."""

import asyncio
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import psutil

from ds4ctl.build.history import BuildHistory, edit_history, remove_old_builds
from ds4ctl.build.store import Build, BuildStore
from ds4ctl.daemon.node import Node, evidence
from ds4ctl.daemon.supervision import state_machine as supervision
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.updates import messages as m
from ds4ctl.daemon.updates.build_worker import BuildWorker
from ds4ctl.daemon.updates.cache_notices import CacheNotices
from ds4ctl.daemon.updates.config_loader import ConfigLoader
from ds4ctl.daemon.updates.requests import Kind, Request
from ds4ctl.daemon.updates.verification import Outcome, Verification
from ds4ctl.daemon.updates.working_args import WorkingArgs
from ds4ctl.ds4.failures import Cause
from ds4ctl.errors import Failed
from ds4ctl.host.system import attempt
from ds4ctl.pin.mode import PIN_VARIABLE
from ds4ctl.server.cache_dirs import check_takeover
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.presets import require_preset
from ds4ctl.server.stop_check import WouldNotStart, check_may_stop
from ds4ctl.units import short_commit
from ds4ctl.update.current_build import last_good_build
from ds4ctl.update.provision import PreparedBuild, Provisioner
from ds4ctl.update.request import UpdateRequest


class Stages:
    def __init__(self, node: Node, worker: BuildWorker, config: ConfigLoader, args: WorkingArgs) -> None:
        self._node, self._worker, self._config, self._args = node, worker, config, args
        self._cache = CacheNotices(node)

    async def build(self, request: Request) -> m.Built:
        node = self._node
        await self._cache.record_once()
        if request.kind == Kind.DAEMON_START:
            await self._config.check_first()
        pin_before = node.config.source.pin
        if node.build:
            # New arguments may be meant for the new build, and must not stop the old one if that fails.
            await self._args.review(node.build)
        if request.kind.is_command:
            command = UpdateRequest(request.kind, request.ref, patches=request.patches)
            prepared = await self._worker.run(lambda provisioner: command.prepare(provisioner, node.home))
        else:
            keep = None if request.restarts else self._commit_of_same_override()
            prepared = await self._worker.run(partial(self._prepare_start, keep=keep))
        if prepared.built:
            await self._worker.run(lambda _locked: self._remove_old_builds(prepared.build))
        if request.kind.is_command:
            wanted = await node.plan_launch(node.config, prepared.build)
            await node.on_disk(check_takeover, node.home, wanted, request.confirmed)
        # An operator who is there is told of refused arguments. A start at boot uses those that worked.
        is_explicit_start = request.kind in (Kind.START, Kind.RESTART) and not node.server.has_process
        if is_explicit_start and (refusal := await self._args.review(prepared.build)):
            raise WouldNotStart(refusal, refusal.reason, refusal.hint)
        last_good, running = last_good_build(node.home), node.supervisor.launch
        fallback = last_good if needs_verification(prepared.build, last_good) else None
        is_urgent = bool(
            running and running.build.id != prepared.build.id and needs_verification(running.build, last_good)
        )
        return m.Built(prepared, fallback, is_urgent, pin_before)

    def _commit_of_same_override(self) -> str | None:
        """The running commit, if the server was started under the DS4_SUPPORT_PIN that this daemon has."""
        process, running = self._node.supervisor.process, self._node.supervisor.launch
        if not (process and running and (override := os.environ.get(PIN_VARIABLE))):
            return None
        is_same = attempt(lambda: psutil.Process(process.pid).environ().get(PIN_VARIABLE)) == override
        return running.build.commit if is_same else None

    def _prepare_start(self, provisioner: Provisioner, keep: str | None) -> PreparedBuild:
        home = self._node.home
        last_good = last_good_build(home)
        if keep:
            provisioner.hold_override_at(keep)
        prepared = provisioner.for_start(last_good)
        is_bad = BuildHistory.read(home.build_history).verdicts.get(prepared.build.id) == "bad"
        # A pin can be put back after a failure, but a variable or a setting cannot, and would fail each time.
        if (
            is_bad
            and last_good
            and (prepared.mode != "pinned" or prepared.build.source_key == last_good.source_key)
        ):
            warning = (
                "Serving the last good build, since the one asked for failed. `ds4ctl build` tries it again."
            )
            return replace(prepared, build=last_good, warning=warning)
        return prepared

    def _remove_old_builds(self, new: Build) -> None:
        node = self._node
        last_launched = node.saved.launch.build if node.saved.launch else None
        in_use = {build.id for build in (new, node.build, last_launched) if build}
        remove_old_builds(BuildStore(node.home.builds), node.home.build_history, in_use)

    async def check(self, request: Request, target: m.Built | None, select: Callable[[], None]) -> m.Checked:
        """Raises if the request would stop a running server for one that cannot start.

        `select` gives the node the arguments that its next launch has to use.
        """
        node = self._node
        if not target and node.build:
            await self._args.review(node.build)
            select()
        if request.confirmed and not request.preset and (target or node.build) and not self._running():
            # The launch itself checks who owns the cache directory, and it needs the consent on record.
            wanted = await node.plan_launch(build=target.prepared.build if target else None)
            await node.on_disk(check_takeover, node.home, wanted, True)
        if request.kind in (Kind.START, Kind.RESTART) and node.build and not self._running():
            with suppress(Failed):  # The launch reports a disk that hangs.
                await self._cache.announce_loss(request, await node.plan_launch())
        while True:
            running = self._running()
            pending = await self._check_against(running, request, target) if running else ()
            # A restart after a crash may have come in between, and it applies the settings by itself.
            if self._running() is running:
                is_busy, is_asleep = bool(node.busy_with()), node.server.is_asleep
                return m.Checked(pending, is_busy, node.saved.wanted, running is not None, is_asleep)

    def _running(self) -> LaunchSpec | None:
        return None if self._node.server.state == State.STOPPING else self._node.supervisor.launch

    async def _check_against(
        self, running: LaunchSpec, request: Request, target: m.Built | None
    ) -> tuple[str, ...]:
        node = self._node
        if target and request.preset:
            wanted = await node.plan_launch(require_preset(node.config, request.preset))
        elif target and target.prepared.build.id == running.build.id:
            return ()
        else:
            wanted = await node.plan_launch(build=target.prepared.build if target else None)
        pending = await node.on_disk(running.differences, wanted)
        if pending or request.restarts:
            try:
                await node.on_disk(
                    check_may_stop, node.home, running, wanted, request.confirmed, node.proxy.port
                )
            except WouldNotStart as error:
                if not (target and request.preset and error.failure.cause == Cause.BAD_FLAG):
                    raise
                hint = f"Correct [presets.{request.preset}], and try again."
                raise WouldNotStart(error.failure, error.message, hint) from error
            await self._cache.announce_loss(request, wanted)
        if (pending or request.restarts) and not request.now:
            await node.catch_up()
        return tuple(pending)

    async def wait_for_idle(self) -> m.BecameIdle:
        await self._node.until_idle()
        return m.BecameIdle()

    async def verify(
        self, request: Request, target: m.Built, is_retry: bool, on_end: Callable[[Outcome], None]
    ) -> Outcome:
        build = target.prepared.build
        reason = (
            f"to try {build.name} once more" if is_retry else f"to switch to {build.name}; {request.reason}"
        )
        return await Verification(self._node, build, "the new build", on_end).run(reason, is_retry)

    async def commit(self, request: Request, target: m.Built, outcome: Outcome | None) -> m.Committed:
        is_strict = request.kind.is_command and outcome is None
        prepared = await self._commit_pin(target.prepared, target.pin_before, is_strict)
        # The history comes after the pin, so a crash in between leads to a second verification, and not back.
        if isinstance(outcome, m.Passed):
            await self._edit_history(lambda history: history.promote(prepared.build, "verified"))
            self._node.notice(f"{prepared.build.name} passed verification.")
        return m.Committed(prepared)

    async def _commit_pin(
        self, prepared: PreparedBuild, pin_before: str | None, is_strict: bool
    ) -> PreparedBuild:
        if self._node.config.source.pin != pin_before:
            # An edit made in the meantime stands, and has the next turn.
            prepared = replace(prepared, writes_pin=False)
        if prepared.changes_pin and is_strict:
            await self._worker.run(lambda provisioner: provisioner.commit_pin(prepared), cancellable=False)
        elif prepared.changes_pin:
            commit = partial(Provisioner.commit_pin_or_warn, prepared=prepared)
            prepared = await self._worker.run(commit, cancellable=False)
        if prepared.writes_pin:
            await self._config.reload_pin()
        return prepared

    async def roll_back(self, request: Request, target: m.Built, outcome: m.NotPassed) -> m.WorkFailed:
        """The machine has selected the old build already."""
        node, new, old, failure = self._node, target.prepared.build, target.fallback, outcome.failure
        assert old
        launch = node.supervisor.launch
        if node.saved.wanted and (failure or request.error) and not (launch and launch.build.id == old.id):
            node.supervisor.dispatch(supervision.Restart(f"to go back to {old.name}"))
        if failure and outcome.blames_build:
            await self._edit_history(lambda history: history.mark_bad(new, old, failure.reason))
        way_back, source = None, node.config.source
        if not request.kind.is_command or (source.pin, source.patches) == (new.commit, new.patch_entries):
            way_back = await self._worker.run(partial(Provisioner.for_return_to, build=old))
            way_back = await self._commit_pin(way_back, target.pin_before, is_strict=False)
        return m.WorkFailed(await self._assign_blame(new, old, outcome), way_back)

    async def _assign_blame(self, new: Build, old: Build, outcome: m.NotPassed) -> Failed:
        """The new build is to blame only if the old one gets past the point where it failed."""
        node, failure = self._node, outcome.failure
        await node.changes.until(
            lambda: node.server.state not in (State.STARTING, State.STOPPING), node.timings.verify_timeout
        )
        if not failure:
            return Failed(f"The server was stopped before {new.name} was verified. The pin has not changed.")
        what = f"{new.name} did not work: {failure.reason}{evidence(failure)}"
        if not outcome.blames_build or node.server.state not in (State.SERVING, State.STOPPED):
            await self._edit_history(lambda history: history.clear_verdict(new))
            return Failed(what, f"That is not the build's fault. The pin stays at {old.name}. {failure.hint}")
        if outcome.was_asked and node.server.state == State.SERVING:
            # A GPU that has failed still lets any build load and listen.
            control = await Verification(node, old, "the old build").run(f"to go back to {old.name}")
            if isinstance(control, m.NotPassed) and control.failure:
                await self._edit_history(lambda history: history.clear_verdict(new))
                neither = f"{old.name} cannot generate either ({control.failure.reason})"
                node.alert("update-failed", f"{new.name} failed verification, and {neither}.")
                advice = "Check the GPU and its driver, then try again."
                return Failed(what, f"That is not the build's fault: {neither}. The pin stays. {advice}")
        node.alert("update-failed", f"{new.name} failed verification ({failure.reason}); back on {old.name}.")
        again = f"`ds4ctl update` skips that commit; `ds4ctl pin {short_commit(new.commit)}` tries it again."
        if added := [entry for entry in new.patch_entries if entry not in old.patch_entries]:
            again = f"`ds4ctl patch add {shlex.join(added)}` tries the new patches again."
        elif new.commit == old.commit:
            again = "Repeat the change to try it again."
        return Failed(what, f"The node is back on {old.name}. {again}")

    async def record_serving(self, launch: LaunchSpec) -> None:
        """Only a first build becomes the last good one by serving. Later ones have to be verified."""
        build, store = launch.build, BuildStore(self._node.home.builds)

        def record(history: BuildHistory) -> None:
            history.note_args(build, launch.settings["server.args"])
            if contents := launch.cache_contents:
                history.note_model(contents.weights, launch.flags.model.name)
            if build.is_kept and (history.current == build.id or not store.get(history.current or "")):
                history.promote(build, "served")

        await self._edit_history(record)

    async def _edit_history(self, edit: Callable[[BuildHistory], None]) -> None:
        def locked() -> None:
            with edit_history(self._node.home.build_history) as history:
                edit(history)

        await asyncio.to_thread(locked)


def needs_verification(build: Build, last_good: Build | None) -> bool:
    return last_good is not None and last_good.id != build.id and build.is_kept
