"""The finding about a client that changes text which it has already sent."""

from ds4ctl.doctor.context import Diagnosis
from ds4ctl.doctor.conversations import Turn
from ds4ctl.doctor.counts import Charge, FindingCounts, Period
from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.units import counted

_WHAT_THE_CLIENT_DID = {
    "reply": "did not send back the reply as the server wrote it",
    "early": "changed text early in the prompt",
    "late": "changed text that it had sent before",
}


class HistoryRewritten(Detector):
    id = "history-rewritten"
    _last_charged: tuple[Turn, Charge] | None = None

    def take_blame(self, diagnosis: Diagnosis) -> bool:
        return diagnosis.classification.kind == "rewrite" and not diagnosis.lacks_cold_checkpoint

    def after_blame(self, diagnosis: Diagnosis) -> None:
        if self.id in diagnosis.charges:
            self._last_charged = diagnosis.classification.turn, diagnosis.charges[self.id]

    def on_mistaken_rewrite(self, turn: Turn) -> None:
        counts = self.context.counts.latest(self.id)
        if counts and self._last_charged and self._last_charged[0] is turn:
            counts.count -= 1
            counts.remove_charge(self._last_charged[1])
            counts.examples = [example for example in counts.examples if example.lines != turn.lines]

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        """A rewrite matters only through the tokens that it costs."""
        return False

    def summary(self, counts: FindingCounts, period: Period) -> str:
        form = counts.commonest(*_WHAT_THE_CLIENT_DID) or "late"
        return f"In {counted(counts.count, 'request')} the client {_WHAT_THE_CLIENT_DID[form]}"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        if counts.commonest(*_WHAT_THE_CLIENT_DID) == "reply":
            remedy = (
                "Have the client send back each reply unchanged, with its reasoning "
                "(in pi: requiresReasoningContentOnAssistantMessages)."
            )
        else:
            remedy = (
                "Keep the history append-only: no timestamp or changing tools in the system prompt, "
                "and no proxy that compresses or injects text."
            )
        if setup.has_cache is False:
            return remedy
        command = "ds4ctl doctor --show-text" if setup.managed else "ds4ctl cache diff"
        return f"{remedy} `{command}` shows the first difference."
