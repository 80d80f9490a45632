"""The finding about checkpoints that write enough to wear a disk."""

from ds4ctl.doctor.counts import FindingCounts, Period, StampStyle
from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.units import GIB, format_size

_DAY = 86400
_LEAST_WRITTEN = 100 * GIB
_LEAST_WRITTEN_A_DAY = 25 * GIB
_WIDER_INTERVAL = 30_000


class WriteVolume(Detector):
    id = "write-volume"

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
        if period.written["continued"] >= period.written["evict"] and setup.continued != 0:
            wider = max(_WIDER_INTERVAL, 2 * (setup.continued or 0))
            add = setup.how_to_add_flag(f"--kv-cache-continued-interval-tokens {wider}")
            return f"{add}. Each miss then costs more."
        return (
            "Most of it is conversations leaving memory. Stop the misses behind that: keep the history "
            "append-only, and give each conversation a slot. The budget does not limit writes."
        )


def _written_a_day(period: Period) -> float:
    return period.written.total() / max((period.last - period.first) / _DAY, 1)
