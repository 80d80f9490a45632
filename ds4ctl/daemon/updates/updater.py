"""Turns each start, reload and command into a move of the loop, and tells its client how that ended."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from ds4ctl.build.store import Build
from ds4ctl.config.edit import set_settings
from ds4ctl.control.messages import Change
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision import state_machine as supervision
from ds4ctl.daemon.supervision.state_machine import State, SupervisorState
from ds4ctl.daemon.tasks import start_task
from ds4ctl.daemon.updates.builds import Builds
from ds4ctl.daemon.updates.config_loader import ConfigLoader
from ds4ctl.daemon.updates.loop import Loop, Move, Temporary
from ds4ctl.daemon.updates.own_cache import clear_slots
from ds4ctl.daemon.updates.steps import NodeSteps
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.errors import BadInput, Failed, Refused
from ds4ctl.server.home_identity import moved_away
from ds4ctl.server.last_good_config import keep_copy
from ds4ctl.server.launch import uses_proxy
from ds4ctl.server.migrations import known_trials, record_known_caches
from ds4ctl.server.preflight import model_failure
from ds4ctl.server.presets import preset_of, require_preset, with_choice
from ds4ctl.server.setup import Setup
from ds4ctl.server.stop_check import WouldNotStart
from ds4ctl.server.unfit_checkpoints import end_check, is_in_check
from ds4ctl.update.prepared import PreparedBuild

T = TypeVar("T")
Follower = asyncio.Task[Failed | None]


class Updater:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._config = ConfigLoader(node)
        self.builds = Builds(node, self._config)
        self._steps = NodeSteps(node, self._configured_build)
        trials, launch = known_trials(node.home, node.config, node.saved), node.saved.launch
        last = Setup.of(node.config, launch.build) if launch else None
        self.loop = Loop(self._steps, trials, trials.worked or last)
        self.require_open = self._steps.require_open
        self.refusal: str | None = None
        """Why a guard rail refused the last command."""
        self._followers: dict[Follower, Move] = {}
        """The daemon's own moves to what the config asks for. They go on when their client hangs up."""
        self._commands: set[asyncio.Task[Any]] = set()
        self._one_command = asyncio.Lock()
        self._has_update_failed = self._has_recorded = False
        self._recording: asyncio.Task[None] | None = None
        node.select(self.loop.selected)
        node.on_input.add(self._on_transition)

    @property
    def is_busy(self) -> bool:
        return bool(self._followers or self._commands or self.loop.moves)

    @property
    def pending(self) -> list[str]:
        """The settings that wait for a new server process."""
        coming = (name for move in self._followers.values() for name in move.pending)
        return list(dict.fromkeys((*self.loop.pending, *coming)))

    def _configured_build(self) -> Build | None:
        holder = self.builds.prepared or self.loop.trials.worked or self.loop.selected
        return holder.build if holder else None

    def begin(self, reason: str) -> None:
        node = self._node
        if "config" not in node.warnings:
            keep_copy(node.home, node.config)
        node.tasks.repeat("watch on untried settings", self._take_owed_turn, essential=True)
        node.tasks.repeat("watch on a sleeping server's model", self._check_could_wake)
        worked, launch = self.loop.trials.worked, node.supervisor.launch
        if worked and launch and launch.build.id == worked.build.id and not self.loop.trials.is_open:
            # A preset that a request had loaded outlasts the daemon, as any other server does.
            preset = preset_of(launch, node.config)
            if preset not in (None, worked.preset, node.config.server.preset):
                self.loop.take_over(Temporary(preset))
        if node.saved.wanted:
            self._follow(Move(reason))

    async def reload(self) -> None:
        self._follow(await self._load_for(Move("the config was reloaded")))

    async def start(self, restart: bool, confirmed: bool, now: bool = False) -> None:
        """The operator's `start` or `restart`. It returns once the server answers."""
        node = self._node
        retries = restart or not (node.server.has_process or node.server.is_asleep)
        move = Move(f"{'restarted' if restart else 'started'} by the operator", now, confirmed, True, retries)
        move = await self._load_for(replace(move, replaces=self._steps.pid if restart else None))
        node.saved.change(wanted=True)
        error = await self._until_applied(self._follow(move))
        if error and retries:
            raise error
        await self._until_serving()

    async def until_started(self) -> None:
        """Waits for the start that a new daemon makes by itself."""
        for follower in list(self._followers):
            if isinstance(error := await self._until_applied(follower), Refused):
                raise error
        await self._until_serving()

    async def change(self, command: Change) -> PreparedBuild:
        """If the client hangs up, this is called off, unless the server has been stopped for it already."""
        return await self.run_command(self._change(command, has_waited=self._one_command.locked()))

    async def _change(self, command: Change, has_waited: bool) -> PreparedBuild:
        node, builds, reason = self._node, self.builds, f"`ds4ctl {command.command}`"
        if command.command == "rollback" and has_waited and self._has_update_failed:
            command = Change("build", now=command.now, yes=command.yes)  # There is nothing left to take back.
        self._has_update_failed = command.command in ("pin", "update", "patch")
        pin_before = node.config.source.pin

        async def commit() -> None:
            await builds.commit(prepared, pin_before)

        try:
            prepared = await builds.for_command(command)
            move = Move(
                reason,
                command.now,
                command.yes,
                commit=commit,
                writes_config=prepared.writes_pin,
                checks_answers=command.checks_answers,
            )
            await self.loop.move(move, lambda: Setup.of(node.config, prepared.build))
        except Refused as error:
            self.refusal = f"{reason} was refused. {error}"
            raise
        self.refusal, self._has_update_failed = None, False
        return builds.prepared or prepared

    async def use(self, preset: str | None, model: str | None, now: bool, confirmed: bool) -> None:
        """With a `model`, the preset is added to the config. With no preset, [server] is used as it is."""
        await self.run_command(self._use(preset, model, now, confirmed))

    async def _use(self, preset: str | None, model: str | None, now: bool, confirmed: bool) -> None:
        node = self._node
        await self.builds.until_prepared()
        worked = self.loop.trials.worked
        if not (build := worked.build if worked else self._configured_build()):
            raise Failed("There is no build to try the preset on.", "Run `ds4ctl start` first.")
        values = with_choice(node.config, preset, model)[1]

        async def commit() -> None:
            await asyncio.to_thread(set_settings, node.home.config, values)
            await self._config.take(lambda old, _: with_choice(old, preset, model)[0])

        move = Move("`ds4ctl use`", now, confirmed, commit=commit, writes_config=True)
        await self.loop.move(move, lambda: Setup.of(with_choice(node.config, preset, model)[0], build))

    def _require_no_failed_setting(self, temporary: Temporary) -> None:
        wanted, configured = self._steps.configured(temporary), self._steps.configured(None)
        if self.loop.problem and wanted and configured and (worked := self.loop.trials.worked):
            own = wanted.differences(configured)
            if shared := [name for name in configured.differences(worked) if name not in own]:
                raise Failed(
                    f"It shares {', '.join(shared)} with the config, which is not in force.",
                    "Correct the config. `ds4ctl status` says what is wrong.",
                )

    async def borrow(self, temporary: Temporary | None, reason: str) -> None:
        """Runs another preset or build without changing the config, or with None the configured one again.

        It drains first, and returns once the server answers. If it fails, it raises, with the old one back.
        """
        self.require_open()
        if temporary and temporary.preset:
            require_preset(self._node.config, temporary.preset)
            self._require_no_failed_setting(temporary)
        await self.loop.borrow(temporary, reason)
        await self._until_serving()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Holds requests. If the daemon ends meanwhile, they stay held until the next one has tidied up."""
        self.loop.note_measuring(True)
        try:
            yield
        finally:
            self.loop.note_measuring(self._steps.is_closed and self.loop.temporary is not None)

    async def run_command(self, work: Coroutine[Any, Any, T]) -> T:
        """Commands run one at a time, in order."""

        async def run() -> T:
            await self._load()
            if self._one_command.locked():
                self._node.report("Waiting for the update or bench that is under way")
            async with self._one_command:
                try:
                    await self._record_caches_once()
                    return await work
                finally:
                    # Settings that were loaded with the command apply even if it has failed.
                    self._follow(Move("the config was reloaded"), prepares=self.builds.is_outdated)

        self._commands.add(task := asyncio.create_task(run()))
        try:
            result = await task
        except asyncio.CancelledError:
            if self._steps.is_closed:
                raise Failed("The daemon is shutting down, so the command was called off.") from None
            raise
        finally:
            work.close()
            self._commands.discard(task)
            self._node.changes.announce()
        if self._node.saved.wanted:
            await self._until_serving()
        return result

    def call_off_starts(self) -> None:
        self.builds.call_off()
        for follower in self._followers:
            follower.cancel()

    def close(self) -> None:
        self._steps.close()
        self.call_off_starts()
        for command in self._commands:
            command.cancel()

    async def _load(self) -> None:
        self.require_open()
        if error := moved_away(self._node.home):
            raise error
        await self._config.reload()
        self.require_open()

    async def _load_for(self, move: Move) -> Move:
        """Tells the client at once of settings that are known to fail. The rest of the config applies."""
        node, before = self._node, self._node.config
        await self._load()
        running = node.saved.launch if node.server.is_asleep else node.supervisor.launch
        # Without the proxy, no request can name a preset any more.
        self.loop.drop_outdated_temporary(is_unneeded=uses_proxy(before) and not uses_proxy(node.config))
        if not running or self.loop.temporary:
            return move
        wanted = Setup.of(node.config, running.build)
        try:
            planned = await node.plan_launch(wanted)
            if pending := await node.on_disk(running.differences, planned):
                # New flags may be meant for a new build, which is asked about them before the switch.
                is_same_build = (node.config.source, node.config.build) == (before.source, before.build)
                await self._steps.check_may_replace(planned, wanted, move.confirmed, is_same_build)
        except Failed as error:
            self.loop.note_problem(error)
            self._follow(Move("the config was reloaded"))
            if isinstance(error, WouldNotStart):
                message = f"The server would not start: {error.failure.reason}."
                raise BadInput(message, "Correct the config, and reload it.") from error
            raise
        self.require_open()
        is_waiting = not (node.server.is_asleep or wanted.is_like(self.loop.trials.failed))
        return replace(move, pending=tuple(pending) if is_waiting else ())

    def _follow(self, move: Move, prepares: bool | None = None) -> Follower:
        node = self._node
        if prepares is None:
            # A start does not wait for a command's compiler. The command's end prepares what is left.
            prepares = not (self._one_command.locked() and self.loop.selected)
        if prepares and not self._steps.is_closed:
            self.builds.begin(moves_override=move.replaces is not None)
            # This would call off a launch that is under way.
            is_down = not (node.server.has_process or node.server.state == State.STARTING or self.loop.moves)
            if is_down and node.saved.wanted and (move.wakes or not node.server.is_asleep):
                node.supervisor.dispatch(supervision.Prepare(f"preparing the build; {move.reason}"))
        follower = start_task(self._until_followed(move, prepares))
        self._followers[follower] = move
        follower.add_done_callback(self._forget)
        if self._steps.is_closed:
            follower.cancel()
        return follower

    def _forget(self, follower: Follower) -> None:
        del self._followers[follower]
        self._node.changes.announce()

    async def _until_followed(self, move: Move, prepares: bool) -> Failed | None:
        node, builds, error = self._node, self.builds, None
        await self._record_caches_once()
        if prepares or not self.loop.selected:
            await builds.until_prepared()
        if builds.error and not self._configured_build() and node.saved.wanted:
            node.supervisor.dispatch(supervision.Prepare(builds.error.message))
            failure = Failure(Cause.BAD_BUILD, builds.error.message, builds.error.hint)
            node.supervisor.dispatch(supervision.Blocked(failure))
        try:
            await self.loop.follow(move)
        except Failed as caught:
            error = caught
        with suppress(Failed):
            await builds.settle_pin(error)
        if error and builds.error is error:
            # The build is to blame, and the old one is the configured one again.
            self._follow(Move("the pin was put back"), prepares=False)
            return None
        return error

    async def _record_caches_once(self) -> None:
        """This comes before the first launch is planned, since a plan reads the records."""
        if self._has_recorded:
            return
        node, self._has_recorded = self._node, True
        if node.saved.copied_from:
            node.notice(f"This home is a copy of {node.saved.copied_from}, and starts as a new node.")
        if not node.saved.problem:
            node.saved.save()
            await node.supervisor.until_stored()
        if last := node.saved.launch:
            presets = [node.config.with_preset(name).server.model for name in (None, *node.config.presets)]
            with suppress(Failed):
                await node.on_disk(record_known_caches, node.home, last, presets)
            with suppress(Failed, OSError):
                if node.server.has_process and await node.on_disk(is_in_check, last):
                    async with asyncio.timeout(node.timings.load_timeout):
                        await clear_slots(node, last)
            with suppress(Failed, OSError):
                await node.on_disk(end_check, node.home, last)

    async def _take_owed_turn(self) -> None:
        await self._node.changes.until(lambda: self.loop.is_owed_a_turn and not self._followers)
        await asyncio.wait([self._follow(Move("it had not been tried yet"), prepares=False)])
        await self._node.changes.wait(self._node.timings.retry)

    async def _check_could_wake(self) -> None:
        node, problem = self._node, None
        if node.server.state == State.SLEEPING and (setup := self.loop.trials.worked or node.setup):
            with suppress(Failed):
                if failure := await node.on_disk(model_failure, await node.plan_launch(setup)):
                    problem = f"The sleeping server could not wake: {failure.reason}. {failure.hint}"
        node.warn("wake-blocked", problem)
        state = node.server.state
        timeout = node.timings.disk_timeout / 2 if state == State.SLEEPING else None
        await node.changes.until(lambda: node.server.state != state, timeout)

    async def _until_applied(self, follower: Follower) -> Failed | None:
        """Waits for the move's end, but not for a server in use to become idle for new settings."""
        node, move = self._node, self._followers.get(follower)

        def waits_with_settings() -> bool:
            return bool(move and move.is_draining and not move.replaces and "build" not in move.pending)

        while not follower.done():
            await node.changes.until(lambda: follower.done() or waits_with_settings())
            await node.changes.until(
                lambda: follower.done() or not waits_with_settings() or node.index.requests,
                node.timings.idle + 1,
            )
            if waits_with_settings() and not follower.done():
                return None
        return None if follower.cancelled() else follower.result()

    async def _until_serving(self) -> None:
        node = self._node
        await node.until_serving()
        while self.loop.is_unverified and node.server.state == State.SERVING:
            await node.changes.wait()
            await node.until_serving()
        if self._recording:
            await asyncio.wait([self._recording])

    def _on_transition(self, given: supervision.Input, _before: SupervisorState) -> None:
        if self._node.server.state == State.SLEEPING and self.loop.temporary and not self.loop.trials.is_open:
            self.loop.take_over(None)
        self._steps.publish(self.loop)
        if isinstance(given, supervision.Ready):
            self._recording = start_task(self.loop.note_serving())
