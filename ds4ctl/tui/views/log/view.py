"""The server's log as it is written: follow, pause, search and filter."""

import asyncio
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import count
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from ds4ctl.text import one_line
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import View
from ds4ctl.tui.views.log.pane import LogPane
from ds4ctl.tui.views.log.reader import Line, LogReader, Scrollback
from ds4ctl.tui.wording import GOOD, WARN, words

# The log is polled, because macOS reports writes to a file only when its writer closes it.
_POLL_SECONDS = 0.08
# Lines come in bursts and each redraws the whole pane, so a pause after drawing gathers them.
_AFTER_DRAWING_SECONDS = 0.11
_POLLS_PER_LOOK_FOR_NEW_RUN = 12


class LogView(View):
    NAME = "Log"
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
        self._became_current = asyncio.Event()
        self._has_read = self.paused = self.hides_progress = self.only_matches = False
        self._matches: list[Line] = []
        self._problem = ""
        self._labels: object = None

    def compose(self) -> ComposeResult:
        yield self.pane

    def on_mount(self) -> None:
        self.watch(self.pane, "scroll_y", self._scrolled, init=False)
        self._follow()

    def _scrolled(self) -> None:
        self.call_later(self._draw_labels)

    def on_unmount(self) -> None:
        self._reader.close()

    def watch_is_current(self, is_current: bool) -> None:
        if is_current:
            self._became_current.set()
            self._draw_labels()
        else:
            self._became_current.clear()

    @property
    def _following(self) -> bool:
        return self.pane.at_end and not self.paused

    @work
    async def _follow(self) -> None:
        """Nothing is read during a pause, so new lines cannot push out the ones on screen."""
        for poll in count():
            await self._became_current.wait()
            if self._following and (poll % _POLLS_PER_LOOK_FOR_NEW_RUN == 0 or self._reader.has_new_lines()):
                try:
                    texts, self._problem = await asyncio.to_thread(self._reader.read), ""
                except OSError as error:
                    texts, self._problem = [], f"Cannot read {error.filename or 'the log'}: {error.strerror}."
                self._has_read = True
                if texts:
                    self._add(texts)
                self._draw_labels()
                await asyncio.sleep(_AFTER_DRAWING_SECONDS if texts else 0)
            await asyncio.sleep(_POLL_SECONDS)

    def _add(self, texts: list[str]) -> None:
        added = self._scrollback.add(texts)
        self.pane.widen_for(added)
        shown, matches = self._select_lines(added)
        oldest = self._scrollback.lines[0].number
        self._matches = _lines_from(oldest, self._matches + matches)
        self.pane.show(_lines_from(oldest, self.pane.lines + shown))

    def _select_lines(self, lines: Iterable[Line]) -> tuple[list[Line], list[Line]]:
        """Returns the lines to show, and the shown lines that match the search."""
        shown = [line for line in lines if not (self.hides_progress and line.is_progress)]
        if not (search := self.pane.search):
            return shown, []
        matches = [line for line in shown if search.search(line.text)]
        return matches if self.only_matches else shown, matches

    def _select_all_lines(self) -> None:
        shown, self._matches = self._select_lines(self._scrollback.lines)
        self.pane.show(shown)
        self._draw_labels()

    def watch_filter(self) -> None:
        self.pane.search = re.compile(re.escape(self.filter), re.IGNORECASE) if self.filter else None
        self.pane.current, self.only_matches = None, self.only_matches and bool(self.filter)
        self._select_all_lines()
        self.action_match(0)
        self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return bool(self.filter) or action not in ("match", "only_matches")

    def action_match(self, step: int) -> None:
        if not self._matches:
            return
        at = self._current_match()
        if at is None:
            nearest = bisect_right(self._matches, self.pane.last_visible.number, key=_number) - 1
            at, step = max(nearest, 0), 0
        self.pane.go_to_match(self._matches[(at + step) % len(self._matches)])
        self._draw_labels()

    def _current_match(self) -> int | None:
        if (current := self.pane.current) is None:
            return None
        at = bisect_left(self._matches, current, key=_number)
        return at if at < len(self._matches) and self._matches[at].number == current else None

    def action_pause(self) -> None:
        self.paused = self._following
        if not self.paused:
            self.pane.action_last()
        self._draw_labels()

    def action_hide_progress(self) -> None:
        self.hides_progress = not self.hides_progress
        self._select_all_lines()

    def action_only_matches(self) -> None:
        self.only_matches = not self.only_matches
        self._select_all_lines()

    def _draw_labels(self) -> None:
        path, at, found = self._reader.path, self._current_match(), len(self._matches)
        notes = (
            self._problem,
            self.filter and (f"{found:,} found" if at is None else f"match {at + 1:,} of {found:,}"),
            self.only_matches and "matches only",
            self.hides_progress and "progress hidden",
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


def _lines_from(number: int, lines: list[Line]) -> list[Line]:
    return lines[bisect_left(lines, number, key=_number) :]
