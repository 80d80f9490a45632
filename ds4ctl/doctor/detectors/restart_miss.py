"""Watches for a conversation that was saved at shutdown, and that the next server did not find."""

from ds4ctl.api import events as ev
from ds4ctl.doctor.context import Context, Loss
from ds4ctl.doctor.counts import Line
from ds4ctl.doctor.rules.cache import RESTART_MISS
from ds4ctl.doctor.turns import TINY_PROMPT, Classification, may_continue

_MOST_SAVED = 64
_LEAST_VISIBLE_SHARE = 0.8
# After a longer pause, a prompt of a like length is as likely to be a new conversation.
_RESUMED_WITHIN_SECONDS = 86400


class ShutdownSaves:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._last: ev.RequestEvent | None = None
        self._banner: ev.ListeningEvent | None = None
        self._saved: list[tuple[ev.StoreEvent, ev.RequestEvent | None]] = []
        """Each save of the last shutdown that no request has followed yet, with the request that it ended."""
        self._has_smaller_context = False
        self._cold_stored_at = 0.0
        self._first_prompt: int | None = None
        """The length of the last prompt that did not go on from memory."""

    def on_event(self, event: ev.Event) -> None:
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
            case _ if self._saved and (event.removes_file or isinstance(event, ev.HitEvent)):
                self._saved = [each for each in self._saved if each[0].tokens != event.tokens]

    def _on_start(self, banner: ev.ListeningEvent) -> None:
        before, self._banner = self._banner, banner
        self._has_smaller_context = bool(before and before.ctx and banner.ctx and banner.ctx < before.ctx)
        # Another directory is a choice, as after a change of model.
        if before and before.cache_dir != banner.cache_dir:
            self._saved.clear()

    def loss_of(self, classified: Classification) -> Loss | None:
        turn = classified.turn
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
                saved = Line(store.time, f"kv cache stored tokens={tokens} reason=shutdown")
                return Loss(RESTART_MISS, tokens, form, [saved])
        return None
