"""Takes the node for one round at a time, and gives it back to its clients in between."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace

from msgspec.structs import asdict

from ds4ctl.api.bench import BenchProgress, BenchResult, BenchRow, BuildBench, Comparison
from ds4ctl.build.history import BuildHistory, edit_history
from ds4ctl.build.store import BuildStore
from ds4ctl.daemon.bench.meter import Meter, measurement_of
from ds4ctl.daemon.bench.plan import Pace, Plan, Traffic, make_plan
from ds4ctl.daemon.bench.verdict import Measurement, compare, mean_speed
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.tasks import uninterrupted
from ds4ctl.daemon.updates.loop import Temporary
from ds4ctl.daemon.updates.own_cache import GREETING_TOKENS, apart_from_the_cache, clear_slots
from ds4ctl.daemon.updates.updater import Updater
from ds4ctl.errors import BadInput, Failed, Refused
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.server.presets import require_preset
from ds4ctl.server.setup import Setup
from ds4ctl.units import counted, format_duration

_REASON = "`ds4ctl bench`"
_TRAFFIC_SECONDS, _TRAFFIC_REQUESTS = 14 * 86400, 5000
_UNKNOWN_LOAD_SECONDS = 60


@dataclass
class _Side:
    name: str
    setup: Setup
    temporary: Temporary | None
    measured: list[Measurement] = field(default_factory=list)
    meter: Meter | None = None

    def row(self) -> BenchRow:
        speeds = (mean_speed(measurement[phase] for measurement in self.measured) for phase in (0, 1))
        prefill, decode = (speed and round(speed, 2) for speed in speeds)
        return BenchRow(self.name, prefill, decode, len(self.measured))


class Bench:
    """One run of the command. It runs as one of the updater's commands, so no update comes in between."""

    def __init__(self, node: Node, updater: Updater, send: Callable[[object], Awaitable[None]]) -> None:
        self._node, self._updater, self._send = node, updater, send
        self._plan: Plan | None = None
        self._loads = self._requests = self._round = 0
        self._round_seconds = 0.0

    async def run(self, against: str | None, seconds: float) -> BenchResult:
        node, began = self._node, time.monotonic()
        self._deadline, self._config = began + seconds, node.config
        self._sides = ours, *others = await self._choose_sides(against)
        traffic = await asyncio.to_thread(_read_traffic, node)
        contexts = [(await node.plan_launch(side.setup)).flags.ctx for side in self._sides]
        self._depths = traffic.depths_within(min(contexts))
        try:
            await self._rounds()
        except TimeoutError:
            await self._send(BenchProgress("The budget has no time for more."))
        rows = [side.row() for side in self._sides]
        found = compare(ours.measured, others[0].measured, traffic.seconds_a_day) if others else Comparison()
        await asyncio.to_thread(self._record, found)
        return BenchResult(
            **asdict(found),
            rows=rows,
            depths=self._plan.depths if self._plan else (),
            traffic_depths=self._depths,
            loads=self._loads,
            seconds=round(time.monotonic() - began, 1),
        )

    async def _choose_sides(self, against: str | None) -> list[_Side]:
        node, base = self._node, self._updater.loop.temporary
        if not node.saved.wanted:
            raise Failed("The server is stopped.", "Run `ds4ctl start` first.")
        await self._updater.borrow(base, _REASON)
        if not (setup := node.setup) or not (launch := node.supervisor.launch) or launch.flags.is_worker:
            raise Failed("No server here takes requests.", "For a pair, run it on the coordinator.")
        if against is None:
            return [_Side(setup.preset or setup.build.name, setup, base)]
        if against == "previous":
            previous = (await asyncio.to_thread(BuildHistory.read, node.home.build_history)).previous
            build = await asyncio.to_thread(BuildStore(node.home.builds).get, previous) if previous else None
            if not build or build.id == setup.build.id:
                raise Failed("There is no previous build.", "`ds4ctl bench` alone measures what runs.")
            ours, other = setup.build.name, replace(base or Temporary(), build=build)
            theirs = _Side(build.name, replace(setup, build=build), other)
        elif against == node.preset:
            raise BadInput(f"The preset {against} is what runs.", "Name another, or `previous`.")
        else:
            ours, config = node.preset or "default", require_preset(node.config, against)
            theirs = _Side(against, Setup.of(config, setup.build), Temporary(against))
        if not node.proxy.is_in_front:
            hint = "Set proxy.enabled = true, and run `ds4ctl restart`."
            raise Refused("Without the proxy, clients would reach the other launch.", hint)
        return [_Side(ours, setup, base), theirs]

    async def _rounds(self) -> None:
        node, (ours, *others) = self._node, self._sides
        async with self._alone():
            await self._send(BenchProgress("Finding out how much the budget allows"))
            await self._measure(ours)
        while self._plan and self._round < self._plan.rounds:
            self._round += 1
            await self._let_clients_in()
            async with self._alone():
                if self._round_seconds > self._left():
                    raise TimeoutError
                began = time.monotonic()
                try:
                    for side in others:
                        await self._load(side)
                        await self._measure(side)
                finally:
                    if node.saved.wanted:
                        await uninterrupted(self._load(ours))
                await self._measure(ours)
                self._round_seconds = time.monotonic() - began

    def _left(self) -> float:
        return self._deadline - time.monotonic()

    async def _let_clients_in(self) -> None:
        proxy = self._node.proxy
        waiting = {request.request_id for request in proxy.pending}
        await self._node.changes.until(
            lambda: not any(request.request_id in waiting for request in proxy.pending), self._left()
        )

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        node = self._node
        with node.holding("draining: it is measured once it is idle"):
            async with asyncio.timeout(self._left()):
                await node.changes.until(lambda: not self._updater.loop.moves)
                await node.until_idle()
            with self._updater.measuring():
                try:
                    yield
                except ConnectionError as error:
                    raise Failed(
                        "The server went away while it was measured.", "See `ds4ctl logs`."
                    ) from error

    async def _load(self, side: _Side) -> None:
        before = self._node.supervisor.process
        await self._updater.borrow(side.temporary, _REASON)
        self._loads += self._node.supervisor.process is not before

    async def _measure(self, side: _Side) -> None:
        node, began = self._node, time.monotonic()
        self._process = node.supervisor.process
        self._check(side)
        launch = node.supervisor.launch
        assert launch
        # This saves the conversation in memory while its cache is still in place.
        await clear_slots(node, launch)
        clearing = time.monotonic() - began
        way_back = 2 * clearing + (0 if side is self._sides[0] else self._load_seconds)
        is_first = not side.meter
        meter = side.meter = side.meter or Meter(
            node, lambda: self._left() - way_back, lambda: self._check(side)
        )
        async with apart_from_the_cache(node, launch):
            try:
                short = await meter.warm_up(clearing / launch.flags.slots / GREETING_TOKENS)
                overhead = time.monotonic() - began + clearing
                pace = await meter.find_pace(short, max(self._depths, default=0)) if is_first else meter.pace
                plan = self._plan = self._plan or await self._announce(pace, overhead, clearing)
                requests = []
                for depth in plan.depths or (0,):
                    requests.append(await meter.ask(depth, plan.reply) if depth else short)
                    await self._advance(plan)
                side.measured.append(measurement_of(requests))
            finally:
                # This also waits for a prompt that was called off, if the server cannot drop it.
                if node.supervisor.process is self._process:
                    with suppress(ConnectionError):
                        await uninterrupted(clear_slots(node, launch))

    def _check(self, side: _Side) -> None:
        node = self._node
        is_same = node.supervisor.process is self._process and self._updater.loop.temporary == side.temporary
        if not is_same or node.config != self._config:
            raise Failed("The server or its config changed while it was measured.", "Run the command again.")

    @property
    def _load_seconds(self) -> float:
        return self._node.saved.load_seconds or _UNKNOWN_LOAD_SECONDS

    async def _announce(self, pace: Pace, overhead: float, clearing: float) -> Plan:
        ours, *others = self._sides
        loads = 2 * sum(not side.setup.is_like(ours.setup) for side in others)
        # A load of the other launch is verified with one token.
        overhead += self._load_seconds + clearing / 2 if loads else 0
        longest_round = self._config.proxy.hold_seconds or math.inf
        plan = make_plan(self._depths, pace, overhead, self._left() - clearing, longest_round, bool(others))
        work = sum(pace.seconds_for(depth, plan.reply) for depth in plan.depths)
        self._round_seconds = len(self._sides) * (overhead + work)
        about = format_duration(work + clearing + plan.rounds * self._round_seconds)
        prompts = f"prompts of {_listed(plan.depths)} tokens" if plan.depths else "one short prompt"
        if others:
            rounds = f"{counted(plan.rounds, 'round')} and {counted(loads * plan.rounds, 'load')}"
            line = f"Comparing {ours.name} with {others[0].name} on {prompts} takes {rounds}, about {about}."
        else:
            line = f"Measuring {ours.name} on {prompts} takes about {about}."
        if plan.depths != self._depths and self._depths:
            line += f" There is no time for {_listed(self._depths)} tokens; a larger --budget goes deeper."
        await self._send(BenchProgress(line))
        return plan

    async def _advance(self, plan: Plan) -> None:
        self._requests += 1
        total = (1 + plan.rounds * len(self._sides)) * max(len(plan.depths), 1)
        line = f"Round {self._round} of {plan.rounds}" if self._round else "Measuring what runs"
        await self._send(BenchProgress(line, self._requests / total))

    def _record(self, found: Comparison) -> None:
        """Another preset's speeds say nothing about the build."""
        ours, other = self._sides[0], self._sides[-1]
        is_of_builds = ours.setup.build.id != other.setup.build.id
        with edit_history(self._node.home.build_history) as history:
            for side, rival in ((ours, other), (other, ours)) if is_of_builds else ((ours, other),):
                build, row, outcome, is_slow = side.setup.build, side.row(), None, False
                if is_of_builds and found.change:
                    change = found.change.value if side is ours else 1 / (1 + found.change.value) - 1
                    outcome = f"no clear difference from {rival.name}"
                    if found.verdict != "no-clear-difference":
                        is_slow = change < 0
                        outcome = f"{abs(change):.0%} {'slower' if is_slow else 'faster'} than {rival.name}"
                if build.is_kept and (row.prefill_speed or row.decode_speed):
                    speeds = (row.prefill_speed, row.decode_speed)
                    history.note_bench(
                        build, BuildBench(time.time(), side.setup.model.name, *speeds, outcome, is_slow)
                    )


def _read_traffic(node: Node) -> Traffic:
    now = time.time()
    with suppress(Failed), open_ledger(node.home.database) as ledger:
        return Traffic.of(ledger.events(_TRAFFIC_REQUESTS, ("request",), since=now - _TRAFFIC_SECONDS), now)
    return Traffic()


def _listed(depths: tuple[int, ...]) -> str:
    return " / ".join(f"{depth:,}" for depth in depths)
