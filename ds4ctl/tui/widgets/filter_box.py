"""The line that `/` opens."""

from collections.abc import Callable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widgets import Input


class FilterBox(Input):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "cancel", "Clear")]

    def __init__(
        self, text: str, hint: str, on_text: Callable[[str], None], on_close: Callable[[], None]
    ) -> None:
        super().__init__(text, placeholder=f"/ {hint}", compact=True)
        self.cursor_blink = False
        self._on_text, self._on_close = on_text, on_close

    def on_input_changed(self, event: Input.Changed) -> None:
        self._on_text(event.value)

    def on_input_submitted(self) -> None:
        self._on_close()
        self.remove()

    def action_cancel(self) -> None:
        self._on_text("")
        self.on_input_submitted()
