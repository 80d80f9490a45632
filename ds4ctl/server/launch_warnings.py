"""Doubts about a launch that are worth a warning, but never stop it."""

import re
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.config.installs import PI_DS4_PORT, pi_ds4_folder
from ds4ctl.ds4.gguf import read_metadata
from ds4ctl.errors import BadInput
from ds4ctl.host.model_memory import ModelMemory, model_memory
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.units import KIB, format_size

# This is what V4 Flash, the cheapest model, needs. Each figure errs low, so that a warning can be believed.
_BYTES_PER_TOKEN = 13 * KIB
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_USE_LESS = "Use a smaller model, lower server.ctx, or add --ssd-streaming to server.args."


@dataclass(frozen=True)
class LaunchWarning:
    problem: str
    hint: str

    def __str__(self) -> str:
        return f"{self.problem}. {self.hint}"


def memory_advice(launch: LaunchSpec) -> LaunchWarning | None:
    """Compares with all memory, since the free figure leaves out what the outgoing server holds."""
    needed = memory_needed(launch)
    memory = model_memory(launch.build.backend) if needed else None
    return judge_memory(needed, memory) if needed and memory else None


def pi_ds4_advice(launch: LaunchSpec) -> LaunchWarning | None:
    flags = launch.flags
    if flags.is_worker or flags.port != PI_DS4_PORT or not (folder := pi_ds4_folder()):
        return None
    return LaunchWarning(
        f"pi-ds4 is installed in {folder}, and its watchdog stops any ds4-server on port {PI_DS4_PORT}",
        f"Run `ds4ctl config set server.port {PI_DS4_PORT + 1}`.",
    )


def judge_memory(needed: int, memory: ModelMemory) -> LaunchWarning | None:
    need = f"the model and its context need an estimated {format_size(needed)}"
    if needed > memory.total:
        return LaunchWarning(f"{need}, and this machine has {format_size(memory.total)}", _USE_LESS)
    if needed <= memory.usable:
        return None
    limit = f"{'at most about ' if memory.is_estimate else ''}{format_size(memory.usable)}"
    problem = f"{need}, and {memory.limited_by} lets the GPU use {limit}"
    return LaunchWarning(problem, memory.how_to_allow(needed) or _USE_LESS)


def memory_needed(launch: LaunchSpec) -> int | None:
    """None if it cannot be told."""
    flags = launch.flags
    try:
        weights = _model_bytes(flags.model)
        share = _share_of_layers(flags.model, flags.layers)
    except (OSError, BadInput):
        return None
    if share is None:
        return None
    resident = int(weights * share)
    if flags.streams_from_ssd:
        # Left to itself, the server fits its cache of experts to the machine.
        resident = min(resident, flags.expert_cache_bytes or 0)
    tokens = flags.ctx * flags.slots
    return resident + int(min(tokens, 2**62) * _BYTES_PER_TOKEN * share)


def _model_bytes(model: Path) -> int:
    model = model.resolve() if model.exists() else model
    if not (first := _SHARD.fullmatch(model.name)):
        return model.stat().st_size
    shards = (
        path
        for path in model.parent.iterdir()
        if (shard := _SHARD.fullmatch(path.name)) and shard.groups() == first.groups()
    )
    return sum(path.stat().st_size for path in shards)


def _share_of_layers(model: Path, layers: str | None) -> float | None:
    if layers is None:
        return 1
    key = f"{read_metadata(model, ['general.architecture']).get('general.architecture')}.block_count"
    count = read_metadata(model, [key]).get(key)
    span = re.fullmatch(r"(\d{1,6}):(\d{1,6}|output)", layers)
    if not span or not isinstance(count, int) or count < 1:
        return None
    end = count if span[2] == "output" else min(int(span[2]) + 1, count)
    return max(end - int(span[1]), 0) / count
