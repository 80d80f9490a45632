"""The boxes that open over a view."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Button, Static

from ds4ctl.tui.wording import ACCENT, MUTED, lines, words


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)", "Yes"),
        Binding("n,escape,q", "dismiss(False)", "No"),
    ]
    AUTO_FOCUS = "#no"

    def __init__(self, question: str, command: str) -> None:
        super().__init__(classes="dialog")
        self._text = lines(
            words(question, "bold"), words(""), words("Runs: ", MUTED) + words(command, ACCENT)
        )

    def compose(self) -> ComposeResult:
        with Vertical(classes="panel"):
            yield Static(self._text)
            with Horizontal():
                yield Button("y  Yes", id="yes", variant="error", compact=True)
                yield Button("n  No", id="no", compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id == "yes")


class Details(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q,enter,question_mark", "dismiss", "Close"),
        Binding("j", "scroll(1)", show=False),
        Binding("k", "scroll(-1)", show=False),
    ]
    AUTO_FOCUS = "VerticalScroll"

    def __init__(self, title: str, body: Content) -> None:
        super().__init__(classes="dialog details")
        self._box = VerticalScroll(Static(body), classes="panel")
        self._box.border_title, self._box.border_subtitle = words(title), "esc closes"

    def compose(self) -> ComposeResult:
        yield self._box

    def action_scroll(self, rows: int) -> None:
        self._box.scroll_relative(y=rows, animate=False)


def fields(pairs: list[tuple[str, str]]) -> Content:
    width = max((len(label) for label, _ in pairs), default=0) + 2
    return lines(*(words(label.ljust(width), MUTED) + words(value) for label, value in pairs))
