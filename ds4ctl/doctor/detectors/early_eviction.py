"""The finding about checkpoints that were evicted while they were still needed."""

from ds4ctl.api import events as ev
from ds4ctl.api.findings import SettingChange
from ds4ctl.doctor.checkpoints import LostCheckpoint
from ds4ctl.doctor.context import Diagnosis
from ds4ctl.doctor.counts import FindingCounts, Period
from ds4ctl.doctor.detector import Detector, is_disk_hit
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.units import MIB, counted, format_size


class EarlyEviction(Detector):
    id = "early-eviction"
    _server_has_stopped = False
    _budget: int | None = None

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.ListeningEvent):
            if self._budget and (event.budget_bytes or 0) > self._budget:
                # Evictions under a smaller budget say nothing about this one.
                self.close(event.time, "The budget was raised.")
            self._budget = event.budget_bytes
        if isinstance(event, ev.StoreEvent):
            self._server_has_stopped = event.reason == "shutdown"
        elif isinstance(event, (ev.ListeningEvent, ev.MissEvent, ev.RequestEvent)):
            self._server_has_stopped = False
        elif isinstance(event, ev.PolicyEvent) and event.policy == "lineage":
            self.close(event.time, "The governor was turned on.")

    def shows_cure(self, event: ev.Event) -> bool:
        return is_disk_hit(event)

    def change(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> SettingChange | None:
        if not setup.governed:
            return SettingChange("cache.policy", "lineage")
        is_short = setup.advised_budget and setup.budget and setup.advised_budget > setup.budget
        return setup.budget_change(setup.advised_budget) if is_short and setup.advised_budget else None

    def on_checkpoint_lost(self, lost: LostCheckpoint) -> None:
        # Evictions between two runs come from a lowered budget, and no request is waiting for those files.
        # Nor could the checkpoints of a client that changes its history at every turn have been used.
        if lost.is_young and not (self._server_has_stopped or self.context.conversations.misses_every_turn()):
            counts = self.counts_at(lost.event.time)
            counts.forms["young"] += 1
            counts.add_example(lost.lines)

    def before_blame(self, diagnosis: Diagnosis) -> None:
        lost = diagnosis.lost_checkpoint
        if lost and not isinstance(lost.event, ev.ConsumedEvent):
            self.charge(diagnosis, lost.tokens - diagnosis.classification.turn.cached, "needed", lost)

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        young = counts.forms["young"]
        return young > 0 and young * 20 >= period.stores

    def summary(self, counts: FindingCounts, period: Period) -> str:
        parts = []
        if young := counts.forms["young"]:
            parts.append(f"Eviction took {counted(young, 'checkpoint')} unused within a minute of the store")
        if needed := counts.forms["needed"]:
            parts.append(f"{counted(needed, 'request')} needed a checkpoint that had just been evicted")
        return ", and ".join(parts)

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        if setup.managed and not setup.governed:
            return "Let ds4ctl choose what to evict: `ds4ctl config set cache.policy lineage`."
        if setup.managed:
            return _budget_advice(setup)
        size = f" {setup.larger_budget // MIB}" if setup.larger_budget else ""
        remedy = (
            "Run the server under ds4ctl (`ds4ctl init`, then `ds4ctl up`), whose governor spares fresh "
            f"checkpoints and deletes stale ones. A larger budget (`--kv-disk-space-mb{size}`) helps until "
            "that fills too."
        )
        if setup.eviction in ("original", "token-keyed"):
            remedy += " Update ds4 as well: builds before 15 May 2026 can evict the file just stored."
        return remedy


def _budget_advice(setup: ServerSetup) -> str:
    if not (setup.advised_budget and setup.budget):
        return "Run `ds4ctl cache simulate`, which finds the budget that this node's history needs."
    budget = format_size(setup.budget)
    if setup.advised_budget <= setup.budget:
        return (
            f"Keep the budget of {budget}: on this node's history, no larger one that fits the disk saves "
            "much. `ds4ctl cache simulate` has the figures."
        )
    return setup.how_to_raise_budget(setup.advised_budget)
