"""Findings about a failing engine. `EngineFailures` counts them, as one can cause another."""

import re

from ds4ctl.doctor.counts import FindingCounts, Period
from ds4ctl.doctor.detector import Detector, fails_repeatedly
from ds4ctl.doctor.detectors.replies import RepliesFailing
from ds4ctl.doctor.detectors.wording import earlier_build, newer_build
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.ds4.failures import OUT_OF_MEMORY
from ds4ctl.ds4.health import GPU_FAULT, is_peer_failure
from ds4ctl.units import counted

BACKENDS = ("metal", "cuda", "rocm")
"""A failure is counted in the form of each backend that its message names."""
AT_FIRST_TOKEN = "first-token"
FATAL = "fatal"
"""The form of a failure after which the daemon restarts the server."""
_DRIVER_FAULT = re.compile(
    r"\bXid\b|BOUND-VIOL|Memory access fault|GPU Hang|CommandBufferCallbackError|HW Exception"
)
_KILLED_FOR_MEMORY = re.compile(r"oom-kill|OOM killer")
_MORE_GPU_MEMORY = {
    "metal": "raise the GPU's share of memory with `sudo sysctl iogpu.wired_limit_mb=N`",
    "rocm": "raise the GPU's share of memory with the kernel options amdgpu.gttsize and ttm.pages_limit",
}


class GpuFault(Detector):
    id = "gpu-fault"
    is_breakage = True

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return counts.count > 0

    def summary(self, counts: FindingCounts, period: Period) -> str:
        if counts.forms[FATAL]:
            return "The GPU faulted, after which the server can answer but not generate"
        return "The GPU or its driver reported a fault"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        restart = "Restart the server, and keep its cache"
        if setup.managed and counts.forms[FATAL]:
            restart = "ds4ctl restarts the server after such a fault"
        elif setup.managed:
            restart = "If requests fail, run `ds4ctl restart`"
        return f"{restart}. If it recurs, {earlier_build(setup)}."


class PeerLost(Detector):
    id = "peer-lost"
    is_breakage = True

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return counts.count > 0

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return "The other machine, or the link to it, failed"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        advice = "Read the other machine's log, and check the link."
        if not counts.forms[FATAL]:
            return f"{advice} The coordinator goes on by itself once its worker is back."
        if setup.managed:
            return f"{advice} Then restart the other machine's ds4; ds4ctl restarts this one."
        return f"{advice} Then restart ds4 on both, since a tensor-parallel pair does not connect again."


class OutOfMemory(Detector):
    id = "out-of-memory"
    is_breakage = True

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return counts.count > 0

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return "The server ran out of memory"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        return _how_to_free_memory(counts, setup)


class PrefillFailing(Detector):
    id = "prefill-failing"
    is_breakage = True

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return fails_repeatedly(counts, period)

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return f"The engine failed during a prefill ({counted(counts.count, 'time')})"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        if counts.forms[AT_FIRST_TOKEN]:
            advice = _how_to_free_memory(counts, setup)
            return f"A failure at token 0 usually means too little memory. {advice}"
        return (
            "Restart the server. If it fails again from the same cached length, delete that checkpoint, "
            f"or try {newer_build(setup)}: builds since 25 May 2026 discard it themselves."
        )


ENGINE_FINDINGS = (GpuFault.id, PeerLost.id, OutOfMemory.id, PrefillFailing.id, RepliesFailing.id)


def fatal_finding_for(message: str) -> str | None:
    """The id of the finding that this message is enough to prove."""
    if OUT_OF_MEMORY.search(message) or _KILLED_FOR_MEMORY.search(message):
        return OutOfMemory.id
    if is_peer_failure(message):
        return PeerLost.id
    return GpuFault.id if GPU_FAULT.search(message) or _DRIVER_FAULT.search(message) else None


def _how_to_free_memory(counts: FindingCounts, setup: ServerSetup) -> str:
    advice = "Close what else uses memory"
    if more := _MORE_GPU_MEMORY.get(counts.commonest(*BACKENDS) or setup.backend or ""):
        advice += f", or {more}"
    context_setting = "server.ctx" if setup.managed else "--ctx"
    return f"{advice}. Failing that, lower {'--batched-session' if setup.slots > 1 else context_setting}."
