"""Memory, swap, CPU, disk and tools. Each figure that cannot be had is None, and spoils no other."""

import os
import re
import shutil
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import psutil

from ds4ctl.api.host import Disk, Machine, Usage
from ds4ctl.errors import Failed
from ds4ctl.text import one_line
from ds4ctl.units import KIB

T = TypeVar("T")

_SHORTEST_CPU_SPAN = 1
_COMMAND_SECONDS = 10
# macOS fills a struct rusage_info_v0, which has ri_phys_footprint after a UUID and seven counters.
_RUSAGE_FOOTPRINT = struct.Struct("72xQ16x")
_VERSION_SECONDS = 20
_working: set[str] = set()


def attempt(read: Callable[[], T]) -> T | None:
    """None if the system will not say. Drivers, sandboxes and bindings fail in too many ways to list."""
    try:
        return read()
    except Exception:
        return None


def command_output(*command: str) -> str:
    """Raises if the program is missing, fails or hangs."""
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMMAND_SECONDS, check=True
    )
    return done.stdout.decode(errors="replace")


def total_memory() -> int | None:
    """psutil is not asked, because its 7.2 fails every memory reading on macOS 27."""
    return attempt(lambda: os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def available_memory() -> int | None:
    """What programs can take without swapping."""
    available = attempt(lambda: psutil.virtual_memory().available)
    if available is None and sys.platform == "darwin":
        return attempt(lambda: available_in_vm_stat(command_output("/usr/bin/vm_stat")))
    return available


def available_in_vm_stat(text: str) -> int | None:
    """Counts the same pages as psutil does."""
    page = re.search(r"page size of (\d+) bytes", text)
    counts = re.findall(r"^Pages (?:free|inactive|speculative): +(\d+)", text, re.MULTILINE)
    return sum(map(int, counts)) * int(page[1]) if page and counts else None


class _Rate:
    """Busy time as a percentage of elapsed time, between one call and the next."""

    def __init__(self) -> None:
        self._before: tuple[float, float] | None = None
        self._percent: float | None = None

    def update(self, busy: float, elapsed: float) -> float | None:
        if self._before:
            span = elapsed - self._before[1]
            if 0 <= span < _SHORTEST_CPU_SPAN:
                return self._percent
            self._percent = round(100 * max(busy - self._before[0], 0) / span, 1) if span > 0 else None
        self._before = busy, elapsed
        return self._percent


class MachineReader:
    def __init__(self) -> None:
        # psutil.cpu_percent keeps its last call for each thread, and begins with a 0.
        self._rate = _Rate()

    def read(self) -> Machine:
        swap = attempt(psutil.swap_memory)
        return Machine(
            attempt(self._cpu),
            total_memory(),
            available_memory(),
            swap.total if swap else None,
            swap.used if swap else None,
        )

    def _cpu(self) -> float | None:
        times, cores = psutil.cpu_times()._asdict(), os.cpu_count() or 1
        # Linux counts a guest's time in `user` and `nice` as well.
        total = sum(seconds for name, seconds in times.items() if not name.startswith("guest"))
        return self._rate.update((total - times["idle"] - times.get("iowait", 0)) / cores, total / cores)


class UsageReader:
    def __init__(self) -> None:
        self._pid: int | None = None
        self._rate = _Rate()

    def read(self, pid: int | None) -> Usage:
        if pid != self._pid:
            self._pid, self._rate = pid, _Rate()
        process = attempt(lambda: psutil.Process(pid)) if pid else None
        if process is None:
            return Usage()
        return Usage(
            attempt(lambda: self._rate.update(sum(process.cpu_times()[:2]), time.monotonic())),
            attempt(lambda: process.memory_info().rss or None),
            attempt(lambda: private_bytes(process) or None),
        )


def private_bytes(process: psutil.Process) -> int | None:
    """psutil's `uss` counts mapped files, and walks every page of the model to do it."""
    if sys.platform == "linux":
        return private_in_status(Path(f"/proc/{process.pid}/status").read_bytes())
    import ctypes

    usage = ctypes.create_string_buffer(_RUSAGE_FOOTPRINT.size)
    if ctypes.CDLL("/usr/lib/libproc.dylib").proc_pid_rusage(process.pid, 0, usage):
        return None
    return int(_RUSAGE_FOOTPRINT.unpack(usage.raw)[0])


def private_in_status(status: bytes) -> int | None:
    sizes = dict(re.findall(rb"^(RssAnon|VmSwap):\s+(\d+) kB", status, re.MULTILINE))
    return sum(map(int, sizes.values())) * KIB if b"RssAnon" in sizes else None


def read_disk(path: Path) -> Disk:
    """The size of the file system that holds the path, or will once it is made."""
    for place in (path, *path.parents):
        try:
            usage = psutil.disk_usage(str(place))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except Exception:
            break
        return Disk(usage.total, usage.free) if usage.total else Disk()
    return Disk()


def require_tool(name: str, environ: Mapping[str, str]) -> None:
    """A Mac without the command line tools still has /usr/bin/git and make, as stubs that only fail."""
    hint = f"On macOS run `xcode-select --install`; on Debian, `apt install {name}`."
    if not (program := shutil.which(name, path=environ.get("PATH"))):
        raise Failed(f"{name} is not installed, or not on the PATH.", hint)
    if program in _working:
        return
    try:
        done = subprocess.run(
            [program, "--version"],
            env=environ,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_VERSION_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return  # The real command will say what is wrong.
    if done.returncode > 0:
        words = one_line(done.stderr.decode(errors="replace").strip()[:300].removesuffix("."))
        raise Failed(f"{program} does not work: {words or f'exit code {done.returncode}'}.", hint)
    _working.add(program)
