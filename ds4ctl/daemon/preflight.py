"""Checks that take a moment, made before minutes are spent loading the model."""

import errno
import fcntl
import os
import socket
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import psutil

from ds4ctl.daemon.launch import Launch
from ds4ctl.ds4.faults import Cause, Failure

_STARTS_BY_ITSELF = "The server starts as soon as that clears."


def find_obstacle(launch: Launch) -> Failure | None:
    flags = launch.flags
    if not launch.build.is_runnable:
        return Failure(
            Cause.BAD_BUILD, f"{launch.build.binary} is gone", "Run `ds4ctl start` to build it again."
        )
    return (
        model_obstacle(launch)
        or lock_obstacle(launch.lock_file)
        or (None if flags.is_worker else port_obstacle(flags.host, flags.port))
    )


def model_obstacle(launch: Launch) -> Failure | None:
    model = launch.flags.model
    if launch.weights:
        return None
    problem = "cannot be read" if model.exists() else "does not exist"
    hint = f"Put it there, or run `ds4ctl config set server.model FILE`. {_STARTS_BY_ITSELF}"
    return Failure(Cause.MISSING_MODEL, f"the model {model} {problem}", hint)


def lock_obstacle(path: Path) -> Failure | None:
    """The file outlives its owner, so only trying the lock tells. It is never created or deleted here."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    except OSError as error:
        hint = f"If another user left it, have them remove it. {_STARTS_BY_ITSELF}"
        return Failure(Cause.LOCK_HELD, f"the lock file {path} cannot be opened: {error.strerror}", hint)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        owner = os.read(descriptor, 16).strip()
        holder = _describe(int(owner) if owner.isdigit() else None)
        hint = f"Only one ds4 program may load a model at a time, so stop that one. {_STARTS_BY_ITSELF}"
        return Failure(Cause.LOCK_HELD, f"the ds4 lock {path} is held by {holder}", hint)
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return None


def port_obstacle(host: str, port: int) -> Failure | None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
            return None
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                reason = f"port {port} is in use by {_describe(_listener(port, time.monotonic() // 60))}"
                hint = "Stop that program, or run `ds4ctl config set server.port N`."
            else:
                # An address can be missing for a while after boot.
                reason = f"cannot listen on {host} port {port}: {error.strerror}"
                hint = "Check server.host and server.port."
    return Failure(Cause.PORT_TAKEN, reason, f"{hint} {_STARTS_BY_ITSELF}")


@lru_cache(maxsize=1)
def _listener(port: int, _period: float) -> int | None:
    """Searching every process is slow, and a blocked start asks every second, so an answer lasts a period."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            for found in process.net_connections("tcp"):
                if found.status == psutil.CONN_LISTEN and found.laddr and found.laddr.port == port:
                    return process.pid
    return None


def _describe(pid: int | None) -> str:
    if not pid:
        return "another process"
    with suppress(psutil.Error, OverflowError):
        return f"{psutil.Process(pid).name()} (pid {pid})"
    return f"pid {pid}"
