"""The finding about a prompt that is sent again, as after a client's timeout, and prefilled again."""

from ds4ctl.clients.table import Purpose
from ds4ctl.doctor.client_advice import advice_for, named, settings_advice
from ds4ctl.doctor.context import Diagnosis
from ds4ctl.doctor.counts import FindingCounts, Period
from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.ds4.flags import DEFAULT_COLD_MAX
from ds4ctl.units import counted


class RepeatedPrompt(Detector):
    id = "repeated-prompt"

    def take_blame(self, diagnosis: Diagnosis) -> bool:
        turn = diagnosis.classification.turn
        if diagnosis.classification.kind != "repeat":
            return False
        # A prompt far over the cold limit is not a first prompt, so the limit does not explain it.
        longest_first_prompt = 3 * (self.context.setup.cold_max or DEFAULT_COLD_MAX)
        if not diagnosis.lacks_cold_checkpoint or turn.prompt > longest_first_prompt:
            return True
        # A cold checkpoint would have served the retry. The retry is counted, and its tokens are passed on.
        self.count_turn(turn, "over-cold-limit", turn.prompt)
        return False

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return counts.count > 0 and counts.forms["over-cold-limit"] * 4 >= period.turns

    def summary(self, counts: FindingCounts, period: Period) -> str:
        by = f" by {named(counts.clients)}" if counts.clients else ""
        return f"A prompt was sent again{by} and not reused ({counted(counts.count, 'time')})"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        remedy = (
            "Set the client's timeout above the longest prefill, as `ds4ctl launch` does, and let a long "
            "prefill finish before sending it again."
        )
        # The four clients' timeouts are too many to list when it is not known which one it was.
        return (
            remedy + advice_for(counts.clients, settings_advice(Purpose.WAIT)) if counts.clients else remedy
        )
