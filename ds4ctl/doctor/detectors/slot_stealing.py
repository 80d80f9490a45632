"""The finding about conversations that push each other out of the server's memory."""

from ds4ctl.clients.table import Purpose
from ds4ctl.doctor.client_advice import advice_for, named, settings_advice
from ds4ctl.doctor.context import Diagnosis
from ds4ctl.doctor.counts import FindingCounts, Period
from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import Classification
from ds4ctl.units import counted

# A conversation that comes back after a longer time was not competing for the slot.
_COMPETING_SECONDS = 3600
_RECURRING_RETURNS = 3
_LONG_CONVERSATION = 32_768
_FOR_SIDE_REQUESTS = {**settings_advice(Purpose.NO_SIDE_REQUESTS), "codex": "no setting stops the title"}


class SlotStealing(Detector):
    id = "slot-stealing"

    def take_blame(self, diagnosis: Diagnosis) -> bool:
        return _competes_for_slot(diagnosis.classification)

    def after_blame(self, diagnosis: Diagnosis) -> None:
        classified = diagnosis.classification
        if _competes_for_slot(classified) and not diagnosis.charges:
            # Nothing was prefilled twice, but each swap writes and reads a whole conversation.
            counts = self.count_turn(classified.turn, classified.form, 0, classified.earlier)
            counts.largest = max(counts.largest, classified.known_tokens)
            # One title or sub-agent in a conversation is how clients work.
            counts.forms["recurring"] += sum(classified.turn.returns) >= _RECURRING_RETURNS
            if diagnosis.miss:
                counts.seconds += diagnosis.miss.swap_seconds

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        count = counts.count
        is_heavy = count > 0 and counts.largest >= _LONG_CONVERSATION and count * 3 >= period.turns
        recurs = counts.forms["recurring"] * 20 >= period.turns or counts.charged_turns >= 3
        return is_heavy or (recurs and count >= 3 and count * 10 >= period.turns)

    def summary(self, counts: FindingCounts, period: Period) -> str:
        displacer = "a side request" if _is_by_side_requests(counts) else "another one"
        if counts.clients:
            displacer += f" of {named(counts.clients)}"
        return f"A conversation came back after {displacer} took its slot ({counted(counts.count, 'time')})"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        if _is_by_side_requests(counts):
            switches = advice_for(counts.clients, _FOR_SIDE_REQUESTS)
            return f"Turn off side requests, such as titles, or send them to another server.{switches}"
        if setup.fills_empty_slots:
            add = setup.how_to_add_flag(f"--batched-session {setup.slots + 1}")
            return f"{add}, so that each keeps a slot. It costs the memory of another context."
        return (
            "Let one conversation finish before the next goes on, or give one of them another server. "
            "More slots help only on builds since about October 2026."
        )


def _competes_for_slot(classified: Classification) -> bool:
    displacer = classified.earlier if classified.kind == "return" else None
    return displacer is not None and classified.turn.time - displacer.time < _COMPETING_SECONDS


def _is_by_side_requests(counts: FindingCounts) -> bool:
    return counts.commonest("rival", "side") == "side"
