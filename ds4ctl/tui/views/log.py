"""The server's log as it is written: follow, pause, search and filter."""

import asyncio
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import count
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from ds4ctl.text import one_line
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import View
from ds4ctl.tui.views.log_pane import LogPane
from ds4ctl.tui.views.log_reader import Line, LogReader, Scrollback
from ds4ctl.tui.wording import GOOD, WARN, words

# Polled, because macOS tells of writes to a file only when its writer closes it.
_POLL_SECONDS = 0.08
# Lines come in bursts, and each drawing is of the whole pane.
_AFTER_DRAWING_SECONDS = 0.11
_POLLS_PER_LOOK_FOR_NEW_RUN = 12


class LogView(View):
    FILTER_HINT = "text to find; then n and N step, and f hides the other lines"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "pause", "Pause", tooltip="Pause or follow. Scrolling back pauses too."),
        Binding("p", "hide_progress", "Progress", tooltip="Hide or show prefill and decoding lines"),
        Binding("n", "match(1)", "Next", tooltip="The next match of the search"),
        Binding("N", "match(-1)", "Previous", show=False, tooltip="The match before"),
        Binding("f", "only_matches", "Only", tooltip="Show only the lines that match the search"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.pane, self._scrollback = LogPane(), Scrollback()
        self._reader = LogReader(session.feed.logs)
        self._in_sight = asyncio.Event()
        self._paused = self._hides_progress = self._only_matches = self._has_read = False
        self._matches: list[Line] = []
        self._problem = ""
        self._labels: object = None

    def compose(self) -> ComposeResult:
        yield self.pane

    def on_mount(self) -> None:
        self.watch(self.pane, "scroll_y", self._scrolled, init=False)
        self.run_worker(self._follow())

    def _scrolled(self) -> None:
        self.call_later(self._label)

    def on_unmount(self) -> None:
        self._reader.close()

    def catch_up(self) -> None:
        self._in_sight.set()
        self._label()

    def leave(self) -> None:
        self._in_sight.clear()

    @property
    def _following(self) -> bool:
        return self.pane.at_end and not self._paused

    async def _follow(self) -> None:
        """Nothing is read during a pause: the file keeps what comes, so nothing on screen is pushed out."""
        for poll in count():
            await self._in_sight.wait()
            if self._following and (poll % _POLLS_PER_LOOK_FOR_NEW_RUN == 0 or self._reader.has_news()):
                try:
                    texts, self._problem = await asyncio.to_thread(self._reader.read), ""
                except OSError as error:
                    texts, self._problem = [], f"Cannot read {error.filename or 'the log'}: {error.strerror}."
                self._has_read = True
                if texts:
                    self._add(texts)
                self._label()
                await asyncio.sleep(_AFTER_DRAWING_SECONDS if texts else 0)
            await asyncio.sleep(_POLL_SECONDS)

    def _add(self, texts: list[str]) -> None:
        added = self._scrollback.add(texts)
        self.pane.widen_for(added)
        shown, matches = self._sift(added)
        oldest = self._scrollback.lines[0].number
        self._matches = _from(oldest, self._matches + matches)
        self.pane.show(_from(oldest, self.pane.lines + shown))

    def _sift(self, lines: Iterable[Line]) -> tuple[list[Line], list[Line]]:
        """Those to show, and those of them that match."""
        shown = [line for line in lines if not (self._hides_progress and line.is_progress)]
        if not (sought := self.pane.sought):
            return shown, []
        matches = [line for line in shown if sought.search(line.text)]
        return matches if self._only_matches else shown, matches

    def _sift_again(self) -> None:
        shown, self._matches = self._sift(self._scrollback.lines)
        self.pane.show(shown)
        self._label()

    def filter_changed(self) -> None:
        self.pane.sought = re.compile(re.escape(self.filter), re.IGNORECASE) if self.filter else None
        self.pane.current, self._only_matches = None, self._only_matches and bool(self.filter)
        self._sift_again()
        self.action_match(0)
        self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return bool(self.filter) or action not in ("match", "only_matches")

    def action_match(self, step: int) -> None:
        if not self._matches:
            return
        at = self._current_match()
        if at is None:
            nearest = bisect_right(self._matches, self.pane.last_in_sight.number, key=_number) - 1
            at, step = max(nearest, 0), 0
        self.pane.go_to_match(self._matches[(at + step) % len(self._matches)])
        self._label()

    def _current_match(self) -> int | None:
        if (current := self.pane.current) is None:
            return None
        at = bisect_left(self._matches, current, key=_number)
        return at if at < len(self._matches) and self._matches[at].number == current else None

    def action_pause(self) -> None:
        self._paused = self._following
        if not self._paused:
            self.pane.action_last()
        self._label()

    def action_hide_progress(self) -> None:
        self._hides_progress = not self._hides_progress
        self._sift_again()

    def action_only_matches(self) -> None:
        self._only_matches = not self._only_matches
        self._sift_again()

    def _label(self) -> None:
        path, at, found = self._reader.path, self._current_match(), len(self._matches)
        notes = (
            self._problem,
            self.filter and (f"{found:,} found" if at is None else f"match {at + 1:,} of {found:,}"),
            self._only_matches and "matches only",
            self._hides_progress and "progress hidden",
        )
        labels = (path, self._following, notes, "" if self.pane.lines else self._when_empty())
        if labels == self._labels:
            return
        self._labels, self.pane.when_empty = labels, one_line(labels[-1])
        state = words("● following", GOOD) if self._following else words("‖ paused; space follows", WARN)
        self.pane.border_title = words(path.name if path else "Log")
        self.pane.border_subtitle = words(" · ").join([*(words(note) for note in notes if note), state])
        self.pane.refresh()

    def _when_empty(self) -> str:
        if self._problem:
            return f"✖ {self._problem} It is tried again every second."
        if not self._has_read:
            return "Loading…"
        if self._scrollback.lines:
            return "No line matches. Escape clears the search." if self.filter else "Press p to see progress."
        if self._reader.path:
            return "The log is empty. Lines appear here as the server writes them."
        if self.session.feed.home is None:
            return "No log is being watched. Add --log FILE to see one."
        return "The server has not run yet. Start it with `ds4ctl up`."


def _number(line: Line) -> int:
    return line.number


def _from(number: int, lines: list[Line]) -> list[Line]:
    return lines[bisect_left(lines, number, key=_number) :]
