"""Watches for a server that cannot go on from its memory, though the prompt has only grown."""

from ds4ctl.api import events as ev
from ds4ctl.doctor.context import Context, Loss
from ds4ctl.doctor.counts import Line
from ds4ctl.doctor.rules.replies import SERVER_LOST_STATE
from ds4ctl.doctor.turns import SLACK, TINY_PROMPT, Classification, Turn, may_continue, span_of
from ds4ctl.proxy.journal import Change

# A client's edit of a whole reply, or of what follows it, parts within this many tokens of its edge.
_EDGE_TOKENS = 2
# Memory also holds reasoning that the client does not send, so its prompt may be shorter.
_LEAST_VISIBLE_SHARE = 0.8
_LONG_RESULT_TOKENS = 12_000


class LostState:
    def __init__(self, context: Context) -> None:
        self.context = context

    def loss_of(self, classified: Classification) -> Loss | None:
        turn, requests = classified.turn, self.context.requests
        if classified.kind == "repeat" or turn.prompt < TINY_PROMPT:
            return None
        if turn.live is not None:
            held = next(
                (each for each in reversed(requests) if abs(each.reached_tokens - turn.live) <= SLACK), None
            )
        else:
            held = requests[-1] if requests and self.context.setup.slots == 1 else None
        if held and held.outcome not in ev.GOOD_OUTCOMES:
            return None
        if turn.is_known:
            return _known_loss(turn, held) if held else None
        if turn.live is None or turn.common is None:
            return None
        shortest = round(_LEAST_VISIBLE_SHARE * (held.prompt_tokens if held else turn.live))
        result = _LONG_RESULT_TOKENS if held and held.outcome == "tool_calls" else 0
        # Any two prompts share the template's first token, so the server itself has voided its memory.
        if turn.common == 0 and may_continue(turn.prompt, shortest, turn.live + result):
            return Loss(SERVER_LOST_STATE, turn.live, "dropped", [])
        has_grown = turn.prompt >= turn.live - SLACK and turn.cached <= turn.common + SLACK
        if held and has_grown and (reply := self._older_reply_around(held, turn.common)):
            text = f"{span_of(reply)} gen={reply.output_tokens}, and later turns went on from it"
            return Loss(SERVER_LOST_STATE, turn.live, "fork", [Line(reply.time, text)])
        return None

    def _older_reply_around(self, held: ev.RequestEvent, position: int) -> ev.RequestEvent | None:
        """Of the replies that the conversation went on from in memory, the one that holds this token."""
        later = held
        for each in reversed(self.context.requests):
            if (
                later.source == "live"
                and each is not later
                and abs(each.reached_tokens - later.cached_tokens) <= SLACK
            ):
                if each.prompt_tokens + _EDGE_TOKENS < position < each.reached_tokens - _EDGE_TOKENS:
                    return each
                later = each
        return None


def _known_loss(turn: Turn, held: ev.RequestEvent) -> Loss | None:
    if not (turn.event and turn.event.follows == held.request_id and turn.event.change == Change.APPENDED):
        return None
    if not turn.common:
        return Loss(SERVER_LOST_STATE, held.reached_tokens, "dropped", [])
    # The proxy does not compare the thinking mode or the effort, which change the start of a prompt.
    is_past_first_prompt = turn.common >= turn.first_prompt - SLACK
    return Loss(SERVER_LOST_STATE, held.reached_tokens, "appended", []) if is_past_first_prompt else None
