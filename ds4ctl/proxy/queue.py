"""Which completion goes to the server next, and what each of the others waits for. It reads no clock."""

import math
from collections import Counter
from dataclasses import dataclass, field

from ds4ctl.proxy.messages import Mode, Orders

RETRY_SECONDS = 0.1
# A dying server's port can take one more connection, which would count against an innocent request.
AFTER_DEATH_SECONDS = 0.25
# A server that fails a request may be about to exit.
AFTER_FAILURE_SECONDS = 1
# A preset that another one waits for keeps serving for this many of its loads, so loading takes a quarter of
# the time at most. If its clients fall silent, it goes after half a load.
_KEEP_LOADS, _LINGER_LOADS = 3, 0.5


@dataclass(eq=False)
class Turn:
    """One completion's place in the queue."""

    client: str | None
    preset: str | None = None
    """None takes whatever is loaded."""
    arrived: float = 0
    has_slot: bool = False
    is_sent: bool = False
    deaths: int = 0
    """How often the server has died while it had this request."""
    passes_drain: bool = False
    queued_seconds: float = 0
    held_seconds: float = 0
    """The time that it has waited while nothing ran. Only this counts against `hold_seconds`."""
    behind: Counter[str] = field(default_factory=Counter)
    """The milliseconds that it has waited behind each client."""


class Queue:
    """Call `advance` before each change, so that the time until then is put down to the right cause."""

    def __init__(self, orders: Orders, now: float) -> None:
        self.turns: list[Turn] = []
        """In order of arrival."""
        self.is_unreachable = False
        self.holds: dict[object, str | None] = {}
        """What the server has to finish before it gets a request, and for which client.

        A new server owes none of it.
        """
        self.wanted_preset: str | None = None
        """The preset that the daemon should load now. Nothing goes to the server meanwhile."""
        self._orders, self._now, self._not_before = orders, now, now
        self._ready_at, self._used_at = now, -math.inf
        self._cutoff = math.inf
        """Those who come after this wait for the next preset."""

    def add(self, turn: Turn) -> None:
        turn.arrived = self._now
        self.turns.append(turn)

    def remove(self, turn: Turn) -> None:
        self.turns.remove(turn)
        if turn.is_sent:
            self._used_at = self._now

    def hold(self, work: object, client: str | None) -> None:
        self.holds[work] = client

    def advance(self, now: float) -> None:
        seconds, self._now = now - self._now, now
        running = [turn.client for turn in self.turns if turn.is_sent]
        ahead = [*running, *self.holds.values()]
        for turn in self.turns:
            if turn.is_sent or (turn.has_slot and not self.is_unreachable):
                continue
            if not ahead:
                turn.held_seconds += seconds
                continue
            turn.queued_seconds += seconds
            turn.behind.update({client: round(seconds * 1000) for client in ahead if client})
            # A change gives way only while a request runs. Once none does, the daemon may stop the server.
            if running and self._orders.is_draining and turn.queued_seconds >= self._orders.hold_seconds:
                turn.passes_drain = True

    def obey(self, orders: Orders) -> None:
        before, self._orders = self._orders, orders
        if (before.mode, before.address) != (orders.mode, orders.address):
            self.is_unreachable = False
        if before.server_log != orders.server_log:
            self.holds.clear()
        was_loading = before.mode is not Mode.FORWARD and not before.is_draining
        if was_loading or before.preset != orders.preset:
            self._ready_at = self._now
        # Those who came before a change was asked for go before it.
        for turn in self.turns:
            turn.passes_drain = orders.is_draining and (turn.passes_drain or before.mode is Mode.FORWARD)

    def give_slots(self) -> list[Turn]:
        """Returns the turns that may now connect."""
        given: list[Turn] = []
        self._choose_preset()
        if self._now < self._not_before or self.holds:
            return given
        taken = [turn for turn in self.turns if turn.has_slot]
        for turn in self.turns:
            if turn.has_slot or not self._is_let_in(turn):
                continue
            # A request that is sent again runs alone, so that a second death has only one suspect.
            if len(taken) >= self._orders.slots or (taken and (turn.deaths or taken[0].deaths)):
                break
            turn.has_slot = True
            taken.append(turn)
            given.append(turn)
        return given

    def is_held(self, turn: Turn) -> bool:
        """Whether it waits for the server, and not only for other requests."""
        return not turn.is_sent and (self.is_unreachable or not (turn.has_slot or self._is_let_in(turn)))

    def has_run_out(self, turn: Turn) -> bool:
        is_alone = not any(other.is_sent for other in self.turns)
        return is_alone and self.is_held(turn) and turn.held_seconds >= self._orders.hold_seconds

    def note_connected(self, turn: Turn) -> None:
        turn.is_sent, self.is_unreachable = True, False

    def note_unreachable(self, turn: Turn) -> None:
        turn.has_slot, self.is_unreachable = False, True
        self.pause(RETRY_SECONDS)

    def note_death(self, turn: Turn) -> None:
        """The turn keeps its place, ahead of those that came after it."""
        turn.has_slot = turn.is_sent = False
        turn.deaths += 1
        self.pause(AFTER_DEATH_SECONDS)

    def pause(self, seconds: float) -> None:
        self._not_before = max(self._not_before, self._now + seconds)

    def _is_let_in(self, turn: Turn) -> bool:
        if self.wanted_preset or self._needs_load(turn) or turn.arrived > self._cutoff:
            return False
        return self._orders.mode is Mode.FORWARD or turn.passes_drain

    def _needs_load(self, turn: Turn) -> bool:
        return turn.preset in self._orders.presets and turn.preset != self._orders.preset

    def _choose_preset(self) -> None:
        """Requests are served in groups, one preset after another, in the order of their oldest requests."""
        orders = self._orders
        others = [t for t in self.turns if self._needs_load(t) and t.preset not in orders.failed_presets]
        if all(turn.preset != self.wanted_preset for turn in others):
            self.wanted_preset = None
        if not others:
            self._cutoff = math.inf
        elif orders.mode is Mode.SLEEPING and others[0] is self.turns[0]:
            self.wanted_preset = others[0].preset
        elif orders.mode is Mode.FORWARD and not self.wanted_preset:
            keep = min(_KEEP_LOADS * orders.load_seconds, orders.hold_seconds / 3)
            self._cutoff = max(self._ready_at, others[0].arrived) + keep
            is_over = self._now >= min(self._cutoff, self._used_at + _LINGER_LOADS * orders.load_seconds)
            if is_over and not any(turn.has_slot or self._is_let_in(turn) for turn in self.turns):
                self.wanted_preset = others[0].preset
