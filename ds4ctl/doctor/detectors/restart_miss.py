"""The finding about a conversation that was saved at shutdown, and that the next server did not find."""

from ds4ctl.api import events as ev
from ds4ctl.doctor.context import Context, Diagnosis
from ds4ctl.doctor.counts import FindingCounts, Line, Period
from ds4ctl.doctor.detectors.lost_conversation import Loss, LostConversation, may_continue
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import TINY_PROMPT
from ds4ctl.units import counted

_MOST_SAVED = 64
_LEAST_VISIBLE_SHARE = 0.8
# After a longer pause, a prompt of a like length is as likely to be a new conversation.
_RESUMED_WITHIN_SECONDS = 86400


class RestartMiss(LostConversation):
    id = "restart-miss"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last: ev.RequestEvent | None = None
        self._banner: ev.ListeningEvent | None = None
        self._saved: list[tuple[ev.StoreEvent, ev.RequestEvent | None]] = []
        """Each save of the last shutdown that no request has followed yet, with the request that it ended."""
        self._has_smaller_context = False
        self._cold_stored_at = 0.0
        self._first_prompt: int | None = None
        """The length of the last prompt that did not go on from memory."""

    def on_event(self, event: ev.Event) -> None:
        if not self._saved and isinstance(event, (ev.MissEvent, ev.HitEvent, ev.EvictionEvent)):
            return
        match event:
            case ev.StoreEvent(reason="shutdown", tokens=int(tokens)):
                last = self._last
                is_its_own = last and last.prompt_tokens <= tokens <= last.reached_tokens + TINY_PROMPT
                # A client that was changing its history would have missed without a restart too.
                if not (last and is_its_own and last.cause == "history-rewritten"):
                    self._saved = [*self._saved, (event, last if is_its_own else None)][-_MOST_SAVED:]
            case ev.StoreEvent(reason="cold") if not self._saved:
                self._cold_stored_at = event.time
            case ev.RequestEvent() if event.prompt_tokens >= TINY_PROMPT:
                self._last = event
                if event.source != "live":
                    self._first_prompt = event.prompt_tokens
                # The requests that a shutdown cut off are closed only after its saves.
                self._saved = [each for each in self._saved if each[0].time >= event.started_at]
            case ev.ListeningEvent():
                self._on_start(event)
            case ev.LoadFailedEvent() | ev.DiscardedEvent():
                self._saved.clear()
            case _ if event.removes_file or isinstance(event, ev.HitEvent):
                self._saved = [each for each in self._saved if each[0].tokens != event.tokens]

    def _on_start(self, banner: ev.ListeningEvent) -> None:
        before, self._banner = self._banner, banner
        self._has_smaller_context = bool(before and before.ctx and banner.ctx and banner.ctx < before.ctx)
        # Another directory is a choice, as after a change of model.
        if before and before.cache_dir != banner.cache_dir:
            self._saved.clear()

    def loss_of(self, diagnosis: Diagnosis) -> Loss | None:
        turn = diagnosis.classification.turn
        if (
            (turn.live or 0) >= TINY_PROMPT
            or turn.prompt < TINY_PROMPT
            or self.context.setup.has_cache is False
        ):
            return None
        for store, last in self._saved:
            tokens = store.tokens or 0
            if not turn.may_follow(last):
                continue
            has_cold_checkpoint = last is not None and self._cold_stored_at >= last.started_at
            if has_cold_checkpoint and not (turn.cached or self._has_smaller_context):
                continue  # Its opening was not found either, so this is another conversation.
            was_cut_off = last is not None and last.outcome not in ev.GOOD_OUTCOMES
            least = last.prompt_tokens if last else round(tokens * 0.9)
            if self._first_prompt:
                # Memory also holds reasoning that the client does not send, so its prompt may be shorter.
                least = min(least, max(round(least * _LEAST_VISIBLE_SHARE), self._first_prompt + TINY_PROMPT))
            if 0 <= turn.time - store.time < _RESUMED_WITHIN_SECONDS and may_continue(
                turn.prompt, least, tokens
            ):
                form = "context" if self._has_smaller_context else "mid-reply" if was_cut_off else "text"
                return Loss(
                    tokens, form, [Line(store.time, f"kv cache stored tokens={tokens} reason=shutdown")]
                )
        return None

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return f"The conversation saved at shutdown was not found again ({counted(counts.count, 'time')})"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        match counts.commonest("text", "mid-reply", "context"):
            case "context":
                return "Lower the context between conversations: files from a larger one are not loaded."
            case "mid-reply":
                how = "with `ds4ctl restart --when-idle`" if setup.managed else "between turns"
                return f"Restart {how}: the saved text ended in half a reply, which the client dropped."
        return (
            "The prompt did not begin with the saved text. Either that text holds reasoning which the client "
            f"does not send back (try {setup.newer_build}), or the client changed its prompt meanwhile."
        )
