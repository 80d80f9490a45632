"""The finding about checkpoints that write enough to wear a disk."""

from ds4ctl.api.events import Event, ListeningEvent
from ds4ctl.api.findings import SettingChange
from ds4ctl.doctor.counts import FindingCounts, Period, StampStyle
from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.ds4.flags import CONTINUED_FLAG, DEFAULT_CONTINUED
from ds4ctl.ds4.save_schedule import SaveSchedule
from ds4ctl.units import GIB, format_size

_DAY = 86400
_LEAST_WRITTEN = 100 * GIB
_LEAST_WRITTEN_A_DAY = 25 * GIB


class WriteVolume(Detector):
    id = "write-volume"
    closes_when_quiet = False
    _interval: int | None = None

    def on_event(self, event: Event) -> None:
        if isinstance(event, ListeningEvent) and event.continued is not None:
            if self._interval and not 0 < event.continued <= self._interval:
                self.close(event.time, "The interval between checkpoints was widened.")
                self.context.counts.forget_writes()
            self._interval = event.continued

    def change(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> SettingChange | None:
        is_by_interval = _is_by_interval(period, setup)
        return setup.flag_change(CONTINUED_FLAG, _wider_interval(setup)) if is_by_interval else None

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return period.written.total() >= _LEAST_WRITTEN and _written_a_day(period) >= _LEAST_WRITTEN_A_DAY

    def summary(self, counts: FindingCounts, period: Period) -> str:
        written = f"Checkpoints wrote {format_size(period.written.total())} to the disk"
        if period.last - period.first < _DAY:
            return f"{written} in less than a day"
        return f"{written} at {format_size(_written_a_day(period))} a day"

    def evidence(self, counts: FindingCounts, period: Period, stamps: StampStyle) -> list[str]:
        return [f"reason={reason}: {format_size(size)}" for reason, size in period.written.most_common()]

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        if _is_by_interval(period, setup):
            wider = _wider_interval(setup)
            add = setup.how_to_add_flag(f"{CONTINUED_FLAG} {wider}")
            check = (
                f" `ds4ctl cache simulate --continued-interval {wider}` shows how much."
                if setup.managed
                else ""
            )
            return f"{add}. Each miss then costs more.{check}"
        return (
            "Most of it is conversations leaving memory. Stop the misses behind that: keep the history "
            "append-only, and run one conversation at a time. The budget does not limit writes."
        )


def _is_by_interval(period: Period, setup: ServerSetup) -> bool:
    return period.written["continued"] >= period.written["evict"] and setup.continued != 0


def _wider_interval(setup: ServerSetup) -> int:
    """About twice the interval. It ends with a prefill chunk, or a prefill would skip most of its saves."""
    schedule = SaveSchedule(setup.continued or DEFAULT_CONTINUED, prefill_chunk=setup.prefill_chunk)
    return schedule.interval_near(max(2 * schedule.step, schedule.prefill_step + 1))


def _written_a_day(period: Period) -> float:
    return period.written.total() / max((period.last - period.first) / _DAY, 1)
