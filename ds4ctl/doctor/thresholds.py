"""When a tally is worth an operator's time. Counts decide, never seconds, so a fast machine hides nothing."""

from ds4ctl.doctor.counts import FindingCounts, Period
from ds4ctl.units import GIB

BREAKAGES = (
    "gpu-fault",
    "out-of-memory",
    "prefill-failing",
    "no-disk-cache",
    "store-failing",
    "load-failing",
)
IDS = (
    *BREAKAGES,
    "early-eviction",
    "history-rewritten",
    "slot-stealing",
    "cold-limit",
    "repeated-prompt",
    "write-volume",
)

_LEAST_TOKENS = 4096
_ALWAYS_TOKENS = 200_000
_LONG_CONVERSATION = 32_768
_LEAST_WRITTEN = 100 * GIB
_WRITTEN_A_DAY = 25 * GIB


def written_a_day(period: Period) -> float:
    return period.written.total() / max((period.last - period.first) / 86400, 1)


def is_reportable(name: str, tally: FindingCounts, period: Period) -> bool:
    if name == "write-volume":
        return period.written.total() >= _LEAST_WRITTEN and written_a_day(period) >= _WRITTEN_A_DAY
    # In a long log, one odd turn is not a finding.
    if tally.tokens >= min(max(_LEAST_TOKENS, period.prefilled / 50), _ALWAYS_TOKENS):
        return True
    count, kinds = tally.count, tally.kinds
    match name:
        case "gpu-fault" | "out-of-memory" | "no-disk-cache":
            return count > 0
        case "prefill-failing" | "store-failing" | "load-failing":
            return count >= 3 or (count > 0 and count * 100 >= period.turns)
        case "early-eviction":
            return kinds["young"] > 0 and kinds["young"] * 20 >= period.stores
        case "slot-stealing":
            is_heavy = count > 0 and tally.largest >= _LONG_CONVERSATION and count * 3 >= period.turns
            return is_heavy or (count >= 3 and count * 10 >= period.turns)
        case "cold-limit":
            return kinds["first"] >= 3 or (kinds["first"] > 0 and kinds["first"] * 20 >= period.turns)
        case "repeated-prompt":
            return count > 0 and kinds["shared"] * 4 >= period.turns
    return False
