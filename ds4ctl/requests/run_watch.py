"""Tells from a log alone that a server did not start, or died. For its own server, the supervisor knows."""

from dataclasses import dataclass

from ds4ctl.api.events import ExitEvent
from ds4ctl.ds4.failures import (
    DIED_LOADING,
    Cause,
    is_about_loading,
    is_opening_line,
    is_start_progress,
    sounds_fatal,
    start_failure_cause,
)
from ds4ctl.ds4.log import records as r
from ds4ctl.ds4.log.phrases import death_notice, loader_failure

_START_LINES = (r.Loaded, r.CacheBanner, r.Listening)
_LONGEST_MESSAGE = 300
_NO_SHUTDOWN = "no shutdown line before the next start"


@dataclass
class Start:
    """A start that has not listened yet."""

    opening: str | None = None
    """Its first line, which the next start will print again."""
    last_line: str = ""
    complaint: r.Record | None = None
    """A line that sounds fatal, unless the start has made progress since."""
    is_explained: bool = False


@dataclass
class RunWatch:
    is_serving: bool = False
    is_stopping: bool = False
    logged_at: float = 0
    start: Start | None = None

    def advance(self, line: r.Record) -> ExitEvent | None:
        ending = None
        if isinstance(line, r.RequestLine):
            self.is_serving, self.logged_at, self.start = True, line.time, None
        elif isinstance(line, _START_LINES):
            ending = self._died(self.logged_at, _NO_SHUTDOWN)
            self.is_serving, self.is_stopping = isinstance(line, r.Listening), False
            self.logged_at = line.time
            opening = self.start.opening if self.start else None
            self.start = None if self.is_serving else Start(opening, line.text)
        elif isinstance(line, r.ShuttingDown) or (isinstance(line, r.Stored) and line.reason == "shutdown"):
            self.is_stopping = True
        elif isinstance(line, (r.Engine, r.OtherLine, r.NonServerLine)):
            text = line.text[:_LONGEST_MESSAGE]
            if death := death_notice(text, is_own_line=not isinstance(line, r.NonServerLine)):
                ending = self._died(line.time, death, is_stated=True) or self._ended_start(line.time, death)
            elif not isinstance(line, r.NonServerLine):
                ending = self._on_own_line(line)
            elif message := loader_failure(text):
                ending = ExitEvent(time=line.time, cause=Cause.BAD_BUILD, message=message)
        return ending

    def end_log(self) -> ExitEvent | None:
        """The engine has hundreds of refusals, so an unfamiliar one is known by being the log's last word."""
        return self._ended_start(self.logged_at) if self.start and self.start.complaint else None

    def _on_own_line(self, line: r.Record) -> ExitEvent | None:
        text, ending = line.text[:_LONGEST_MESSAGE], None
        if self.is_serving and not self.is_stopping and is_opening_line(text):
            ending = self._died(self.logged_at, _NO_SHUTDOWN)
        is_starting = self.is_stopping or not self.is_serving
        if cause := start_failure_cause(text, is_starting):
            if self.start:
                self.start.is_explained = True
            return ExitEvent(time=line.time, cause=cause, message=text)
        if not is_starting:
            return None
        if is_opening_line(text):
            if self.start and self.start.opening == text:
                ending = self._ended_start(line.time)
            self.start = self.start or Start()
            self.start.opening = self.start.opening or text
        if is_start_progress(text):
            self.start = Start(self.start.opening if self.start else None)
        elif sounds_fatal(text) and (self.start or is_about_loading(text)):
            # An excerpt may begin with an error of a running server, so there must be a sign of a start.
            self.start = self.start or Start()
            self.start.complaint = line
        if self.start:
            self.start.last_line = text
        return ending

    def _ended_start(self, time: float, death: str | None = None) -> ExitEvent | None:
        start, self.start = self.start, None
        if not start or start.is_explained:
            return None
        if complaint := start.complaint:
            return ExitEvent(
                time=complaint.time, cause=Cause.REFUSED, message=complaint.text[:_LONGEST_MESSAGE]
            )
        message = f"it ended{f' ({death})' if death else ''} after `{start.last_line}`"
        return ExitEvent(time=time, cause=DIED_LOADING, message=message, stated=death is not None)

    def _died(self, time: float, message: str, is_stated: bool = False) -> ExitEvent | None:
        # A server that is killed while it shuts down loses its last save.
        was_serving, self.is_serving = self.is_serving and (is_stated or not self.is_stopping), False
        if not was_serving:
            return None
        return ExitEvent(time=time, cause=Cause.CRASH, message=message, stated=is_stated)
