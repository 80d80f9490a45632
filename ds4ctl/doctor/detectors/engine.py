"""Findings about a failing engine. `EngineFailures` counts them, as one can cause another."""

from ds4ctl.doctor.counts import FindingCounts, Period
from ds4ctl.doctor.detector import Detector, fails_repeatedly
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.units import counted

BACKENDS = ("metal", "cuda", "rocm")
"""A failure is counted in the form of each backend that its message names."""
AT_FIRST_TOKEN = "first-token"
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
        return "The GPU faulted, after which the server can answer but not generate"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        if setup.managed:
            return "ds4ctl restarts the server after a fatal fault. If it recurs, try `ds4ctl rollback`."
        return "Restart the server, and keep its cache. If it recurs, go back to the last good commit."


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
        update = "`ds4ctl update`" if setup.managed else "a newer ds4"
        return (
            "Restart the server. If it fails again from the same cached length, delete that checkpoint, "
            f"or try {update}: builds since 25 May 2026 discard it themselves."
        )


def _how_to_free_memory(counts: FindingCounts, setup: ServerSetup) -> str:
    advice = "Close what else uses memory"
    if more := _MORE_GPU_MEMORY.get(counts.commonest(*BACKENDS) or setup.backend or ""):
        advice += f", or {more}"
    context_setting = "server.ctx" if setup.managed else "--ctx"
    return f"{advice}. Failing that, lower {'--batched-session' if setup.slots > 1 else context_setting}."
