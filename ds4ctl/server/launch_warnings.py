"""Doubts about a launch that are worth a warning, but never stop it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from ds4ctl.config.installs import PI_DS4_PORT, pi_ds4_folder
from ds4ctl.ds4.flags import flag_value, runs_on_cpu
from ds4ctl.ds4.model_file import ModelFile, inspect_model
from ds4ctl.errors import BadInput
from ds4ctl.host.cards import WORKING_MEMORY, Choice
from ds4ctl.host.model_memory import ModelMemory, model_memory
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.units import format_size

_RESIDENT_FILE_FLAGS = ("--vision", "--mtp-model")
_USE_LESS = "Use a smaller model, or lower server.ctx."
_USE_LESS_OR_STREAM = "Use a smaller model, lower server.ctx, or add --ssd-streaming to server.args."


@dataclass(frozen=True)
class LaunchWarning:
    problem: str
    hint: str

    def __str__(self) -> str:
        return f"{self.problem}. {self.hint}"


def backend_of(launch: LaunchSpec) -> str:
    return "cpu" if runs_on_cpu(launch.args) else launch.build.backend


def card_choice(launch: LaunchSpec) -> Choice:
    devices, vram = (flag_value(launch.args, flag) for flag in ("--gpu-devices", "--gpu-vram"))
    return Choice(launch.environment, devices, vram)


def memory_advice(launch: LaunchSpec) -> LaunchWarning | None:
    """Compares with all memory, since the free figure leaves out what the outgoing server holds."""
    needed = memory_needed(launch)
    memory = model_memory(backend_of(launch), card_choice(launch)) if needed else None
    if not (needed and memory and (model := _readable_model(launch)) and model.family):
        return None
    streams = launch.flags.streams_from_ssd
    may_spread = model.family.runs_on_several_cards and not streams
    if len(memory.cards) > 1 and not may_spread:
        # The server fills the first card before it uses another.
        weights = weights_held(launch) or 0
        if max(needed, weights) > ModelMemory.on_cards(memory.cards[:1]).usable:
            what = "--ssd-streaming" if streams else model.family.title
            hint = "Take --gpu-vram and --gpu-devices out of server.args."
            return LaunchWarning(f"{what} does not work across several cards", hint)
    return judge_memory(needed, memory, model.family.streams_from_ssd and not streams, may_spread)


def not_a_model(launch: LaunchSpec) -> LaunchWarning | None:
    if (model := _readable_model(launch)) and not model.is_model:
        return LaunchWarning(
            f"{launch.flags.model.name} is not a model that can be served ({model.kind})",
            f"Set {launch.model_setting} to the main GGUF.",
        )
    return None


def family_advice(launch: LaunchSpec) -> LaunchWarning | None:
    """Only a warning, because a later build may accept what the known builds refuse."""
    if not (model := _readable_model(launch)):
        return None
    if not model.is_model:
        return not_a_model(launch)
    if model.family and (found := model.family.refusals(launch.args, launch.build.backend, launch.flags.ctx)):
        return LaunchWarning("; ".join(found), "If the server refuses to start, change that setting.")
    return None


def pi_ds4_advice(launch: LaunchSpec) -> LaunchWarning | None:
    flags = launch.flags
    if flags.is_worker or flags.port != PI_DS4_PORT or not (folder := pi_ds4_folder()):
        return None
    return LaunchWarning(
        f"pi-ds4 is installed in {folder}, and its watchdog stops any ds4-server on port {PI_DS4_PORT}",
        f"Run `ds4ctl config set server.port {PI_DS4_PORT + 1}`.",
    )


def judge_memory(
    needed: int, memory: ModelMemory, may_stream: bool = True, may_spread: bool = True
) -> LaunchWarning | None:
    use_less = _USE_LESS_OR_STREAM if may_stream else _USE_LESS
    need = f"the model and its context need an estimated {format_size(needed)}"
    if needed > (memory.usable if memory.cards else memory.total):
        if may_spread and needed <= ModelMemory.on_cards(memory.cards + memory.spare_cards).usable:
            use_less = "To use all the cards, add `--gpu-vram auto` to server.args."
        return LaunchWarning(f"{need}, which does not fit in {memory.description}", use_less)
    if needed <= memory.usable:
        return None
    limit = f"{'at most about ' if memory.is_estimate else ''}{format_size(memory.usable)}"
    problem = f"{need}, and {memory.limited_by} lets the GPU use {limit}"
    return LaunchWarning(problem, memory.how_to_allow(needed) or use_less)


def weights_held(launch: LaunchSpec) -> int | None:
    """The bytes of the layers that this server runs. None if that cannot be told."""
    model = _readable_model(launch)
    share = _share_of_layers(model.layers, launch.flags.layers) if model and model.family else None
    return int(model.resident * share) if model and share is not None else None


def memory_needed(launch: LaunchSpec) -> int | None:
    """None if it cannot be told, as for a model of an unknown family."""
    flags, model = launch.flags, _readable_model(launch)
    if not (model and model.family) or (share := _share_of_layers(model.layers, flags.layers)) is None:
        return None
    resident = int(model.resident * share)
    if flags.streams_from_ssd:
        # Left to itself, the server fits its cache of experts to the machine.
        resident = min(resident, flags.expert_cache_bytes or 0)
    for flag, name in pairwise(launch.args):
        if flag in _RESIDENT_FILE_FLAGS:
            with suppress(OSError):
                resident += (launch.build.dir / name).stat().st_size
    context = model.family.context_bytes(flags.ctx, flags.prefill_chunk) * flags.slots
    return resident + int(min(context, 2**62) * share)


def describe_need(launch: LaunchSpec) -> str:
    need = f"estimated need: {format_size(memory_needed(launch))} for the model and its context"
    if backend_of(launch) in ("cuda", "cuda-spark", "rocm"):
        need += f", and {format_size(WORKING_MEMORY)} or more of working memory on each GPU"
    return need


def _readable_model(launch: LaunchSpec) -> ModelFile | None:
    try:
        return inspect_model(launch.flags.model)
    except BadInput:
        return None


def _share_of_layers(count: int | None, layers: str | None) -> float | None:
    if layers is None:
        return 1
    span = re.fullmatch(r"(\d{1,6}):(\d{1,6}|output)", layers)
    if not span or not count:
        return None
    end = count if span[2] == "output" else min(int(span[2]) + 1, count)
    return max(end - int(span[1]), 0) / count
