"""The line that `/` opens."""

from textual.widgets import Input


class FilterBox(Input):
    def __init__(self, text: str, hint: str) -> None:
        super().__init__(text, placeholder=f"/ {hint}", compact=True)
        self.cursor_blink = False
