"""The real command on a pseudo-terminal."""

import os
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

from tests.support.waiting import until

# Takes the terminal as its controlling one, as a shell's child has it, so that closing it sends SIGHUP.
_ON_TERMINAL = (
    "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); from ds4ctl.cli.main import main; main()"
)
LEAVE_ALTERNATE_SCREEN = "\x1b[?1049l"


class Terminal:
    def __init__(self, descriptor, process):
        self._descriptor, self.process, self._output = descriptor, process, b""

    @property
    def output(self):
        with suppress(OSError):
            while self._descriptor is not None and (chunk := os.read(self._descriptor, 65536)):
                self._output += chunk
        return self._output.decode(errors="replace")

    def shows(self, *texts):
        until(lambda: all(text in self.output for text in texts), texts)

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def hang_up(self):
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def exit_code(self):
        until(lambda: (self.output, self.process.poll())[1] is not None, "the exit")
        return self.process.returncode


@contextmanager
def on_terminal(*args):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    os.set_blocking(ours, False)
    process = subprocess.Popen(
        [sys.executable, "-c", _ON_TERMINAL, *map(str, args)],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm-256color", "COLUMNS": "80", "LINES": "24"},
        start_new_session=True,
    )
    os.close(theirs)
    terminal = Terminal(ours, process)
    try:
        yield terminal
    finally:
        terminal.hang_up()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()
        process.wait()
