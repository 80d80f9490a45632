"""Signs in the log that a server which still answers can no longer generate."""

import re
from dataclasses import dataclass, field

from ds4ctl.ds4.log import records as r

GPU_FAULT = re.compile(
    r"illegal memory access|illegal instruction was|misaligned address|unspecified launch failure"
    r"|device-side assert|uncorrectable ECC|launch timed out|prefill state reset failed"
    r"|HSA_STATUS_ERROR_(?:MEMORY|EXCEPTION)|CommandBufferCallbackErrorSubmissionsIgnored"
)
"""After any of these the GPU context is dead, and every later request fails until a restart."""
ENGINE_ERROR = re.compile(
    r"\bfailed\b|\berror\b|out ?of ?memory|illegal|VIOL|aborting|\bXid\b|access fault", re.IGNORECASE
)

PREFILL_ERROR = re.compile(r"prefill.*failed")
NOT_THE_ENGINES_FAULT = re.compile(r"interrupt|cancel|client|shutdown|SSE error")
_FAILURES_IN_A_ROW = 3
_REMEMBERED_GAPS = 5
_GAP_PERIOD_SECONDS = 6 * 3600
# No prefill chunk takes this long, so a longer gap means that the machine was asleep.
_ASLEEP_SECONDS = 1800
_LONGEST_MESSAGE = 200


@dataclass
class EngineHealth:
    """The state of the engine during one run of the server. Its fields are stored in the ledger."""

    fault: str | None = None
    failed_prefills: int = 0
    last_error: str = ""
    prefilling: bool = False

    @property
    def verdict(self) -> str | None:
        """Why the server cannot generate any more, or None if it still can."""
        if self.fault:
            return f"fatal GPU error: {self.fault}"
        if self.failed_prefills >= _FAILURES_IN_A_ROW:
            return f"{self.failed_prefills} prefills in a row failed: {self.last_error}"
        return None

    def request_line(self, line: r.RequestLine) -> None:
        if type(line) is r.PromptStart:
            self.prefilling = True
        elif type(line) is r.Finished or type(line) is r.Aborted:
            if (error := line.error) and not NOT_THE_ENGINES_FAULT.search(error):
                self._error(error, bool(PREFILL_ERROR.search(error)))
            self.prefilling = False
        elif type(line) is not r.PrefillProgress:
            self.prefilling, self.failed_prefills = False, 0
        elif line.speed and not self.prefilling:
            self.failed_prefills = 0  # The prefill went on after the error, so the error was harmless.

    def engine_line(self, text: str) -> None:
        self._error(text, bool(ENGINE_ERROR.search(text)) and not NOT_THE_ENGINES_FAULT.search(text))

    def _error(self, text: str, fails_prefill: bool) -> None:
        if not self.fault and GPU_FAULT.search(text):
            self.fault = text[:_LONGEST_MESSAGE]
        if fails_prefill and self.prefilling:
            self.prefilling, self.last_error = False, text[:_LONGEST_MESSAGE]
            self.failed_prefills += 1


@dataclass
class LongestGaps:
    """The longest silence within a request that went on afterwards, for each of the last busy periods."""

    periods: list[list[float]] = field(default_factory=list)
    """Pairs of a period's start and its longest gap, in seconds."""

    def note(self, time: float, gap: float) -> None:
        periods = self.periods
        if gap > _ASLEEP_SECONDS:
            return
        if not periods or abs(time - periods[-1][0]) > _GAP_PERIOD_SECONDS:
            periods.append([time, gap])
            del periods[:-_REMEMBERED_GAPS]
        elif gap > periods[-1][1]:
            periods[-1][1] = gap

    @property
    def longest(self) -> float:
        return max((gap for _, gap in self.periods), default=0)
