"""The keys at the foot of the screen.

Textual's footer mounts a widget for each key at every change of focus, which doubles the cost of a key press.
"""

from textual import events
from textual.binding import Binding
from textual.content import Content

from ds4ctl.tui.widgets.panels import Lines
from ds4ctl.tui.wording import ACCENT, words

_PALETTE = Binding("ctrl+p", "command_palette", "palette")


class KeyBar(Lines):
    DEFAULT_CSS = "Keys { dock: bottom; height: 1; background: $panel; }"

    def __init__(self) -> None:
        super().__init__()
        self._spots: list[tuple[range, str]] = []

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _screen: self._list())

    def on_resize(self) -> None:
        self._list()

    def _list(self) -> None:
        by_action: dict[str, Binding] = {}
        for _, binding, enabled, _ in self.screen.active_bindings.values():
            if binding.show and enabled:
                by_action.setdefault(binding.action, binding)
        line, self._spots = Content(), []
        for binding in (*by_action.values(), _PALETTE):
            label = words(f" {self.app.get_key_display(binding)}", f"bold {ACCENT}")
            label += words(f" {binding.description} ")
            if binding is _PALETTE:
                if (spare := self.size.width - line.cell_length - label.cell_length) < 0:
                    break
                line += words(" " * spare)
            self._spots.append((range(line.cell_length, line.cell_length + label.cell_length), binding.key))
            line += label
        self.show(line)

    def on_click(self, event: events.Click) -> None:
        for columns, key in self._spots:
            if event.x in columns:
                self.app.simulate_key(key)
