"""Recognises a client that has its conversation summed up, and starts again from the summary."""

from ds4ctl.clients.table import CLIENTS
from ds4ctl.doctor.client_advice import client_name
from ds4ctl.doctor.context import Context
from ds4ctl.doctor.rules.prompts import CONTEXT_FULL
from ds4ctl.doctor.turns import Turn
from ds4ctl.proxy.journal import Change

# A client goes on from a summary by itself, sooner than a person starts a new conversation.
_AT_ONCE_SECONDS = 5
# Claude Code keeps back the most, and opencode compacts the earliest in a large context.
_LARGEST_RESERVE, _EARLIEST_SHARE = 33_000, 0.6
# A summary is asked for once, and in a context that is too small perhaps once more.
_MOST_REQUESTS = 2


class Compactions:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._turns: dict[str, list[Turn]] = {}
        """By client, the last turns of its last conversation."""

    def follow(self, turn: Turn) -> list[Turn]:
        """If this turn starts from a summary, the turns in which the compaction changed the history."""
        name, ctx = client_name(turn.client or ""), self.context.setup.ctx
        if not (turn.is_known and turn.event and ctx and name in CLIENTS):
            return []
        earlier = self._turns.get(name, [])
        is_same = bool(earlier) and earlier[-1].conversation == turn.conversation
        self._turns[name] = [*earlier[-_MOST_REQUESTS:], turn] if is_same else [turn]
        is_cramped = ctx < CLIENTS[name].smallest_context
        if not (earlier and _is_summary(earlier[-1], turn, ctx) and _starts_again(earlier, turn, is_cramped)):
            return []
        self._turns[name] = [turn]
        counts = self.context.count_turn(CONTEXT_FULL, turn, "cramped" if is_cramped else "compacted", 0)
        counts.detail = f"{ctx:,}"
        # A client that was changing its history before is not excused by its compaction.
        if len(earlier) > _MOST_REQUESTS and all(each.is_rewrite for each in earlier):
            return []
        summaries = earlier[-_MOST_REQUESTS:] if is_cramped else earlier[-1:]
        return [each for each in (*summaries, turn) if each.is_rewrite]


def _is_summary(last: Turn, turn: Turn, ctx: int) -> bool:
    """A sub-agent starts at once too, but after a tool call."""
    if not (last.event and turn.event) or last.event.outcome not in ("stop", "length"):
        return False
    is_near_the_end = _length_before(last, turn) >= min(_EARLIEST_SHARE * ctx, ctx - _LARGEST_RESERVE)
    return is_near_the_end and (turn.event.arrived_at or turn.time) - last.event.time <= _AT_ONCE_SECONDS


def _length_before(last: Turn, turn: Turn) -> int:
    """The length of the conversation that the turn may have replaced."""
    if turn.is_rewrite and last.conversation != turn.conversation:
        return turn.rewritten_length
    return max(last.reached, last.rewritten_length)


def _starts_again(earlier: list[Turn], turn: Turn, is_cramped: bool) -> bool:
    assert turn.event
    last = earlier[-1]
    opening = turn.first_prompt if turn.is_rewrite else last.first_prompt
    if not is_cramped and (turn.prompt - opening) * 2 >= _length_before(last, turn) - opening:
        return False
    if turn.is_rewrite:
        # The client keeps its latest messages. With no request for a summary, it has only pruned old ones.
        if last.conversation == turn.conversation:
            has_asked = is_cramped or (last.is_rewrite and not all(each.is_rewrite for each in earlier))
        else:
            has_asked = not last.is_follow_up and last.prompt * 4 >= turn.rewritten_length
        return has_asked and turn.event.change != Change.REPLY
    # A title is a new conversation too, but it lacks the client's opening.
    openings = (last.first_opening, *(each.opening for each in earlier))
    return last.is_follow_up and not turn.event.follows and turn.opening in openings
