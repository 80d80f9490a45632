"""Where the daemon's threads spend their time, and what it holds. Loaded only when someone asks."""

import asyncio
import gc
import sys
import threading
import time
from collections import Counter
from types import FrameType
from typing import Any

import psutil

_INTERVAL_SECONDS = 0.005
_MOST_FUNCTIONS = 25
# A thread whose innermost Python function is one of these is waiting for work.
_WAITING = {
    "threading.Condition.wait",
    "concurrent.futures.thread._worker",
    "watchdog.observers.fsevents.FSEventsEmitter.run",
}
_WAITING_MODULES = ("selectors.", "watchdog.observers.inotify_c.", "zmq.sugar.poll.")


class Samples:
    def __init__(self) -> None:
        self.count = 0
        self.busy = Counter[str]()
        """By thread."""
        self.own = Counter[str]()
        self.within = Counter[str]()

    def take(self) -> None:
        self.count += 1
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        for ident, frame in sys._current_frames().items():
            if ident == threading.get_ident():
                continue
            innermost = _function(frame)
            is_busy = innermost not in _WAITING and not innermost.startswith(_WAITING_MODULES)
            self.busy[names.get(ident, "unnamed")] += is_busy
            if is_busy:
                self.own[innermost] += 1
                self.within.update(_stack(frame))

    def take_until(self, done: threading.Event) -> None:
        self.take()
        while not done.wait(_INTERVAL_SECONDS):
            self.take()

    def threads(self) -> list[dict[str, Any]]:
        return [{"name": name, "busy_share": self._share(busy)} for name, busy in self.busy.most_common()]

    def functions(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "own_share": self._share(own), "total_share": self._share(self.within[name])}
            for name, own in self.own.most_common(_MOST_FUNCTIONS)
        ]

    def _share(self, samples: int) -> float:
        return round(samples / self.count, 4)


def _function(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"


def _stack(frame: FrameType | None) -> set[str]:
    names = set()
    while frame:
        names.add(_function(frame))
        frame = frame.f_back
    return names


async def profile(seconds: float) -> dict[str, Any]:
    samples, done, own_cpu = Samples(), threading.Event(), []

    def sample() -> None:
        samples.take_until(done)
        own_cpu.append(time.thread_time())

    sampler = threading.Thread(target=sample, name="profiler", daemon=True)
    began, cpu = time.monotonic(), time.process_time()
    sampler.start()
    try:
        await asyncio.sleep(seconds)
    finally:
        done.set()
        sampler.join()
    elapsed, cpu = time.monotonic() - began, time.process_time() - cpu - sum(own_cpu)
    gc.collect()  # Garbage that awaits collection would look like a leak.
    process = psutil.Process()
    return {
        "seconds": round(elapsed, 3),
        "cpu_seconds": round(max(cpu, 0), 3),
        "samples": samples.count,
        "resident_bytes": process.memory_info().rss,
        "python_blocks": sys.getallocatedblocks(),
        "descriptors": process.num_fds(),
        "tasks": len(asyncio.all_tasks()),
        "packages": _packages(),
        "threads": samples.threads(),
        "functions": samples.functions(),
    }


def _packages() -> list[str]:
    loaded = {name.partition(".")[0] for name, module in sys.modules.copy().items() if module}
    return sorted(name for name in loaded - sys.stdlib_module_names if not name.startswith("_"))
