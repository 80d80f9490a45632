"""Whether a model fits this machine, and the context and flags that it needs here."""

from dataclasses import dataclass

from ds4ctl.config.settings import ServerSettings
from ds4ctl.ds4.families import all_families
from ds4ctl.ds4.family import Family
from ds4ctl.host.model_memory import ModelMemory, model_memory
from ds4ctl.models.catalog import MODELS, RECOMMENDED, KnownModel, Tuning
from ds4ctl.units import format_size

_SMALLEST_CTX = 8192
_STREAMING = "--ssd-streaming"
# Firmware keeps some memory, so a machine that is sold with 128 GiB may report 119.
_REPORTED_SHARE = 0.9
# The next size of machine has at least a third more.
_SAME_SIZE = 1.25


@dataclass(frozen=True)
class Machine:
    backend: str | None
    """None if no GPU was found and none was chosen."""
    memory: ModelMemory | None

    @classmethod
    def read(cls, backend: str | None) -> "Machine":
        return cls(backend, model_memory(backend or "cpu"))

    def holds(self, needed: int) -> bool | None:
        """A limit that the operator can raise does not count against a model."""
        if not self.memory:
            return None
        return needed <= self.memory.usable or self.memory.how_to_allow(needed) is not None


@dataclass(frozen=True)
class Fit:
    fits: bool | None
    """Whether the weights and the context fit in memory. None if that cannot be told."""
    ctx: int
    args: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def family_named(name: str) -> Family:
    return next(family for family in all_families() if family.name == name)


def fit_known(model: KnownModel, machine: Machine) -> Fit:
    return fit_model(family_named(model.family), model.resident, machine)


def fit_model(family: Family | None, resident: int | None, machine: Machine, ctx: int | None = None) -> Fit:
    """`ctx` is the operator's choice, which stands. An unknown family gets no guessed advice."""
    if not (family and resident):
        return Fit(None, ctx or ServerSettings.ctx)
    tuning = _tuning(family, resident, machine)

    def needed(tokens: int) -> int:
        return resident + tokens * family.context_bytes_per_token

    if not ctx:
        halves = (tuning.ctx >> shift for shift in range(tuning.ctx.bit_length()))
        ctx = next((n for n in halves if n >= _SMALLEST_CTX and machine.holds(needed(n))), tuning.ctx)
    fits, args, memory = machine.holds(needed(ctx)), tuning.args, machine.memory
    warnings = [f"{refusal}." for refusal in family.refusals(args, machine.backend or "auto", ctx)]
    need = f"The model and its context need an estimated {format_size(needed(ctx))}"
    if memory and not fits:
        advice = "`ds4ctl model ls` shows what does."
        if machine.holds(needed(_SMALLEST_CTX)):
            advice = "Choose a smaller context."
        elif family.streams_from_ssd and machine.backend != "cpu":
            args = tuple(dict.fromkeys((*args, _STREAMING)))
            advice = f"With {_STREAMING} in server.args, it reads weights from the disk, which is slower."
        warnings.append(f"{need}, which does not fit in this machine's {format_size(memory.total)}. {advice}")
    elif memory and needed(ctx) > memory.usable and _STREAMING not in args:
        warnings.append(f"{need}, which is more than the GPU may use. {memory.how_to_allow(needed(ctx))}")
    return Fit(fits, ctx, args, tuple(warnings))


def _tuning(family: Family, resident: int, machine: Machine) -> Tuning:
    """People rename files, so a known model is told by its family and its size in memory."""
    for known in MODELS.values():
        is_same = known.family == family.name and abs((known.resident or 0) - resident) < resident / 50
        is_small = machine.memory and machine.memory.total < (known.least_memory or 0) * _SAME_SIZE
        if is_same and is_small and known.tuning:
            return known.tuning.get(machine.backend or "auto", known.tuning["auto"])
    return Tuning(min(ServerSettings.ctx, family.context_limit or ServerSettings.ctx))


def recommend(machine: Machine) -> KnownModel | None:
    total = machine.memory.total if machine.memory else 0
    for model in RECOMMENDED:
        runs_here = machine.backend not in family_named(model.family).refused_backends
        if (
            runs_here
            and total >= (model.least_memory or 0) * _REPORTED_SHARE
            and fit_known(model, machine).fits
        ):
            return model
    return None
