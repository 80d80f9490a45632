"""Building beside a server that has taken nearly all the memory.

On Linux the server asks to be killed first when memory runs out, so the build has to give way earlier.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ds4ctl.errors import Failed
from ds4ctl.host import system
from ds4ctl.units import GIB

RESERVE = GIB
"""Left for the server to grow into, and for the moment between two readings."""
_PER_C_JOB = GIB
_PER_GPU_JOB = 3 * GIB
# Each step may be missing or refused. Linux shares the CPU between sessions first, hence the autogroup.
_GIVE_WAY = """
{
  echo 1000 >/proc/$$/oom_score_adj
  echo 19 >/proc/$$/autogroup
  ionice -c 3 -p $$ || /usr/sbin/taskpolicy -b -p $$
  command -v nice && set -- nice -n 19 "$@"
} >/dev/null 2>&1
exec "$@"
"""
# A build that fails with one of these messages ran out of memory.
STARVED = re.compile(
    r"\] Killed|Killed signal terminated|unable to execute command: Killed|died due to signal 9"
    r"|virtual memory exhausted|out of memory allocating|LLVM ERROR: out of memory|Cannot allocate memory"
)
# The limit, the usage, and the prefix of memory.stat's keys, by the controllers that a hierarchy has.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class ShortOfMemory(Failed):
    """Says nothing about the source, which may well build on an idle machine."""

    def __init__(self, what: str, why: str) -> None:
        super().__init__(
            f"Gave up building {what} to protect the running server: {why}.",
            "Run `ds4ctl stop` to free its memory, repeat this command, then run `ds4ctl start`.",
        )


def at_low_priority(command: Sequence[str]) -> list[str]:
    return ["/bin/sh", "-c", _GIVE_WAY, "ds4ctl", *command]


def affordable_jobs(available: int | None, backend: str, most: int) -> int:
    each = _PER_C_JOB if backend in ("cpu", "metal") else _PER_GPU_JOB
    return max(1, min(most, ((available or 0) - RESERVE) // each))


def available_memory() -> int | None:
    """Without swapping, and within the limits of the container or service that we run in."""
    readings = list(cgroup_headroom(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))
    if (available := system.available_memory()) is not None:
        readings.append(available)
    return min(readings, default=None)


def cgroup_headroom(membership: Path, mounts: Path) -> Iterator[int]:
    """What is left under each limit, from our own group up to the root."""
    try:
        lines = membership.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers in _CGROUP_FILES:
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                # A group with no limit lacks the file, or says "max".
                with suppress(OSError, ValueError):
                    yield _left_in(mounts / controllers / group, *_CGROUP_FILES[controllers])


def _left_in(group: Path, limit_file: str, usage_file: str, prefix: str) -> int:
    left = int((group / limit_file).read_text()) - int((group / usage_file).read_text())
    # Usage includes cached files, which the kernel drops before it kills.
    cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)$", (group / "memory.stat").read_text(), re.M)
    return max(left + sum(map(int, cached)), 0)
