"""How much memory a model may use on this machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ds4ctl.api.host import Gpu
from ds4ctl.host.cards import Card, Choice, cards_on_offer, room_on, usual_budget
from ds4ctl.host.gpu import STRIX_HALO, GpuReader, amd_architecture
from ds4ctl.host.system import attempt, command_output, total_memory
from ds4ctl.units import GIB, MIB, format_size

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
    """That of the cards, or else the host's."""
    limited_by: Literal["macOS", "Linux"] | None = None
    """The system that keeps `usable` below `total`, through Metal's wired limit or an AMD APU's GTT."""
    is_estimate: bool = False
    cards: tuple[Card, ...] = ()
    """The GPUs with memory of their own that the server uses."""
    spare_cards: tuple[Card, ...] = ()
    """Those that it could use as well, if it were told to."""

    @classmethod
    def on_cards(cls, cards: Sequence[Card], spare: Sequence[Card] = ()) -> "ModelMemory":
        total = sum(card.gpu.memory_total_bytes or 0 for card in cards)
        return cls(room_on(cards), total, is_estimate=True, cards=tuple(cards), spare_cards=tuple(spare))

    @property
    def description(self) -> str:
        """Completes "does not fit in"."""
        if not self.cards:
            return f"this machine's {format_size(self.total)}"
        cards = "the card's" if len(self.cards) == 1 else f"the {len(self.cards)} cards'"
        return f"the {format_size(self.usable)} that a model may use of {cards} {format_size(self.total)}"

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


def model_memory(backend: str, choice: Choice) -> ModelMemory | None:
    """`backend` is a value of `build.backend` other than auto. None if it cannot be told. It blocks."""
    if not (host := total_memory()):
        return None
    if backend == "cpu":
        return ModelMemory(host, host)
    if backend == "metal":
        return with_metal(host, attempt(read_wired_limit))
    vendor = "amd" if backend == "rocm" else "nvidia"
    gpus = [gpu for gpu in GpuReader().read(None) if gpu.vendor == vendor]
    return with_amd(host, gpus, amd_architecture()) if backend == "rocm" else with_nvidia(host, gpus, choice)


def with_metal(host: int, wired_limit: int | None) -> ModelMemory:
    """A `wired_limit` of 0 stands for the system's default."""
    if wired_limit:
        return ModelMemory(min(wired_limit, host), host, "macOS")
    return ModelMemory(int(host * _DEFAULT_WIRED_SHARE), host, "macOS", is_estimate=True)


def with_nvidia(host: int, gpus: Sequence[Gpu], choice: Choice) -> ModelMemory | None:
    """The host's memory is no use to a card. A Spark has none of its own, and may use all the host's."""
    if gpus and all(gpu.unified for gpu in gpus):
        return ModelMemory(host, host)
    if not (cards := cards_on_offer(gpus, choice)):
        return None
    return ModelMemory.on_cards(cards) if choice.has_flags else ModelMemory.on_cards(cards[:1], cards[1:])


def with_amd(host: int, gpus: Sequence[Gpu], architecture: str | None) -> ModelMemory | None:
    """A ROCm build uses one GPU. A desktop's integrated one reports much memory, and is not that GPU."""
    cards = [gpu for gpu in gpus if not gpu.unified]
    candidates = cards if cards and architecture not in (None, STRIX_HALO) else gpus
    gpu = max(candidates, key=lambda gpu: gpu.memory_total_bytes or 0, default=None)
    if not (gpu and (size := gpu.memory_total_bytes)):
        return None
    if not gpu.unified:
        return ModelMemory.on_cards([Card(gpu, 0, usual_budget(size))])
    # An APU reports its VRAM plus its GTT. What the BIOS sets aside for it is missing from the host's total.
    return ModelMemory(size, host, "Linux") if size < host else ModelMemory(size, size)


def read_wired_limit() -> int:
    return int(command_output("/usr/sbin/sysctl", "-n", "iogpu.wired_limit_mb")) * MIB
