"""What goes into the update machine, and what it asks its driver to do."""

from dataclasses import dataclass
from enum import StrEnum

from ds4ctl.build.store import Build
from ds4ctl.daemon.updates.requests import Request
from ds4ctl.ds4.failures import Failure
from ds4ctl.errors import Failed
from ds4ctl.update.provision import PreparedBuild


@dataclass(frozen=True)
class Submitted:
    request: Request


@dataclass(frozen=True)
class Withdrawn:
    """The client of a command has hung up."""

    id: int


@dataclass(frozen=True)
class Stopped:
    """The operator has stopped the server."""


@dataclass(frozen=True)
class Closed:
    """The daemon is about to exit."""


@dataclass(frozen=True)
class Built:
    prepared: PreparedBuild
    fallback: Build | None = None
    """The build to go back to. Without one, the new build is not verified."""
    is_urgent: bool = False
    """The running server was left in the middle of its verification, so its requests are not waited for."""
    pin_before: str | None = None
    """The pin when the work began. If it has been edited since, the edit stands."""


@dataclass(frozen=True)
class Checked:
    """Nothing known stands in the way of the next start."""

    pending: tuple[str, ...] = ()
    is_busy: bool = False
    is_wanted: bool = True
    """False after the operator's `stop`."""
    is_running: bool = True
    is_asleep: bool = False


@dataclass(frozen=True)
class BecameIdle:
    pass


@dataclass(frozen=True)
class Passed:
    pass


@dataclass(frozen=True)
class NotPassed:
    failure: Failure | None
    """None if the operator stopped the server."""
    blames_build: bool = False
    may_be_chance: bool = False
    """A GPU fault or a lack of memory can strike any build once."""
    was_asked: bool = False
    """Whether the server got as far as the test completion."""


@dataclass(frozen=True)
class Committed:
    prepared: PreparedBuild


@dataclass(frozen=True)
class WorkFailed:
    """The current state's work raised. Rolling back always ends this way, with the reason for it."""

    error: Failed
    committed: PreparedBuild | None = None
    """The old build, if the pin had to be put back to it."""


Result = Built | Checked | BecameIdle | Passed | NotPassed | Committed | WorkFailed
Input = Submitted | Withdrawn | Stopped | Closed | Result


class Work(StrEnum):
    """Each replaces the work that is under way, and ends with a `Result`."""

    NONE = "none"
    BUILD = "build"
    CHECK = "check"
    WAIT_FOR_IDLE = "wait-for-idle"
    VERIFY = "verify"
    ROLL_BACK = "roll-back"
    COMMIT = "commit"


@dataclass(frozen=True)
class Launch:
    """Have the supervisor start the server, or restart it."""

    reason: str
    restarts: bool


@dataclass(frozen=True)
class ReportBlocked:
    """Show in `status` why the selected build cannot be started with the current settings."""

    error: Failed


@dataclass(frozen=True)
class FailStart:
    """No build could be prepared. A server that waited for one must not stay `starting`."""

    error: Failed


@dataclass(frozen=True)
class Answer:
    waiters: tuple[int, ...]
    error: Failed | None = None


Action = Work | Launch | ReportBlocked | FailStart | Answer
