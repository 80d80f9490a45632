"""Watches for a server that does not start, or that dies."""

import re

from ds4ctl.api import events as ev
from ds4ctl.doctor.context import Context, Loss
from ds4ctl.doctor.counts import Line
from ds4ctl.doctor.rules.engine import CRASHING, START_FAILED
from ds4ctl.doctor.turns import TINY_PROMPT, Classification, may_continue, span_of
from ds4ctl.ds4.failures import DIED_LOADING, Cause
from ds4ctl.requests.tracker import WENT_AWAY

_KILLED = re.compile(r"(?i)kill|\b137\b")
_VAGUE_CAUSES = (Cause.REFUSED, DIED_LOADING)
# A run that lasted longer, and ended between requests, may have ended with the machine.
_SHORT_RUN_SECONDS = 3600


class Starts:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._failed_at: float | None = None

    def on_event(self, event: ev.Event) -> None:
        match event:
            case ev.ExitEvent() if event.cause != Cause.CRASH:
                self._on_failure(event.cause, Line(event.time, event.message, has_stamp=False), event.stated)
            case ev.ServerEvent(failure=str(cause), reason=str(reason)) if event.previous != "serving":
                self._on_failure(cause, Line(event.time, reason.partition("; next try in")[0]))
            case ev.ListeningEvent() | ev.ServerEvent(state="serving"):
                self._on_success()
            case ev.RequestEvent() if self._failed_at is not None:
                if event.time > self._failed_at or event.outcome in ev.GOOD_OUTCOMES:
                    self._on_success()

    def _on_failure(self, cause: str, line: Line, is_stated: bool = True) -> None:
        # Too little memory, a GPU fault and a lost peer have their own findings.
        if cause != Cause.OUT_OF_MEMORY and not (self.context.has_fatal_error and cause in _VAGUE_CAUSES):
            self._failed_at = line.time
            counts = self.context.count(START_FAILED, cause if is_stated else Cause.CRASH, [line])
            counts.last_form, counts.detail = cause, line.text.rstrip(".")

    def _on_success(self) -> None:
        self._failed_at = None
        self.context.counts.forget(START_FAILED.id)


class Deaths:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._lost: ev.RequestEvent | None = None
        """The last request of a server that died, until the next server has had one."""
        self._death = Line(0, "")
        self._cut_ids: set[str | None] = set()
        """The requests that the last death cut."""

    def on_event(self, event: ev.Event) -> None:
        match event:
            case ev.RequestEvent() if event.prompt_tokens >= TINY_PROMPT:
                self._lost = None
            case ev.ExitEvent(cause=Cause.CRASH):
                self._on_death(Line(event.time, event.message), event.stated)
            case ev.ServerEvent(failure=Cause.CRASH, previous="serving"):
                self._on_death(Line(event.time, event.reason or ""), is_stated=False, is_certain=True)

    def _on_death(self, line: Line, is_stated: bool, is_certain: bool = False) -> None:
        context = self.context
        if context.has_fatal_error:
            self._cut_ids = set()
            return
        self._lost, self._death = context.requests[-1] if context.requests else None, line
        cut = [each for each in context.requests if each.error == WENT_AWAY and not each.client_left]
        self._cut_ids = {each.request_id for each in cut}
        is_short_run = context.banner is not None and line.time - context.banner.time < _SHORT_RUN_SECONDS
        if not (cut or is_stated or is_certain or is_short_run):
            return
        lines = [Line(each.time, f"{span_of(each)} did not end") for each in cut[:1]]
        counts = context.count(CRASHING, "busy" if cut else "stated" if is_stated else "idle", [*lines, line])
        counts.forms["killed"] += bool(_KILLED.search(line.text))
        if is_stated or is_certain:
            counts.detail = line.text.partition("; ")[0]
        for request in cut:
            # Its prefill is charged to the turn that has to repeat it.
            seconds = context.reply_seconds(request)
            counts.seconds += seconds
            request.cause = CRASHING.id
            request.seconds_lost = round((request.seconds_lost or 0) + seconds, 2) or None
            context.revised.append(request)

    def count_unlogged_time(self, request: ev.RequestEvent) -> None:
        """Only when the proxy sends a request again does it show how long the dead server had it."""
        if request.unlogged_seconds and request.request_id in self._cut_ids:
            self.context.waste(CRASHING, request.started_at, request.prompt_tokens, request.unlogged_seconds)

    def loss_of(self, classified: Classification) -> Loss | None:
        turn, lost = classified.turn, self._lost
        if (
            lost
            and turn.live is None
            and turn.may_follow(lost)
            and may_continue(turn.prompt, lost.prompt_tokens, lost.prompt_tokens)
        ):
            # What the dead server had yet to prefill was needed anyway.
            has_not_begun = lost.error == WENT_AWAY and not (lost.prefilled_tokens or lost.output_tokens)
            known = lost.cached_tokens if has_not_begun else lost.reached_tokens
            return Loss(CRASHING, known, "prefill", [self._death])
        return None
