"""When a silent server counts as hung. Prefills last half an hour, so only silence counts, never duration."""

from collections.abc import Mapping
from dataclasses import dataclass

_LEAST_SECONDS = 300
_TIMES_LONGEST_GAP = 10
# In tokens a second. A Spark prefills V4.1 more than ten times as fast.
_SLOWEST_PREFILL_SPEED = 30
# A client that has timed out needs a moment to try again.
_LONGEST_RETRY_SECONDS = 30
# A driver's threads tick over even in a process that is stuck.
_IDLE_CPU_SHARE = 0.001


def stall_limit(configured: float | None, longest_gap: float, prefill_chunk: int = 0) -> float:
    """`prefill_chunk` is how many tokens the model may prefill without a line in the log."""
    return configured or max(
        _LEAST_SECONDS, _TIMES_LONGEST_GAP * longest_gap, prefill_chunk / _SLOWEST_PREFILL_SPEED
    )


def has_sent_more(before: Mapping[int, int], now: Mapping[int, int]) -> bool:
    """A connection must be in both readings, so that the answer to a health check is not progress."""
    return any(now[client] > sent for client, sent in before.items() if client in now)


@dataclass(frozen=True)
class Sample:
    request_open: bool
    clients: frozenset[object]
    log_size: int | None
    """None if the log is gone or cannot be written, so that its silence says nothing."""
    sent_at: float = 0
    """When the server was last seen to send a waiting client something."""


@dataclass(frozen=True)
class Stall:
    last: Sample | None = None
    seconds: float = 0
    unattended: float = 0
    """How much of the silence no client has waited through."""

    def after(self, sample: Sample, elapsed: float, limit: float) -> "Stall":
        """`elapsed` is time spent awake since the last sample."""
        last = self.last
        if not (last and last.request_open and sample.request_open):
            return Stall(sample)
        if sample.log_size is None or (sample.log_size, sample.sent_at) != (last.log_size, last.sent_at):
            return Stall(sample)
        # A connection must be in both samples, so that a passing health check is not a waiting client.
        if sample.clients & last.clients:
            return Stall(sample, self.seconds + elapsed)
        if self.unattended + elapsed > min(limit / 4, _LONGEST_RETRY_SECONDS):
            return Stall(sample)
        return Stall(sample, self.seconds, self.unattended + elapsed)


@dataclass(frozen=True)
class ProcessActivity:
    """What a loading server has done so far."""

    cpu_seconds: float
    counters: tuple[int, ...]
    """Any change in one is a sign of work."""


@dataclass(frozen=True)
class LoadStall:
    since: ProcessActivity | None = None
    seconds: float = 0

    def after(self, activity: ProcessActivity | None, elapsed: float, limit: float) -> "LoadStall":
        """`activity` is None if the system will not say, which counts as work."""
        since = self.since
        if not (since and activity) or activity.counters != since.counters:
            return LoadStall(activity)
        if abs(activity.cpu_seconds - since.cpu_seconds) > limit * _IDLE_CPU_SHARE:
            return LoadStall(activity)
        return LoadStall(since, self.seconds + elapsed)
