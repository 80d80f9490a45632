"""Which method of `Operations` serves each control message.

mypy checks that a message's fields are its method's parameters, and that the result types agree.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec.structs import asdict

from ds4ctl.control import messages as m
from ds4ctl.daemon.operations import Operations

P = ParamSpec("P")
R = TypeVar("R")
Send = Callable[[object], Awaitable[None]]
Request = m.Operation[Any]


@dataclass(frozen=True)
class Handler:
    method: Callable[..., Awaitable[object]]
    streams: bool
    """Whether the method sends values of its own. The other operations get the node's progress lines."""

    async def run(self, operations: Operations, request: Request, send: Send) -> object:
        if self.streams:
            return await self.method(operations, send, **asdict(request))
        return await self.method(operations, **asdict(request))


HANDLERS: dict[type[Request], Handler] = {}


def _serve(
    kind: Callable[P, m.Operation[R]], method: Callable[Concatenate[Operations, P], Awaitable[R]]
) -> None:
    assert isinstance(kind, type)
    HANDLERS[kind] = Handler(method, streams=False)


def _stream(
    kind: Callable[P, m.Operation[R]], method: Callable[Concatenate[Operations, Send, P], Awaitable[R]]
) -> None:
    assert isinstance(kind, type)
    HANDLERS[kind] = Handler(method, streams=True)


_serve(m.Ping, Operations.ping)
_serve(m.GetStatus, Operations.status)
_serve(m.GetReadings, Operations.readings)
_serve(m.Start, Operations.start)
_serve(m.Restart, Operations.restart)
_serve(m.Stop, Operations.stop)
_serve(m.Down, Operations.down)
_serve(m.SaveAndStop, Operations.save_and_stop)
_serve(m.CheckAccess, Operations.check_access)
_serve(m.Detach, Operations.detach)
_serve(m.Reload, Operations.reload)
_serve(m.Change, Operations.change)
_serve(m.UsePreset, Operations.use)
_serve(m.ChangePatches, Operations.change_patches)
_serve(m.CheckUpdate, Operations.check_update)
_serve(m.ListCache, Operations.cache)
_serve(m.DeleteFiles, Operations.delete)
_serve(m.GetVllm, Operations.vllm)
_serve(m.Route, Operations.route)
_serve(m.Profile, Operations.profile)
_stream(m.Warmth, Operations.warmth)
_stream(m.Watch, Operations.watch)
