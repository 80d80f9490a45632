"""What a client can ask of the daemon: one struct for each operation, with the type of its result.

The tag names the method of `daemon.operations.Operations` that serves it, and the fields are its arguments.
"""

from typing import Annotated, ClassVar, Generic, TypeVar

from msgspec import Meta, Struct

from ds4ctl.api.bench import BenchResult
from ds4ctl.api.builds import UpdateCheck, UpdateResult
from ds4ctl.api.cache import CacheListing
from ds4ctl.api.host import DaemonProfile, HostReading
from ds4ctl.api.routing import RankedNode, VllmStatus
from ds4ctl.api.status import DaemonStatus

R = TypeVar("R")

# A path or an argument cannot hold a NUL, or a surrogate other than those that stand for undecodable bytes.
_SystemText = Annotated[str, Meta(pattern=r"^[^\x00\ud800-\udc7f\udd00-\udfff]*$")]


class Operation(Struct, Generic[R], frozen=True, tag_field="operation", forbid_unknown_fields=True):
    outlives_client: ClassVar[bool] = False
    """Whether the operation goes on when its client hangs up."""
    streams: ClassVar[bool] = False
    """Whether the method sends values of its own. The other operations get the node's progress lines."""


class Ping(Operation[int], frozen=True, tag="ping"):
    """The result is the daemon's pid."""


class GetStatus(Operation[DaemonStatus], frozen=True, tag="status"):
    pass


class GetReadings(Operation[list[HostReading]], frozen=True, tag="readings"):
    """The last hour's readings of the machine, oldest first."""


class Start(Operation[DaemonStatus], frozen=True, tag="start"):
    retry: bool = True
    """If false, report the daemon's automatic start and do not retry it."""
    yes: bool = False


class Restart(Operation[DaemonStatus], frozen=True, tag="restart"):
    yes: bool = False
    now: bool = False


class Stop(Operation[DaemonStatus], frozen=True, tag="stop"):
    when_idle: bool = False


class CancelRequest(Operation[str | None], frozen=True, tag="cancel"):
    """The result is the request's client."""

    request_id: _SystemText


class Down(Operation[None], frozen=True, tag="down"):
    """Stop the server and then the daemon."""

    outlives_client = True
    reason: _SystemText = "ds4ctl down"


class SaveAndStop(Operation[None], frozen=True, tag="save_and_stop"):
    """Stop the server ahead of the daemon's end. Unlike after `Stop`, the next daemon starts it again."""

    outlives_client = True


class Refusal(Struct, frozen=True):
    reason: str
    hint: str


class CheckAccess(Operation[Refusal | None], frozen=True, tag="check_access"):
    """Whether the system lets the daemon open the model and the cache. The result is None if it does."""


class Detach(Operation[None], frozen=True, tag="detach"):
    """End the daemon, and leave the server running for the next daemon."""

    outlives_client = True


class Reloaded(Struct, frozen=True):
    pending: list[str]
    """The settings that wait for the server to be idle."""


class Reload(Operation[Reloaded], frozen=True, tag="reload"):
    pass


class Change(Operation[UpdateResult], frozen=True, tag="change"):
    command: str
    """`pin`, `update`, `rollback`, `build` or `patch`."""
    ref: _SystemText | None = None
    now: bool = False
    yes: bool = False
    checks_answers: bool = True
    add: tuple[_SystemText, ...] = ()
    """Entries for `source.patches`, whose content the client has stored."""
    remove: tuple[_SystemText, ...] = ()


class UsePreset(Operation[DaemonStatus], frozen=True, tag="use"):
    preset: Annotated[str, Meta(min_length=1)] | None
    """None is the settings of [server] alone."""
    now: bool = False
    yes: bool = False
    model: _SystemText | None = None
    """The full path of the model of a preset that the config does not have yet."""


class CheckUpdate(Operation[UpdateCheck], frozen=True, tag="check_update"):
    pass


class Bench(Operation[BenchResult], frozen=True, tag="bench"):
    """Stream `BenchProgress` until the result comes."""

    streams = True
    against: _SystemText | None
    seconds: Annotated[float, Meta(gt=0)]


class ListCache(Operation[CacheListing], frozen=True, tag="cache"):
    by_worth: bool = False
    """Whether to rank the files as the governor would, even if the server's own policy is in force."""


class DeleteFiles(Operation[list[str] | None], frozen=True, tag="delete"):
    """The result is the names that were deleted, or None if the directory is not this node's cache."""

    directory: _SystemText
    reasons: dict[_SystemText, _SystemText]
    """By the name of each file to delete."""


class GetVllm(Operation[dict[str, VllmStatus]], frozen=True, tag="vllm"):
    """The result has each vLLM node that the daemon follows, by name."""


class Route(Operation[list[RankedNode] | None], frozen=True, tag="route"):
    """Rank the nodes for a request, as a dry run. The result is None if the config has no other nodes."""

    file: _SystemText
    """The file that holds the request's body, which may be far longer than a control message."""


class Profile(Operation[DaemonProfile], frozen=True, tag="profile"):
    seconds: Annotated[float, Meta(ge=0)]


class Warmth(Operation[object], frozen=True, tag="warmth"):
    """Stream this node's report to a router, as `routing.node_report` encodes it."""

    streams = True
    once: bool = False
    """Whether to return one whole report in place of the stream."""


class WatchUpdate(Struct, frozen=True):
    time: float
    status: DaemonStatus
    events: list[dict[str, object]]
    """For `api.events.decode_event`, which also takes the kinds that this version does not know."""


class Watch(Operation[None], frozen=True, tag="watch"):
    """Stream a `WatchUpdate` whenever the status changes or events come, starting with recent history."""

    streams = True
