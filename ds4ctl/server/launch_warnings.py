"""Doubts about a launch that are worth a warning, but never stop it."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ds4ctl.api.host import Gpu
from ds4ctl.config.installs import PI_DS4_PORT, pi_ds4_folder
from ds4ctl.ds4.gguf import read_metadata
from ds4ctl.errors import BadInput
from ds4ctl.host.gpu import GpuReader
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.units import GIB, KIB, MIB, format_size

# This is what V4 Flash, the cheapest model, needs. Each figure errs low, so that a warning can be believed.
_BYTES_PER_TOKEN = 13 * KIB
# macOS does not report its default GPU limit. This is the largest share seen: 107.5 of 128 GiB.
_DEFAULT_WIRED_SHARE = 0.84
_LEFT_TO_MACOS = 6 * GIB
_WIRED_SLACK = 12 * GIB
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_USE_LESS = "Use a smaller model, lower server.ctx, or add --ssd-streaming to server.args."


@dataclass(frozen=True)
class LaunchWarning:
    problem: str
    hint: str

    def __str__(self) -> str:
        return f"{self.problem}. {self.hint}"


@dataclass(frozen=True)
class Capacity:
    total: int
    """Host memory, and that of GPUs which have their own."""
    wired_limit: int | None = None
    """What Metal may use: 0 for the system's default, and None without Metal."""


def memory_advice(launch: LaunchSpec) -> LaunchWarning | None:
    """Compares with all memory, since the free figure leaves out what the outgoing server holds."""
    needed = memory_needed(launch)
    capacity = _capacity(launch.build.backend) if needed else None
    return judge_memory(needed, capacity) if needed and capacity else None


def pi_ds4_advice(launch: LaunchSpec) -> LaunchWarning | None:
    flags = launch.flags
    if flags.is_worker or flags.port != PI_DS4_PORT or not (folder := pi_ds4_folder()):
        return None
    return LaunchWarning(
        f"pi-ds4 is installed in {folder}, and its watchdog stops any ds4-server on port {PI_DS4_PORT}",
        f"Run `ds4ctl config set server.port {PI_DS4_PORT + 1}`.",
    )


def judge_memory(needed: int, capacity: Capacity) -> LaunchWarning | None:
    need = f"the model and its context need an estimated {format_size(needed)}"
    if needed > capacity.total:
        return LaunchWarning(f"{need}, and this machine has {format_size(capacity.total)}", _USE_LESS)
    if capacity.wired_limit is None:
        return None
    limit = capacity.wired_limit or int(capacity.total * _DEFAULT_WIRED_SHARE)
    if needed <= limit:
        return None
    problem = f"{need}, and macOS lets the GPU use {'' if capacity.wired_limit else 'at most about '}"
    problem += format_size(limit)
    megabytes = min(capacity.total - _LEFT_TO_MACOS, needed + _WIRED_SLACK) // MIB // 1000 * 1000
    if megabytes * MIB < needed:
        return LaunchWarning(problem, _USE_LESS)
    return LaunchWarning(
        problem, f"Run `sudo sysctl iogpu.wired_limit_mb={megabytes}`, and again after each boot."
    )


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


def _capacity(backend: str) -> Capacity | None:
    total = psutil.virtual_memory().total
    if backend == "metal":
        return Capacity(total, _wired_limit())
    return Capacity(total) if backend == "cpu" else capacity_with(total, GpuReader().read(None))


def capacity_with(host: int, gpus: Sequence[Gpu]) -> Capacity | None:
    """None if a card's memory is unknown, since the model may well fit there."""
    if not gpus or any(not gpu.unified and gpu.memory_total_bytes is None for gpu in gpus):
        return None
    # What the BIOS sets aside for an integrated GPU is missing from the host's total.
    shared = max([host, *(gpu.memory_total_bytes or 0 for gpu in gpus if gpu.unified)])
    return Capacity(shared + sum(gpu.memory_total_bytes or 0 for gpu in gpus if not gpu.unified))


def _wired_limit() -> int | None:
    command = ("/usr/sbin/sysctl", "-n", "iogpu.wired_limit_mb")
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
        return int(done.stdout) * MIB
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
