"""Returns freed memory to the system. glibc would keep it in each thread's heap, and RSS would grow."""

import asyncio
import ctypes

from ds4ctl.daemon.tasks import TaskKeeper

_TRIM_SECONDS = 20


def start_heap_trim(tasks: TaskKeeper) -> None:
    """Does nothing on macOS or musl, which have no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):

        async def wait_and_trim() -> None:
            await asyncio.sleep(_TRIM_SECONDS)
            trim(ctypes.c_size_t(0))

        tasks.repeat("trimming of memory", wait_and_trim)
