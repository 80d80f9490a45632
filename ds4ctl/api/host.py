"""Readings of the machine. A figure that cannot be had is None, whatever becomes of the others."""

from msgspec import Struct


class Machine(Struct, frozen=True):
    cpu_percent: float | None = None
    memory_total_bytes: int | None = None
    memory_available_bytes: int | None = None
    swap_total_bytes: int | None = None
    swap_used_bytes: int | None = None


class Usage(Struct, frozen=True):
    """One process's share of the machine."""

    cpu_percent: float | None = None
    resident_bytes: int | None = None
    private_bytes: int | None = None
    """What the process allocated, in RAM or swapped out. The pages of a mapped model are not counted."""


class Disk(Struct, frozen=True):
    total_bytes: int | None = None
    free_bytes: int | None = None


class Gpu(Struct, frozen=True):
    vendor: str
    name: str | None = None
    # Some drivers give whole numbers, and `int | float` keeps them whole in the JSON.
    busy_percent: int | float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    unified: bool | None = None
    """Whether the GPU uses the machine's own memory, so that its free memory is the machine's too."""
    server_bytes: int | None = None
    temperature_celsius: int | float | None = None
    power_watts: float | None = None
    uuid: str | None = None
    processes: tuple[tuple[int, int], ...] = ()
    """The pid of each process that computes on it, and the bytes that the process holds there."""


class HostReading(Machine, frozen=True):
    time: float | None = None
    """None until the first reading is taken."""
    server: Usage = Usage()
    disk: Disk = Disk()
    """The file system that holds the cache."""
    gpus: list[Gpu] | None = None
    """Empty if the machine has no GPU, and None if the driver did not answer."""


class DaemonProfile(Struct, frozen=True):
    seconds: float
    cpu_seconds: float
    resident_bytes: int | None
    python_blocks: int
    descriptors: int | None
    tasks: int
    packages: list[str]
    """The loaded packages that are not in the standard library."""
    threads: list[str]
