"""What `bench` reports, and what `builds` keeps of it."""

from msgspec import Struct


class BenchRow(Struct, frozen=True):
    name: str
    prefill_speed: float | None
    decode_speed: float | None
    """Tokens a second. None if there was no time or context for enough tokens."""
    measurements: int


class Estimate(Struct, frozen=True):
    value: float
    low: float
    high: float
    """The ends of a 99% confidence interval."""


class Comparison(Struct, frozen=True, kw_only=True):
    """It is about what runs: a change of 0.1 means that it is 10% faster than the other."""

    verdict: str | None = None
    """`faster`, `slower` or `no-clear-difference`. None with nothing to compare."""
    prefill_change: Estimate | None = None
    decode_change: Estimate | None = None
    change: Estimate | None = None
    """Of both phases, weighted by this node's traffic. None if there were too few rounds."""
    minutes_saved_a_day: Estimate | None = None


class BenchResult(Comparison, frozen=True, kw_only=True):
    rows: list[BenchRow]
    """What runs comes first."""
    depths: tuple[int, ...]
    traffic_depths: tuple[int, ...]
    """What `depths` would have been with time enough."""
    loads: int
    seconds: float


class BuildBench(Struct, frozen=True):
    time: float
    model: str
    prefill_speed: float | None
    decode_speed: float | None
    outcome: str | None = None
    """Its last comparison with another build, in words."""
    is_slower: bool = False


class BenchProgress(Struct, frozen=True):
    line: str
    done: float | None = None
    """The share of the work. None for a line that stands alone."""
