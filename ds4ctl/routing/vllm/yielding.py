"""Long work on the event loop, done in turns."""

import asyncio
import time

TURN_SECONDS = 0.002


class Yielder:
    def __init__(self) -> None:
        self._until = time.monotonic() + TURN_SECONDS

    async def give_way(self) -> None:
        """Let other tasks run if this one has had its turn."""
        if time.monotonic() >= self._until:
            await asyncio.sleep(0)
            self._until = time.monotonic() + TURN_SECONDS
