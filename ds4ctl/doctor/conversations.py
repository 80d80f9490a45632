"""How each turn stands to the last one of its conversation. The proxy knows; for a bare log it is guessed."""

from collections.abc import Callable
from dataclasses import dataclass

from ds4ctl.doctor.guessing import Guesser, remember
from ds4ctl.doctor.turns import SLACK, TINY_PROMPT, Classification, Turn
from ds4ctl.proxy.journal import Change


@dataclass(slots=True)
class _Conversation:
    last: Turn
    displacer: Turn | None = None
    """The turn that has pushed it out of memory since."""
    has_lost_its_server: bool = False


class Conversations(Guesser):
    def __init__(self, is_on_disk: Callable[[int], bool | None] = lambda tokens: None) -> None:
        super().__init__(is_on_disk)
        self._known: dict[str, _Conversation] = {}
        """The one that was last used is last."""
        self._openings: dict[str, int] = {}
        """For each opening, a length that it does not exceed."""

    def on_restart(self, slots: int) -> None:
        super().on_restart(slots)
        for each in self._known.values():
            each.has_lost_its_server = True

    def classify(self, turn: Turn) -> list[Classification]:
        if not turn.is_known:
            return super().classify(turn)
        own = self._known.pop(turn.conversation, None)
        if turn.live and not (own and own.last is self._turns[-1] and not own.displacer):
            in_memory = [c for c in self._known.values() if not (c.displacer or c.has_lost_its_server)]
            # A stopped reply runs past its last line, and a stopped prefill may fall short of it.
            live = turn.live
            if left := min(in_memory[::-1], key=lambda each: abs(each.last.reached - live), default=None):
                left.displacer = turn
        turn.first_prompt = turn.prompt
        classified = _judge(turn, own)
        last = self._turns[-1] if self._turns else None
        if turn.opening:
            if not own and turn.event and not turn.event.follows:
                classified = self._first_turn(turn, turn.opening, last)
            remember(
                self._openings, turn.opening, min(self._openings.get(turn.opening, turn.prompt), turn.prompt)
            )
        if (
            not own
            and last
            and (last.client, last.prompt) == (turn.client, turn.prompt)
            and (turn.common or 0) >= turn.prompt - SLACK
        ):
            # To the proxy, the same opening again is another conversation. The log shows what it cost.
            classified = Classification(turn, "repeat", turn.prompt, earlier=last)
        remember(self._known, turn.conversation, _Conversation(turn))
        self._stored.clear()
        self._turns.append(turn)
        return [classified] if classified and turn.prompt >= TINY_PROMPT else []

    def _first_turn(self, turn: Turn, opening: str, last: Turn | None) -> Classification:
        """The server saves a whole opening, so sharing a part of another one is worth nothing."""
        if opening not in self._openings:
            return Classification(turn, "new", 0)
        if last and last.opening == opening and turn.common and turn.live == last.reached:
            self._openings[opening] = min(self._openings[opening], turn.common)
        return Classification(turn, "new", self._openings[opening], "opening")


def _judge(turn: Turn, own: _Conversation | None) -> Classification | None:
    """None if the turn went on from memory."""
    assert turn.event
    event, change = turn.event, turn.event.change
    unexplained = Classification(turn, "new", turn.common or 0, is_in_doubt=bool(own or event.follows))
    if not (own and (before := own.last.event)):
        return unexplained
    last, displacer = own.last, own.displacer
    turn.follow(last, is_return=displacer is not None)
    if event.source == "live" and turn.live is None:
        return None
    if event.request_id == before.request_id:
        turn.is_follow_up = last.is_follow_up
        return unexplained  # The proxy sent it again.
    # `change` may compare it with a request that never started, because its client left the queue.
    is_next = event.follows == before.request_id
    if change == Change.REPEATED and is_next:
        turn.is_repeat, turn.is_follow_up, turn.previous = True, last.is_follow_up, before
        if last.has_failed or (last.ended_early and not before.client_left):
            return unexplained  # The client was right to try again.
        return Classification(turn, "repeat", last.reached, earlier=last)
    # After a stop, a client drops the reply, and may edit the message that asked for it.
    is_in_reply = change in (Change.REPLY, Change.APPENDED) or (
        change == Change.HISTORY and not last.is_rewrite
    )
    if is_in_reply and is_next and (last.ended_early or before.client_left):
        turn.previous = before
        return unexplained
    if change in (Change.SYSTEM, Change.TOOLS) or (change in (Change.HISTORY, Change.REPLY) and is_next):
        turn.is_rewrite, turn.rewritten_length = True, last.reached
        return Classification(turn, "rewrite", last.reached, str(change), last)
    if not is_next:
        return unexplained
    if not (displacer and displacer.live):
        return Classification(turn, "return", last.reached)
    form = "side" if displacer.prompt * 4 < displacer.live else "rival"
    known = displacer.live if abs(displacer.live - last.reached) <= SLACK else last.reached
    return Classification(turn, "return", known, form, displacer)
