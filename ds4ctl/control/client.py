"""The blocking client of the control socket. `status` imports this, so it stays light."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ds4ctl.control.messages import CheckAccess, Operation, Ping, Refusal
from ds4ctl.control.protocol import decode_reply, decode_result, encode_request
from ds4ctl.errors import Failed, NotRunning
from ds4ctl.home import Home

T = TypeVar("T")

_LONGEST_ADDRESS = 100
_ANSWER_SECONDS = 15


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """A name for the socket that fits an address, reached through a temporary link if need be."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    import tempfile

    with tempfile.TemporaryDirectory(prefix="ds4ctl-", dir="/tmp") as folder:
        os.symlink(path.parent, f"{folder}/home")
        yield f"{folder}/home/{path.name}"


def connect(home: Home, request: object) -> socket.socket:
    """Send a request, and return the connection that its replies arrive on."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_ANSWER_SECONDS)
    try:
        with short_address(home.socket) as address:
            connection.connect(address)
        connection.sendall(encode_request(request))
    except (FileNotFoundError, NotADirectoryError, ConnectionError) as error:
        connection.close()
        raise _not_running(home) from error
    except OSError as error:
        connection.close()
        raise Failed(f"Cannot reach the daemon at {home.socket}: {error.strerror or error}.") from error
    return connection


def call(home: Home, operation: Operation[T], progress: Callable[[str], None] | None = None) -> T:
    """Run one operation. With `progress` it may take any time. Hanging up cancels it if that is safe."""
    on_progress = None if progress is None else lambda line: progress(str(line))
    return decode_result(operation, exchange(home, operation, on_progress))


def exchange(home: Home, request: object, progress: Callable[[object], None] | None = None) -> object:
    """Like `call`, but the progress and the result stay plain JSON, for a caller that passes them on."""
    with connect(home, request) as connection, connection.makefile("rb") as lines:
        if progress:
            connection.settimeout(None)
        while not (reply := decode_reply(home, _next_line(home, lines.readline))).is_last:
            if progress:
                progress(reply.progress)
    return reply.result


def is_running(home: Home) -> bool:
    return daemon_pid(home) is not None


def daemon_pid(home: Home) -> int | None:
    try:
        return call(home, Ping())
    except NotRunning:
        return None


def refused_to_daemon(home: Home) -> Refusal | None:
    """A service lacks the terminal's grants to the model and the cache. None as well if no daemon answers."""
    try:
        return call(home, CheckAccess())
    except Failed:
        return None


def _next_line(home: Home, read_line: Callable[[], bytes]) -> bytes:
    try:
        return read_line()
    except TimeoutError as error:
        raise Failed(
            f"The daemon has not answered in {_ANSWER_SECONDS} s.", f"Its log is {home.daemon_log}."
        ) from error
    except ConnectionError:
        return b""


def _not_running(home: Home) -> NotRunning:
    from ds4ctl.config.load import load_nodes

    hint = "Start it with `ds4ctl up`." if home.config.exists() else "Begin with `ds4ctl init`."
    with suppress(Failed):
        if not load_nodes(home.config)[1]:
            hint = "The config has only other nodes. Use `ds4ctl fleet` or `--node NAME`."
    return NotRunning(f"The daemon is not running in {home.state}.", hint)
