"""Runs make in a tree, and judges the result by its binary."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ds4ctl.build import memory_guard
from ds4ctl.build.backend import architecture_variables, make_target
from ds4ctl.build.memory_guard import ShortOfMemory
from ds4ctl.build.progress import Progress
from ds4ctl.build.store import BINARY
from ds4ctl.errors import BadInput, Failed
from ds4ctl.host.system import require_tool
from ds4ctl.job import Job, TimedOut
from ds4ctl.text import plain
from ds4ctl.units import format_size

_MAKE_SECONDS = 4 * 3600
_HELP_SECONDS = 60
_MOST_JOBS = 8
_DRY_RUN_SECONDS = 10
_TAIL_BYTES = 4096
_TAIL_LINES = 20
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Upstream's Makefile takes these from the environment, where they would change a build but not its identity.
_TUNING = {
    *("CFLAGS", "OBJCFLAGS", "NVCCFLAGS", "ROCM_CFLAGS", "DEBUG_FLAGS", "NATIVE_CPU_FLAG"),
    *("CUDA_ARCH", "ROCM_ARCH", "LDLIBS", "CUDA_LDLIBS", "ROCM_LDLIBS"),
}


class BuildFailed(Failed):
    pass


@dataclass(frozen=True)
class Make:
    job: Job
    environ: Mapping[str, str]
    variables: Mapping[str, str]
    server_env: Mapping[str, str] = field(default_factory=dict)
    """The binary may need these to start at all, as with LD_LIBRARY_PATH."""
    beside_server: bool = False
    """Whether a server is running, which the build must neither slow down nor starve of memory."""
    jobs: int = min(os.cpu_count() or 1, _MOST_JOBS)
    available_memory: Callable[[], int | None] = memory_guard.available_memory

    def build(self, tree: Path, backend: str, log: Path, what: str, *, force: bool = False) -> None:
        """Leave a fresh binary that answers --help in `tree`, or raise. `force` trusts no object file."""
        command = self._command(tree, backend, force)
        self._mind_memory(what)
        manner = f" beside the server (low priority, {command[1]})" if self.beside_server else ""
        self.job.report(f"Building {what} for {backend}{manner}; the log is {log}")
        log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with log.open("wb", buffering=0) as file:
            progress = Progress(
                self.job, file, tree, partial(self._dry_run, command, tree), self.beside_server
            )
            try:
                problem = self._compile(command, tree, progress, what) or self._try_help(tree, progress)
            except TimedOut as error:
                problem = error.message.removesuffix(".")
        if problem:
            if self.beside_server and memory_guard.STARVED.search(_tail(log)):
                raise ShortOfMemory(what, f"the compiler ran out of memory (see {log})")
            hint = f"The whole log is {log}"
            if backend == "metal" and os.uname().sysname != "Darwin":
                hint = f"Metal needs macOS; change build.backend. {hint}"
            raise BuildFailed(f"The build of {what} for {backend} failed: {problem}.\n{_tail(log)}", hint)
        self.job.report(f"Built {what} in {progress.elapsed}")

    def _command(self, tree: Path, backend: str, force: bool) -> list[str]:
        require_tool("make", self.environ)
        for name in self.variables:
            if not _VARIABLE.fullmatch(name):
                raise BadInput(f"{name!r} in build.vars is not the name of a make variable.")
        makefiles = (tree / name for name in ("GNUmakefile", "makefile", "Makefile"))
        if not (makefile := next(filter(Path.is_file, makefiles), None)):
            raise BuildFailed("This source has no Makefile.", "Check that it is ds4.")
        found = architecture_variables(backend, self.job, {**self.environ, **self.server_env})
        variables = {**found, **self.variables}
        target = make_target(makefile.read_text(errors="replace"), backend, variables)
        jobs = self.jobs
        if self.beside_server:
            jobs = memory_guard.affordable_jobs(self.available_memory(), backend, jobs)
        return [
            *("make", f"-j{jobs}"),
            *(["-B"] if force else []),
            *([target] if target else []),
            *(f"{name}={value}" for name, value in sorted(variables.items())),
        ]

    @property
    def _make_environment(self) -> dict[str, str]:
        return {name: value for name, value in self.environ.items() if name not in _TUNING}

    def _dry_run(self, command: list[str], tree: Path) -> bytes:
        """The commands that are left to run."""
        with suppress(TimedOut):
            dry = [*command, "--dry-run"]
            return self.job.run(dry, cwd=tree, env=self._make_environment, timeout=_DRY_RUN_SECONDS).output
        return b""

    def _mind_memory(self, what: str) -> None:
        available = self.available_memory() if self.beside_server else None
        if available is not None and available < memory_guard.RESERVE:
            left, reserve = format_size(available), format_size(memory_guard.RESERVE)
            raise ShortOfMemory(what, f"only {left} of memory was available, and {reserve} must stay so")

    def _compile(self, command: list[str], tree: Path, progress: Progress, what: str) -> str | None:
        def watch(chunk: bytes) -> None:
            progress.add(chunk)
            self._mind_memory(what)

        before = binary_stamp(tree)
        progress.note(command)
        finished = self.job.run(
            memory_guard.at_low_priority(command) if self.beside_server else command,
            cwd=tree,
            env=self._make_environment,
            timeout=_MAKE_SECONDS,
            on_output=watch,
        )
        if finished.code:
            return f"make exited with code {finished.code}"
        if binary_stamp(tree) in (None, before):
            return f"make exited with code 0 but built no {BINARY}"
        return None

    def _try_help(self, tree: Path, progress: Progress) -> str | None:
        command = [f"./{BINARY}", "--help"]
        progress.note(command)
        env = {**self.environ, **self.server_env}
        finished = self.job.run(command, cwd=tree, env=env, timeout=_HELP_SECONDS)
        if finished.code:
            progress.add(finished.output + finished.errors.encode())
            return f"`{BINARY} --help` exited with code {finished.code}"
        return None if finished.output or finished.errors else f"`{BINARY} --help` printed nothing"


def binary_stamp(tree: Path) -> tuple[int, int, int, int] | None:
    """Changes whenever the binary is written."""
    if not (tree / BINARY).is_file():
        return None
    status = (tree / BINARY).stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        lines = file.read().decode(errors="replace").splitlines()
    return "\n".join(f"  {plain(line)}" for line in lines[-_TAIL_LINES:])
