"""The daemon's own CPU use, and what it holds."""

import asyncio
import gc
import sys
import threading
import time

import psutil

from ds4ctl.api.host import DaemonProfile
from ds4ctl.host.system import attempt


async def profile(seconds: float) -> DaemonProfile:
    began, cpu_before = time.monotonic(), time.process_time()
    await asyncio.sleep(seconds)
    elapsed, cpu_seconds = time.monotonic() - began, time.process_time() - cpu_before
    gc.collect()  # Garbage that awaits collection would look like a leak.
    return DaemonProfile(
        seconds=round(elapsed, 3),
        cpu_seconds=round(cpu_seconds, 3),
        resident_bytes=attempt(lambda: psutil.Process().memory_info().rss),
        python_blocks=sys.getallocatedblocks(),
        descriptors=attempt(lambda: psutil.Process().num_fds()),
        tasks=len(asyncio.all_tasks()),
        packages=_packages(),
        threads=[thread.name for thread in threading.enumerate()],
    )


def _packages() -> list[str]:
    loaded = {name.partition(".")[0] for name, module in sys.modules.copy().items() if module}
    return sorted(name for name in loaded - sys.stdlib_module_names if not name.startswith("_"))
