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
PAIR_BROKEN = re.compile(
    r"^ds4-tp: (?!connecting|waiting).*"
    r"(?:failed|error|timeout|desync|disconnected|broke|bad |post_|closed|lost)"
    r"|\bTP (?:\w+ ){0,3}(?:gate|gate/combine|exchange|all-reduce) failed"
    r"|\btp(?: rdma| worker)?:? .*(?:channel closed|(?:transport|send|recv|exchange|barrier) failed)"
    r"|\btp: worker .*failed"
)
"""A tensor-parallel pair never connects again, so after any of these only a restart helps."""
WORKER_LOST = re.compile(
    r"(?:distributed|next) worker closed|route incomplete: missing|forgot failed route worker"
    r"|worker \S+ (?:poll failed|protocol error)|distributed prefill sender failed"
    r"|failed to (?:send|forward|read) distributed (?:work|result|payload)"
    r"|distributed route has no (?:live|remote)|distributed worker returned an error"
    r"|^failed to read frame header|^unable to connect to \S+:\d"
    # Forks have links of their own, and word their failures in their own ways.
    r"|^(?!.*(?:client|stream|[Ss][Ss][Ee] |kv cache|CUDA|ROCm|; )).*(?i:"
    r"\b(?:failed|error|lost)\b.*"
    r"(?:connection (?:was )?(?:reset|closed|refused|timed out|lost|aborted)|broken pipe"
    r"|(?:host|network) is (?:down|unreachable)|no route to host)"
    r"|\b(?:peer|remote|link|rdma|ds4p)\b.*\b(?:failed|closed|disconnected|reset|timed out|lost)\b)"
)
"""A pipeline's coordinator goes on by itself once the worker is back."""
CONTEXT_FULL = re.compile(r"exceeds context|configured context size")

PREFILL_ERROR = re.compile(r"prefill.*failed")
NOT_THE_ENGINES_FAULT = re.compile(r"interrupt|cancel|client|shutdown|SSE error")
_BAD_OUTPUT = re.compile(r"tool call|structured output|schema")
_FAILURES_IN_A_ROW = 3
_REMEMBERED_GAPS = 5
_GAP_PERIOD_SECONDS = 6 * 3600
# No prefill chunk takes this long, so a longer gap means that the machine was asleep.
_ASLEEP_SECONDS = 1800
_LONGEST_MESSAGE = 200


def is_peer_failure(message: str) -> bool:
    return bool(PAIR_BROKEN.search(message) or WORKER_LOST.search(message))


def is_engines_error(error: str) -> bool:
    """Whether the engine made a reply fail, and not the client, the prompt or what the model wrote."""
    return not any(each.search(error) for each in (NOT_THE_ENGINES_FAULT, CONTEXT_FULL, _BAD_OUTPUT))


@dataclass
class EngineHealth:
    """The state of the engine during one run of the server. Its fields are stored in the ledger."""

    fault: str | None = None
    failed_prefills: int = 0
    last_error: str = ""
    prefilling: bool = False
    failed_replies: int = 0
    server_errors: int = 0
    """How many answers in a row had the status 500. A prefill that fails so may log nothing."""

    @property
    def verdict(self) -> str | None:
        """Why the server cannot generate any more, or None if it still can."""
        if self.fault and PAIR_BROKEN.search(self.fault):
            return f"the other machine of the pair failed: {self.fault}"
        if self.fault:
            return f"fatal GPU error: {self.fault}"
        if self.failed_prefills >= _FAILURES_IN_A_ROW:
            return f"{self.failed_prefills} prefills in a row failed: {self.last_error}"
        if self.failed_replies >= _FAILURES_IN_A_ROW:
            return f"{self.failed_replies} replies in a row failed: {self.last_error}"
        if self.server_errors >= _FAILURES_IN_A_ROW:
            return f"{self.server_errors} requests in a row got HTTP 500"
        return None

    def answered(self, status: int | None) -> None:
        """The proxy has passed on an answer of the server."""
        if status == 500:
            self.server_errors += 1
        elif status == 200:
            self.server_errors = 0

    def request_line(self, line: r.RequestLine) -> None:
        if type(line) is r.PromptStart:
            self.prefilling = True
        elif type(line) is r.Finished or type(line) is r.Aborted:
            if (error := line.error) and is_engines_error(error):
                self._error(error, bool(PREFILL_ERROR.search(error)))
                if type(line) is r.Finished and not WORKER_LOST.search(error):
                    self.failed_replies, self.last_error = self.failed_replies + 1, error[:_LONGEST_MESSAGE]
            elif type(line) is r.Finished and line.outcome != "error":
                self.failed_replies = self.server_errors = 0
            self.prefilling = False
        elif type(line) is not r.PrefillProgress:
            self.prefilling, self.failed_prefills = False, 0
        elif line.speed and not self.prefilling:
            self.failed_prefills = 0  # The prefill went on after the error, so the error was harmless.

    def engine_line(self, text: str) -> None:
        self._error(text, bool(ENGINE_ERROR.search(text)) and not NOT_THE_ENGINES_FAULT.search(text))

    def _error(self, text: str, fails_prefill: bool) -> None:
        if not self.fault and (GPU_FAULT.search(text) or PAIR_BROKEN.search(text)):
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
