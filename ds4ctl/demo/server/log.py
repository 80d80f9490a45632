"""Lines on stderr, unbuffered."""

import os
import time
from contextlib import suppress
from typing import NoReturn


def _write(line: str) -> None:
    # A full disk silences the log, and the server carries on.
    with suppress(OSError):
        os.write(2, os.fsencode(line + "\n"))


def server(body: str) -> None:
    _write(f"{time.strftime('%m%d %H:%M:%S')} ds4-server: {body}")


def engine(body: str) -> None:
    _write(f"ds4: {body}")


def fatal(code: int, body: str) -> NoReturn:
    engine(body)
    raise SystemExit(code)


def mib(size: float) -> str:
    return f"{size / 2**20:.2f} MiB"


def ms_since(start: float) -> str:
    return f"{(time.monotonic() - start) * 1000:.1f} ms"
