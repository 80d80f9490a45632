"""Log lines as plain text, scrolled both ways. Only the visible lines are drawn."""

import re
from bisect import bisect_left
from typing import ClassVar

from rich.cells import cell_len
from rich.segment import Segment
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from ds4ctl.ds4.log.phrases import prefix_length
from ds4ctl.tui.views.log.reader import Line
from ds4ctl.tui.widgets.panels import RowPanel

_SIDEWAYS = 20
_PROGRESS = re.compile(
    r"(?P<stamp>.*?ds4-server: ).*?(?P<made>gen=\d+ )?(?:[A-Z_]+ )*"
    r"(?P<work>prefill chunk .*?|decoding )chunk=\S+ t/s (?P<speed>avg=.*)"
)


def shortened(text: str) -> str:
    """A progress line has its speed at its end, so its middle is what gives way."""
    found = _PROGRESS.fullmatch(text)
    if not found:
        return text
    short = found.expand(r"\g<stamp>…\g<made>\g<work>\g<speed>")
    return re.sub(r" [\d.]+s$", "", short.replace("prefill chunk", "prefill"))


class LogPane(RowPanel, ScrollView, can_focus=True):
    COMPONENT_CLASSES: ClassVar[set[str]] = {"tone--divider", "tone--match", "tone--current"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "move(0, 1)", "Down", show=False),
        Binding("up,k", "move(0, -1)", "Up", show=False),
        Binding("right", f"move({_SIDEWAYS}, 0)", "Scroll right", show=False),
        Binding("left", f"move(-{_SIDEWAYS}, 0)", "Scroll left", show=False),
        Binding("pagedown,ctrl+d,ctrl+f", "page(1)", "Page down", show=False),
        Binding("pageup,ctrl+u,ctrl+b", "page(-1)", "Page up", show=False),
        Binding("home,g", "first", "First line", show=False),
        Binding("end,G", "last", "Last line", show=False),
    ]

    def __init__(self) -> None:
        super().__init__(classes="panel")
        self.lines: list[Line] = []
        self.search: re.Pattern[str] | None = None
        self.current: int | None = None
        """The number of the line whose match the operator is at."""
        self.when_empty = ""
        self.at_end = True
        self._widest = 0

    @property
    def _room(self) -> Size:
        return self.scrollable_content_region.size

    @property
    def _last_top(self) -> int:
        return max(len(self.lines) - self._room.height, 0)

    @property
    def last_visible(self) -> Line:
        return self.lines[min(self.scroll_offset.y + self._room.height, len(self.lines)) - 1]

    def widen_for(self, lines: list[Line]) -> None:
        widths = (len(line.text) if line.text.isascii() else cell_len(line.text) for line in lines)
        self._widest = max(self._widest, max(widths, default=0))

    def show(self, lines: list[Line]) -> None:
        """Someone who has scrolled back stays on the line that they were reading."""
        at_end, top = self.at_end, self.scroll_offset.y
        reading = self.lines[top].number if top < len(self.lines) else 0
        self.lines = lines
        self.virtual_size = Size(self._widest + 2, len(lines))
        self._go(None, self._last_top if at_end else self._index(reading))
        self.refresh()

    def go_to_match(self, line: Line) -> None:
        self.current, at = line.number, self._index(line.number)
        (x, y), (width, height) = self.scroll_offset, self._room
        if match := self.search and self.search.search(line.text):
            start, end = cell_len(line.text[: match.start()]), cell_len(line.text[: match.end()]) + 2
            if start < x or end > x + width:
                x = 0 if end <= width else start - width // 3
        self._go(x, y if y <= at < y + height else at - height // 2)
        self.refresh()

    def _index(self, number: int) -> int:
        return bisect_left(self.lines, number, key=lambda line: line.number)

    def _go(self, x: int | None, y: int) -> None:
        self.scroll_to(x, max(y, 0), animate=False, immediate=True, force=True)
        self.at_end = y >= self._last_top

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self.at_end = new_value >= self._last_top

    def on_resize(self) -> None:
        if self.at_end:
            self.action_last()

    def action_move(self, columns: int, rows: int) -> None:
        self._go(self.scroll_offset.x + columns, self.scroll_offset.y + rows)

    def action_page(self, pages: int) -> None:
        self.action_move(0, pages * self._room.height)

    def action_first(self) -> None:
        self._go(0, 0)

    def action_last(self) -> None:
        self._go(None, self._last_top)

    def row(self, y: int) -> list[Segment]:
        (x, top), width = self.scroll_offset, self.row_width
        if not self.lines:
            hint = Text(self.when_empty).wrap(self.app.console, max(width, 1))[y : y + 1]
            return [Segment(text.plain, self.tone_style("muted")) for text in hint]
        if top + y >= len(self.lines):
            return []
        line = self.lines[top + y]
        tone = line.tone
        if line.is_progress and len(line.text) >= width and not (x or self.search):
            line = line._replace(text=shortened(line.text))
        segments = self._segments(line, tone, x + width)
        mark = Segment("▌" if line.number == self.current else " ", self.tone_style("accent"))
        row = [mark, *(Strip(segments).crop(x) if x else segments)]
        if Segment.get_line_length(row) > width:
            return [
                *Segment.adjust_line_length(row, max(width - 1, 0)),
                Segment("›", self.tone_style("accent")),
            ]
        return row

    def _segments(self, line: Line, tone: str, last_column: int) -> list[Segment]:
        # Twice as many characters as columns leaves room for combining marks, which take no column.
        text = line.text[: 2 * last_column]
        stamp = prefix_length(text)
        lit = "current" if line.number == self.current else "match"
        spans, at = [], 0
        for start, end in [*(hit.span() for hit in self._hits(text)), (len(text), len(text))]:
            split = min(max(stamp, at), start)
            spans += [(at, split, "muted"), (split, start, tone), (start, end, lit)]
            at = end
        return [Segment(text[start:end], self.tone_style(name)) for start, end, name in spans if end > start]

    def _hits(self, text: str) -> list[re.Match[str]]:
        return list(self.search.finditer(text)) if self.search else []
