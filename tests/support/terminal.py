"""Running a command as a person at a terminal would."""

import os
import pty
import select
import subprocess
from contextlib import suppress

from tests.support.command import DS4CTL


def on_a_terminal(typed, *args, expect=0):
    ours, theirs = pty.openpty()
    os.write(ours, typed.encode())
    with subprocess.Popen([*DS4CTL, *args], stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # How Linux says that the other side has closed.
            while select.select([ours], [], [], 60)[0] and (chunk := os.read(ours, 4096)):
                shown += chunk
        os.close(ours)
    assert process.returncode == expect, shown
    return shown.decode()
