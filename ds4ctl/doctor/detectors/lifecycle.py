"""Findings about a server that never starts, or that keeps dying."""

from ds4ctl.api import events as ev
from ds4ctl.doctor.context import Diagnosis
from ds4ctl.doctor.counts import FindingCounts, Line, Period
from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.detectors.engine import fatal_finding_for
from ds4ctl.doctor.detectors.lost_conversation import Loss, LostConversation, may_continue
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import TINY_PROMPT, span_of
from ds4ctl.ds4.failures import DIED_LOADING, Cause
from ds4ctl.units import counted

_START_REMEDIES: dict[str, str] = {
    Cause.LOCK_HELD: "Stop the other ds4 process, since only one may run at a time.",
    Cause.PORT_TAKEN: "Stop the program that holds the port, or choose another address.",
    Cause.MISSING_MODEL: "Correct the model's path, or mount its disk.",
    Cause.BAD_FLAG: "Correct or remove the flag that the message names.",
    Cause.BAD_MODEL: "Use a whole GGUF that was made for this build. A newer model needs a newer ds4.",
    Cause.BAD_BUILD: "Build for this machine's backend, and run the server from its source folder.",
    Cause.REFUSED: "Change what the message names, since starting again will not help.",
    DIED_LOADING: "If that gives no reason, look in the system's log for a crash or a kill for memory.",
}
_VAGUE_CAUSES = (Cause.REFUSED, DIED_LOADING)
# A run that lasted longer, and ended between requests, may have ended with the machine.
_SHORT_RUN_SECONDS = 3600


class StartFailed(Detector):
    id = "start-failed"
    is_breakage = True
    _failed_at: float | None = None
    _has_other_cause = False
    _cause = _message = ""

    def on_event(self, event: ev.Event) -> None:
        match event:
            case ev.ExitEvent() if event.cause != Cause.CRASH:
                self._on_failure(event.cause, Line(event.time, event.message, has_stamp=False), event.stated)
            case ev.ServerEvent(failure=str(cause), reason=str(reason)) if event.previous != "serving":
                self._on_failure(cause, Line(event.time, reason.partition("; next try in")[0]))
            case ev.EngineErrorEvent() if fatal_finding_for(event.message):
                self._has_other_cause = True
            case ev.ListeningEvent() | ev.ServerEvent(state="serving"):
                self._on_success()
            case ev.RequestEvent() if self._failed_at is not None:
                if event.time > self._failed_at or event.outcome in ev.GOOD_OUTCOMES:
                    self._on_success()

    def _on_failure(self, cause: str, line: Line, is_stated: bool = True) -> None:
        # Too little memory, a GPU fault and a lost peer have their own findings.
        if cause != Cause.OUT_OF_MEMORY and not (self._has_other_cause and cause in _VAGUE_CAUSES):
            self._failed_at, self._cause, self._message = line.time, cause, line.text
            self.count(line.time, cause if is_stated else Cause.CRASH, [line])

    def _on_success(self) -> None:
        self._failed_at, self._has_other_cause = None, False
        self.context.counts.forget(self.id)

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        """One crash during a load may pass."""
        return counts.count > min(counts.forms[Cause.CRASH], 1)

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return f"The server did not start: {self._message.rstrip('.')}"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        advice = _START_REMEDIES.get(self._cause, "")
        if setup.managed:
            return f"{advice} `ds4ctl status` shows the server's last lines, and the next step.".lstrip()
        return advice


class Crashing(LostConversation):
    id = "crashing"
    is_breakage = True
    _last: ev.RequestEvent | None = None
    _lost: ev.RequestEvent | None = None
    """The last request of a server that died, until the next server has had one."""
    _death = Line(0, "")
    _listening_at: float | None = None
    _has_other_cause = False

    def on_event(self, event: ev.Event) -> None:
        match event:
            case ev.RequestEvent():
                self._last = event
                if event.prompt_tokens >= TINY_PROMPT:
                    self._lost = None
            case ev.EngineErrorEvent() if fatal_finding_for(event.message):
                self._has_other_cause = True
            case ev.ListeningEvent():
                self._listening_at, self._last, self._has_other_cause = event.time, None, False
            case ev.ExitEvent(cause=Cause.CRASH):
                self._on_death(Line(event.time, event.message), event.stated)
            case ev.ServerEvent(failure=Cause.CRASH, previous="serving"):
                self._on_death(Line(event.time, event.reason or ""), is_stated=False, is_certain=True)

    def _on_death(self, line: Line, is_stated: bool, is_certain: bool = False) -> None:
        last, began = self._last, self._listening_at
        if self._has_other_cause:
            return
        self._lost, self._death = last, line
        if last and last.outcome == "unfinished":
            request = Line(last.time, f"{span_of(last)} did not end")
            self.count(line.time, "stated" if is_stated else "busy", [request, line])
        elif is_stated or is_certain or (began is not None and line.time - began < _SHORT_RUN_SECONDS):
            self.count(line.time, "stated" if is_stated else "idle", [line])

    def loss_of(self, diagnosis: Diagnosis) -> Loss | None:
        turn, lost = diagnosis.classification.turn, self._lost
        if (
            lost
            and turn.live is None
            and turn.may_follow(lost)
            and may_continue(turn.prompt, lost.prompt_tokens, lost.prompt_tokens)
        ):
            return Loss(lost.reached_tokens, "prefill", [self._death])
        return None

    def total_counts(self, period: Period) -> FindingCounts:
        """One death is no pattern, whatever it cost."""
        counts = super().total_counts(period)
        return counts if self.passes_threshold(counts, period) else FindingCounts()

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        forms = counts.forms
        is_excerpt_of_a_crash = forms["stated"] > 0 and forms["stated"] * 20 >= period.turns
        return is_excerpt_of_a_crash or forms["stated"] + forms["busy"] >= 2 or _deaths(counts) >= 3

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return f"The server ended without shutting down ({counted(_deaths(counts), 'time')})"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        reports = {"metal": "Console's crash reports", "cuda": "`journalctl -k`", "rocm": "`journalctl -k`"}
        return (
            f"Look in {reports.get(setup.backend or '', 'the system log')} for a crash or a kill for memory. "
            f"If it began with an update, {setup.earlier_build}; otherwise try {setup.newer_build}."
        )


def _deaths(counts: FindingCounts) -> int:
    """`count` also includes the turns that were prefilled again."""
    return counts.count - counts.charged_turns
