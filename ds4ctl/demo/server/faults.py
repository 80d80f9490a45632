"""Ways to misbehave on purpose."""

import os
import resource
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from . import log

WORDS = frozenset(
    {
        # Aborts (SIGABRT) while loading the model.
        "crash-on-start",
        # Stops for good while loading the model, and uses no CPU.
        "hang-on-start",
        # Does not listen until the word is removed.
        "hold-load",
        # Aborts after `prompt start`.
        "crash-on-request",
        # Logs `finish=error` and answers 500.
        "error-on-request",
        # Logs an engine error and no end, answers 500, and (`upstream`) discards the file it loaded.
        "prefill-fails",
        # Fails a prefill with CUDA's illegal memory access, for every request until a restart.
        "gpu-fault",
        # A request stops for good after `prompt start`. `/v1/models` answers; a clean stop never ends.
        "hang",
        # Prefill logs progress until the word is removed.
        "hold",
        # A request is dropped with no end in the log. With `hold`, that waits for the client to hang up.
        "silent-cancel",
        # Decodes at a quarter of the set speed, and at most 20 tokens per second.
        "slow-decode",
        # Prefills and decodes at a share of the set speeds: DS4_SIM_SLOWER, or else 0.85.
        "slower",
        # Replies as usual, but recalls no secret word and calls no tool.
        "nonsense",
        # The same, but only in a conversation that was loaded from disk.
        "bad-restore",
        # Writes and reads a payload version that no other build does.
        "new-payload",
        # SIGTERM and SIGINT do nothing.
        "ignore-sigterm",
        # The temporary file of the shutdown save, if there is one, grows until the word is removed.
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
