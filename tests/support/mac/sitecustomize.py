"""Loaded through PYTHONPATH, this gives ds4ctl's processes the quirks that DS4CTL_TEST_QUIRKS names."""

import errno
import os
import sys
from types import SimpleNamespace

QUIRKS = os.environ.get("DS4CTL_TEST_QUIRKS", "").split() if "ds4ctl" in sys.orig_argv else []


def fail(*_, **__):
    raise RuntimeError("array not large enough")


def refuse_model(event, args):
    if event == "open" and str(args[0]).endswith("model.gguf"):
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), args[0])


if "psutil-fails" in QUIRKS:
    import psutil

    for name in ("virtual_memory", "swap_memory", "cpu_times", "disk_usage", "pids"):
        setattr(psutil, name, fail)
    psutil.Process.__init__ = fail

if "no-socket-counters" in QUIRKS:
    from ds4ctl.host import sent_bytes

    sent_bytes.sent_bytes = lambda port: {}

# Only a launchd job is refused, and its stand-in passes no HOME on.
if "privacy" in QUIRKS and "HOME" not in os.environ:
    from ds4ctl.host import macos

    macos.sys = SimpleNamespace(platform="darwin", executable=sys.executable)
    sys.addaudithook(refuse_model)
