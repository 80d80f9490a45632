"""The finding about a client that changes text which it has already sent."""

from ds4ctl.clients.table import Purpose
from ds4ctl.doctor.client_advice import advice_for, client_name, named, settings_advice
from ds4ctl.doctor.context import Diagnosis
from ds4ctl.doctor.counts import Charge, FindingCounts, Period
from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import Turn
from ds4ctl.units import counted

_WHAT_THE_CLIENT_DID = {
    "reply": "did not send back the reply as the server wrote it",
    "early": "changed text early in the prompt",
    "late": "changed text that it had sent before",
    "system": "changed the system prompt",
    "tools": "changed the tools",
    "history": "changed an earlier message",
}
_FOR_REPLIES = {"pi": "the model needs `reasoning: true`"}
_FOR_HISTORY = {
    "claude": f"{settings_advice(Purpose.NO_LATE_SYSTEM)['claude']}, or use `ds4ctl launch claude`",
    "codex": "choose plan mode and the sandbox mode before a conversation, since a change starts it over",
    "opencode": "a new date or a switch to plan mode changes the system prompt, and no setting stops that",
    "pi": "a change to AGENTS.md changes the system prompt, so start a new session after one",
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
            turn.charges.pop(self.id, None)
            counts.count -= 1
            counts.remove_charge(self._last_charged[1])
            counts.examples = [example for example in counts.examples if example.lines != turn.lines]

    def summary(self, counts: FindingCounts, period: Period) -> str:
        form = counts.commonest(*_WHAT_THE_CLIENT_DID) or "late"
        return f"In {counted(counts.count, 'request')} {named(counts.clients)} {_WHAT_THE_CLIENT_DID[form]}"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        match counts.commonest(*_WHAT_THE_CLIENT_DID):
            case "reply":
                remedy = "Have the client send back each reply unchanged, with its reasoning."
                remedy += advice_for(counts.clients, _FOR_REPLIES)
            case _ if counts.clients and all(client_name(each) in _FOR_HISTORY for each in counts.clients):
                remedy = f"Keep the history append-only.{advice_for(counts.clients, _FOR_HISTORY)}"
            case _:
                remedy = (
                    "Keep the history append-only: no timestamp or changing tools in the system prompt, "
                    "no late system message, and no proxy that compresses or injects text."
                )
        if setup.has_cache is False:
            return remedy
        command = "ds4ctl doctor --show-text" if setup.managed else "ds4ctl cache diff"
        return f"{remedy} `{command}` shows the first difference."
