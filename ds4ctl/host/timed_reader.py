"""Takes a reading that may never return, as one from a wedged driver or a lost network disk."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ds4ctl.host.system import attempt

T = TypeVar("T")


class TimedReader:
    """Has at most one thread. An executor's would keep the process from exiting while it hangs."""

    def __init__(self, name: str, patience: float) -> None:
        self._name, self._patience = name, patience
        self._busy = False

    async def read(self, reader: Callable[[], T]) -> T | None:
        """None if it fails, takes too long, or the last reading has still not returned."""
        if self._busy:
            return None
        loop = asyncio.get_running_loop()
        result: asyncio.Future[T | None] = loop.create_future()

        def deliver(value: T | None) -> None:
            self._busy = False
            result.set_result(value)

        def work() -> None:
            value = attempt(reader)
            with suppress(RuntimeError):  # The loop has closed meanwhile.
                loop.call_soon_threadsafe(deliver, value)

        try:
            threading.Thread(target=work, name=f"gauge-{self._name}", daemon=True).start()
        except RuntimeError:
            return None
        self._busy = True
        await asyncio.wait([result], timeout=self._patience)
        return result.result() if result.done() else None
