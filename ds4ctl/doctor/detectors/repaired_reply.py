"""Watches for a reply that the server repaired, so that its memory differs from what the client got."""

from collections import deque

from ds4ctl.api import events as ev
from ds4ctl.doctor.context import Context, Loss, Waste
from ds4ctl.doctor.counts import Charge, Line
from ds4ctl.doctor.rules.replies import SERVER_REPAIRED_REPLY
from ds4ctl.doctor.turns import LEAST_LOSS, SLACK, Classification

_FORMS = {"forced </think>": "forced", "model-visible": "second-try"}


class Repairs:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._note: ev.ToolCallEvent | None = None
        self._ended: deque[tuple[ev.RequestEvent, ev.ToolCallEvent | None]] = deque(maxlen=8)
        self._client_edits_replies = False
        """Whether the last reply that needed no repair came back changed too."""

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.ToolCallEvent) and "rebuild" in event.message:
            self._on_rebuild(event, event.tokens or 0)
        elif isinstance(event, ev.ToolCallEvent):
            self._note = event
        elif isinstance(event, ev.RequestEvent):
            last, last_note = self._ended[-1] if self._ended else (None, None)
            if last and not last_note and last.outcome in ev.GOOD_OUTCOMES:
                self._client_edits_replies = _parts_in_reply(last, event.live_tokens, event.common_tokens)
            note, self._note = self._note, None
            self._ended.append((event, note if note and note.prompt_tokens == event.prompt_tokens else None))
        elif isinstance(event, ev.ListeningEvent):
            self._ended.clear()

    def _on_rebuild(self, event: ev.ToolCallEvent, tokens: int) -> None:
        """This prefill is part of no prompt, so no turn is charged with it."""
        self.context.counts.at(event.time).prefilled += tokens
        if tokens >= LEAST_LOSS:
            counts = self.context.count(
                SERVER_REPAIRED_REPLY, "rebuild", [Line(event.time, event.message)], tokens
            )
            counts.add_charge(Charge(tokens, event.seconds, is_upper_bound=False))
            waste = Waste(SERVER_REPAIRED_REPLY.id, event.time, event.prompt_tokens, event.seconds or 0)
            self.context.wastes.append(waste)

    def loss_of(self, classified: Classification) -> Loss | None:
        turn = classified.turn
        for request, note in list(self._ended)[-self.context.setup.slots :]:
            is_next_turn = turn.prompt > request.prompt_tokens and not self._client_edits_replies
            if (
                note
                and is_next_turn
                and turn.may_follow(request)
                and _parts_in_reply(request, turn.live, turn.common)
            ):
                form = next((form for words, form in _FORMS.items() if words in note.message), "repair")
                return Loss(SERVER_REPAIRED_REPLY, turn.common or 0, form, [Line(note.time, note.message)])
        return None


def _parts_in_reply(request: ev.RequestEvent, live: int | None, common: int | None) -> bool:
    return live is not None and common is not None and request.prompt_tokens - SLACK <= common < live
