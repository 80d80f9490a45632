"""A view that runs long commands, one at a time, and keeps their output."""

import textwrap
from collections import deque
from collections.abc import Sequence
from itertools import count

from textual.reactive import var
from textual.worker import Worker

from ds4ctl.errors import Refused, is_error_line
from ds4ctl.text import one_line
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import View
from ds4ctl.tui.widgets.table import Column, Table
from ds4ctl.tui.wording import ACCENT, words

_KEPT_ROWS = 2000
_LONGEST_LINE = 2000
_DRAW_SECONDS = 0.1

Row = tuple[int, str, str]
"""Number, text and tone."""


class CommandOutput(Table[Row]):
    """Scrolls to each new line while the cursor is on the last one."""

    def __init__(self) -> None:
        super().__init__([Column("", None, lambda row: row[1:])], key=lambda row: row[0])
        self.border_title = "Output"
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
        for each in line.splitlines():
            parts = textwrap.wrap(one_line(each[:_LONGEST_LINE]), self._width, break_on_hyphens=False)
            self._kept += ((next(self._numbers), part, tone) for part in parts)
        if not self._is_draw_scheduled:
            self._is_draw_scheduled = True
            self.set_timer(_DRAW_SECONDS, self._draw)

    def _draw(self) -> None:
        follows, self._is_draw_scheduled = self.cursor >= len(self.rows) - 1, False
        self.show(list(self._kept))
        if follows:
            self.action_jump(-1)


class CommandView(View):
    is_running_command = var(False, init=False, bindings=True)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.output = CommandOutput()
        self.command: Worker[None] | None = None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "cancel":
            return self.is_running_command
        return not self.is_running_command and super().check_action(action, parameters)

    def watch_is_running_command(self, is_running: bool) -> None:
        self.add_class("busy")
        self.output.border_subtitle = words("▸ running · x cancels", ACCENT) if is_running else None

    def run_after_asking(self, arguments: Sequence[str], question: str) -> None:
        def on_line(line: str) -> None:
            self.is_running_command = True
            self.output.add(line)

        self.command = self.dashboard.run_cli(arguments, question, on_line, self.show_exit)

    def show_exit(self, code: int) -> None:
        if code == Refused.exit_code:
            self.output.add("✖ Refused by a guard rail.", "bad")
        elif code:
            self.output.add(f"✖ Failed, with exit code {code}.", "bad")
        else:
            self.output.add("✓ Done.", "good")
        self.is_running_command = False

    def action_cancel(self) -> None:
        if self.command:
            self.command.cancel()
        self.output.add("■ Cancelled. If a server had already stopped for it, the switch goes on.", "warn")
        self.is_running_command = False
