"""A program in a terminal of its own, which tmux draws."""

import subprocess
import time
from contextlib import suppress

import psutil

from tests.support.waiting import until

PATIENCE, STILL_SECONDS = 120, 1


class Terminal:
    def __init__(self, command, env, cwd, socket):
        self._tmux, self._env = ["tmux", "-u", "-f", "/dev/null", "-S", socket], env
        start = ["new-session", "-d", "-x", "160", "-y", "50", "-c", cwd, *command]
        self._run("set", "-g", "remain-on-exit", "on", ";", "set", "-s", "escape-time", "0", ";", *start)
        self._server = psutil.Process(int(self._run("display", "-p", "#{pid}")))

    def _run(self, *words, stdin=None):
        return subprocess.check_output([*self._tmux, *words], env=self._env, input=stdin, text=True)

    @property
    def screen(self):
        return self._run("capture-pane", "-p")

    def until(self, condition, what):
        return until(condition, what, PATIENCE)

    def until_shown(self, text):
        self.until(lambda: text in self.screen, f"{text!r} on the screen")

    def until_still(self):
        """A client gives no other sign that it has finished drawing, or has nothing more to send."""
        last, since = None, 0

        def is_still():
            nonlocal last, since
            if (screen := self.screen) != last:
                last, since = screen, time.monotonic()
            return time.monotonic() - since > STILL_SECONDS

        self.until(is_still, "the screen to stand still")

    def press(self, *keys):
        self._run("send-keys", *keys)

    def paste(self, text):
        self._run("load-buffer", "-", stdin=text)
        self._run("paste-buffer", "-p")

    def close(self):
        processes = [*self._server.children(recursive=True), self._server]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
