"""What the analysis knows so far, and how detectors add to the counts of a finding."""

from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from ds4ctl.api.events import LOG_ENDED, ListeningEvent, MissEvent, RequestEvent
from ds4ctl.api.findings import ClosedFinding
from ds4ctl.api.usage import split_time
from ds4ctl.doctor.checkpoints import LostCheckpoint
from ds4ctl.doctor.conversations import Conversations
from ds4ctl.doctor.counts import Charge, FindingCounts, Line, WindowedCounts
from ds4ctl.doctor.rule import Case, Rule
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import Classification, Turn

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


class Loss(NamedTuple):
    """Something that happened to an earlier request, and cost this turn its conversation."""

    rule: Rule
    known_tokens: int
    """How much of the prompt the server would otherwise have reused."""
    form: str
    lines: list[Line]


class Waste(NamedTuple):
    """Time that a request lost while it ran. The request's own event comes later."""

    finding_id: str
    time: float
    prompt_tokens: int | None
    seconds: float
    started_at: float | None = None
    """Its request's start, if that is known. The next request may be as long, and begin as this one ends."""


@dataclass(slots=True)
class Diagnosis:
    """One turn's repeated prefill, while it is divided among the findings."""

    classification: Classification
    miss: PendingMiss | None
    lost_checkpoint: LostCheckpoint | None
    """A recently removed checkpoint that would have served this turn."""
    unexplained_tokens: int
    """The tokens that the server had computed before, and that no finding has been charged with yet."""
    charges: dict[str, Charge] = field(default_factory=dict)
    """By the finding's id."""


@dataclass
class Context:
    counts: WindowedCounts
    setup: ServerSetup = field(default_factory=ServerSetup)
    """The server's setup as its log shows it."""
    speed: PrefillSpeed = field(default_factory=PrefillSpeed)
    conversations: Conversations = field(default_factory=Conversations)
    closed: dict[str, ClosedFinding] = field(default_factory=dict)
    """The last closing of each finding, by its id."""
    wastes: deque[Waste] = field(default_factory=lambda: deque(maxlen=64))
    banner: ListeningEvent | None = None
    """The start of the current run."""
    requests: deque[RequestEvent] = field(default_factory=lambda: deque(maxlen=256))
    """Those of the current run that have been analyzed."""
    revised: deque[RequestEvent] = field(default_factory=lambda: deque(maxlen=64))
    """Requests whose `cause` has been changed in place."""
    fastest_decode: float = 0
    """In the current run."""
    last_store_failed: bool = False
    cold_stored_at: float = -1
    has_fatal_error: bool = False
    """Whether the engine has logged a failure with a finding of its own since its last start or success."""

    def counts_of(self, rule: Rule, time: float) -> FindingCounts:
        return self.counts.at(time).findings[rule.id]

    def count(self, rule: Rule, form: str, evidence: list[Line], weight: int = 0) -> FindingCounts:
        """Record an occurrence at the time of its last line. The heaviest become the finding's evidence."""
        return self.counts_of(rule, evidence[-1].time).add(form, evidence, weight)

    def waste(self, rule: Rule, time: float, prompt_tokens: int | None, seconds: float) -> None:
        self.counts_of(rule, time).seconds += seconds
        self.wastes.append(Waste(rule.id, time, prompt_tokens, seconds))

    def wastes_of(self, request: RequestEvent) -> list[Waste]:
        own = (each for each in self.wastes if each.prompt_tokens == request.prompt_tokens)
        own = (each for each in own if each.started_at in (None, request.started_at))
        return [each for each in own if request.started_at <= each.time <= request.time]

    def reply_seconds(self, request: RequestEvent) -> float:
        """The time that went on its reply, and that no finding has been charged with yet."""
        began = request.started_at + (request.prefill_seconds or 0)
        charged = sum(each.seconds for each in self.wastes_of(request) if each.time > began + 1)
        return max(request.decode_seconds - charged, 0)

    def throw_away(self, rule: Rule, request: RequestEvent) -> None:
        """The request's reply was of no use to its client."""
        if seconds := self.reply_seconds(request):
            self.counts_of(rule, request.time).seconds += seconds
            self.note_lost_reply(rule, request)

    def note_lost_reply(self, rule: Rule, request: RequestEvent) -> None:
        seconds = self.reply_seconds(request)
        self.wastes.append(Waste(rule.id, request.time, request.prompt_tokens, seconds, request.started_at))

    def count_turn(
        self,
        rule: Rule,
        turn: Turn,
        form: str,
        weight: int,
        cause: Turn | Loss | LostCheckpoint | None = None,
    ) -> FindingCounts:
        """Record an occurrence in a turn. The lines of `cause` precede the turn's own in the evidence."""
        counts = self.counts_of(rule, turn.time).add(
            form, (cause.lines if cause else []) + turn.lines, weight
        )
        # A turn is a cause if it was repeated, or if it displaced this one.
        counts.blame((cause if isinstance(cause, Turn) else turn).client)
        return counts

    def charge(
        self,
        rule: Rule,
        diagnosis: Diagnosis,
        tokens: int,
        form: str,
        cause: Turn | Loss | LostCheckpoint | None,
        shared_tokens: int = 0,
    ) -> None:
        """Record an occurrence that made the turn prefill these tokens again."""
        turn = diagnosis.classification.turn
        speed = turn.speed if turn.speed and not self.speed.is_outlier(turn.speed) else self.speed.usual
        seconds = tokens / speed if speed and turn.cached_is_known else None
        request = turn.event
        has_no_end = not request or (request.prefill_seconds is None and request.seconds is None)
        if seconds and request and has_no_end and request.error not in (None, LOG_ENDED):
            # The prefill was cut, so it lost no more time than it took.
            charged = sum(each.seconds or 0 for each in diagnosis.charges.values())
            seconds, has_no_end = min(seconds, max(split_time(request).prefilling - charged, 0)), False
        charge = diagnosis.charges[rule.id] = Charge(tokens, seconds, not turn.cached_is_known, shared_tokens)
        diagnosis.unexplained_tokens -= tokens
        counts = self.count_turn(rule, turn, form, tokens, cause)
        counts.add_charge(charge)
        counts.forms["extrapolated"] += has_no_end and tokens > 0 and turn.cached_is_known
        counts.largest = max(counts.largest, turn.prompt)

    def close(self, rule: Rule, time: float, reason: str) -> None:
        """Forget what has been counted, so that only later events can raise the finding again."""
        period = self.counts.total(time)
        if period and rule.is_reported(Case(period.findings[rule.id], period, self.setup)):
            self.closed[rule.id] = ClosedFinding(rule.id, time, reason)
        self.counts.forget(rule.id)
