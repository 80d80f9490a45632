"""Tells from the lines of a start whether a CUDA server left its weights in host memory."""

import re
from dataclasses import dataclass, field

_CARD = re.compile(r"CUDA backend initialized on (.{1,100}?)(?: dev=(\d+))?$")
# These chips reach the host's memory at about the speed of their own.
_UNIFIED = re.compile(r"\bG[BH]\d|Grace|Spark|Thor|Orin|Jetson|Tegra|\(sm_(?:87|101|110|121)\)")
_MAPPED = re.compile(r"CUDA \(no-copy\) registered .* model mapping")
# A server that copies or streams its weights, or has several cards, maps the file too.
_NOT_READ_FROM_THE_MAPPING = re.compile(
    r"model (?:chunk )?copy complete|loading model tensors|selective weights|SSD streaming|expert cache"
    r"|GPU config: (?!1 )\d+ devices"
)


@dataclass
class WeightPlacement:
    cards: dict[str | None, str] = field(default_factory=dict)
    """Their names, by device number."""
    is_mapped: bool = False
    is_placed_otherwise: bool = False

    def note(self, engine_text: str) -> None:
        if card := _CARD.match(engine_text):
            if card[2] in self.cards:
                # The last start failed, and this is another.
                self.cards, self.is_mapped, self.is_placed_otherwise = {}, False, False
            self.cards[card[2]] = card[1]
        self.is_mapped |= bool(_MAPPED.match(engine_text))
        self.is_placed_otherwise |= bool(_NOT_READ_FROM_THE_MAPPING.search(engine_text))

    @property
    def card_without_weights(self) -> str | None:
        """The name of the server's one card, if that has to read the weights over the bus."""
        if len(self.cards) != 1 or not self.is_mapped or self.is_placed_otherwise:
            return None
        (name,) = self.cards.values()
        return None if _UNIFIED.search(name) else name
