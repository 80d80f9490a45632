"""The output of the commands that a view runs."""

import textwrap
from collections import deque
from itertools import count

from ds4ctl.errors import is_error_line
from ds4ctl.text import one_line
from ds4ctl.tui.widgets.table import Column, Table

_KEPT_ROWS = 2000
_LONGEST_LINE = 2000
_DRAW_SECONDS = 0.1

Row = tuple[int, str, str]
"""Number, text and tone."""


class CommandOutput(Table[Row]):
    """Scrolls to each new line while the cursor is on the last one."""

    def __init__(self) -> None:
        super().__init__([Column("", None, lambda row: row[1:])], key=lambda row: row[0])
        self._kept: deque[Row] = deque(maxlen=_KEPT_ROWS)
        self._numbers = count()
        self._width = 72
        self._is_draw_scheduled = False

    def on_resize(self) -> None:
        if self.size.width:
            self._width = max(self.size.width - 2, 20)
            if self.rows and self.cursor == len(self.rows) - 1:
                self.call_after_refresh(self.action_jump, -1)

    def add(self, line: str, tone: str = "") -> None:
        if not tone:
            tone = "bad" if is_error_line(line) else "accent" if line.startswith("$ ") else "plain"
        for part in textwrap.wrap(one_line(line[:_LONGEST_LINE]), self._width, break_on_hyphens=False):
            self._kept.append((next(self._numbers), part, tone))
        if not self._is_draw_scheduled:
            self._is_draw_scheduled = True
            self.set_timer(_DRAW_SECONDS, self._draw)

    def _draw(self) -> None:
        follows, self._is_draw_scheduled = self.cursor >= len(self.rows) - 1, False
        self.show(list(self._kept))
        if follows:
            self.action_jump(-1)
