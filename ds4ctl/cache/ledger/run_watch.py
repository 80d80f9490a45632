"""Tells from a log alone that a server did not start, or died. For its own server, the supervisor knows."""

import re
from dataclasses import dataclass

from ds4ctl.api.events import ExitEvent
from ds4ctl.ds4.failures import Cause, start_failure_cause
from ds4ctl.ds4.log import records as r

# What a shell, systemd, or the C library says of a process that died. Only the fixed words are kept.
_DEATH = re.compile(
    r"(?:.*\bds4[\w@.-]*(?:\[\d+\])?: Main process exited, |(?=.*ds4-server\b)(?:zsh: |\S*sh: |\[\d+\]).*?|)"
    r"(code=(?:dumped|killed), status=\d+/(?!TERM|INT)\w+|[Ss]egmentation fault|[Bb]us error|Abort trap"
    r"|Aborted \(core dumped\)|[Ii]llegal (?:hardware )?instruction"
    r"|Trace/BPT trap|Killed: 9|Assertion failed)"
)
_START_LINES = (r.Loaded, r.CacheBanner, r.Listening)
_LONGEST_MESSAGE = 300


@dataclass
class RunWatch:
    is_serving: bool = False
    is_stopping: bool = False
    logged_at: float = 0

    def advance(self, line: r.Record) -> ExitEvent | None:
        ending = None
        if isinstance(line, r.RequestLine):
            self.is_serving, self.logged_at = True, line.time
        elif isinstance(line, _START_LINES):
            ending = self._died(self.logged_at, "no shutdown line before the next start")
            self.is_serving, self.is_stopping = isinstance(line, r.Listening), False
            self.logged_at = line.time
        elif isinstance(line, r.ShuttingDown) or (isinstance(line, r.Stored) and line.reason == "shutdown"):
            self.is_stopping = True
        elif isinstance(line, (r.Engine, r.OtherLine)):
            is_starting = self.is_stopping or not self.is_serving
            if cause := start_failure_cause(line.text, is_starting):
                ending = ExitEvent(time=line.time, cause=cause, message=line.text[:_LONGEST_MESSAGE])
        elif isinstance(line, r.NonServerLine) and (death := _DEATH.match(line.text[:_LONGEST_MESSAGE])):
            ending = self._died(line.time, death[1], is_stated=True)
        return ending

    def _died(self, time: float, message: str, is_stated: bool = False) -> ExitEvent | None:
        was_serving, self.is_serving = self.is_serving and not self.is_stopping, False
        if not was_serving:
            return None
        return ExitEvent(time=time, cause=Cause.CRASH, message=message, stated=is_stated)
