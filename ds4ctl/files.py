"""Reading, replacing and locking the files that ds4ctl keeps."""

import fcntl
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ds4ctl.units import MIB

LARGEST_JSON_FILE = 4 * MIB


def read_json(path: Path) -> Any:
    """Raises ValueError for a file that is not JSON, is too large or too deep, or holds an unusable value.

    msgspec's own decoder is not used, because it refuses the escapes of a path that is not UTF-8.
    """
    # A FIFO would block an ordinary open for ever.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        size = os.fstat(file.fileno()).st_size
        if size > LARGEST_JSON_FILE:
            raise ValueError(f"it is over {LARGEST_JSON_FILE // MIB} MiB")
        try:
            document = json.loads(file.read(size))
            _check_values(document)
        except RecursionError:
            raise ValueError("it is nested too deep") from None
    return document


def _check_values(value: object) -> None:
    """Stored text ends up in paths and arguments, and stored numbers in SQLite and the system's calls."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_values(item)
    elif isinstance(value, str) and b"\0" in value.encode(errors="surrogateescape"):
        raise ValueError("a string holds a NUL")
    elif isinstance(value, int | float) and not abs(value) < 2**63:
        raise ValueError("a number is out of range")


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file's content in one step, keeping its mode, its owner and any link that leads to it."""
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            pass_ownership(temporary, path if path.exists() else path.parent)
            file.write(data)
            file.flush()
            flush_to_disk(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def pass_ownership(made: Path, like: Path) -> None:
    """Gives what root has made to the owner of `like`, who would be locked out of it otherwise."""
    if os.geteuid() == 0:
        # A container or a network file system may not let even root do this.
        with suppress(OSError):
            status = like.stat()
            os.chown(made, status.st_uid, status.st_gid, follow_symlinks=False)


def flush_to_disk(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's own cache, where a power cut loses it."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        # Network and FAT file systems refuse this.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def take_lock(descriptor: int, *, wait: bool = False) -> bool:
    """Lock an open file or folder until it is closed. Returns False if it is already locked."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if the path is already locked."""
    descriptor = _open_for_locking(path)
    if take_lock(descriptor):
        return descriptor
    os.close(descriptor)
    return None


@contextmanager
def exclusive_lock(path: Path) -> Iterator[None]:
    """Wait for the lock on a folder or a lock file. It excludes other threads as well as other processes."""
    descriptor = _open_for_locking(path)
    try:
        take_lock(descriptor, wait=True)
        yield
    finally:
        os.close(descriptor)


def _open_for_locking(path: Path) -> int:
    return os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o600)
