"""The boxes that open over a view."""

from collections.abc import Sequence
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Button, OptionList, Static

from ds4ctl.tui.widgets.panels import Prose, Scroller
from ds4ctl.tui.wording import ACCENT, MUTED, lines, words


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)", "Yes", id="dialog.yes"),
        Binding("n,escape,q", "dismiss(False)", "No", id="dialog.no"),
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

    @on(Button.Pressed)
    def _answer(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id == "yes")


class Choice(ModalScreen[int | None]):
    """Gives the index of the chosen option, or None."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q", "dismiss(None)", "Close", id="dialog.cancel")
    ]
    AUTO_FOCUS = "OptionList"

    def __init__(self, title: str, options: Sequence[str]) -> None:
        super().__init__(classes="dialog")
        self._box = Vertical(OptionList(*map(words, options)), classes="panel")
        self._box.border_title, self._box.border_subtitle = words(title), "enter chooses · esc closes"

    def compose(self) -> ComposeResult:
        yield self._box

    @on(OptionList.OptionSelected)
    def _answer(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_index)


class Details(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q,enter,question_mark", "dismiss", "Close", id="dialog.dismiss")
    ]
    AUTO_FOCUS = "Scroller"

    def __init__(self, title: str, body: Content) -> None:
        super().__init__(classes="dialog details")
        self._box = Scroller(prose := Prose(), classes="panel")
        self._box.border_title, self._box.border_subtitle = words(title), "↑ ↓ scroll · esc closes"
        prose.show(body)

    def compose(self) -> ComposeResult:
        yield self._box
