"""Failures of the engine: which kind, and how long the server was of no use."""

import re
from typing import Any

from ds4ctl.cache.ledger.events import Event
from ds4ctl.doctor.conversations import TINY_PROMPT, span_of
from ds4ctl.doctor.counts import Unstamped, WindowedCounts
from ds4ctl.ds4.failures import OUT_OF_MEMORY
from ds4ctl.ds4.health import GPU_FAULT, NOT_THE_ENGINES_FAULT

# Failures further apart than this are not one outage that someone sat through.
_OUTAGE_GAP_SECONDS = 600
# No client gives up this soon.
_AT_ONCE_SECONDS = 2
_HURRIED_SECONDS = 20
_DEAD_STARTS = 4
_DISCARDED = "kv cache discarded reason=prefill-failed"
_DRIVER_FAULT = re.compile(
    r"\bXid\b|BOUND-VIOL|Memory access fault|GPU Hang|CommandBufferCallbackError|HW Exception"
)
_KILLED_FOR_MEMORY = re.compile(r"oom-kill|OOM killer")
# From the GPU's runtime, the kernel or systemd. A line that names another program is not about this server.
_OVERHEARD = re.compile(
    r"(?:(?:\d{4} )?\d\d:\d\d:\d\d )?(?:\[[^]]{1,30}\] )?("
    r"(?:Memory access fault|HW Exception) by GPU node.*|\[?TOPK-BOUND-VIOL.*"
    r"|NVRM: Xid (?:.*name=ds4.*|(?!.*name=(?!<unknown>)).*)"
    r"|(?:Memory cgroup o|O)ut of memory: Killed process \d+ \(ds4.*"
    r"|ds4[\w@-]*\.service: .*(?:oom-kill|OOM killer).*)"
)
_WORKED_AROUND = re.compile(r"; (?:using|continuing|retrying)|fall(?:ing|s)? ?back|skipp|disabl")
_PREFILL_FAILED = re.compile(r"prefill.*failed")


class Failures:
    def __init__(self, accounts: WindowedCounts) -> None:
        self._accounts = accounts
        self._error: Event | None = None
        self._fault: tuple[str, float] | None = None
        """The engine's trouble since the last request that worked, and when it last showed."""
        self._discard: Event | None = None
        self._dead_starts: list[dict[str, Any]] = []
        """The last requests in a row that logged their start and nothing more."""
        self._has_seen_an_end = self._has_worked = False

    def restarted(self) -> None:
        self._fault = self._error = self._discard = None
        self._dead_starts.clear()

    def discarded(self, event: Event) -> None:
        """The server deleted the file that a prefill began from, as it does after a cancellation too."""
        self._discard = event

    def engine_error(self, event: Event) -> None:
        message = event.detail["message"]
        if not _WORKED_AROUND.search(message):
            self._error = event
            if name := _failure_in(message):
                self.note(name, event.time, Unstamped(message))

    def note(self, name: str, at: float, message: str) -> str:
        fault = self._fault
        if fault and name == "prefill-failing":
            name = fault[0]
        tally = self._accounts.at(at).tallies[name]
        # One failure is logged by each layer that it passes through.
        tally.count += not fault or fault != (name, at)
        if not any(lines == [(at, message)] for _, lines in tally.examples):
            tally.show(0, [(at, message)])
        tally.kinds["first-token"] += message.endswith("at token 0")
        for backend in ("metal", "cuda", "rocm"):
            tally.kinds[backend] += backend in message.lower()
        if fault and 0 < at - fault[1] < _OUTAGE_GAP_SECONDS:
            tally.seconds += at - fault[1]
        self._fault = name, at
        return name

    def of_request(self, event: Event) -> str | None:
        request, error, self._error = event.detail, self._error, None
        message = request["error"] or ""
        if message and (name := _failure_in(message)):
            if error and error.time >= request["started_at"] and not _failure_in(error.detail["message"]):
                self.note(name, error.time, Unstamped(error.detail["message"]))
            return self.note(name, event.time, f"{span_of(request)} {message}")
        if request["outcome"] in ("stop", "length", "tool_calls"):
            self._fault, self._has_seen_an_end, self._has_worked = None, True, True
            return None
        if error and error.time >= event.time and not NOT_THE_ENGINES_FAULT.search(error.detail["message"]):
            # Most failed prefills log no end: the engine's complaint is the last that is heard of them.
            name = _failure_in(error.detail["message"])
            if name or request["prefill_seconds"] is None:
                return self.note(name or "prefill-failing", error.time, Unstamped(error.detail["message"]))
        return self._unexplained(request) if request["outcome"] == "unfinished" else None

    def _unexplained(self, request: dict[str, Any]) -> str | None:
        """A failed prefill may log no more than a cancelled one does, but it gets nowhere."""
        started, discard, dead = request["started_at"], self._discard, self._dead_starts
        if (
            request.get("prefilled_tokens")
            or request["output_tokens"]
            or request["prefill_seconds"] is not None
        ):
            dead.clear()
            return None
        if discard and 0 <= discard.time - started <= _AT_ONCE_SECONDS:
            self._discard = None
            return self.note("prefill-failing", discard.time, f"{span_of(request)} {_DISCARDED}")
        # One that the next request goes on from did its work, and a paste left the rest of its lines out.
        if self._has_worked or (dead and request["cached_tokens"] >= dead[-1]["prompt_tokens"]):
            dead.clear()
        self._has_worked = False
        dead.append(request)
        del dead[: -_DEAD_STARTS - 1]
        # A log that never shows an end may have been filtered, but no client times out in moments.
        is_hurried = 0 < started - dead[0]["started_at"] <= _HURRIED_SECONDS and all(
            each["cached_tokens"] == request["cached_tokens"] and each["prompt_tokens"] >= TINY_PROMPT
            for each in dead
        )
        if len(dead) < _DEAD_STARTS or not (self._has_seen_an_end or is_hurried):
            return None
        for each in dead if len(dead) == _DEAD_STARTS else dead[-1:]:
            name = self.note(
                "prefill-failing", each["started_at"], f"{span_of(each)} prompt start, and no more"
            )
        return name


def overheard(line: str) -> str | None:
    """The words of a line that the server did not log itself, if they tell of its failure."""
    match = _OVERHEARD.match(line)
    return match[1][:300] if match else None


def _failure_in(message: str) -> str | None:
    # What follows these words is the engine's reason, which the client was no longer there to hear.
    message = message.removeprefix("prefill SSE error failed: ")
    if OUT_OF_MEMORY.search(message) or _KILLED_FOR_MEMORY.search(message):
        return "out-of-memory"
    if GPU_FAULT.search(message) or _DRIVER_FAULT.search(message):
        return "gpu-fault"
    if _PREFILL_FAILED.search(message) and not NOT_THE_ENGINES_FAULT.search(message):
        return "prefill-failing"
    return None
