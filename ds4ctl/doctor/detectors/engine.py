"""Findings about a failing engine. `EngineFailures` counts them, as one can cause another."""

import re

from ds4ctl.api import events as ev
from ds4ctl.doctor.counts import FindingCounts, Line, Period, WindowedCounts
from ds4ctl.doctor.detector import Detector, fails_repeatedly
from ds4ctl.doctor.detectors.replies import SPECULATIVE, RepliesFailing
from ds4ctl.doctor.server_setup import ServerSetup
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
from ds4ctl.units import counted

BACKENDS = ("metal", "cuda", "rocm")
"""A failure is counted in the form of each backend that its message names."""
AT_FIRST_TOKEN = "first-token"
FATAL = "fatal"
"""The form of a failure after which the daemon restarts the server."""
_DRIVER_FAULT = re.compile(
    r"\bXid\b|BOUND-VIOL|Memory access fault|GPU Hang|CommandBufferCallbackError|HW Exception"
)
_KILLED_FOR_MEMORY = re.compile(r"oom-kill|OOM killer")
_MORE_GPU_MEMORY = {
    "metal": "raise the GPU's share of memory with `sudo sysctl iogpu.wired_limit_mb=N`",
    "rocm": "raise the GPU's share of memory with the kernel options amdgpu.gttsize and ttm.pages_limit",
}
# Failures further apart than this are separate outages, and the time between them is not lost.
_OUTAGE_GAP_SECONDS = 600
# No client cancels a request this soon after sending it.
_AT_ONCE_SECONDS = 2
_SILENT_STARTS = 4
# No client times out `_SILENT_STARTS` times in this long.
_RAPID_RETRY_SECONDS = 20
_SPECULATION = re.compile(r"speculative|\bmtp\b|dspark|draft", re.IGNORECASE)


class GpuFault(Detector):
    id = "gpu-fault"
    is_breakage = True

    def summary(self, counts: FindingCounts, period: Period) -> str:
        if counts.forms[FATAL]:
            return "The GPU faulted, after which the server can answer but not generate"
        return "The GPU or its driver reported a fault"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        restart = "Restart the server, and keep its cache"
        if setup.managed and counts.forms[FATAL]:
            restart = "ds4ctl restarts the server after such a fault"
        elif setup.managed:
            restart = "If requests fail, run `ds4ctl restart`"
        return f"{restart}. If it recurs, {setup.earlier_build}."


class PeerLost(Detector):
    id = "peer-lost"
    is_breakage = True

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return "The other machine, or the link to it, failed"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        advice = "Read the other machine's log, and check the link."
        if not counts.forms[FATAL]:
            return f"{advice} The coordinator goes on by itself once its worker is back."
        if setup.managed:
            return f"{advice} Then restart the other machine's ds4; ds4ctl restarts this one."
        return f"{advice} Then restart ds4 on both, since a tensor-parallel pair does not connect again."


class OutOfMemory(Detector):
    id = "out-of-memory"
    is_breakage = True

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return "The server ran out of memory"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        return _how_to_free_memory(counts, setup)


class PrefillFailing(Detector):
    id = "prefill-failing"
    is_breakage = True

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return fails_repeatedly(counts, period)

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return f"The engine failed during a prefill ({counted(counts.count, 'time')})"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        if counts.forms[AT_FIRST_TOKEN]:
            advice = _how_to_free_memory(counts, setup)
            return f"A failure at token 0 usually means too little memory. {advice}"
        return (
            "Restart the server. If it fails again from the same cached length, delete that checkpoint, "
            f"or try {setup.newer_build}: builds since 25 May 2026 discard it themselves."
        )


ENGINE_FINDINGS = (GpuFault.id, PeerLost.id, OutOfMemory.id, PrefillFailing.id, RepliesFailing.id)


def fatal_finding_for(message: str) -> str | None:
    """The id of the finding that this message is enough to prove."""
    if OUT_OF_MEMORY.search(message) or _KILLED_FOR_MEMORY.search(message):
        return OutOfMemory.id
    if is_peer_failure(message):
        return PeerLost.id
    return GpuFault.id if GPU_FAULT.search(message) or _DRIVER_FAULT.search(message) else None


def _how_to_free_memory(counts: FindingCounts, setup: ServerSetup) -> str:
    advice = "Close what else uses memory"
    if more := _MORE_GPU_MEMORY.get(counts.commonest(*BACKENDS) or setup.backend or ""):
        advice += f", or {more}"
    context_setting = "server.ctx" if setup.managed else "--ctx"
    return f"{advice}. Failing that, lower {'--batched-session' if setup.slots > 1 else context_setting}."


class EngineFailures:
    def __init__(self, counts: WindowedCounts) -> None:
        self._counts = counts
        self._error: ev.EngineErrorEvent | None = None
        """The engine's last error since the last request ended."""
        self._outage: tuple[str, float] | None = None
        """The finding and the time of the last failure, unless a request has succeeded since."""
        self._discarded_at: float | None = None
        self._silent_starts: list[ev.RequestEvent] = []
        """The last requests in a row that logged their start and nothing more."""
        self._server_error: ev.ProxiedEvent | None = None
        self._logged_failure_at = 0.0
        self._has_ever_succeeded = False
        self._succeeded_since_silent_start = False

    def on_event(self, event: ev.Event) -> None:
        match event:
            case ev.ListeningEvent():
                self._outage = self._error = self._discarded_at = None
                self._silent_starts.clear()
            case ev.DiscardedEvent(reason="prefill-failed"):
                # This alone proves no failure, because the server does the same after a cancellation.
                self._discarded_at = event.time
            case ev.EngineErrorEvent() if CONTEXT_FULL.search(event.message):
                pass  # The prompt is at fault, and that has its own finding.
            case ev.EngineErrorEvent() if not WORKED_AROUND.search(event.message):
                self._error = event
                if finding_id := _finding_for(event.message):
                    self._count(finding_id, _line_of(event))
            case ev.ServerEvent(reason=str(reason)) if OUT_OF_MEMORY.search(reason):
                self._count(OutOfMemory.id, Line(event.time, reason))
            case ev.ProxiedEvent(status=500):
                self._on_server_error(event)

    def _on_server_error(self, event: ev.ProxiedEvent) -> None:
        """A prefill that fails before a stream has begun may log nothing, so only the proxy sees it."""
        # The log may not have been read this far, so each error is judged when the next one comes.
        earlier, self._server_error = self._server_error, event
        if earlier and (not self._logged_failure_at or self._logged_failure_at < earlier.started_at - 1):
            counts = self._counts.at(event.time).findings[RepliesFailing.id]
            counts.count += 1
            counts.add_example([Line(earlier.time, earlier.describe())])

    def on_request(self, request: ev.RequestEvent) -> str | None:
        """Returns the id of the finding that made the request fail, if there is one."""
        error, self._error = self._error, None
        if request.error and (finding_id := _finding_for(request.error)):
            if error and error.time >= request.started_at and not _finding_for(error.message):
                self._count(finding_id, _line_of(error))
            return self._count(finding_id, Line(request.time, f"{span_of(request)} {request.error}"))
        if request.outcome == "error" and request.error and is_engines_error(request.error):
            if request.is_verification:
                return None  # The update reports this failure itself, and goes back to the old build.
            text = f'{span_of(request)} finish=error error="{request.error}"'
            return self._count(RepliesFailing.id, Line(request.time, text))
        if request.outcome in ev.GOOD_OUTCOMES:
            self._outage = None
            self._has_ever_succeeded = self._succeeded_since_silent_start = True
            return None
        if error and error.time >= request.time and not NOT_THE_ENGINES_FAULT.search(error.message):
            # Most failed prefills log no end, so the engine's error is their last line.
            finding_id = _finding_for(error.message)
            if finding_id or request.prefill_seconds is None:
                return self._count(finding_id or PrefillFailing.id, _line_of(error))
        return self._on_unfinished(request) if request.outcome == "unfinished" else None

    def _on_unfinished(self, request: ev.RequestEvent) -> str | None:
        """A failed prefill may log as little as a cancelled one, but it makes no progress."""
        started, discarded_at, silent = request.started_at, self._discarded_at, self._silent_starts
        if request.prefilled_tokens or request.output_tokens or request.prefill_seconds is not None:
            silent.clear()
            return None
        if discarded_at is not None and 0 <= discarded_at - started <= _AT_ONCE_SECONDS:
            self._discarded_at = None
            text = f"{span_of(request)} kv cache discarded reason=prefill-failed"
            return self._count(PrefillFailing.id, Line(discarded_at, text))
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
            finding_id = self._count(PrefillFailing.id, line)
        return finding_id

    def _count(self, finding_id: str, line: Line) -> str:
        """Returns the id that was counted. A failed request in an outage counts as the outage's cause."""
        outage, self._logged_failure_at = self._outage, line.time
        # A GPU that waits for a lost peer times out, which is no fault of its own.
        follows_peer = outage and outage[0] == PeerLost.id and finding_id == GpuFault.id
        if outage and (follows_peer or finding_id in (PrefillFailing.id, RepliesFailing.id)):
            finding_id = outage[0]
        counts = self._counts.at(line.time).findings[finding_id]
        # Each layer of the server logs the same failure again, in the same second.
        if outage != (finding_id, line.time):
            counts.count += 1
        if not any(example.lines[0][:2] == (line.time, line.text) for example in counts.examples):
            counts.add_example([line])
        if line.text.endswith("at token 0"):
            counts.forms[AT_FIRST_TOKEN] += 1
        if (PAIR_BROKEN if finding_id == PeerLost.id else GPU_FAULT).search(line.text):
            counts.forms[FATAL] += 1
        if _SPECULATION.search(line.text):
            counts.forms[SPECULATIVE] += 1
        counts.forms.update(backend for backend in BACKENDS if backend in line.text.lower())
        if outage and 0 < line.time - outage[1] < _OUTAGE_GAP_SECONDS:
            counts.seconds += line.time - outage[1]
        self._outage = finding_id, line.time
        return finding_id


def _line_of(error: ev.EngineErrorEvent) -> Line:
    return Line(error.time, error.message, has_stamp=False)


def _finding_for(message: str) -> str | None:
    # After this prefix comes the engine's own error, which could not be sent because the client had left.
    message = message.removeprefix("prefill SSE error failed: ")
    if finding_id := fatal_finding_for(message):
        return finding_id
    if PREFILL_ERROR.search(message) and is_engines_error(message):
        return PrefillFailing.id
    return None
