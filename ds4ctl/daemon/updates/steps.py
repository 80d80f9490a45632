"""Does what the loop decides, on the real node."""

import asyncio
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ds4ctl.build.history import BuildHistory, edit_history
from ds4ctl.build.store import Build
from ds4ctl.config.edit import require_writable
from ds4ctl.daemon.node import Node, evidence
from ds4ctl.daemon.supervision import state_machine as supervision
from ds4ctl.daemon.supervision.state_machine import State, SupervisorState
from ds4ctl.daemon.updates.answer_check import AnswerCheck
from ds4ctl.daemon.updates.loop import Checked, Control, Loop, Move, NotPassed, Temporary
from ds4ctl.daemon.updates.verification import Verification
from ds4ctl.ds4.failures import Cause
from ds4ctl.errors import Failed, Refused
from ds4ctl.server.cache_dirs import check_takeover
from ds4ctl.server.cache_losses import find_loss
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.preflight import model_failure
from ds4ctl.server.setup import Setup
from ds4ctl.server.stop_check import WouldNotStart, check_may_stop
from ds4ctl.server.unfit_checkpoints import set_aside_written_by
from ds4ctl.units import short_commit


class NodeSteps:
    def __init__(self, node: Node, build: Callable[[], Build | None]) -> None:
        """`build` gives the build that the config asks for."""
        self._node, self._build = node, build
        self._last_said: tuple[Move, str] | None = None
        self.is_closed = False
        """Whether the daemon is about to exit, so that nothing may start a server any more."""

    def close(self) -> None:
        self.is_closed = True

    def require_open(self) -> None:
        if self.is_closed:
            raise Failed("The daemon is shutting down.", "Run `ds4ctl up` once it has.")

    @property
    def server(self) -> SupervisorState:
        return self._node.server

    @property
    def pid(self) -> int | None:
        process = self._node.supervisor.process
        return process.pid if process else None

    @property
    def is_wanted(self) -> bool:
        """False after the operator's `stop`."""
        return self._node.saved.wanted and not self.is_closed

    def configured(self, temporary: Temporary | None) -> Setup | None:
        """What the config asks for. None until there is a build."""
        config, build = self._node.config, (temporary and temporary.build) or self._build()
        if temporary and temporary.preset in config.presets:
            config = config.with_preset(temporary.preset)
        return Setup.of(config, build) if build else None

    def publish(self, loop: Loop) -> None:
        """Saves the loop's trials, and has the next launch, the proxy and `status` follow its state."""
        node = self._node
        node.select(loop.selected)
        # A new daemon, like a proxy without one, sends no request to a launch that `bench` has left.
        node.saved.change(trials=replace(loop.trials, is_open=loop.trials.is_open or loop.is_measuring))
        node.proxy.note_unverified(loop.is_unverified or loop.is_measuring)
        node.hold(self, why_unavailable(loop))
        node.warn("restart-blocked", loop.problem and f"The config is not in force. {loop.problem}")
        node.changes.announce()

    async def check(self, wanted: Setup, move: Move) -> Checked:
        """Raises if anything that can be known now speaks against the move."""
        node = self._node
        while True:
            running, planned = self._running(), await node.plan_launch(wanted)
            pending = tuple(await node.on_disk(running.differences, planned)) if running else ()
            stops = pending or (running and move.replaces == self.pid)
            if move.writes_config and (stops or not running):
                await asyncio.to_thread(require_writable, node.home.config)
            if stops or (self.server.is_asleep and not move.follows_config):
                await self.check_may_replace(planned, wanted, move.confirmed)
            elif not running:
                await self._check_start(planned, wanted, move)
            if stops or (not running and (move.retries or move.commit)):
                await self._announce_loss(move, planned)
            if stops and not move.now:
                await node.catch_up()
            # A restart after a crash may have come in between.
            if self._running() is running:
                self.require_open()
                return Checked(running is not None, pending, bool(node.busy_with()))

    async def _announce_loss(self, move: Move, wanted: LaunchSpec) -> None:
        node, last = self._node, self._node.saved.launch
        loss = await node.on_disk(find_loss, last, wanted) if last else None
        # A move that waits for an idle server is checked twice.
        if loss and (move, loss.message) != self._last_said:
            self._last_said = move, loss.message
            node.report(loss.message)
            node.notice(loss.message)

    def _running(self) -> LaunchSpec | None:
        return None if self.server.state == State.STOPPING else self._node.supervisor.launch

    async def check_may_replace(
        self, planned: LaunchSpec, wanted: Setup, confirmed: bool, ask_build: bool = True
    ) -> None:
        """For a server that runs or sleeps."""
        node = self._node
        try:
            await node.on_disk(
                check_may_stop, node.home, node.saved.launch, planned, confirmed, node.proxy.port, ask_build
            )
        except WouldNotStart as error:
            if wanted.preset and error.failure.cause == Cause.BAD_FLAG:
                hint = f"Correct [presets.{wanted.preset}], and try again."
                raise WouldNotStart(error.failure, error.message, hint) from error
            raise

    async def _check_start(self, planned: LaunchSpec, wanted: Setup, move: Move) -> None:
        """With no server to lose, the launch is its own check. But it needs any consent on record."""
        node, worked = self._node, self._node.saved.trials.worked
        is_other_model = move.commit and worked and wanted.model != worked.model
        if is_other_model and (failure := await node.on_disk(model_failure, planned)):
            raise Failed(f"The server would not start: {failure.reason}.", failure.hint)
        if move.commit or move.confirmed:
            await node.on_disk(check_takeover, node.home, planned, move.confirmed)

    async def drain(self) -> None:
        """Returns once the server is idle, or the config has changed."""
        node, config, pid = self._node, self._node.config, self.pid
        await node.until_idle(unless=lambda: node.config is not config or self.pid != pid)

    def launch(self, reason: str) -> None:
        """Stops the server if there is one, and starts the selected setup."""
        self._node.supervisor.dispatch(supervision.Restart(reason))

    async def verify(self, wanted: Setup, old: Setup, move: Move, restarts: bool) -> NotPassed | None:
        name = describe(wanted, old)
        reason = f"to switch to {name}; {move.reason}"
        node, check = self._node, AnswerCheck(self._node)
        checks = (
            self._is_untried(wanted, old)
            and move.checks_answers
            and not move.temporary
            and wanted.model == old.model
        )
        trial = Verification(node, name, check.of_new_build if checks else None)
        outcome = await trial.run(reason if restarts or not self._running() else None)
        if not (outcome and outcome.is_own_fault and trial.was_asked):
            return outcome

        tried = node.saved.launch

        async def control() -> Control:
            if tried and tried.build.id != old.build.id:
                with suppress(Failed, OSError):
                    await node.on_disk(set_aside_written_by, tried, trial.started_at)
            # A GPU that has failed still lets any server load and listen, and a weak model fails any build.
            failed = await Verification(
                node, describe(old, wanted), check.of_old_build if checks else None
            ).run(None)
            if failed:
                return Control(failed.failure.reason if failed.failure else "it was stopped")
            return Control(excuses=check.is_model_to_blame)

        return replace(outcome, control=control)

    def _is_untried(self, wanted: Setup, old: Setup) -> bool:
        """A build that has served is not asked again, so that a rollback is quick."""
        verdict = BuildHistory.read(self._node.home.build_history).verdicts.get(wanted.build.id)
        return "build" in wanted.differences(old) and verdict in (None, "bad")

    async def until_settled(self) -> None:
        """Returns once the server is neither starting nor stopping."""
        await self._node.changes.until(
            lambda: self.server.state not in (State.STARTING, State.STOPPING),
            self._node.timings.verify_timeout,
        )

    async def explain(
        self, wanted: Setup, old: Setup, move: Move, outcome: NotPassed, control: Control
    ) -> Failed:
        """After the way back. It marks the build bad if nothing else can be to blame."""
        node, failure, new = self._node, outcome.failure, describe(wanted, old)
        if not failure:
            return Failed(f"The server was stopped before {new} was verified. The config has not changed.")
        before = describe(old, wanted)
        before = f"the earlier {before}" if before == new else before
        back = f"The node is back on {before}."
        if self.server.state != State.SERVING:
            back = f"That is not the change's fault: with {before} the server is {self.server.state} too."
        elif control.failure:
            back = f"That is not the change's fault: {before} fails the same test ({control.failure})."
            back += " Check the GPU and its driver, then try again."
        elif outcome.is_own_fault and wanted.differences(old) == ["build"] and not move.temporary:
            await self._edit_history(
                lambda history: history.mark_bad(wanted.build, old.build, failure.reason)
            )
            back += f" {_how_to_retry(wanted.build, old.build)}"
        elif outcome.is_own_fault and move.follows_config:
            back += " Correct the config, or run `ds4ctl restart` to try it again."
        elif outcome.is_own_fault:
            section = f"[presets.{wanted.preset}] and " if wanted.preset else ""
            back += f" Check {section}[server], and try again."
        if not outcome.is_own_fault:
            back += f" {failure.hint}"
        node.alert("update-failed", f"The switch to {new} failed ({failure.reason}). {back}")
        kind = Refused if failure.cause == Cause.CACHE_IN_USE else Failed
        return kind(f"The server did not work with {new}: {failure.reason}{evidence(failure)}", back)

    async def record(self, setup: Setup, is_verified: bool) -> None:
        """Notes in the history of builds that the setup works."""
        launch = self._node.saved.launch
        if is_verified:
            self._node.notice(f"{setup.build.name} with {setup.model.name} passed verification.")

        def edit(history: BuildHistory) -> None:
            if launch and (contents := launch.cache_contents):
                history.note_model(contents.weights, launch.flags.model.name)
            if setup.build.is_kept:
                is_new = is_verified and history.current != setup.build.id
                history.promote(setup.build, "verified" if is_new else "served")

        await self._edit_history(edit)

    async def _edit_history(self, edit: Callable[[BuildHistory], None]) -> None:
        def locked() -> None:
            with edit_history(self._node.home.build_history) as history:
                edit(history)

        await asyncio.to_thread(locked)


def why_unavailable(loop: Loop) -> str | None:
    """Why a server that is running should be sent no new request."""
    if loop.is_measuring:
        return "`ds4ctl bench` is measuring it"
    if any(move.is_draining for move in loop.moves):
        return "draining: it restarts once it is idle"
    return "the server is being verified" if loop.is_unverified else None


def describe(setup: Setup, other: Setup) -> str:
    """Names a setup by what sets it apart from the other."""
    names = setup.differences(other)
    parts = [setup.build.name] if "build" in names else []
    if setup.preset != other.preset or "server.model" in names:
        parts.append(f"the preset {setup.preset} ({setup.model.name})" if setup.preset else setup.model.name)
    elif settings := [name for name in names if name != "build"]:
        words = {"server.ctx": f" = {setup.ctx}", "server.args": f" = [{shlex.join(setup.args):.200}]"}
        parts += (name + words.get(name, "") for name in settings)
    return " and ".join(parts) or setup.build.name


def _how_to_retry(new: Build, old: Build) -> str:
    if added := [entry for entry in new.patch_entries if entry not in old.patch_entries]:
        return f"`ds4ctl patch add {shlex.join(added)}` tries the new patches again."
    if new.commit == old.commit or not new.is_kept:
        return "Repeat the change to try it again."
    return f"`ds4ctl update` skips that commit; `ds4ctl pin {short_commit(new.commit)}` tries it again."
