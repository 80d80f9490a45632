"""What `profile` answers."""

from msgspec import Struct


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
