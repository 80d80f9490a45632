"""Which of this machine's NVIDIA cards a server uses, and how much of each it may take."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ds4ctl.api.host import Gpu
from ds4ctl.units import GIB

WORKING_MEMORY = 5 * GIB
"""What a server takes on each card besides weights and context. An H100's log gave 3.95 GiB of workspace."""
# A layer is never split between cards, so up to one layer's size goes unused on each.
_LOST_TO_WHOLE_LAYERS = 2 * GIB
_MOST_CARDS = 16
_NUMBERS = re.compile(r"\s*[0-9]{1,6}\s*(,\s*[0-9]{1,6}\s*)*")


@dataclass(frozen=True)
class Card:
    gpu: Gpu
    number: int
    """As `--gpu-devices` counts it."""
    budget: int
    """What the server may take of it."""


@dataclass(frozen=True)
class Choice:
    """What a server is told about cards. `devices` and `vram` are the values of its two flags."""

    environ: Mapping[str, str]
    devices: str | None = None
    vram: str | None = None

    @property
    def has_flags(self) -> bool:
        """Without either flag, the server uses only the first card that it sees."""
        return bool(self.devices or self.vram)


def cards_on_offer(gpus: Sequence[Gpu], choice: Choice) -> list[Card]:
    """The cards that the flags name, or else all that the server sees. Empty if that cannot be told."""
    visible = _visible(gpus, choice.environ)
    budgets = [] if choice.vram in (None, "auto") else _numbers(choice.vram)
    numbers = _numbers(choice.devices) if choice.devices else list(range(len(budgets or visible)))
    if budgets is None or not numbers or max(numbers) >= len(visible):
        return []
    cards = []
    for at, number in enumerate(dict.fromkeys(numbers[:_MOST_CARDS])):
        if not (total := visible[number].memory_total_bytes):
            return []
        budget = min(budgets[at] * GIB, total) if at < len(budgets) else usual_budget(total)
        cards.append(Card(visible[number], number, budget))
    return cards


def usual_budget(total: int) -> int:
    """`--gpu-vram auto` keeps this much back."""
    return total - max(2 * GIB, total // 20)


def room_on(cards: Sequence[Card]) -> int:
    """The bytes that are left for the weights and the context."""
    reserve = WORKING_MEMORY + (_LOST_TO_WHOLE_LAYERS if len(cards) > 1 else 0)
    return sum(max(card.budget - reserve, 0) for card in cards)


def _visible(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    """Numbers are taken to be nvidia-smi's. Left to itself, CUDA puts the fastest card first."""
    if (named := environ.get("CUDA_VISIBLE_DEVICES")) is None:
        if environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
            return list(gpus)
        return sorted(gpus, key=lambda gpu: -(gpu.memory_total_bytes or 0))
    visible: list[Gpu] = []
    for name in map(str.strip, named.split(",")):
        by_id = [gpu for gpu in gpus if name.startswith("GPU-") and (gpu.uuid or "").startswith(name)]
        found = gpus[int(name) : int(name) + 1] if _NUMBERS.fullmatch(name) else by_id
        # CUDA stops at the first name that it does not know.
        if len(found) != 1:
            break
        visible += found
    return visible


def _numbers(text: str | None) -> list[int] | None:
    return list(map(int, text.split(","))) if text and _NUMBERS.fullmatch(text) else None
