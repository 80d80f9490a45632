"""The supervisor's decisions: a pure function from phase and happening to next phase and action."""

from dataclasses import dataclass, replace
from enum import StrEnum

from ds4ctl.ds4.failures import Failure
from ds4ctl.units import format_duration

STEADY_SECONDS = 60
"""After serving this long, a crash counts as a first one."""
_LONGEST_BACKOFF = 60
_RECHECK_SECONDS = 1


class State(StrEnum):
    STOPPED = "stopped"
    STARTING = "starting"
    SERVING = "serving"
    STOPPING = "stopping"
    BACKOFF = "backoff"
    FAILED = "failed"


@dataclass(frozen=True)
class SupervisorState:
    state: State
    reason: str
    since: float
    has_process: bool = False
    start_again: bool = False
    """While stopping: whether a start follows."""
    crashes: int = 0
    """In a row."""
    restarts: int = 0
    """Those that nobody asked for."""
    failure: Failure | None = None


@dataclass(frozen=True)
class Prepare:
    """A build is being fetched or compiled, for a start that will follow."""

    reason: str


@dataclass(frozen=True)
class Start:
    reason: str


@dataclass(frozen=True)
class Stop:
    reason: str


@dataclass(frozen=True)
class Restart:
    reason: str


@dataclass(frozen=True)
class Launched:
    pid: int


@dataclass(frozen=True)
class Adopted:
    pid: int
    was_stopping: bool


@dataclass(frozen=True)
class Ready:
    pass


@dataclass(frozen=True)
class Exited:
    failure: Failure


@dataclass(frozen=True)
class Hung:
    """It is alive, but has stopped loading or can no longer generate."""

    failure: Failure


@dataclass(frozen=True)
class Blocked:
    """The server could not be launched."""

    failure: Failure


@dataclass(frozen=True)
class TimerFired:
    pass


@dataclass(frozen=True)
class Overdue:
    """A stopping server has made no progress for this long, and is being killed."""

    seconds: float


Input = (
    Prepare
    | Start
    | Stop
    | Restart
    | Launched
    | Adopted
    | Ready
    | Exited
    | Hung
    | Blocked
    | TimerFired
    | Overdue
)


class Action(StrEnum):
    NONE = "none"
    LAUNCH = "launch"
    PROBE = "probe"
    TERMINATE = "terminate"
    WAIT = "wait"
    """Fire the timer after `delay(phase)`."""
    CANCEL_TIMER = "rest"
    """Cancel whatever timer or probe is running."""


def step(phase: SupervisorState, happening: Input, now: float) -> tuple[SupervisorState, Action]:
    """Anything that does not apply in this phase, such as a late timer, changes nothing."""
    after, action = (_with_process if phase.has_process else _without_process)(phase, happening, now)
    return (after if after.state == phase.state else replace(after, since=now)), action


def delay(phase: SupervisorState) -> float:
    """How long a backoff lasts, or how long until a failure that may pass is looked at again."""
    if phase.crashes <= 1:
        return _RECHECK_SECONDS
    return float(min(2 ** min(phase.crashes - 2, 10), _LONGEST_BACKOFF))


def _without_process(phase: SupervisorState, happening: Input, now: float) -> tuple[SupervisorState, Action]:
    fresh = replace(phase, failure=None, crashes=0)
    match happening:
        case Prepare(reason):
            return replace(fresh, state=State.STARTING, reason=reason), Action.CANCEL_TIMER
        case Start(reason) | Restart(reason):
            return replace(fresh, state=State.STARTING, reason=reason), Action.LAUNCH
        case Stop(reason):
            return replace(fresh, state=State.STOPPED, reason=reason), Action.CANCEL_TIMER
        case Launched(pid):
            # A passing failure is retried in place, so its reason is out of date by now.
            why = "what blocked it has cleared" if phase.state == State.FAILED else phase.reason
            reason = f"loading the model (pid {pid}); {why}"
            return replace(phase, state=State.STARTING, reason=reason, has_process=True), Action.PROBE
        case Adopted(pid, was_stopping=True):
            reason = f"finishing the stop of pid {pid} that the last daemon began"
            return replace(phase, state=State.STOPPING, reason=reason, has_process=True), Action.TERMINATE
        case Adopted(pid):
            return replace(
                phase, state=State.STARTING, reason=f"adopted pid {pid}", has_process=True
            ), Action.PROBE
        case Blocked(failure) if phase.state != State.STOPPED:
            # Being unable to fork is as likely to pass as a crash is.
            return _crash(phase, failure, now) if failure.is_crash else _fail(phase, failure)
        case TimerFired() if phase.state == State.BACKOFF:
            reason = f"trying again after {phase.crashes} crashes in a row"
            return replace(
                phase, state=State.STARTING, reason=reason, restarts=phase.restarts + 1
            ), Action.LAUNCH
        case TimerFired() if phase.state == State.FAILED and phase.failure and phase.failure.passes:
            return phase, Action.LAUNCH
    return phase, Action.NONE


def _with_process(phase: SupervisorState, happening: Input, now: float) -> tuple[SupervisorState, Action]:
    stopping = phase.state == State.STOPPING
    match happening:
        case Start(reason) | Restart(reason) if stopping:
            return replace(phase, reason=reason, start_again=True, crashes=0, failure=None), Action.NONE
        case Stop(reason) | Restart(reason):
            again = isinstance(happening, Restart)
            after = replace(
                phase, state=State.STOPPING, reason=reason, start_again=again, crashes=0, failure=None
            )
            # A second SIGTERM would make the server quit without saving its conversation.
            return after, Action.NONE if stopping else Action.TERMINATE
        case Ready() if phase.state == State.STARTING:
            reason = f"back after: {phase.failure.reason}" if phase.failure else "it answers"
            return replace(phase, state=State.SERVING, reason=reason, failure=None), Action.CANCEL_TIMER
        case Hung(failure) if not stopping:
            crashes = 0 if _is_steady(phase, now) else phase.crashes
            hung = replace(phase, state=State.STOPPING, start_again=True, crashes=crashes, failure=failure)
            return replace(hung, reason=failure.reason), Action.TERMINATE
        case Exited() if stopping and phase.failure:
            # It counts as a crash, so that a fault which comes back at once is backed off from.
            return _crash(replace(phase, has_process=False, start_again=False), phase.failure, now)
        case Overdue(seconds) if stopping:
            reason = f"{phase.reason}; killed after {format_duration(seconds)} without progress"
            return replace(phase, reason=reason), Action.NONE
        case Exited() if stopping:
            gone = replace(phase, has_process=False, start_again=False)
            if phase.start_again:
                return replace(gone, state=State.STARTING), Action.LAUNCH
            return replace(gone, state=State.STOPPED), Action.CANCEL_TIMER
        case Exited(failure):
            return _crash(replace(phase, has_process=False), failure, now)
    return phase, Action.NONE


def _is_steady(phase: SupervisorState, now: float) -> bool:
    return phase.state == State.SERVING and now - phase.since >= STEADY_SECONDS


def _crash(phase: SupervisorState, failure: Failure, now: float) -> tuple[SupervisorState, Action]:
    phase = replace(phase, crashes=1 if _is_steady(phase, now) else phase.crashes + 1, failure=failure)
    if not failure.is_crash:
        return _fail(phase, failure)
    if phase.crashes == 1:
        return replace(
            phase, state=State.STARTING, reason=failure.reason, restarts=phase.restarts + 1
        ), Action.LAUNCH
    reason = f"{failure.reason}; next try in {format_duration(delay(phase))}"
    return replace(phase, state=State.BACKOFF, reason=reason), Action.WAIT


def _fail(phase: SupervisorState, failure: Failure) -> tuple[SupervisorState, Action]:
    failed = replace(phase, state=State.FAILED, reason=failure.reason, failure=failure)
    return failed, Action.WAIT if failure.passes else Action.CANCEL_TIMER
