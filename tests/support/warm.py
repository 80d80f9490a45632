"""Runs ds4ctl's commands, daemon and proxy as forks of a process that has already imported them.

A fork has its own pid, environment, folder, descriptors and exit code, and starts at the real entry point.
Only its parent differs, and what the system shows as its command line.
"""

import asyncio
import atexit
import ctypes
import fcntl
import gc
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from weakref import WeakValueDictionary

# Python acts on these variables as it starts, which is too early for a fork.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_")
NEW_INTERPRETER = {"PYTHONFAULTHANDLER": "1"}
"""A process with this in its environment is no fork, and nor are those that it starts."""
# These libraries read the environment as they are imported.
_NOT_PRELOADED = ("textual", "huggingface_hub")
# After these words come the arguments. The daemon starts the proxy behind a shell that waits for a line.
_COMMANDS = ([sys.executable, "-m", "ds4ctl"], [sys.executable, "-P", "-m", "ds4ctl"])
_PROXY, _GATE_WORDS = [sys.executable, "-P", "-m", "ds4ctl.proxy"], 4
# A fork writes its own environment over its parent's, so the parent's is padded by this many bytes.
_ENVIRONMENT_ROOM = 32_000
# A fork keeps descriptors at or above this number while it arranges the lower ones.
_SPARE_DESCRIPTOR = 500

_environment = None
_inherited_socket = None
_forks = WeakValueDictionary()
_lock = threading.Lock()


def enable():
    """The tests call this, and the benchmarks do not. macOS's own libraries do not survive a fork."""
    global _environment
    if sys.platform == "linux":
        _environment = dict(os.environ)
        subprocess.Popen, os.waitpid = _Popen, _waitpid
        asyncio.unix_events.can_use_pidfd = lambda: False


def _waitpid(pid, options, real=os.waitpid):
    """asyncio waits for a pid by itself, and a fork is not its child."""
    if not (fork := _forks.get(pid)):
        return real(pid, options)
    code = fork.wait()
    return pid, code << 8 if code >= 0 else -code


def _can_fork(command, env):
    def early(variables):
        return {name: value for name, value in variables.items() if name.startswith(_READ_AT_START)}

    is_ours = command[_GATE_WORDS:][: len(_PROXY)] == _PROXY or _is_command(command)
    return is_ours and early(env) == early(_environment)


def _is_command(command):
    return any(command[: len(words)] == words for words in _COMMANDS)


class _Popen(subprocess.Popen):
    """Starts a fork where it can, and otherwise an ordinary process."""

    _link = None

    def __init__(self, args, *others, **options):
        self._options = options
        super().__init__(args, *others, **options)

    def _execute_child(self, *arguments):
        command = [*map(os.fsdecode, self.args)] if isinstance(self.args, list | tuple) else []
        given = os.environ if self._options.get("env") is None else self._options["env"]
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        if self._options.get("preexec_fn") or not _can_fork(command, env):
            super()._execute_child(*arguments)
            # An earlier fork may have had this pid.
            _forks.pop(self.pid, None)
            return
        # These are the two ends of each of the three streams, and -1 means that a stream is inherited.
        ends = arguments[10:16]
        streams = {0: ends[0], 1: ends[3], 2: ends[5]}
        descriptors = {number: number if end == -1 else end for number, end in streams.items()}
        descriptors |= {number: number for number in self._options.get("pass_fds", ())}
        order = {
            "numbers": list(descriptors),
            "command": command,
            "env": env,
            "cwd": os.path.abspath(self._options.get("cwd") or "."),
            "umask": int(Path("/proc/self/status").read_text().partition("Umask:")[2].split()[0], 8),
            "new_session": self._options.get("start_new_session", False),
        }
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._link.send(json.dumps(order).encode())
        with _lock, theirs:
            parent = _inherited_socket or _parent()
            socket.send_fds(parent, [b"."], [theirs.fileno(), parent.fileno(), *descriptors.values()])
        self.pid = int(self._link.recv(32))
        _forks[self.pid] = self
        self._close_pipe_fds(*ends)

    def poll(self):
        if not self._link:
            return super().poll()
        with _lock:
            if self.returncode is None and select.select([self._link], [], [], 0)[0]:
                self.returncode = int(self._link.recv(32))
        return self.returncode

    def wait(self, timeout=None):
        if not self._link:
            return super().wait(timeout)
        if self.returncode is None and not select.select([self._link], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def __del__(self):
        if self._link:
            self._link.close()
        super().__del__()


@cache
def _parent():
    """The socket to this test process's warm parent, which ends when the socket is shut."""
    ours, theirs = socket.socketpair()
    env = _environment | {"ROOM": " " * _ENVIRONMENT_ROOM}
    with theirs:
        command = [sys.executable, "-P", __file__]
        parent = subprocess.Popen(command, stdin=theirs, stdout=subprocess.DEVNULL, env=env)
    atexit.register(parent.wait)
    atexit.register(ours.shutdown, socket.SHUT_WR)
    return ours


def _preload():
    gc.disable()
    sys.modules.update(dict.fromkeys(_NOT_PRELOADED))
    for module in pkgutil.walk_packages(import_module("ds4ctl").__path__, "ds4ctl."):
        if module.name != "ds4ctl.__main__":
            with suppress(ImportError):
                import_module(module.name)
    for name in _NOT_PRELOADED:
        del sys.modules[name]
    gc.freeze()
    gc.enable()


def _serve():
    """Forks for each order, and reports its exit code."""
    orders, links = socket.socket(fileno=os.dup(0)), {}

    def report_endings():
        for pid in list(links):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                with links.pop(pid) as link, suppress(OSError):
                    link.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))

    wake, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ready = select.select([orders, wake], [], [])[0]
        if wake in ready:
            wake.recv(4096)
            report_endings()
        if orders in ready:
            descriptors = socket.recv_fds(orders, 1, 16)[1]
            if not descriptors:
                return
            link = socket.socket(fileno=descriptors.pop(0))
            order = json.loads(link.recv(1 << 18))
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for each in (orders, wake, waker, *links.values()):
                    each.close()
                _become(link.detach(), descriptors, **order)
                os._exit(_run(order["command"]))
            links[pid] = link
            for descriptor in descriptors:
                os.close(descriptor)


def _become(link, descriptors, numbers, command, env, cwd, umask, new_session):
    """Takes on what a new process would have inherited, and then reports its pid."""
    global _inherited_socket
    link, parent, *descriptors = map(_move_aside, (link, *descriptors))
    _inherited_socket = socket.socket(fileno=parent)
    for number, descriptor in zip(numbers, descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # Python chose each stream's buffering by what it was at the start.
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old, buffering = getattr(sys, name), 1 if name == "stderr" else -1
        new = open(number, old.mode, buffering, old.encoding, old.errors, "\n", closefd=False)  # noqa: SIM115
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    if new_session:
        os.setsid()
    os.chdir(cwd)
    os.umask(umask)
    _replace_environment(env)
    time.tzset()
    sys.orig_argv = command
    os.write(link, b"%d" % os.getpid())
    os.close(link)


def _move_aside(descriptor):
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _SPARE_DESCRIPTOR)
    os.close(descriptor)
    return moved


def _replace_environment(env):
    """It also rewrites the block that the system shows, by which a node's processes are found."""
    os.environ.clear()
    os.environ.update(env)
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
    block = b"".join(b"%s=%s\0" % variable for variable in os.environb.items())
    ctypes.memmove(start, block.ljust(end - start, b"\0"), end - start)


def _run_proxy(arguments):
    """Does what the shell before the proxy does, and then runs the proxy."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if not os.read(0, 1):
        sys.exit(1)
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    sys.argv = ["proxy", *arguments]
    import_module("ds4ctl.proxy.__main__").main()


def _run(command):
    """Ends as Python does, but without taking each module apart."""
    try:
        if _is_command(command):
            sys.argv = command[command.index("ds4ctl") :]
            import_module("ds4ctl.__main__")
        else:
            _run_proxy(command[_GATE_WORDS + len(_PROXY) :])
        code = 0
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return code


if __name__ == "__main__":
    enable()
    _preload()
    with suppress(KeyboardInterrupt):
        _serve()
