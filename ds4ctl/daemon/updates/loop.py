"""The one way to change what runs: check, drain, start, verify, and then commit or go back.

This module only decides. Everything that touches a process or a file is behind `NodeSteps`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ds4ctl.build.store import Build
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.tasks import uninterrupted
from ds4ctl.ds4.failures import Failure
from ds4ctl.errors import Failed
from ds4ctl.server.setup import Setup, Trials

if TYPE_CHECKING:
    from ds4ctl.daemon.updates.steps import NodeSteps


@dataclass(frozen=True)
class Temporary:
    """What runs for a while in place of the configured preset or build."""

    preset: str | None = None
    build: Build | None = None


@dataclass(eq=False)
class Move:
    """Why and how the node is to be brought to a setup."""

    reason: str
    now: bool = False
    """Whether open requests may be cut."""
    confirmed: bool = False
    """Whether the operator agreed that other weights may take over the cache directory."""
    wakes: bool = False
    """Whether a sleeping server is started even for a setup that has worked."""
    retries: bool = False
    """Whether a setup that has been taken back is tried again."""
    replaces: int | None = None
    """The pid of a server that has to go, even if nothing has changed."""
    commit: Callable[[], Awaitable[None]] | None = None
    """Records a command's change. If it raises, the change is taken back."""
    writes_config: bool = False
    temporary: Temporary | None = None
    checks_answers: bool = True
    pending: tuple[str, ...] = ()
    is_draining: bool = field(default=False, init=False)

    @property
    def follows_config(self) -> bool:
        return not (self.commit or self.temporary)


@dataclass(frozen=True)
class Checked:
    is_running: bool
    pending: tuple[str, ...] = ()
    """The settings in which the running server differs."""
    is_busy: bool = False


@dataclass(frozen=True)
class NotPassed:
    failure: Failure | None
    """None if the operator stopped the server."""
    is_own_fault: bool = False
    """False if the cause lies outside the server, as a taken port does."""
    may_be_chance: bool = False
    """A GPU fault or a lack of memory can strike any build once."""
    control: Callable[[], Awaitable["Control"]] | None = None
    """Puts the server that has come back to the same test, if the failed one got as far as that."""


@dataclass(frozen=True)
class Control:
    failure: str | None = None
    """Why the old server does not work either."""
    excuses: bool = False
    """Whether it gets the same questions wrong, so that they say nothing about the new build."""


class Loop:
    def __init__(self, steps: "NodeSteps", trials: Trials, selected: Setup | None) -> None:
        self._steps, self.trials = steps, trials
        self.selected = selected
        """What the next launch runs, even one after a crash or a sleep."""
        self.temporary: Temporary | None = None
        self.problem: str | None = None
        """Why the node does not run what the config asks for."""
        self.is_measuring = False
        """Whether `bench` has the server, or another launch in its place."""
        self.moves: list[Move] = []
        self._turn = asyncio.Lock()
        self._is_going_back = self._has_lost_trial = False
        self._known_failure: Failure | None = None

    @property
    def pending(self) -> list[str]:
        return list(dict.fromkeys(name for move in self.moves for name in move.pending))

    @property
    def is_unverified(self) -> bool:
        """Whether requests have to wait, since this server may not be the one that stays."""
        return self._is_going_back or (self.trials.is_open and not self._steps.server.is_asleep)

    @property
    def is_owed_a_turn(self) -> bool:
        """Whether a wake or a retry has launched an untried setup, or any but the last good one is down."""
        server, worked = self._steps.server, self.trials.worked
        if self.moves or not (worked and self.selected and self._steps.is_wanted):
            return False
        if self._has_lost_trial:
            return True
        if server.state in (State.FAILED, State.BACKOFF):
            is_known = server.failure and server.failure.repeats(self._known_failure)
            return not (is_known or self.selected.is_like(worked))
        return self.trials.is_open and server.has_process and server.state != State.STOPPING

    async def follow(self, move: Move) -> None:
        """Runs what the config asks for. If that fails, it raises, and the last setup that worked runs."""
        self._has_lost_trial = False
        if move.retries or self._steps.server.state in (State.FAILED, State.BACKOFF):
            self.temporary = None
        self.drop_outdated_temporary()
        try:
            await self.move(move, self._wanted_by_config)
            self.problem = None
        except Failed as error:
            self.note_problem(error)
            # A refusal leaves the node as it was, which may be with no server, or with a new address to take.
            stay = replace(move, replaces=None, retries=False, pending=())
            try:
                # A later move may have settled the matter while this one waited for its turn.
                await self.move(stay, lambda: self._fallback if self.problem else None)
            except Failed:
                if not self._turn.locked():
                    self._select(self._fallback, is_open=False)
            raise
        finally:
            self._known_failure = self._steps.server.failure
            self._steps.publish(self)

    async def borrow(self, temporary: Temporary | None, reason: str) -> None:
        """Runs another preset or build without changing the config, or with None the configured one again."""
        move = Move(reason, wakes=True, temporary=temporary)
        if temporary:
            await self.move(move, lambda: self._steps.configured(temporary))
            return
        self.temporary = None
        # If the config is at fault, `problem` says so, and the last setup that worked runs.
        with suppress(Failed):
            await self.follow(move)

    def drop_outdated_temporary(self, is_unneeded: bool = False) -> None:
        """A change is tried on what the config asks for, so that its failure has only one suspect."""
        configured = self._steps.configured(None)
        if is_unneeded or (configured and not configured.is_like(self.trials.worked)):
            self.temporary = None

    def take_over(self, temporary: Temporary | None) -> None:
        """Selects a temporary setup that runs already, or with None the last one that worked."""
        self.temporary = temporary
        self._select(self._steps.configured(temporary) if temporary else self.trials.worked, is_open=False)

    def note_measuring(self, is_measuring: bool) -> None:
        self.is_measuring = is_measuring
        self._steps.publish(self)

    def note_problem(self, error: Failed) -> None:
        self.problem = str(error)
        self._steps.publish(self)

    def _wanted_by_config(self) -> Setup | None:
        return self._steps.configured(self.temporary)

    @property
    def _fallback(self) -> Setup | None:
        is_temporary = self.temporary and not self.trials.is_open
        return self.selected if is_temporary else self.trials.worked or self.selected

    async def move(self, move: Move, wanted_now: Callable[[], Setup | None]) -> None:
        """One move has the turn at a time. A move that drains gives it up, since that can take hours.

        So the setup is worked out and checked afresh before anything stops. Until then it can be cancelled.
        """
        steps = self._steps
        self.moves.append(move)
        try:
            while True:
                async with self._turn:
                    if not (wanted := wanted_now()):
                        return None
                    if move.follows_config and not move.retries and wanted.is_like(self.trials.failed):
                        raise Failed(self.trials.reason)
                    checked = await steps.check(wanted, move)
                    move.pending = checked.pending
                    stops = bool(checked.pending) or (checked.is_running and move.replaces == steps.pid)
                    # A server that is not verified has been sent no request that is worth waiting for.
                    if not (stops and checked.is_busy) or move.now or self.trials.is_open:
                        return await uninterrupted(self._switch(move, wanted, checked, stops))
                    move.is_draining = True
                    steps.publish(self)
                await steps.drain()
        finally:
            self.moves.remove(move)
            steps.publish(self)

    async def _switch(self, move: Move, wanted: Setup, checked: Checked, stops: bool) -> None:
        if move.commit:
            self.temporary = None
        steps, old, is_open = self._steps, self._fallback, self.trials.is_open
        runs_already = checked.is_running and not checked.pending
        is_in_use = not is_open and (runs_already or wanted.is_like(self.selected))
        is_proven = is_in_use or not self.trials.worked or wanted.is_like(self.trials.worked)
        restarts = stops or not checked.is_running
        # New settings alone are no reason to load a model. They are tried at the wake.
        is_new_build = old and wanted.build.id != old.build.id
        is_due = not steps.server.is_asleep or move.wakes or move.commit or is_new_build
        if old and not is_proven and steps.is_wanted and is_due:
            await self._try(move, wanted, old, restarts)
            return
        if move.commit:
            await move.commit()
        if restarts and steps.is_wanted and (move.wakes or not steps.server.is_asleep):
            is_for_settings = checked.pending and move.follows_config and not move.replaces
            steps.launch(f"to apply {', '.join(checked.pending)}" if is_for_settings else move.reason)
        self._accept(move, wanted, is_open=not is_proven)
        await self.note_serving()

    async def _try(self, move: Move, wanted: Setup, old: Setup, restarts: bool) -> None:
        steps = self._steps
        for waiting in self.moves:
            waiting.pending, waiting.is_draining = (), False
        # This may take the place of configured settings that were waiting for their own trial.
        self._has_lost_trial |= self.trials.is_open and not move.follows_config
        self._select(wanted, is_open=True)
        try:
            outcome = await steps.verify(wanted, old, move, restarts)
            if outcome and outcome.may_be_chance and wanted.build.id != old.build.id:
                outcome = await steps.verify(wanted, old, move, restarts=True)
            if not outcome and move.commit:
                await move.commit()
        except Exception:
            await self._go_back(old, steps.is_wanted)
            raise
        if not outcome:
            self._accept(move, wanted, is_open=False)
            return await self._note_worked(is_verified=True)
        control = await self._go_back(old, outcome.failure is not None and steps.is_wanted, outcome)
        if control.excuses and move.checks_answers:
            move.checks_answers = False
            return await self._try(move, wanted, old, restarts=True)
        failure, server = outcome.failure, steps.server
        if move.follows_config and failure and failure.is_transient and failure.repeats(server.failure):
            # What is in the way stops both, so the wanted setup has its trial once that clears.
            return self._select(wanted, is_open=True)
        error = await steps.explain(wanted, old, move, outcome, control)
        is_to_blame = outcome.is_own_fault and server.state == State.SERVING and not control.failure
        if move.follows_config and is_to_blame:
            self.trials = replace(self.trials, failed=wanted, reason=str(error))
        raise error

    async def _go_back(self, old: Setup, starts: bool, outcome: NotPassed | None = None) -> Control:
        self._is_going_back = True
        try:
            if starts:
                self._steps.launch("to go back to what ran before")
            self._select(old, is_open=False)
            await self._steps.until_settled()
            if outcome and outcome.control and self._steps.server.state == State.SERVING:
                return await outcome.control()
            return Control()
        finally:
            self._is_going_back = False
            self._steps.publish(self)

    def _accept(self, move: Move, wanted: Setup, is_open: bool) -> None:
        if not move.follows_config:
            self.temporary = move.temporary
        if wanted.is_like(self.trials.failed) and not is_open:
            self.trials = replace(self.trials, failed=None, reason="")
        self._select(wanted, is_open)

    def _select(self, setup: Setup | None, is_open: bool) -> None:
        self.selected, self.trials = setup, replace(self.trials, is_open=is_open)
        self._steps.publish(self)

    async def note_serving(self) -> None:
        """A setup with nothing to go back to, or one that is known already, counts once it serves."""
        if self._steps.server.state == State.SERVING and not self.trials.is_open:
            await self._note_worked(is_verified=False)

    async def _note_worked(self, is_verified: bool) -> None:
        if self.selected and not self.temporary:
            self.trials = replace(self.trials, worked=self.selected)
            self._steps.publish(self)
            await self._steps.record(self.selected, is_verified)
