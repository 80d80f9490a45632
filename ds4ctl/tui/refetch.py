"""Loads something costly again only when it has changed, and only as often as its cost allows."""

import time
from collections.abc import Awaitable, Callable

from textual.dom import DOMNode

_LEAST_PAUSE_SECONDS = 0.5
# Loading then takes at most a fiftieth of the time, in the daemon and here together.
_PAUSE_PER_SECOND_SPENT = 50
LONGEST_PAUSE_SECONDS = 120.0


class Refetch:
    def __init__(
        self, owner: DOMNode, load: Callable[[], Awaitable[None]], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._owner, self._load, self._clock = owner, load, clock
        self._loaded: tuple[object, object] | None = None
        self._not_before = 0.0
        self._busy = False
        self.longest_pause = LONGEST_PAUSE_SECONDS
        self.is_behind = False
        """Whether the source has changed, and the next load waits for the pause to end."""

    def load_if_changed(self, urgent: object, routine: object) -> None:
        """Both arguments stand for the state of the source. A change in `urgent` ignores the pause."""
        self.is_behind = False
        if self._busy or self._loaded == (urgent, routine):
            return
        if self._loaded and self._loaded[0] == urgent and self._clock() < self._not_before:
            self.is_behind = True
            return
        self._busy, self._loaded = True, (urgent, routine)
        self._owner.run_worker(self._run(), group="refetch")

    async def _run(self) -> None:
        started = self._clock()
        try:
            await self._load()
        finally:
            pause = (self._clock() - started) * _PAUSE_PER_SECOND_SPENT
            self._not_before = self._clock() + max(min(pause, self.longest_pause), _LEAST_PAUSE_SECONDS)
            self._busy = False
