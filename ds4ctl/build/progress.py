"""Writes a build's output to its log, and tells the operator what is being compiled and how much is done."""

import os
import re
import shlex
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from ds4ctl.job import Job
from ds4ctl.units import format_duration

_STEP_SECONDS = 2
_QUIET_SECONDS = 15
_NAMED_FILES = 3
_LONGEST_LINE = 65536
_OUTPUT = re.compile(rb" -o +([\w./+-]+)")
_GIVING_WAY = "The build gives way to the server and all other work, so a busy machine makes it slow."


class Progress:
    def __init__(
        self, job: Job, log: BinaryIO, tree: Path, dry_run: Callable[[], bytes], gives_way: bool
    ) -> None:
        self._job, self._log, self._tree, self._dry_run = job, log, tree, dry_run
        self._gives_way = gives_way
        self._started = self._looked = self._told = time.monotonic()
        self._told_files: list[str] = []
        self._open_line = b""
        self._log_opened = os.fstat(log.fileno()).st_mtime
        self._begun: dict[str, None] = {}
        """The files that a command has set out to write, in order."""

    @property
    def elapsed(self) -> str:
        return format_duration(time.monotonic() - self._started)

    def note(self, command: list[str]) -> None:
        self._log.write(os.fsencode(f"$ {shlex.join(command)}\n"))

    def add(self, chunk: bytes) -> None:
        self._log.write(chunk)
        lines, _, rest = (self._open_line + chunk).rpartition(b"\n")
        self._open_line = rest[-_LONGEST_LINE:]
        self._begun.update(dict.fromkeys(_outputs(lines)))
        if time.monotonic() - self._looked >= min(_STEP_SECONDS, _QUIET_SECONDS):
            self._looked = time.monotonic()
            self._tell()

    def _tell(self) -> None:
        # make runs several compilers at once, and names no file when it is done. The file itself shows that.
        files = [name for name in self._begun if not self._is_written(name)]
        is_new = bool(files) and files != self._told_files
        if not is_new and time.monotonic() - self._told < _QUIET_SECONDS:
            return
        line, facts = "Compiling" if is_new else "Still compiling", self.elapsed
        if files:
            line += f" {', '.join(files[:_NAMED_FILES])}"
            line += f" and {len(files) - _NAMED_FILES} more" if len(files) > _NAMED_FILES else ""
        if self._begun:
            total = len(self._planned | self._begun.keys())
            facts = f"{len(self._begun) - len(files)} of {total} files done, {facts}"
        line += f" ({facts})"
        self._job.report(f"{line}. {_GIVING_WAY}" if self._gives_way and not is_new else line)
        self._told, self._told_files = time.monotonic(), files

    def _is_written(self, name: str) -> bool:
        """A dev tree has files from earlier builds."""
        try:
            return (self._tree / name).stat().st_mtime >= self._log_opened
        except OSError:
            return False

    @cached_property
    def _planned(self) -> set[str]:
        return set(_outputs(self._dry_run()))


def _outputs(commands: bytes) -> list[str]:
    return [name.decode() for name in _OUTPUT.findall(commands)]
