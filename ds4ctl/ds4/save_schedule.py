"""The points in a request at which the server saves a checkpoint."""

import math
from dataclasses import dataclass

from ds4ctl.ds4.family import Family, Variant
from ds4ctl.ds4.flags import (
    DEFAULT_ALIGN,
    DEFAULT_COLD_MAX,
    DEFAULT_CONTINUED,
    DEFAULT_MIN_TOKENS,
    DEFAULT_TRIM,
    ServerFlags,
)


@dataclass(frozen=True)
class SaveSchedule:
    """The defaults are the server's own, for V4 Flash. An interval or cold limit of 0 turns that save off."""

    continued: int = DEFAULT_CONTINUED
    cold_max: int = DEFAULT_COLD_MAX
    prefill_chunk: int = 4096
    min_tokens: int = DEFAULT_MIN_TOKENS
    trim: int = DEFAULT_TRIM
    align: int = DEFAULT_ALIGN
    cuts_at_user_turn: bool = True
    """Whether a cold checkpoint ends before the first question. That needs a single token for the turn."""

    @classmethod
    def of(cls, flags: ServerFlags, family: Family | None, variant: Variant | None) -> "SaveSchedule":
        chunk = (
            flags.prefill_chunk or (variant and variant.prefill_chunk) or (family and family.prefill_chunk)
        )
        return cls(
            continued=max(flags.continued, 0),
            cold_max=flags.cold_max,
            prefill_chunk=chunk or cls.prefill_chunk,
            min_tokens=flags.min_tokens,
            trim=flags.trim,
            align=max(flags.align, 0),
            cuts_at_user_turn=family.has_user_token if family else True,
        )

    @property
    def step(self) -> int:
        """The interval as the server rounds it. Decoding saves at each multiple."""
        return self.continued + -self.continued % (self.align or 1)

    @property
    def prefill_step(self) -> int:
        """The tokens between two saves in a prefill, which can save only where a chunk ends."""
        return math.lcm(self.step, self.prefill_chunk)

    def interval_near(self, tokens: int) -> int:
        """The shortest interval of at least this length at which a prefill misses no save."""
        return tokens + -tokens % math.lcm(self.prefill_chunk, self.align or 1)

    def saves(self, cached: int, prompt: int, output: int, system: int) -> list[tuple[int, str]]:
        """The length and the reason of each save, in order. `system` is where the first question starts."""
        cold = self._cold_length(prompt, system) if not cached else 0
        saves = {}
        if step := self.step:
            # A cold save that falls on the interval stands in for the continued saves up to it.
            start = cold if cold and cold % step == 0 else cached
            for tokens in range(start - start % step + step, max(prompt + output, prompt + 1), step):
                if tokens >= prompt or tokens % self.prefill_chunk == 0:
                    saves[tokens] = "continued"
        if cold:
            saves[cold] = "cold"
        return sorted(saves.items())

    def _cold_length(self, prompt: int, system: int) -> int:
        if not self.min_tokens <= prompt <= self.cold_max:
            return 0
        if self.cuts_at_user_turn and self.min_tokens <= system <= prompt:
            return system
        length = prompt - self.trim
        length -= length % (self.align or 1)
        return length if length >= self.min_tokens else prompt
