"""The supervisor's decisions: a pure function from a state and an input to the next state and an action."""

from dataclasses import dataclass, replace
from enum import StrEnum

from msgspec import Struct

from ds4ctl.ds4.failures import Cause, Failure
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
    SLEEPING = "sleeping"


@dataclass(frozen=True)
class SupervisorState:
    state: State
    reason: str
    since: float
    has_process: bool = False
    start_again: bool = False
    """While stopping: whether a start follows."""
    is_asleep: bool = False
    """Whether the server is sleeping, or is stopping in order to sleep."""
    crashes: int = 0
    """How many crashes there have been in a row."""
    restarts: int = 0
    """How many restarts there have been that nobody asked for."""
    failure: Failure | None = None

    @property
    def takes_requests(self) -> bool:
        """A server that is asleep does, since a request wakes it."""
        return self.state == State.SERVING or self.is_asleep


class Input(Struct, frozen=True):
    """Something that the supervisor is told."""


class _Order(Input, frozen=True):
    reason: str


class Prepare(_Order, frozen=True):
    """A build is being fetched or compiled, for a start that will follow."""


class Start(_Order, frozen=True):
    pass


class Stop(_Order, frozen=True):
    pass


class Restart(_Order, frozen=True):
    pass


class Sleep(_Order, frozen=True):
    """Free the server's memory until it is needed again."""


class Wake(_Order, frozen=True):
    """Unlike `Start`, this does nothing to a server that is not asleep."""


class Launched(Input, frozen=True):
    pid: int


class Adopted(Input, frozen=True):
    pid: int
    was_stopping: bool
    is_asleep: bool = False


class Ready(Input, frozen=True):
    pass


class Answered(Input, frozen=True):
    """The server has finished a client's reply, so its next crash is no part of a loop."""


class Exited(Input, frozen=True):
    failure: Failure


class Hung(Input, frozen=True):
    """The server is alive, but has stopped loading or can no longer generate."""

    failure: Failure


class Blocked(Input, frozen=True):
    """The server could not be launched."""

    failure: Failure


class TimerFired(Input, frozen=True):
    pass


class Overdue(Input, frozen=True):
    """A stopping server has made no progress for this long, and is being killed."""

    seconds: float


class Action(StrEnum):
    NONE = "none"
    LAUNCH = "launch"
    PROBE = "probe"
    TERMINATE = "terminate"
    WAIT = "wait"
    """Fire the timer after `delay(current)`."""
    CANCEL_TIMER = "cancel-timer"
    """Cancel the timer, probe or launch that is under way."""


def step(current: SupervisorState, given: Input, now: float) -> tuple[SupervisorState, Action]:
    """Anything that does not apply in the current state, such as a late timer, changes nothing."""
    if isinstance(given, Wake) and current.is_asleep:
        given = Start(given.reason)
    after, action = (_with_process if current.has_process else _without_process)(current, given, now)
    return (after if after.state == current.state else replace(after, since=now)), action


def delay(current: SupervisorState) -> float:
    """How long a backoff lasts, or how long until a failure that may pass is looked at again."""
    if current.crashes <= 1:
        return _RECHECK_SECONDS
    return float(min(2 ** min(current.crashes - 2, 10), _LONGEST_BACKOFF))


def _without_process(current: SupervisorState, given: Input, now: float) -> tuple[SupervisorState, Action]:
    fresh = replace(current, failure=None, crashes=0, is_asleep=False)
    match given:
        case Prepare(reason):
            return replace(fresh, state=State.STARTING, reason=reason), Action.CANCEL_TIMER
        case Start(reason) | Restart(reason):
            # This takes the place of a restart that was counted and has yet to happen.
            restarts = current.restarts - (current.state == State.STARTING and current.crashes > 0)
            return replace(fresh, state=State.STARTING, reason=reason, restarts=restarts), Action.LAUNCH
        case Stop(reason):
            return replace(fresh, state=State.STOPPED, reason=reason), Action.CANCEL_TIMER
        case Sleep(reason) if current.state == State.STOPPED:
            # A new daemon begins as stopped, and takes up the sleep that the last one began.
            return replace(fresh, state=State.SLEEPING, reason=reason, is_asleep=True), Action.CANCEL_TIMER
        case Launched(pid):
            # A passing failure is retried in place, so its reason is out of date by now.
            why = "what blocked it has cleared" if current.state == State.FAILED else current.reason
            reason = f"loading the model (pid {pid}); {why}"
            return replace(current, state=State.STARTING, reason=reason, has_process=True), Action.PROBE
        case Adopted(pid, was_stopping, is_asleep) if was_stopping or is_asleep:
            reason = f"finishing the stop of pid {pid} that the last daemon began"
            stopping = replace(current, state=State.STOPPING, reason=reason, is_asleep=is_asleep)
            return replace(stopping, has_process=True), Action.TERMINATE
        case Adopted(pid):
            return replace(
                current, state=State.STARTING, reason=f"adopted pid {pid}", has_process=True
            ), Action.PROBE
        case Blocked(failure) if current.state not in (State.STOPPED, State.SLEEPING):
            # Being unable to fork is as likely to pass as a crash is.
            return _crash(current, failure, now) if failure.is_crash else _fail(current, failure)
        case TimerFired() if current.state == State.BACKOFF:
            reason = f"trying again after {current.crashes} crashes in a row"
            return replace(
                current, state=State.STARTING, reason=reason, restarts=current.restarts + 1
            ), Action.LAUNCH
        case TimerFired() if (
            current.state == State.FAILED and current.failure and current.failure.is_transient
        ):
            return current, Action.LAUNCH
    return current, Action.NONE


def _with_process(current: SupervisorState, given: Input, now: float) -> tuple[SupervisorState, Action]:
    stopping = current.state == State.STOPPING
    fresh = replace(current, failure=None, crashes=0, is_asleep=False)
    match given:
        case Start(reason) | Restart(reason) if stopping:
            return replace(fresh, reason=reason, start_again=True), Action.NONE
        case Stop(reason) | Restart(reason):
            again = isinstance(given, Restart)
            after = replace(fresh, state=State.STOPPING, reason=reason, start_again=again)
            # A second SIGTERM would make the server quit without saving its conversation.
            return after, Action.NONE if stopping else Action.TERMINATE
        case Sleep(reason) if current.state == State.SERVING:
            return replace(fresh, state=State.STOPPING, reason=reason, is_asleep=True), Action.TERMINATE
        case Ready() if current.state == State.STARTING:
            reason = f"back after: {current.failure.reason}" if current.failure else "it answers"
            return replace(current, state=State.SERVING, reason=reason, failure=None), Action.CANCEL_TIMER
        case Answered() if current.state == State.SERVING:
            return replace(current, crashes=0), Action.NONE
        case Hung(failure) if not stopping:
            crashes = 0 if _is_steady(current, now) else current.crashes
            hung = replace(current, state=State.STOPPING, start_again=True, crashes=crashes, failure=failure)
            return replace(hung, reason=failure.reason), Action.TERMINATE
        case Exited() if stopping and current.failure:
            # A hang counts as a crash, so that a fault which comes back at once is backed off from.
            return _crash(replace(current, has_process=False, start_again=False), current.failure, now)
        case Overdue(seconds) if stopping:
            reason = f"{current.reason}; killed after {format_duration(seconds)} without progress"
            return replace(current, reason=reason), Action.NONE
        case Exited() if stopping:
            gone = replace(current, has_process=False, start_again=False)
            if current.start_again:
                return replace(gone, state=State.STARTING), Action.LAUNCH
            return replace(
                gone, state=State.SLEEPING if gone.is_asleep else State.STOPPED
            ), Action.CANCEL_TIMER
        case Exited(failure):
            return _crash(replace(current, has_process=False), failure, now)
    return current, Action.NONE


def _is_steady(current: SupervisorState, now: float) -> bool:
    return current.state == State.SERVING and now - current.since >= STEADY_SECONDS


def _crash(current: SupervisorState, failure: Failure, now: float) -> tuple[SupervisorState, Action]:
    # The wording of a refusal does not show whether its cause will pass. Only a second try does.
    may_pass = failure.cause == Cause.REFUSED and not failure.repeats(current.failure)
    current = replace(
        current, crashes=1 if _is_steady(current, now) else current.crashes + 1, failure=failure
    )
    if not (failure.is_crash or may_pass):
        return _fail(current, failure)
    if current.crashes == 1:
        return replace(
            current, state=State.STARTING, reason=failure.reason, restarts=current.restarts + 1
        ), Action.LAUNCH
    reason = f"{failure.reason}; next try in {format_duration(delay(current))}"
    return replace(current, state=State.BACKOFF, reason=reason), Action.WAIT


def _fail(current: SupervisorState, failure: Failure) -> tuple[SupervisorState, Action]:
    failed = replace(current, state=State.FAILED, reason=failure.reason, failure=failure)
    return failed, Action.WAIT if failure.is_transient else Action.CANCEL_TIMER
