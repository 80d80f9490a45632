"""The wire form of the control socket.

A connection carries one request, as a line of JSON. The reply is any number of `{"progress": ...}` lines,
then one `{"result": ...}` or `{"error": ...}`. Scripts use the commands' --json, not this protocol.

A request carries its sender's version, and a daemon of another version refuses it. Only `ping` and `detach`
carry none and never change, so that any release can take over from any other.
"""

import json
from typing import TypeVar, get_args

import msgspec
from msgspec import UNSET, Struct, UnsetType

from ds4ctl import __version__
from ds4ctl.control.messages import Operation
from ds4ctl.errors import Failed, NotRunning, from_exit_code
from ds4ctl.home import Home

T = TypeVar("T")

UPGRADE_HINT = "If ds4ctl was upgraded, run `ds4ctl restart --daemon`; the server keeps running."


class ErrorReply(Struct, frozen=True):
    code: int
    message: str
    hint: str


class Reply(Struct, frozen=True):
    """One line from the daemon. Exactly one of the fields is set."""

    progress: object = UNSET
    result: object = UNSET
    error: ErrorReply | UnsetType = UNSET

    @property
    def is_last(self) -> bool:
        return self.progress is UNSET


def encode_line(message: object) -> bytes:
    # msgspec's own JSON refuses the surrogates that stand for the bytes of a path that is not UTF-8.
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def encode_request(request: object) -> bytes:
    fields = msgspec.to_builtins(request)
    is_frozen = fields["operation"] in ("ping", "detach")
    return encode_line(fields if is_frozen else {"version": __version__, **fields})


def decode_reply(home: Home, line: bytes) -> Reply:
    """Raises the daemon's error if the line holds one."""
    if not line.endswith(b"\n"):
        raise NotRunning(
            "The daemon went away before it answered.",
            f"Its log is {home.daemon_log}. `ds4ctl up` starts it again, and keeps a running server.",
        )
    try:
        reply = msgspec.convert(json.loads(line), Reply)
    except (ValueError, RecursionError) as error:
        raise unusable_answer(home) from error
    if isinstance(reply.error, ErrorReply):
        raise from_exit_code(reply.error.code, reply.error.message, reply.error.hint)
    return reply


def decode_result(operation: Operation[T], result: object) -> T:
    """Convert to the type that the operation's class gives as `Operation[...]`."""
    (base,) = vars(type(operation))["__orig_bases__"]
    kind: type[T] = get_args(base)[0]
    return decode_as(kind, result)


def decode_as(kind: type[T], value: object) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise Failed(f"The daemon's answer cannot be read: {error}.", UPGRADE_HINT) from error


def unusable_answer(home: Home) -> Failed:
    return Failed("The daemon gives no usable answer.", f"Its log is {home.daemon_log}.")
