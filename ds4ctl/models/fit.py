"""Whether a model fits this machine, and the context and flags that it needs here."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import product

from ds4ctl.clients.table import clients_without_room
from ds4ctl.config.settings import ServerSettings
from ds4ctl.ds4.families import all_families
from ds4ctl.ds4.family import Family
from ds4ctl.ds4.flags import flag_value, runs_on_cpu
from ds4ctl.host.cards import Choice
from ds4ctl.host.model_memory import ModelMemory, model_memory
from ds4ctl.models.catalog import MODELS, RECOMMENDED, STREAMED, KnownModel, Tuning
from ds4ctl.units import format_size

_SMALLEST_CTX = 8192
_STREAMING = "--ssd-streaming"
# Only the routed experts are streamed. The rest of a model is under an eighth of it, and stays in memory.
_UNSTREAMED_SHARE = 1 / 8
# Firmware keeps some memory, so a machine that is sold with 128 GiB may report 119.
_REPORTED_SHARE = 0.9
# The next size of machine has at least a third more.
_SAME_SIZE = 1.25


class Placement(StrEnum):
    MEMORY = "memory"
    ONE_CARD = "one-card"
    SEVERAL_CARDS = "several-cards"
    STREAMING = "streaming"


@dataclass(frozen=True)
class Machine:
    backend: str | None
    """None if no GPU was found and none was chosen."""
    memory: ModelMemory | None

    @classmethod
    def read(
        cls, backend: str | None, args: Sequence[str] = (), environ: Mapping[str, str] = os.environ
    ) -> "Machine":
        """As a server with these arguments and variables would find it."""
        backend = "cpu" if runs_on_cpu(args) else backend
        choice = Choice(environ, flag_value(args, "--gpu-devices"), flag_value(args, "--gpu-vram"))
        return cls(backend, model_memory(backend or "cpu", choice))

    def places_for(self, family: Family | None) -> dict[Placement, ModelMemory]:
        """Where the whole of a model may lie, best first."""
        if not (self.memory and (cards := self.memory.cards + self.memory.spare_cards)):
            return {Placement.MEMORY: self.memory} if self.memory else {}
        places = {Placement.ONE_CARD: ModelMemory.on_cards(cards[:1])}
        if len(cards) > 1 and (not family or family.runs_on_several_cards):
            places[Placement.SEVERAL_CARDS] = ModelMemory.on_cards(cards)
        return places

    @property
    def description(self) -> str:
        if not (self.memory and (cards := self.memory.cards + self.memory.spare_cards)):
            return f"This machine's memory: {format_size(self.memory.total if self.memory else None)}."
        sizes = " + ".join(format_size(card.gpu.memory_total_bytes) for card in cards)
        one, *several = (format_size(memory.usable) for memory in self.places_for(None).values())
        across = "".join(f", or {size} across all" for size in several)
        return f"GPU memory: {sizes}. A model and its context may use about {one} on one card{across}."


@dataclass(frozen=True)
class Fit:
    fits: bool | None
    """Whether the weights and the context fit in memory. None if that cannot be told."""
    ctx: int
    args: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    placement: Placement | None = None
    """How the model can run here. None if it cannot, or if that cannot be told."""
    env: Mapping[str, str] = field(default_factory=dict)


def family_named(name: str) -> Family:
    return next(family for family in all_families() if family.name == name)


def fit_known(model: KnownModel, machine: Machine) -> Fit:
    return fit_model(family_named(model.family), model.resident, machine)


def fit_model(family: Family | None, resident: int | None, machine: Machine, ctx: int | None = None) -> Fit:
    """`ctx` is the operator's choice, which stands. An unknown family gets no guessed advice."""
    if not (family and resident):
        return Fit(None, ctx or ServerSettings.ctx)
    tuning = _tuning(family, resident, machine)
    halves = (tuning.ctx >> shift for shift in range(tuning.ctx.bit_length()))
    contexts = [ctx] if ctx else [tokens for tokens in halves if tokens >= _SMALLEST_CTX]
    fit = Fit(None, contexts[0])
    if machine.memory:
        fit = _in_memory(family, resident, machine, contexts) or _too_large(
            family, resident, machine, contexts
        )
    if _STREAMING in tuning.args and fit.placement:
        # ds4's guide streams it here, whatever its size suggests.
        fit = replace(fit, args=(), warnings=(), placement=Placement.STREAMING)
    args = tuple(dict.fromkeys((*tuning.args, *fit.args)))
    refusals = [f"{refusal}." for refusal in family.refusals(args, machine.backend or "auto", fit.ctx)]
    on_one_card = fit.placement in (Placement.ONE_CARD, Placement.STREAMING)
    env = _first_card_only(machine) if on_one_card else {}
    return replace(fit, args=args, warnings=(*refusals, *fit.warnings), env=env)


def _in_memory(family: Family, resident: int, machine: Machine, contexts: list[int]) -> Fit | None:
    """With the longest of the contexts that fits, on as few cards as hold it."""
    for ctx, (placement, memory) in product(contexts, machine.places_for(family).items()):
        if not _holds(memory, needed := resident + family.context_bytes(ctx)):
            continue
        fit = Fit(True, ctx, placement=placement)
        if placement == Placement.SEVERAL_CARDS:
            numbers = ",".join(str(card.number) for card in memory.cards)
            return replace(fit, args=("--gpu-vram", "auto", "--gpu-devices", numbers))
        if needed > memory.usable:
            warning = f"{_need(needed)}, which is more than the GPU may use. {memory.how_to_allow(needed)}"
            return replace(fit, warnings=(warning,))
        return fit
    return None


def _too_large(family: Family, resident: int, machine: Machine, contexts: list[int]) -> Fit:
    places = list(machine.places_for(family).values())
    needed = resident + family.context_bytes(contexts[0])
    problem = f"{_need(needed)}, which does not fit in {places[-1].description}."
    if _holds(places[-1], resident + family.context_bytes(_SMALLEST_CTX)):
        return Fit(False, contexts[0], warnings=(f"{problem} Choose a smaller context.",))
    if family.streams_from_ssd and machine.backend != "cpu":
        for ctx in contexts:
            # The server refuses to stream across several cards.
            if _holds(places[0], int(resident * _UNSTREAMED_SHARE) + family.context_bytes(ctx)):
                warning = f"{problem} With {_STREAMING}, it reads weights from the disk, which is slower."
                return Fit(False, ctx, (_STREAMING,), (warning,), Placement.STREAMING)
    return Fit(False, contexts[0], warnings=(f"{problem} `ds4ctl model ls` shows what does.",))


def _need(needed: int) -> str:
    return f"The model and its context need an estimated {format_size(needed)}"


def _holds(memory: ModelMemory, needed: int) -> bool:
    """A limit that the operator can raise does not count against a model."""
    return needed <= memory.usable or memory.how_to_allow(needed) is not None


def _first_card_only(machine: Machine) -> dict[str, str]:
    """Among unlike cards, CUDA's first may not be the one that was counted, so its id is written down."""
    cards = machine.memory.cards + machine.memory.spare_cards if machine.memory else ()
    are_unlike = len({card.gpu.memory_total_bytes for card in cards}) > 1
    return {"CUDA_VISIBLE_DEVICES": cards[0].gpu.uuid} if are_unlike and cards[0].gpu.uuid else {}


def _tuning(family: Family, resident: int, machine: Machine) -> Tuning:
    """People rename files, so a known model is told by its family and its size in memory."""
    memory = machine.memory
    # The guide's figures leave room for the system. A card needs them only where the context is not counted.
    if memory and not (memory.cards and family.context_bytes_per_token):
        for known in MODELS.values():
            is_same = known.family == family.name and abs((known.resident or 0) - resident) < resident / 50
            if is_same and known.tuning and memory.total < (known.least_memory or 0) * _SAME_SIZE:
                return known.tuning.get(machine.backend or "auto", known.tuning["auto"])
    return Tuning(min(ServerSettings.ctx, family.context_limit or ServerSettings.ctx))


def recommend(machine: Machine) -> KnownModel | None:
    """The best that fits with room for every client, or else the best that fits, or else one to stream."""
    if not (memory := machine.memory):
        return None
    fitting = [
        (model, fit)
        for model in RECOMMENDED
        if machine.backend not in family_named(model.family).refused_backends
        if memory.cards or memory.total >= (model.least_memory or 0) * _REPORTED_SHARE
        if (fit := fit_known(model, machine)).fits
    ]
    if fitting:
        return next((model for model, fit in fitting if not clients_without_room(fit.ctx)), fitting[0][0])
    return STREAMED if memory.cards and fit_known(STREAMED, machine).placement else None
