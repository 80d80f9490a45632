"""How much memory a model may use on this machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ds4ctl.api.host import Gpu
from ds4ctl.host.gpu import GpuReader
from ds4ctl.host.system import attempt, command_output, total_memory
from ds4ctl.units import GIB, MIB

# macOS does not report its default GPU limit. This is the largest share seen: 107.5 of 128 GiB.
_DEFAULT_WIRED_SHARE = 0.84
_LEFT_TO_SYSTEM = {"macOS": 6 * GIB, "Linux": 4 * GIB}
_SLACK = 12 * GIB
_PAGE = 4096


@dataclass(frozen=True)
class ModelMemory:
    usable: int
    """What a model and its context may use as the machine is set up now."""
    total: int
    """Host memory, and that of GPUs which have their own."""
    limited_by: Literal["macOS", "Linux"] | None = None
    """The system that keeps `usable` below `total`, through Metal's wired limit or an AMD APU's GTT."""
    is_estimate: bool = False

    def how_to_allow(self, needed: int) -> str | None:
        """How to raise the limit to hold `needed` bytes. None if that would leave the system too little."""
        if not self.limited_by:
            return None
        most = min(self.total - _LEFT_TO_SYSTEM[self.limited_by], needed + _SLACK)
        megabytes = most // MIB // 1000 * 1000
        if megabytes * MIB < needed:
            return None
        if self.limited_by == "macOS":
            return f"Run `sudo sysctl iogpu.wired_limit_mb={megabytes}`, and again after each boot."
        options = f"amdgpu.gttsize={megabytes} ttm.pages_limit={megabytes * MIB // _PAGE}"
        return f"Add `{options}` to the kernel's command line, and reboot."


def model_memory(backend: str) -> ModelMemory | None:
    """`backend` is a value of `build.backend` other than auto. None if it cannot be told. It blocks."""
    if not (host := total_memory()):
        return None
    if backend == "cpu":
        return ModelMemory(host, host)
    if backend == "metal":
        return with_metal(host, attempt(read_wired_limit))
    vendor = "amd" if backend == "rocm" else "nvidia"
    return with_gpus(host, [gpu for gpu in GpuReader().read(None) if gpu.vendor == vendor])


def with_metal(host: int, wired_limit: int | None) -> ModelMemory:
    """A `wired_limit` of 0 stands for the system's default."""
    if wired_limit:
        return ModelMemory(min(wired_limit, host), host, "macOS")
    return ModelMemory(int(host * _DEFAULT_WIRED_SHARE), host, "macOS", is_estimate=True)


def with_gpus(host: int, gpus: Sequence[Gpu]) -> ModelMemory | None:
    """None if a card's memory is unknown, since the model may well fit there."""
    cards = [gpu.memory_total_bytes for gpu in gpus if not gpu.unified]
    if not gpus or None in cards:
        return None
    # An AMD APU reports its VRAM plus its GTT. A Spark reports nothing, and may use all the host's memory.
    integrated = max((gpu.memory_total_bytes or 0 for gpu in gpus if gpu.unified), default=0)
    # What the BIOS sets aside for an integrated GPU is missing from the host's total.
    total = max(host, integrated) + sum(filter(None, cards))
    if not cards and 0 < integrated < total:
        return ModelMemory(integrated, total, "Linux")
    return ModelMemory(total, total)


def read_wired_limit() -> int:
    return int(command_output("/usr/sbin/sysctl", "-n", "iogpu.wired_limit_mb")) * MIB
