"""The boxes that open over a view."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Button, OptionList, Static

from ds4ctl.tui.widgets.panels import Prose, Scroller
from ds4ctl.tui.wording import ACCENT, MUTED, facts, lines, words


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)", "Yes"),
        Binding("n,escape,q", "dismiss(False)", "No"),
    ]
    AUTO_FOCUS = "#no"

    def __init__(self, question: str, command: str) -> None:
        super().__init__(classes="dialog")
        asked, mark, rest = question.partition("? ")
        text = words(asked + mark, "bold") + words(rest)
        self._text = lines(text, words(""), words("Runs: ", MUTED) + words(command, ACCENT))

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

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss(None)", "Close")]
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
        Binding("escape,q,enter,question_mark", "dismiss", "Close"),
        Binding("d", "diff", show=False),
    ]
    AUTO_FOCUS = "Scroller"

    def __init__(self, title: str, body: Content, on_diff: Callable[[], None] | None = None) -> None:
        """With `on_diff`, the key `d` closes the box and calls it."""
        super().__init__(classes="dialog details")
        self._box, self._on_diff = Scroller(prose := Prose(), classes="panel"), on_diff
        keys = facts(on_diff and "d shows where it parted", "↑ ↓ scroll", "esc closes")
        self._box.border_title, self._box.border_subtitle = words(title), keys
        prose.show(body)

    def compose(self) -> ComposeResult:
        yield self._box

    def action_diff(self) -> None:
        if self._on_diff:
            self.dismiss()
            self._on_diff()
