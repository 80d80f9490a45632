"""Moves the node to a prepared build, so that it ends on that build or on the one before.

The pin is written last. So after a crash at any step, the next daemon goes back to the old build, or if the
pin already names the new one, verifies it again.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ds4ctl.build.history import BuildHistory, editing, remove_old_builds
from ds4ctl.build.store import Build, BuildStore
from ds4ctl.config.load import load_config
from ds4ctl.daemon.node import Node, evidence
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.updates.build_worker import BuildWorker
from ds4ctl.daemon.updates.pending_restart import PendingRestart
from ds4ctl.daemon.updates.verification import Verification
from ds4ctl.ds4.failures import Failure
from ds4ctl.errors import BadInput, Failed, Refused
from ds4ctl.server.cache_dirs import check_takeover
from ds4ctl.server.launch import plan_launch
from ds4ctl.server.preflight import flag_obstacle
from ds4ctl.update.provision import PreparedBuild, Provisioner


class Rejected(Failed):
    """The new build is to blame, and the old one is the node's again."""


class Cutover:
    def __init__(self, node: Node, build_worker: BuildWorker, pending: PendingRestart) -> None:
        self._node, self._build_worker, self._pending = node, build_worker, pending
        self.prepared: PreparedBuild | None = None
        """What the node is set to run."""
        self.committed = False
        """From here on, cancelling would leave the switch half done."""
        self.trying = False
        """Whether another build waits for its trial, is on trial, or is being taken back."""
        self._pin_at_first: str | None = None

    async def begin(self) -> None:
        """Before any work, note what the node has to be able to return to."""
        node = self._node
        self._pin_at_first, args = node.config.source.pin, node.config.server.args
        # New arguments may be meant for a new build, and must not take the old one down if that fails.
        running = node.supervisor.launch
        if running and args != running.settings["server.args"] and await self._refusal(running.build):
            node.working_args[running.build.id, args] = running.settings["server.args"]

    def warn_of_refused_args(self) -> None:
        node, warning = self._node, None
        if node.build and (node.build.id, node.config.server.args) in node.working_args:
            warning = (
                f"{_name(node.build)} does not take the edited server.args, and runs with the old ones. "
                "Correct the config and reload it, or the server will not start after a reboot."
            )
        node.warn("args-refused", warning)

    async def _refusal(self, build: Build) -> Failure | None:
        """Why that build would not take the configured flags."""
        return await asyncio.to_thread(flag_obstacle, plan_launch(self._node.home, self._node.config, build))

    def last_good(self) -> Build | None:
        home = self._node.home
        return BuildStore(home.builds).get(BuildHistory.read(home.build_history).current or "")

    def is_unproven(self, build: Build) -> bool:
        """Whether it has an earlier build to be checked against, and has not been."""
        last_good = self.last_good()
        return bool(last_good and last_good.id != build.id and not build.is_dev)

    async def to(
        self, prepared: PreparedBuild, reason: str, *, now: bool, confirmed: bool, pinned: bool
    ) -> bool:
        """`pinned` says that the config asks for this build already. True if the server was restarted."""
        node, fallback = self._node, self.last_good()
        if node.phase.has_process or not pinned or confirmed:
            check_takeover(node.home, plan_launch(node.home, node.config, prepared.build), confirmed)
        if prepared.built:
            await self._build_worker.do(lambda _locked: self._collect(prepared.build))
        try:
            if not (fallback and node.record.wanted and self.is_unproven(prepared.build)):
                self.committed = True
                await self._settle(prepared, strict=not pinned)
                return False
            self.trying = True
            await self._try(prepared, fallback, reason, now, pinned)
            return True
        finally:
            self.committed = self.trying = False

    async def _try(
        self, prepared: PreparedBuild, fallback: Build, reason: str, now: bool, pinned: bool
    ) -> None:
        node, build = self._node, prepared.build
        running, wanted = node.supervisor.launch, plan_launch(node.home, node.config, build)
        if running and running.build.id != build.id:
            if obstacle := await self._refusal(build):
                raise Failed(
                    f"{_name(build)} does not take this node's flags: {obstacle.reason}", obstacle.hint
                )
            self._pending.review(wanted)
            if not now:
                await node.until_idle()
        self.committed = True
        self._pending.forget()
        trial = Verification(node, build, fallback)
        await trial.run(f"to switch to {_name(build)}; {reason}")
        if trial.passed:
            # Before the book, so that a crash in between leads to a second verification and not back.
            await self._settle(prepared, strict=False)
            with editing(node.home.build_history) as book:
                book.promote(build, "verified")
            node.note("notice", message=f"{_name(build)} passed verification.")
        elif trial.environment_at_fault and pinned:
            await self._settle(prepared, strict=False)  # It is verified when it does get to start.
        else:
            await self._retreat(trial, build, fallback, pinned)
            raise await self._judge(trial, build, fallback)

    async def _retreat(self, trial: Verification, build: Build, fallback: Build, pinned: bool) -> None:
        node, failure = self._node, trial.failure
        node.build, launch = fallback, node.supervisor.launch
        if failure and not trial.environment_at_fault:
            with editing(node.home.build_history) as book:
                book.mark_bad(build, fallback, failure.reason)
        if node.record.wanted and failure and not (launch and launch.build.id == fallback.id):
            node.supervisor.dispatch(m.Restart(f"to go back to {_name(fallback)}"))
        if pinned or node.config.source.pin == build.commit:
            way_back = await self._build_worker.do(partial(Provisioner.for_return_to, build=fallback))
            await self._settle(way_back, strict=False)

    async def _judge(self, trial: Verification, build: Build, fallback: Build) -> Failed:
        """The new build is to blame only if the old one gets past the same point."""
        node, failure, new, old = self._node, trial.failure, _name(build), _name(fallback)
        if not failure:
            return Failed(f"The server was stopped before {new} was verified. The pin has not changed.")
        await node.changes.until(lambda: node.phase.state not in (State.STARTING, State.STOPPING))
        what = f"{new} did not work: {failure.reason}{evidence(failure)}"
        if trial.environment_at_fault or node.phase.state in (State.FAILED, State.BACKOFF):
            self._acquit(build)
            return Failed(what, f"That is not the build's fault. The pin stays at {old}. {failure.hint}")
        if trial.was_asked and node.phase.state == State.SERVING:
            # A GPU that has failed still lets any build load and listen.
            control = Verification(node, fallback, fallback)
            await control.run(f"to go back to {old}")
            if control.failure:
                self._acquit(build)
                neither = f"{old} cannot generate either ({control.failure.reason})"
                node.alert("update-failed", f"{new} failed verification, and {neither}.")
                check = "Check the GPU and its driver, then try again."
                return Failed(what, f"That is not the build's fault: {neither}. The pin stays. {check}")
        node.alert("update-failed", f"{new} failed verification ({failure.reason}); back on {old}.")
        again = f"`ds4ctl update` skips that commit; `ds4ctl pin {new}` tries it again."
        return Rejected(what, f"The node is back on {old}. {again}")

    def _acquit(self, build: Build) -> None:
        with editing(self._node.home.build_history) as book:
            book.clear_verdict(build)

    async def _settle(self, prepared: PreparedBuild, strict: bool) -> None:
        """Unless `strict`, a checkout or a config that cannot follow the build is only a warning."""
        node = self._node
        if node.config.source.pin != self._pin_at_first:
            prepared = replace(prepared, writes_pin=False)  # A later edit stands, and has the next turn.

        def settle(provisioner: Provisioner) -> PreparedBuild:
            try:
                provisioner.settle(prepared)
            except Failed as error:
                if strict:
                    raise
                if isinstance(error, Refused):
                    with suppress(Failed):
                        provisioner.settle(replace(prepared, moves=False))
                warnings = (prepared.warning, f"Serving the pin, built apart from the checkout. {error}")
                return replace(prepared, warning="\n".join(filter(None, warnings)))
            return prepared

        self.prepared = (
            await self._build_worker.do(settle, cancellable=False) if prepared.changes_pin else prepared
        )
        node.build = prepared.build
        # The pin that was just written, and no edit that has not been reloaded.
        with suppress(BadInput):
            pin = load_config(node.home.config).source.pin if prepared.writes_pin else node.config.source.pin
            node.config = replace(node.config, source=replace(node.config.source, pin=pin))

    def _collect(self, new: Build) -> None:
        node = self._node
        running = node.record.launch and node.record.launch.build
        in_use = {build.id for build in (new, node.build, running) if build}
        with editing(node.home.build_history) as book:
            remove_old_builds(BuildStore(node.home.builds), book, in_use)


def _name(build: Build) -> str:
    return (build.commit or build.id)[:10]
