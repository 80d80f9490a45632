"""Counts the failures of the engine together, because one can cause another."""

import re

from ds4ctl.api import events as ev
from ds4ctl.doctor.context import Context
from ds4ctl.doctor.counts import Line
from ds4ctl.doctor.rule import Rule, is_answer
from ds4ctl.doctor.rules import engine
from ds4ctl.doctor.rules.replies import REPLIES_FAILING
from ds4ctl.doctor.turns import TINY_PROMPT, span_of
from ds4ctl.ds4.failures import OUT_OF_MEMORY, WORKED_AROUND
from ds4ctl.ds4.health import (
    CONTEXT_FULL,
    GPU_FAULT,
    NOT_THE_ENGINES_FAULT,
    PAIR_BROKEN,
    PREFILL_ERROR,
    is_engines_error,
    is_peer_failure,
)

FAILURES = (engine.GPU_FAULT, engine.PEER_LOST, engine.OUT_OF_MEMORY, engine.PREFILL_FAILING, REPLIES_FAILING)
_DRIVER_FAULT = re.compile(
    r"\bXid\b|BOUND-VIOL|Memory access fault|GPU Hang|CommandBufferCallbackError|HW Exception"
)
_TIMEOUT = re.compile(r"(?i)time ?out|timed out|GPU Hang")
_KILLED_FOR_MEMORY = re.compile(r"oom-kill|OOM killer")
# Failures further apart than this are separate outages, and the time between them is not lost.
_OUTAGE_GAP_SECONDS = 600
# No client cancels a request this soon after sending it.
_AT_ONCE_SECONDS = 2
_SILENT_STARTS = 4
# No client times out `_SILENT_STARTS` times in this long.
_RAPID_RETRY_SECONDS = 20
_SPECULATION = re.compile(r"speculative|\bmtp\b|dspark|draft", re.IGNORECASE)


def _fatal_finding_for(message: str) -> Rule | None:
    """The finding that this message is enough to prove."""
    if OUT_OF_MEMORY.search(message) or _KILLED_FOR_MEMORY.search(message):
        return engine.OUT_OF_MEMORY
    if is_peer_failure(message):
        return engine.PEER_LOST
    return engine.GPU_FAULT if GPU_FAULT.search(message) or _DRIVER_FAULT.search(message) else None


class EngineFailures:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._error: ev.EngineErrorEvent | None = None
        """The engine's last error since the last request ended."""
        self._outage: tuple[Rule, float] | None = None
        """The finding and the time of the last failure, unless a request has succeeded since."""
        self._timeouts: list[Line] = []
        """The GPU's timeouts in this outage, which a failed link may yet explain."""
        self._discarded_at: float | None = None
        self._silent_starts: list[ev.RequestEvent] = []
        """The last requests in a row that logged their start and nothing more."""
        self._server_error: ev.ProxiedEvent | None = None
        self._logged_failure_at = 0.0
        self._has_ever_succeeded = self._has_failed_last = False
        self._succeeded_since_silent_start = False

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.EngineErrorEvent) and _fatal_finding_for(event.message):
            self._context.has_fatal_error = True
        match event:
            case ev.ListeningEvent():
                self._context.has_fatal_error = False
                self._outage = self._error = self._discarded_at = None
                self._silent_starts, self._timeouts = [], []
            case ev.DiscardedEvent(reason="prefill-failed"):
                # This alone proves no failure, because the server does the same after a cancellation.
                self._discarded_at = event.time
            case ev.EngineErrorEvent() if CONTEXT_FULL.search(event.message):
                pass  # The prompt is at fault, and that has its own finding.
            case ev.EngineErrorEvent() if not WORKED_AROUND.search(event.message):
                self._error = event
                if rule := _finding_for(event.message):
                    self._count(rule, _line_of(event))
            case ev.ServerEvent(reason=str(reason)) if OUT_OF_MEMORY.search(reason):
                self._count(engine.OUT_OF_MEMORY, Line(event.time, reason))
            case ev.ProxiedEvent(status=500):
                self._on_server_error(event)

    def _on_server_error(self, event: ev.ProxiedEvent) -> None:
        """A prefill that fails before a stream has begun may log nothing, so only the proxy sees it."""
        # The log may not have been read this far, so each error is judged when the next one comes.
        earlier, self._server_error = self._server_error, event
        if earlier and (not self._logged_failure_at or self._logged_failure_at < earlier.started_at - 1):
            self._context.count(REPLIES_FAILING, "", [Line(earlier.time, earlier.describe())])

    def on_request(self, request: ev.RequestEvent) -> Rule | None:
        """Returns the finding that made the request fail, if there is one."""
        was_failing = self._has_failed_last and self._outage is not None
        failure = self._failure_of(request)
        self._has_failed_last = failure is not None
        if failure:
            counts = self._context.counts_of(failure, request.time)
            # In an outage, the time since the last failure includes this reply.
            counts.seconds += 0 if was_failing else request.decode_seconds
            if request.cached_tokens and (request.source == "disk" or not self._context.requests):
                counts.forms["checkpoint"] += 1
            elif self._context.banner and not any(is_answer(each) for each in self._context.requests):
                counts.forms["first-prompt"] += 1
        return failure

    def _failure_of(self, request: ev.RequestEvent) -> Rule | None:
        error, self._error = self._error, None
        if request.error and (rule := _finding_for(request.error)):
            if error and error.time >= request.started_at and not _finding_for(error.message):
                self._count(rule, _line_of(error))
            return self._count(rule, Line(request.time, f"{span_of(request)} {request.error}"))
        if request.outcome == "error" and request.error and is_engines_error(request.error):
            if request.is_verification:
                return None  # The update reports this failure itself, and goes back to the old build.
            text = f'{span_of(request)} finish=error error="{request.error}"'
            return self._count(REPLIES_FAILING, Line(request.time, text))
        if request.outcome in ev.GOOD_OUTCOMES:
            self._outage, self._timeouts, self._context.has_fatal_error = None, [], False
            self._has_ever_succeeded = self._succeeded_since_silent_start = True
            return None
        if error and error.time >= request.time and not NOT_THE_ENGINES_FAULT.search(error.message):
            # Most failed prefills log no end, so the engine's error is their last line.
            rule = _finding_for(error.message)
            if rule or request.prefill_seconds is None:
                return self._count(rule or engine.PREFILL_FAILING, _line_of(error))
        return self._on_unfinished(request) if request.outcome == "unfinished" else None

    def _on_unfinished(self, request: ev.RequestEvent) -> Rule | None:
        """A failed prefill may log as little as a cancelled one, but it makes no progress."""
        started, discarded_at, silent = request.started_at, self._discarded_at, self._silent_starts
        if request.prefilled_tokens or request.output_tokens or request.prefill_seconds is not None:
            silent.clear()
            return None
        if discarded_at is not None and 0 <= discarded_at - started <= _AT_ONCE_SECONDS:
            self._discarded_at = None
            text = f"{span_of(request)} kv cache discarded reason=prefill-failed"
            return self._count(engine.PREFILL_FAILING, Line(discarded_at, text))
        # If this request builds on the last one, that prefill worked and a paste left its lines out.
        builds_on_last = silent and request.cached_tokens >= silent[-1].prompt_tokens
        if self._succeeded_since_silent_start or builds_on_last:
            silent.clear()
        self._succeeded_since_silent_start = False
        silent.append(request)
        del silent[: -_SILENT_STARTS - 1]
        is_retried_rapidly = 0 < started - silent[0].started_at <= _RAPID_RETRY_SECONDS and all(
            each.cached_tokens == request.cached_tokens and each.prompt_tokens >= TINY_PROMPT
            for each in silent
        )
        # A log in which no request ever ends may only have been filtered.
        if len(silent) < _SILENT_STARTS or not (self._has_ever_succeeded or is_retried_rapidly):
            return None
        uncounted = silent if len(silent) == _SILENT_STARTS else silent[-1:]
        for each in uncounted:
            line = Line(each.started_at, f"{span_of(each)} prompt start, and no more")
            rule = self._count(engine.PREFILL_FAILING, line)
        return rule

    def _count(self, rule: Rule, line: Line) -> Rule:
        """Returns what was counted. A failed request in an outage counts as the outage's cause."""
        outage, self._logged_failure_at = self._outage, line.time
        # A GPU that waits for a lost peer times out, which is no fault of its own.
        follows_peer = outage and outage[0] == engine.PEER_LOST and rule == engine.GPU_FAULT
        if outage and (follows_peer or rule in (engine.PREFILL_FAILING, REPLIES_FAILING)):
            rule = outage[0]
        if rule is engine.GPU_FAULT and _TIMEOUT.search(line.text):
            self._timeouts = [*self._timeouts[-8:], line]
        elif (
            rule is engine.PEER_LOST
            and self._timeouts
            and line.time - self._timeouts[-1].time < _OUTAGE_GAP_SECONDS
        ):
            self._blame_timeouts_on_peer(line.time)
        counts = self._context.counts_of(rule, line.time)
        # Each layer of the server logs the same failure again, in the same second.
        if outage != (rule, line.time):
            counts.count += 1
        if not any(example.lines[0][:2] == (line.time, line.text) for example in counts.examples):
            counts.add_example([line])
        if line.text.endswith("at token 0"):
            counts.forms["first-token"] += 1
        if (PAIR_BROKEN if rule == engine.PEER_LOST else GPU_FAULT).search(line.text):
            counts.forms["fatal"] += 1  # The daemon then restarts the server.
        if _SPECULATION.search(line.text):
            counts.forms["speculative"] += 1
        counts.forms.update(backend for backend in engine.BACKENDS if backend in line.text.lower())
        if outage and 0 < line.time - outage[1] < _OUTAGE_GAP_SECONDS:
            counts.seconds += line.time - outage[1]
        self._outage = rule, line.time
        return rule

    def _blame_timeouts_on_peer(self, time: float) -> None:
        """The GPU can give up its wait before the server notices that the link has failed."""
        timeouts, self._timeouts = self._timeouts, []
        self._context.counts_of(engine.PEER_LOST, time).add_example(timeouts[:1])
        faults = self._context.counts.latest(engine.GPU_FAULT.id)
        if faults and all(each.lines[0].time >= timeouts[0].time for each in faults.examples):
            self._context.counts.forget(engine.GPU_FAULT.id)


def _line_of(error: ev.EngineErrorEvent) -> Line:
    return Line(error.time, error.message, has_stamp=False)


def _finding_for(message: str) -> Rule | None:
    # After this prefix comes the engine's own error, which could not be sent because the client had left.
    message = message.removeprefix("prefill SSE error failed: ")
    if rule := _fatal_finding_for(message):
        return rule
    if PREFILL_ERROR.search(message) and is_engines_error(message):
        return engine.PREFILL_FAILING
    return None
