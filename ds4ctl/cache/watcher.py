"""Hints that something in a directory changed. A hint can be lost, so the caller also rescans."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

_MACOS_LONGEST_PATH = 1024
# Opening a file is an event too, so without this filter our own reads would wake us for ever.
_CHANGES = [
    events.FileCreatedEvent,
    events.FileDeletedEvent,
    events.FileModifiedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
    events.DirDeletedEvent,
    events.DirMovedEvent,
    events.EventsLostEvent,
]


class DirectoryWatch(events.FileSystemEventHandler):
    def __init__(self, on_change: Callable[[str | None], None]) -> None:
        """`on_change` gets a file's name, or None if anything may have changed. It runs on another thread."""
        self._on_change = on_change
        self._observer = Observer()
        self._observer.start()
        self._watch: ObservedWatch | None = None
        self._root: tuple[str, int, int] | None = None
        self._lost = False

    @property
    def active(self) -> bool:
        return self._watch is not None

    def follow(self, directory: Path | None) -> bool:
        """Watch whatever is at this path now. True if that is not what was there before."""
        root = _identity(directory)
        if root == self._root and not self._lost:
            return False
        if self._watch:
            with suppress(KeyError, OSError):
                self._observer.unschedule(self._watch)
        self._root, self._watch, self._lost = root, None, False
        if root:
            # This fails when inotify is out of watches, for example. The caller then polls.
            with suppress(OSError):
                self._watch = self._observer.schedule(self, true_path(root[0]), event_filter=_CHANGES)
        return True

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        if event.is_directory or isinstance(event, events.EventsLostEvent):
            # A directory that is deleted and made again can get the same inode.
            self._lost = self._lost or isinstance(event, events.DirDeletedEvent)
            self._on_change(None)
            return
        for path in (event.src_path, event.dest_path):
            if path:
                self._on_change(os.path.basename(os.fsdecode(path)))

    def close(self) -> None:
        self._observer.stop()
        self._observer.join()


def true_path(directory: str) -> str:
    """APFS ignores case, but watchdog drops each event whose path is not spelt as the watched one is."""
    if not hasattr(fcntl, "F_GETPATH"):
        return os.path.realpath(directory)
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_MACOS_LONGEST_PATH)).rstrip(b"\0"))
    finally:
        os.close(descriptor)


def _identity(directory: Path | None) -> tuple[str, int, int] | None:
    if directory is None:
        return None
    try:
        status = os.stat(directory)
    except OSError:
        return None
    return str(directory), status.st_dev, status.st_ino
