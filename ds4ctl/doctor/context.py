"""The facts that the analyzer keeps for all detectors, and the view of one turn that it gives them."""

from collections import deque
from dataclasses import dataclass, field
from statistics import median

from ds4ctl.api.events import MissEvent
from ds4ctl.api.findings import ClosedFinding
from ds4ctl.doctor.checkpoints import LostCheckpoint
from ds4ctl.doctor.conversations import Conversations
from ds4ctl.doctor.counts import Charge, WindowedCounts
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import Classification

_SPEED_SAMPLES = 64
_ENOUGH_SAMPLES = 3
# In a shorter prefill, fixed costs hide the speed.
_LEAST_TIMED_TOKENS = 256
_OUTLIER_SLOWDOWN = 4


class PrefillSpeed:
    """The server's recent prefill speeds, in tokens a second."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_SPEED_SAMPLES)

    def add(self, tokens: int, speed: float | None) -> None:
        if speed and tokens >= _LEAST_TIMED_TOKENS:
            self._samples.append(speed)

    @property
    def usual(self) -> float | None:
        return median(self._samples) if self._samples else None

    def is_outlier(self, speed: float) -> bool:
        """Whether a prefill was far slower than usual, as when the machine slept in the middle of it."""
        return len(self._samples) >= _ENOUGH_SAMPLES and speed * _OUTLIER_SLOWDOWN < median(self._samples)


@dataclass(slots=True)
class PendingMiss:
    """A miss in memory, and what the cache did between that miss and its request."""

    event: MissEvent
    hit_tokens: int | None = None
    swap_seconds: float = 0
    """The time spent saving the displaced conversation and loading this one."""
    load_failed: bool = False


@dataclass
class Context:
    counts: WindowedCounts
    setup: ServerSetup = field(default_factory=ServerSetup)
    """The server's setup as its log shows it."""
    speed: PrefillSpeed = field(default_factory=PrefillSpeed)
    conversations: Conversations = field(default_factory=Conversations)
    misses: list[PendingMiss] = field(default_factory=list)
    """The misses whose requests have not ended yet, oldest first."""
    closed: dict[str, ClosedFinding] = field(default_factory=dict)
    """The last closing of each finding, by its id."""


@dataclass(slots=True)
class Diagnosis:
    """One turn's repeated prefill, while the detectors divide it among their findings."""

    classification: Classification
    miss: PendingMiss | None
    lost_checkpoint: LostCheckpoint | None
    """A recently removed checkpoint that would have served this turn."""
    unexplained_tokens: int
    """The tokens that the server had computed before, and that no finding has been charged with yet."""
    lacks_cold_checkpoint: bool = False
    """Whether a checkpoint of the first prompt would have served this turn, but for the cold limit."""
    charges: dict[str, Charge] = field(default_factory=dict)
    """By the finding's id."""
