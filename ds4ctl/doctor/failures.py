"""Failures of the engine: which kind, and how long the server was of no use."""

import re
from typing import Any

from ds4ctl.cache.events import Event
from ds4ctl.doctor.tally import Accounts
from ds4ctl.ds4.faults import OUT_OF_MEMORY
from ds4ctl.ds4.health import GPU_FAULT, NOT_THE_ENGINES_FAULT

# Failures further apart than this are not one outage that someone sat through.
_OUTAGE_GAP_SECONDS = 600
_DRIVER_FAULT = re.compile(r"\bXid\b|BOUND-VIOL|Memory access fault|GPU Hang|ErrorPageFault|ErrorTimeout")
_WORKED_AROUND = re.compile(r"; (?:using|continuing|retrying)|fall(?:ing|s)? ?back|skipp|disabl")
_PREFILL_FAILED = re.compile(r"prefill.*failed")


class Failures:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self._error: Event | None = None
        self._fault: tuple[str, float] | None = None
        """The engine's trouble since the last request that worked, and when it last showed."""

    def restarted(self) -> None:
        self._fault = self._error = None

    def engine_error(self, event: Event) -> None:
        message = event.detail["message"]
        if not _WORKED_AROUND.search(message):
            self._error = event
            if name := _failure_in(message):
                self.note(name, event.time, message)

    def note(self, name: str, at: float, message: str) -> str:
        fault = self._fault
        if fault and name == "prefill-failing":
            name = fault[0]
        tally = self._accounts.at(at).tallies[name]
        # One failure is logged by each layer that it passes through.
        tally.count += not fault or fault != (name, at)
        tally.show(0, [(at, message)])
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
                self.note(name, error.time, error.detail["message"])
            return self.note(name, event.time, f"{span_of(request)} {message}")
        if request["outcome"] in ("stop", "length", "tool_calls"):
            self._fault = None
        elif error and error.time >= event.time and not NOT_THE_ENGINES_FAULT.search(error.detail["message"]):
            # Most failed prefills log no end: the engine's complaint is the last that is heard of them.
            name = _failure_in(error.detail["message"])
            if name or request["prefill_seconds"] is None:
                return self.note(name or "prefill-failing", error.time, error.detail["message"])
        return None


def _failure_in(message: str) -> str | None:
    if OUT_OF_MEMORY.search(message):
        return "out-of-memory"
    if GPU_FAULT.search(message) or _DRIVER_FAULT.search(message):
        return "gpu-fault"
    if _PREFILL_FAILED.search(message) and not NOT_THE_ENGINES_FAULT.search(message):
        return "prefill-failing"
    return None


def span_of(request: dict[str, Any]) -> str:
    prompt, cached = request["prompt_tokens"], request["cached_tokens"]
    return f"ctx={cached}..{prompt}:{prompt - cached}"
