"""The client side of the control socket. `status` imports this, so it stays light.

One request per connection, as a line of JSON. The reply is any number of `{"progress": ...}` lines, then
one `{"result": ...}` or `{"error": ...}`. The protocol is internal: scripts use the commands' --json.
"""

import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ds4ctl.errors import Failed, NotRunning, from_exit_code
from ds4ctl.home import Home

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


def connect(home: Home, operation: str, **arguments: object) -> socket.socket:
    """Send a request, and return the connection that its replies arrive on."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_ANSWER_SECONDS)
    try:
        with short_address(home.socket) as address:
            connection.connect(address)
        connection.sendall(json.dumps({"operation": operation, **arguments}).encode() + b"\n")
    except (FileNotFoundError, NotADirectoryError, ConnectionError) as error:
        connection.close()
        raise _not_running(home) from error
    except OSError as error:
        connection.close()
        raise Failed(f"Cannot reach the daemon at {home.socket}: {error.strerror or error}.") from error
    return connection


def call(
    home: Home, operation: str, progress: Callable[[str], None] | None = None, **arguments: object
) -> Any:
    """Run one operation. With `progress` it may take any time. Hanging up cancels it if that is safe."""
    with connect(home, operation, **arguments) as connection, connection.makefile("rb") as replies:
        if progress:
            connection.settimeout(None)
        while "progress" in (reply := _next_reply(home, replies.readline)):
            if progress:
                progress(reply["progress"])
    if "error" in reply:
        raise from_exit_code(**reply["error"])
    return reply["result"]


def is_running(home: Home) -> bool:
    try:
        call(home, "ping")
    except NotRunning:
        return False
    return True


def _next_reply(home: Home, read_line: Callable[[], bytes]) -> dict[str, Any]:
    try:
        line = read_line()
    except TimeoutError as error:
        raise Failed(
            f"The daemon has not answered in {_ANSWER_SECONDS} s.", f"Its log is {home.daemon_log}."
        ) from error
    except ConnectionError:
        line = b""
    if not line.endswith(b"\n"):
        raise NotRunning(
            "The daemon went away before it answered.",
            f"Its log is {home.daemon_log}. `ds4ctl up` starts it again, and keeps a running server.",
        )
    reply: dict[str, Any] = json.loads(line)
    return reply


def _not_running(home: Home) -> NotRunning:
    hint = "Start it with `ds4ctl up`." if home.config.exists() else "Begin with `ds4ctl init --model FILE`."
    return NotRunning(f"The daemon is not running in {home.state}.", hint)
