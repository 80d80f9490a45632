"""A node without processes or files, on which the real loop and the real supervisor's machine run.

Time is the number of turns of the event loop. A setup's faults are in its build's name and its arguments.
"""

import asyncio
import itertools
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ds4ctl.build.store import Build
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.state_machine import Action, State
from ds4ctl.daemon.updates.loop import Checked, Control, Loop, Move, NotPassed, Temporary
from ds4ctl.daemon.updates.steps import why_unavailable
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.ds4.source_features import Traits
from ds4ctl.errors import Failed
from ds4ctl.server.setup import Setup, Trials

FAULTS = ("refused", "missing", "exits", "no-memory", "no-token")
"""The first two are known before a start. The others show only in a trial."""
_EXITS = {"refused": Cause.BAD_FLAG, "exits": Cause.REFUSED, "no-memory": Cause.OUT_OF_MEMORY}


def build(name):
    return Build(name, name, "", "cpu", {}, None, Path(name), 0, Traits())


def fault_of(setup):
    return next((fault for fault in FAULTS if fault in f"{setup.build.id} {setup.args}"), None)


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def until(condition, most=3000):
    for _ in range(most):
        if condition():
            return
        await asyncio.sleep(0)
    raise AssertionError("it never came to that")


class ModelNode:
    def __init__(self):
        self.config = Setup(build("first"), Path("model"), 1000)
        self.saved, self.running, self.pid = Trials(), None, None
        self.is_wanted, self.is_busy, self.is_locked, self.is_config_writable = True, False, False, True
        self.loads, self.cut_replies, self.broken_rules = [], 0, []
        self._pids, self._tasks, self._action, self._listeners = itertools.count(1), set(), None, set()
        self._stop_began = self._asleep = False
        self.control = Control()

    @property
    def takes_requests(self):
        return self.server.state == State.SERVING and not why_unavailable(self.loop)

    def start_daemon(self):
        self.server = m.SupervisorState(State.STOPPED, "", 0)
        self.loop = Loop(self, self.saved, self.saved.worked or self.running)
        if self.running:
            self.dispatch(m.Adopted(self.pid, self._stop_began, self._asleep))
        elif self._asleep:
            self.dispatch(m.Sleep(""))
        if self.is_wanted:
            self.follow()
        else:
            self.dispatch(m.Stop(""))
        self.spawn(self._take_owed_turns())

    async def kill_daemon(self, reboot=False):
        # What the dying tasks still do must not reach the node.
        left = dict(vars(self), loads=list(self.loads), broken_rules=list(self.broken_rules))
        while self._tasks:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await ticks(1)
        vars(self).update(left)
        if reboot:
            self.running, self.pid, self.is_busy, self._stop_began = None, None, False, False

    def spawn(self, work):
        async def run():
            try:
                await work
            except Failed as error:
                return error
            except Exception as error:
                self.broken_rules.append(repr(error))

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(lambda _: (self._tasks.discard(task), work.close()))
        return task

    def follow(self, **options):
        return self.spawn(self.loop.follow(Move("followed", **options)))

    def edit(self, **settings):
        self.config = replace(self.config, **settings)
        return self.follow()

    def restart(self, now=False):
        self.is_wanted = True
        return self.follow(now=now, wakes=True, retries=True, replaces=self.pid)

    def stop(self):
        self.is_wanted = False
        self.dispatch(m.Stop(""))

    def command(self, now=False, **settings):
        async def commit():
            await ticks(2)
            if not self.is_config_writable:
                raise Failed("The config cannot be written.")
            self.config = replace(self.config, **settings)

        async def run():
            loop = self.loop
            try:
                await loop.move(
                    Move("commanded", now, commit=commit), lambda: replace(self.config, **settings)
                )
            finally:
                self.spawn(loop.follow(Move("after a command")))

        return self.spawn(run())

    def borrow(self, temporary):
        return self.spawn(self.loop.borrow(temporary, "borrowed"))

    async def _take_owed_turns(self):
        while True:
            if self.loop.is_owed_a_turn:
                await self.follow()
            await ticks(1)

    async def until_quiet(self):
        """Waits until nothing has been under way for longer than any timer runs."""
        quiet = 0

        def has_lasted():
            nonlocal quiet
            is_moving = self.loop.moves or self.server.state in (State.STARTING, State.STOPPING)
            quiet = 0 if is_moving else quiet + 1
            return quiet > 15

        await until(has_lasted)

    def dispatch(self, given):
        before = self.server
        self.server, action = m.step(before, given, 0)
        self._asleep = self.server.is_asleep
        if action != Action.NONE and self._action:
            self._action.cancel()
        if action == Action.TERMINATE:
            self.cut_replies += self.is_busy
            self.is_busy, self._stop_began = False, True
        if action not in (Action.NONE, Action.CANCEL_TIMER):
            self._action = self.spawn(self._act(action))
        if self.server != before:
            for listener in list(self._listeners):
                listener(given, before)
            if isinstance(given, m.Ready):
                self.spawn(self.loop.note_serving())

    async def _act(self, action):
        await ticks(8 if action == Action.WAIT else 3)
        if action == Action.WAIT:
            self.dispatch(m.TimerFired())
        elif action == Action.LAUNCH and fault_of(self.loop.selected) == "missing":
            self.dispatch(m.Blocked(Failure(Cause.MISSING_MODEL, "no model")))
        elif action == Action.LAUNCH and self.is_locked:
            self.dispatch(m.Blocked(Failure(Cause.LOCK_HELD, "the lock is held")))
        elif action == Action.LAUNCH:
            self.running, self.pid = self.loop.selected, next(self._pids)
            self.loads.append(self.running)
            self.dispatch(m.Launched(self.pid))
        elif action == Action.TERMINATE or fault_of(self.running) in _EXITS:
            self.end_process(_EXITS.get(fault_of(self.running), Cause.CRASH))
        else:
            self.dispatch(m.Ready())

    def end_process(self, cause=Cause.CRASH):
        self.running, self.pid, self.is_busy, self._stop_began = None, None, False, False
        self.dispatch(m.Exited(Failure(cause, cause)))

    # The rest is what the loop calls.

    def configured(self, temporary):
        args = (temporary.preset,) if temporary and temporary.preset else self.config.args
        return replace(self.config, args=args, build=(temporary and temporary.build) or self.config.build)

    def publish(self, loop):
        self.saved = loop.trials

    async def check(self, wanted, move):
        await ticks(2)
        running = None if self.server.state == State.STOPPING else self.running
        pending = tuple(running.differences(wanted)) if running else ()
        if pending and fault_of(wanted) in FAULTS[:2]:
            raise Failed("It would not start.")
        # As behind the proxy, a server counts as idle only once new requests are held.
        return Checked(running is not None, pending, self.is_busy or self.takes_requests)

    async def drain(self):
        config = self.config
        await ticks(1)
        while self.is_busy and self.config is config:
            await ticks(1)

    def launch(self, reason):
        self.dispatch(m.Restart(reason))

    async def verify(self, wanted, old, move, restarts):
        outcomes, launched = [], not restarts and self.running

        def listen(given, before):
            nonlocal launched
            if isinstance(given, m.Launched):
                launched = True
            elif isinstance(given, m.Stop | m.Blocked):
                outcomes.append(NotPassed(getattr(given, "failure", None)))
            elif isinstance(given, m.Exited) and launched and before.state != State.STOPPING:
                outcomes.append(NotPassed(given.failure, True, given.failure.cause == Cause.OUT_OF_MEMORY))

        if not self.is_wanted:
            return NotPassed(None)
        self._listeners.add(listen)
        try:
            if not launched:
                self.launch("")
            await until(lambda: outcomes or (launched and self.server.state == State.SERVING))
            await ticks(0 if outcomes else 3)
        finally:
            self._listeners.discard(listen)
        if outcomes:
            return outcomes[0]
        assert self.running.is_like(wanted), "Another setup was verified than the wanted one."
        if "wrong" in wanted.build.id and wanted.build != old.build and move.checks_answers:
            return NotPassed(Failure(Cause.BAD_BUILD, "wrong"), True, control=self._ask_old_build)
        return NotPassed(Failure(Cause.BAD_BUILD, "no token"), True) if fault_of(wanted) else None

    async def _ask_old_build(self):
        await ticks(3)
        return self.control

    async def until_settled(self):
        await until(lambda: self.server.state not in (State.STARTING, State.STOPPING))

    async def explain(self, wanted, old, move, outcome, control):
        return Failed(outcome.failure.reason if outcome.failure else "stopped")

    async def record(self, setup, is_verified):
        await ticks(1)


def disturb(node, chance, commands):
    """Makes one random change, or causes one fault."""
    word = chance.choice(["fine"] * 5 + list(FAULTS))
    name, state = f"{word}-{chance.randrange(3)}", node.server.state
    match chance.randrange(15):
        case 0:
            node.edit(args=(name,))
        case 1:
            node.edit(build=build(name))
        case 2:
            commands.append(node.command(build=build(name)))
        case 3:
            commands.append(node.command(args=(name,)))
        case 4:
            temporaries = [Temporary(name), Temporary(build=build(name)), None]
            commands.append(node.borrow(chance.choice(temporaries)))
        case 5:
            node.restart()
        case 6 if commands:
            with suppress(IndexError):
                commands.pop(-chance.randint(1, 2)).cancel()
        case 7 if chance.random() < 0.4 and not node.is_busy:
            node.stop()
        case 8 if state == State.SERVING and not (node.loop.moves or node.is_busy or node.loop.is_unverified):
            node.dispatch(m.Sleep(""))
        case 9:
            node.dispatch(m.Wake(""))
        case 10 if node.running:
            node.end_process()
        case 11:
            node.is_locked = chance.random() < 0.3
        case 12:
            node.is_config_writable = chance.random() < 0.7
        case 13 | 14:
            node.is_busy = (node.is_busy or node.takes_requests) and chance.random() < 0.6
