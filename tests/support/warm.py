"""Runs `python -m ds4ctl` as a fork of a process that has imported it, since the imports cost most.

A fork has its own pid, environment, folder, streams and exit code, and starts at the real entry point.
Only its parent differs, and what the system shows as its command line and first environment.
"""

import atexit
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

# Python acts on these variables as it starts, which is too early for a fork.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_")
# These libraries read the environment as they are imported.
_NOT_PRELOADED = ("textual", "huggingface_hub")

_environment = None
_lock = threading.Lock()


def enable():
    """The tests call this, and the benchmarks do not. macOS's own libraries do not survive a fork."""
    global _environment
    if sys.platform == "linux":
        _environment = dict(os.environ)


def can_fork(env):
    def early(variables):
        return {name: value for name, value in variables.items() if name.startswith(_READ_AT_START)}

    return _environment is not None and early(env) == early(_environment)


class Fork:
    """It has the part of `subprocess.Popen` that tests use. `streams` are three descriptors."""

    def __init__(self, arguments, env, streams, cwd=None, new_session=False):
        self.args, self.returncode = arguments, None
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._waiting = threading.Lock()
        order = [arguments, dict(env), os.path.abspath(cwd or "."), new_session]
        self._link.send(json.dumps(order, default=os.fspath).encode())
        with _lock, theirs:
            socket.send_fds(_parent(), [b"."], [theirs.fileno(), *streams])
        self.pid = int(self._link.recv(32))

    def poll(self):
        with self._waiting:
            if self.returncode is None and select.select([self._link], [], [], 0)[0]:
                self.returncode = int(self._link.recv(32))
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None and not select.select([self._link], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        self._link.close()


@cache
def _parent():
    """The socket to this test process's warm parent, which ends when the socket closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        parent = subprocess.Popen(
            [sys.executable, "-P", __file__], stdin=theirs, stdout=subprocess.DEVNULL, env=_environment
        )
    atexit.register(parent.wait)
    atexit.register(ours.close)
    return ours


def _preload():
    sys.modules.update(dict.fromkeys(_NOT_PRELOADED))
    for module in pkgutil.walk_packages(import_module("ds4ctl").__path__, "ds4ctl."):
        if not module.name.endswith("__main__"):
            with suppress(ImportError):
                import_module(module.name)
    for name in _NOT_PRELOADED:
        del sys.modules[name]
    gc.freeze()


def _serve():
    """Forks for each order, and reports the pid and later the exit code."""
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
            descriptors = socket.recv_fds(orders, 1, 4)[1]
            if not descriptors:
                return
            link, streams = socket.socket(fileno=descriptors[0]), descriptors[1:]
            order = json.loads(link.recv(1 << 18))
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for each in (orders, wake, waker, link, *links.values()):
                    each.close()
                _become(streams, *order)
                os._exit(_run())
            links[pid] = link
            link.send(b"%d" % pid)
            for stream in streams:
                os.close(stream)


def _become(streams, arguments, env, cwd, new_session):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # Python chose each stream's buffering by what it was at the start.
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old, buffering = getattr(sys, name), 1 if name == "stderr" else -1
        new = open(number, old.mode, buffering, old.encoding, old.errors, "\n", closefd=False)  # noqa: SIM115
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    if new_session:
        os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    sys.argv, sys.orig_argv = ["ds4ctl", *arguments], [sys.executable, "-m", "ds4ctl", *arguments]


def _run():
    """Ends as Python does, but without taking each module apart."""
    try:
        import_module("ds4ctl.__main__")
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
    _preload()
    with suppress(KeyboardInterrupt):
        _serve()
