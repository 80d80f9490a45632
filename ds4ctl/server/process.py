"""The server's process. It outlives the daemon, so it is known by identity and not by parentage."""

import asyncio
import os
import select
import signal
import struct
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil

from ds4ctl.host.system import attempt
from ds4ctl.server.stall import ProcessActivity

# The child becomes the server only once its pid is saved. If we die first, the read fails and it exits.
# At a logout systemd sends SIGHUP straight after SIGTERM, which would end the server before it has saved.
_GATE = 'trap "" HUP; read _ && exec "$@" </dev/null'
_POLL_SECONDS = 0.1
# A killed server takes a while to give back its memory, and is alive until it has.
_DYING_SECONDS = 30
_STAGING_FILE = "ds4-session-payload."
# macOS fills a struct proc_bsdinfo, which ends with the start time in seconds and microseconds.
_PROC_PIDTBSDINFO = 3
_BSD_START_TIME = struct.Struct("120xQQ")


@dataclass(frozen=True)
class Identity:
    pid: int
    started: str
    command: list[str] | None = None
    """The command line once the server answers. Earlier it is the shell's, or an interpreter's."""


def _start_mark(pid: int) -> str:
    """When the process started, in terms that no later process shares and no change of the clock moves."""
    if sys.platform == "linux":
        ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}:{ticks}"
    # psutil's figure shifts when the clock is set. The kernel's own stays as it was at the fork.
    import ctypes

    info = ctypes.create_string_buffer(_BSD_START_TIME.size)
    libproc = ctypes.CDLL("/usr/lib/libproc.dylib", use_errno=True)
    if libproc.proc_pidinfo(pid, _PROC_PIDTBSDINFO, ctypes.c_uint64(0), info, len(info)) != len(info):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    seconds, microseconds = _BSD_START_TIME.unpack(info.raw)
    return f"{seconds + microseconds / 1e6:.3f}"


class ServerProcess:
    def __init__(self, identity: Identity, child: subprocess.Popen[bytes] | None = None) -> None:
        self.identity = identity
        self.pid = identity.pid
        self._child = child
        # psutil tells a reused pid by the start time that it reads now. If that fails, each use tries again.
        attempt(lambda: self._process)

    @cached_property
    def _process(self) -> psutil.Process:
        return psutil.Process(self.pid)

    @classmethod
    def spawn(
        cls,
        command: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        output: int,
        save: Callable[[Identity], Future[None]],
        pass_fds: Sequence[int] = (),
    ) -> "ServerProcess":
        """Its own session keeps a terminal's Ctrl-C from reaching it as a second signal."""
        child = subprocess.Popen(
            ["/bin/sh", "-c", _GATE, "ds4ctl", *command],
            cwd=cwd,
            env=env,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
            bufsize=0,
            pass_fds=pass_fds,
        )
        gate = child.stdin
        assert gate

        def open_gate(_stored: Future[None]) -> None:
            with gate, suppress(BrokenPipeError):
                gate.write(b"\n")

        try:
            process = cls(Identity(child.pid, _start_mark(child.pid)), child)
            save(process.identity).add_done_callback(open_gate)
        except BaseException:
            gate.close()
            raise
        return process

    @classmethod
    def find(cls, identity: Identity) -> "ServerProcess | None":
        """None if it is gone, whatever has its pid now. Raises OSError if the system will not say."""
        try:
            if _start_mark(identity.pid) != identity.started:
                return None
            process = cls(identity)
            # A process on its way out has no command line, but may still hold the lock and the memory.
            same = identity.command is None or process.command() in (identity.command, [])
            return process if same and process.is_alive() else None
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            return None

    def command(self) -> list[str]:
        return attempt(lambda: self._process.cmdline()) or []

    def is_alive(self) -> bool:
        """True if the system will not say, since a false exit would get the server killed."""
        if self._child:
            return self._child.poll() is None
        try:
            process = self._process
            return process.is_running() and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            )
        except psutil.NoSuchProcess:
            return False
        except Exception:
            return self._has_same_start()

    def _has_same_start(self) -> bool:
        try:
            return _start_mark(self.pid) == self.identity.started
        except OSError as error:
            return not isinstance(error, FileNotFoundError | ProcessLookupError)

    def is_suspended(self) -> bool:
        return attempt(lambda: self._process.status()) == psutil.STATUS_STOPPED

    async def wait(self) -> int | None:
        """Returns the exit code, negative for a signal. An adopted server's goes to its own parent."""
        await self._exit_notice()
        while self.is_alive():
            await asyncio.sleep(_POLL_SECONDS)
        self._signal_group(signal.SIGKILL)
        return self._child.returncode if self._child else None

    async def _exit_notice(self) -> None:
        """Sleep until the kernel tells of the exit. Returns at once where it cannot."""
        try:
            descriptor, close = exit_descriptor(self.pid)
        except (OSError, AttributeError):
            return
        loop, exited = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(descriptor, exited.set)
        try:
            if self.is_alive():
                await exited.wait()
        finally:
            loop.remove_reader(descriptor)
            close()

    def terminate(self) -> None:
        if self.is_alive():
            with suppress(OSError):
                os.kill(self.pid, signal.SIGTERM)
                # A suspended server acts on the signal, and saves its conversation, only once it continues.
                os.kill(self.pid, signal.SIGCONT)

    def kill(self) -> None:
        if self.is_alive():
            self._signal_group(signal.SIGKILL)

    def _signal_group(self, number: int) -> None:
        with suppress(OSError):
            os.killpg(self.pid, number)

    def listens(self, port: int) -> bool | None:
        """None if the system will not say."""
        sockets = self._sockets(port)
        return None if sockets is None else any(status == psutil.CONN_LISTEN for status, _ in sockets)

    def clients(self, port: int) -> frozenset[object] | None:
        """The far ends of the connections that are still open. None if the system will not say."""
        sockets = self._sockets(port)
        if sockets is None:
            return None
        return frozenset(peer for status, peer in sockets if status == psutil.CONN_ESTABLISHED)

    def _sockets(self, port: int) -> list[tuple[str, object]] | None:
        try:
            sockets = [found for process in self._family() for found in process.net_connections("tcp4")]
        except Exception:
            return None
        return [(found.status, found.raddr) for found in sockets if found.laddr and found.laddr.port == port]

    def _family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def activity(self, log: Path) -> ProcessActivity | None:
        """None if the system will not say."""
        try:
            family = self._family()
            counters = [count for process in family for count in (process.pid, *_work_counters(process))]
            cpu_seconds = sum(sum(process.cpu_times()[:4]) for process in family)
            return ProcessActivity(cpu_seconds, (log.stat().st_size, *counters))
        except Exception:
            return None

    def staged_bytes(self) -> int:
        """The size of the checkpoint that it is putting together in /tmp. This waits on its files' disks."""
        with suppress(Exception):
            return sum(os.path.getsize(f.path) for f in self._process.open_files() if _STAGING_FILE in f.path)
        return 0


def _work_counters(process: psutil.Process) -> list[int]:
    """A mapped model is read by page faults, which take next to no CPU but show in these."""
    counters = [*process.memory_info()]
    if hasattr(process, "page_faults"):  # From psutil 8 on, macOS's faults are not part of memory_info.
        counters += process.page_faults()
    if hasattr(process, "io_counters"):  # Not on macOS.
        counters += process.io_counters()
    return counters


def exit_descriptor(pid: int) -> tuple[int, Callable[[], None]]:
    if sys.platform == "linux":
        descriptor = os.pidfd_open(pid)
        return descriptor, lambda: os.close(descriptor)
    queue = select.kqueue()
    try:
        queue.control([select.kevent(pid, select.KQ_FILTER_PROC, select.KQ_EV_ADD, select.KQ_NOTE_EXIT)], 0)
    except OSError:
        queue.close()
        raise
    return queue.fileno(), queue.close


class OomWatch:
    """Follows Linux's count of processes killed for memory. macOS keeps no such count."""

    def __init__(self, vmstat: Path = Path("/proc/vmstat")) -> None:
        self._vmstat = vmstat
        self._count = self._read()
        self._rose_at: float | None = None

    def look(self, now: float) -> None:
        """Called now and then, so that an old kill of some other process is not taken for the server's."""
        if (count := self._read()) > self._count:
            self._count, self._rose_at = count, now

    def struck_lately(self, now: float) -> bool:
        self.look(now)
        return self._rose_at is not None and now - self._rose_at <= _DYING_SECONDS

    def _read(self) -> int:
        with suppress(OSError, ValueError, IndexError):
            return int(self._vmstat.read_text().partition("\noom_kill ")[2].split()[0])
        return 0
