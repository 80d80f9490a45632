"""The calls that need no server. The daemon turns their errors into nulls, and these show them."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import psutil

from ds4ctl.build.backend import detect_backend
from ds4ctl.cache.growth_watch import FileGrowthWatch
from ds4ctl.cache.watcher import DirectoryWatch
from ds4ctl.errors import Failed
from ds4ctl.files import write_atomically
from ds4ctl.host import system
from ds4ctl.host.cards import Choice
from ds4ctl.host.gpu import GpuReader
from ds4ctl.host.macos import Awake, exclude_from_time_machine, staying_awake
from ds4ctl.host.model_memory import model_memory, read_wired_limit
from ds4ctl.host.system import require_tool
from ds4ctl.server.logs import punch_hole
from ds4ctl.server.preflight import port_failure
from ds4ctl.units import MIB, format_size

T = TypeVar("T")

_WAIT_SECONDS = 30
_POLL_SECONDS = 0.05
_EVENT_SECONDS = 15


@dataclass(frozen=True)
class Outcome:
    name: str
    result: Literal["ok", "failed", "n/a"]
    detail: str


class NotApplicable(Exception):
    """This machine has no use for the call."""


def try_call(name: str, call: Callable[[], str]) -> Outcome:
    try:
        return Outcome(name, "ok", call())
    except NotApplicable as error:
        return Outcome(name, "n/a", str(error))
    except Failed as error:
        return Outcome(name, "failed", error.message)
    except Exception as error:
        return Outcome(name, "failed", f"{type(error).__name__}: {error}")


def require(value: T | None, problem: str) -> T:
    if not value:
        raise Failed(problem)
    return value


def wait_for(condition: Callable[[], object], problem: str) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition():
        require(time.monotonic() < deadline, problem)
        time.sleep(_POLL_SECONDS)


def try_machine(folder: Path) -> Iterator[Outcome]:
    calls: dict[str, Callable[[], str]] = {
        "git and make": _tools,
        "memory": _memory,
        "swap": lambda: f"{format_size(psutil.swap_memory().total)} in all",
        "processor": lambda: f"{os.cpu_count()} cores, {len(psutil.cpu_times())} counters",
        "disk": lambda: f"{format_size(psutil.disk_usage(str(folder)).free)} free",
        "GPU": _gpu,
        "wired limit": _wired_limit,
        "memory for a model": _model_memory,
        "hole punching": partial(_hole_punching, folder),
        "file events": partial(_file_events, folder),
        "log growth": partial(_log_growth, folder),
        "port check": _port_check,
        "keeping awake": _keeping_awake,
        "Time Machine": partial(_time_machine, folder),
    }
    for name, call in calls.items():
        yield try_call(name, call)


def _require_mac() -> None:
    if sys.platform != "darwin":
        raise NotApplicable("only on macOS")


def _tools() -> str:
    for name in ("git", "make"):
        require_tool(name, os.environ)
    return ", ".join(system.command_output(name, "--version").splitlines()[0] for name in ("git", "make"))


def _memory() -> str:
    total = require(system.total_memory(), "sysconf gives no total")
    # When both sources fail, psutil is asked again for its error.
    available = system.available_memory() or psutil.virtual_memory().available
    return f"{format_size(available)} available of {format_size(total)}"


def _backend() -> str:
    if not (backend := detect_backend()):
        raise NotApplicable("no GPU was found")
    return backend


def _gpu() -> str:
    gpus = GpuReader().read(None)
    if not gpus:
        require(gpus, f"the backend is {_backend()}, but no GPU could be read")
    require(any(gpu.busy_percent is not None for gpu in gpus), "no GPU says how busy it is")
    return "; ".join(
        f"{gpu.name or gpu.vendor}: busy {gpu.busy_percent}%, "
        f"{format_size(gpu.memory_used_bytes)} used of {format_size(gpu.memory_total_bytes)}"
        for gpu in gpus
    )


def _wired_limit() -> str:
    _require_mac()
    limit = read_wired_limit()
    return format_size(limit) if limit else "the system's default"


def _model_memory() -> str:
    backend = _backend()
    memory = require(model_memory(backend, Choice(os.environ)), f"it cannot be told for {backend}")
    about = "about " if memory.is_estimate else ""
    return f"{about}{format_size(memory.usable)} of {format_size(memory.total)}, on {backend}"


def _hole_punching(folder: Path) -> str:
    path = folder / "holes"
    write_atomically(path, os.urandom(2 * MIB))
    with open(path, "r+b") as file:
        punch_hole(file.fileno(), 0, MIB)
        require(file.read(MIB) == bytes(MIB), "the start of the file was not freed")
    return "the start of a log can be freed"


def _file_events(folder: Path) -> str:
    watched, seen = folder / "watched", threading.Event()
    watched.mkdir()
    with closing(DirectoryWatch(lambda name: seen.set() if name == "new" else None)) as watch:
        watch.follow(watched)
        require(watch.active, "the folder cannot be watched")
        (watched / "new").write_text("text")
        require(seen.wait(_EVENT_SECONDS), "no event came for a new file")
    return "a new file is announced"


def _log_growth(folder: Path) -> str:
    _require_mac()
    hints = threading.Semaphore(0)
    with open(folder / "log", "ab", buffering=0) as log, closing(FileGrowthWatch(hints.release)) as watch:
        watch.follow(folder / "log")
        require(hints.acquire(timeout=_EVENT_SECONDS), "kqueue cannot watch the file")
        log.write(b"line\n")
        require(hints.acquire(timeout=_EVENT_SECONDS), "no event came for a new line")
    return "a line in an open file is announced"


def _port_check() -> str:
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        for host in ("127.0.0.1", "0.0.0.0"):
            require(port_failure(host, port), f"a port that is taken passes for {host}")
    return "a port that is taken is noticed"


def _keeping_awake() -> str:
    _require_mac()

    def is_listed() -> bool:
        assertions = system.command_output("/usr/bin/pmset", "-g", "assertions")
        return any(f"pid {child.pid}(" in assertions for child in psutil.Process().children())

    with staying_awake(Awake.ALWAYS):
        wait_for(is_listed, "pmset lists no assertion of caffeinate's")
    return "pmset lists the assertion"


def _time_machine(folder: Path) -> str:
    _require_mac()
    (excluded := folder / "excluded").mkdir()
    exclude_from_time_machine(excluded)
    # `tmutil isexcluded` says yes to any temporary folder, so this looks for the mark itself.
    marks = system.command_output("/usr/bin/xattr", str(excluded))
    require("com_apple_backup_excludeItem" in marks, "tmutil left no mark on the folder")
    return "a folder can be excluded"
