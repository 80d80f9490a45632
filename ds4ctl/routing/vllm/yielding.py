"""Long work on the event loop, done in slices."""

import asyncio
import time

SLICE_SECONDS = 0.002


class Yielder:
    def __init__(self) -> None:
        self._until = time.monotonic() + SLICE_SECONDS

    async def yield_if_due(self) -> None:
        """Let other tasks run if this one has run for a whole slice."""
        if time.monotonic() >= self._until:
            await asyncio.sleep(0)
            self._until = time.monotonic() + SLICE_SECONDS
