"""Ways to misbehave on purpose; docs/simulated-server.md describes each."""

import os
import resource
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from . import log

WORDS = frozenset(
    {
        "crash-on-request",
        "crash-on-start",
        "error-on-request",
        "gpu-fault",
        "hang",
        "hang-on-start",
        "hold",
        "hold-load",
        "ignore-sigterm",
        "prefill-fails",
        "silent-cancel",
        "slow-decode",
        "slow-shutdown",
    }
)


class Faults:
    """The words built into this commit, and those that are in the file DS4_SIM_FAULTS right now."""

    def __init__(self, built_in: str) -> None:
        self._built_in = built_in.split()
        path = os.environ.get("DS4_SIM_FAULTS")
        self._path = os.path.abspath(path) if path else None

    def __contains__(self, word: str) -> bool:
        if word in self._built_in:
            return True
        if self._path:
            with suppress(OSError), open(self._path, errors="replace") as file:
                return word in file.read().split()
        return False

    def lasting(self, word: str) -> Iterator[int]:
        """Count ten beats a second until the word is removed."""
        beat = 0
        while word in self:
            yield beat
            beat += 1
            time.sleep(0.1)


def crash() -> NoReturn:
    log.engine("simulated crash")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()
