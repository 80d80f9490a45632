"""Loaded into a daemon through PYTHONPATH, this makes one folder behave as a mount that can stop answering.

While the file `hang` exists beside that folder, each call that touches the folder waits. A call from
the event loop's thread is written to the file `on-loop`, whether or not it waits.
"""

import os
import sys
import threading
import time
import traceback

DISK = os.environ.get("DS4CTL_TEST_DISK", "")


def touch(path):
    if not isinstance(path, (str, os.PathLike)) or not str(path).startswith(DISK):
        return
    beside, asyncio = os.path.dirname(DISK), sys.modules.get("asyncio")
    if threading.current_thread() is threading.main_thread() and asyncio and asyncio._get_running_loop():
        with open(f"{beside}/on-loop", "a") as log:
            traceback.print_stack(limit=8, file=log)
    while os.path.exists(f"{beside}/hang"):
        time.sleep(0.05)


def slowed(function):
    def call(path, *args, **options):
        touch(path)
        return function(path, *args, **options)

    return call


def on_audit(event, args):
    if event in ("open", "os.scandir", "os.listdir", "os.mkdir", "os.rename", "os.remove"):
        touch(args[0])


if DISK and "daemon" in sys.orig_argv:
    sys.addaudithook(on_audit)
    for name in ("stat", "lstat", "statvfs", "access"):
        setattr(os, name, slowed(getattr(os, name)))
