"""The finding about a reply that the server repaired, so that its memory differs from what the client got."""

from collections import deque

from ds4ctl.api import events as ev
from ds4ctl.doctor.context import Context, Diagnosis
from ds4ctl.doctor.counts import Charge, FindingCounts, Line, Period
from ds4ctl.doctor.detectors.lost_conversation import Loss, LostConversation
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import LEAST_LOSS, SLACK
from ds4ctl.units import counted

_FORCED = "forced </think>"
_SECOND_TRY = "model-visible"
_REBUILT = "rebuild"


class ServerRepairedReply(LostConversation):
    id = "server-repaired-reply"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._note: ev.ToolCallEvent | None = None
        self._ended: deque[tuple[ev.RequestEvent, ev.ToolCallEvent | None]] = deque(maxlen=8)
        self._client_edits_replies = False
        """Whether the last reply that needed no repair came back changed too."""

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.ToolCallEvent) and _REBUILT in event.message:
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
            counts = self.count(event.time, _REBUILT, [Line(event.time, event.message)], tokens)
            counts.add_charge(Charge(tokens, event.seconds, is_upper_bound=False))

    def loss_of(self, diagnosis: Diagnosis) -> Loss | None:
        turn = diagnosis.classification.turn
        for request, note in list(self._ended)[-self.context.setup.slots :]:
            is_next_turn = turn.prompt > request.prompt_tokens and not self._client_edits_replies
            if (
                note
                and is_next_turn
                and turn.may_follow(request)
                and _parts_in_reply(request, turn.live, turn.common)
            ):
                form = next((form for form in (_FORCED, _SECOND_TRY) if form in note.message), "")
                return Loss(turn.common or 0, form, [Line(note.time, note.message)])
        return None

    def summary(self, counts: FindingCounts, period: Period) -> str:
        times = counted(counts.count, "time")
        if counts.forms[_REBUILT] * 2 > counts.count:
            return f"The server rewrote a tool call in its memory, and had to rebuild the rest ({times})"
        return f"The server repaired a tool call, and its memory then differed from the client's ({times})"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        advice = f"Try {setup.newer_build}."
        match counts.commonest(_FORCED, _SECOND_TRY, _REBUILT, ""):
            case form if form == _REBUILT:
                advice = f"Remove --disable-exact-dsml-tool-replay if it is set, or try {setup.newer_build}."
            case form if form == _FORCED:
                advice = f"Try {setup.newer_build}: upstream since 4 August 2026 forces no `</think>`."
            case form if form == _SECOND_TRY:
                advice = "Have the client stream: only an unstreamed reply gets a hidden second try."
        return f"{advice} The client's history is not at fault."


def _parts_in_reply(request: ev.RequestEvent, live: int | None, common: int | None) -> bool:
    return live is not None and common is not None and request.prompt_tokens - SLACK <= common < live
