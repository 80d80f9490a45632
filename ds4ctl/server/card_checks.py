"""What NVML shows of a server's cards: who else holds them, and whether the weights are on them."""

import psutil

from ds4ctl.api.host import Gpu
from ds4ctl.host.cards import WORKING_MEMORY
from ds4ctl.host.gpu import GpuReader
from ds4ctl.host.model_memory import model_memory
from ds4ctl.host.system import attempt
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.launch_warnings import LaunchWarning, backend_of, card_choice, memory_needed, weights_held
from ds4ctl.text import one_line
from ds4ctl.units import GIB, format_size

_NAMED_PROCESSES = 5
# A server that has its weights on the card holds more than their size there. It may skip a few tensors.
_LEAST_SHARE_ON_CARD = 0.8


def card_holders(launch: LaunchSpec) -> str | None:
    """Advice for a server that has run out of memory, if others hold much of its cards. It blocks."""
    gpus = _cards_of(launch)
    return _free_the_card(gpus, None) if _held_by_others(gpus, None) >= GIB else None


def full_card(launch: LaunchSpec, own_pid: int | None) -> LaunchWarning | None:
    """Whether other processes leave too little of the cards for this launch. It blocks."""
    if not ((gpus := _cards_of(launch)) and (needed := memory_needed(launch))):
        return None
    holders = [pid for gpu in gpus for pid, _ in gpu.processes]
    # In a container NVML gives the host's pids or none, so the server's own share would count against it.
    if own_pid and own_pid not in holders and not (holders and all(map(psutil.pid_exists, holders))):
        return None
    others, needed = _held_by_others(gpus, own_pid), needed + WORKING_MEMORY * len(gpus)
    total = sum(gpu.memory_total_bytes or 0 for gpu in gpus)
    if others < GIB or needed <= total - others:
        return None
    return LaunchWarning(
        f"the server needs an estimated {format_size(needed)} of GPU memory, "
        f"and other processes leave {format_size(total - others)} of {format_size(total)}",
        _free_the_card(gpus, own_pid),
    )


def weights_off_card(launch: LaunchSpec, gpus: list[Gpu]) -> str | None:
    """The evidence, if a server that has loaded left its weights in host memory. It may block.

    `gpus` was read with the server's pid.
    """
    used = [gpu for gpu in gpus if gpu.server_bytes]
    if len(used) != 1 or used[0].unified is not False or not used[0].memory_total_bytes:
        return None
    # One of a tensor-parallel pair holds a share of the weights that is not known here.
    if launch.flags.streams_from_ssd or ("--role" in launch.args and not launch.flags.layers):
        return None
    held, weights = used[0].server_bytes or 0, weights_held(launch)
    if not weights or held >= weights * _LEAST_SHARE_ON_CARD:
        return None
    return (
        f"NVML: the server holds {format_size(held)} on the {used[0].name}, "
        f"and its weights alone take {format_size(weights)}"
    )


def read_weights_off_card(launch: LaunchSpec, pid: int) -> str | None:
    """The same, for a command that has no reading at hand. It blocks."""
    return weights_off_card(launch, GpuReader().read(pid)) if backend_of(launch) != "metal" else None


def _cards_of(launch: LaunchSpec) -> list[Gpu]:
    memory = model_memory(backend_of(launch), card_choice(launch))
    return [card.gpu for card in memory.cards] if memory else []


def _held_by_others(gpus: list[Gpu], own_pid: int | None) -> int:
    own = sum(size for gpu in gpus for pid, size in gpu.processes if pid == own_pid)
    return sum(gpu.memory_used_bytes or 0 for gpu in gpus) - own


def _free_the_card(gpus: list[Gpu], own_pid: int | None) -> str:
    sizes: dict[int, int] = {}
    for pid, size in (process for gpu in gpus for process in gpu.processes):
        if pid != own_pid:
            sizes[pid] = sizes.get(pid, 0) + size
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_NAMED_PROCESSES]
    named = ", ".join(f"{_name_of(pid)} (pid {pid}, {format_size(sizes[pid])})" for pid in largest)
    return (
        f"The GPU's memory is held by {named or 'processes that cannot be seen from here'}. "
        "Free it, or choose another card with CUDA_VISIBLE_DEVICES in server.env."
    )


def _name_of(pid: int) -> str:
    """Only the name, since a command line may hold a secret."""
    return one_line(attempt(lambda: psutil.Process(pid).name()) or "a process")
