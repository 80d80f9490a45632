"""What surrounds every view: the header with its tabs, the filter box and the footer."""

from collections.abc import Mapping

from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalGroup
from textual.content import Content
from textual.reactive import var
from textual.widgets import Footer, Input, Tab, Tabs

from ds4ctl.tui.session import Session
from ds4ctl.tui.widgets.panels import Lines
from ds4ctl.tui.wording import ACCENT, MUTED, WARN, needing_attention, queue_in_brief, state_word, words
from ds4ctl.units import counted

_TAB_PADDING = 2


class Header(VerticalGroup):
    filter = var("", init=False)

    def __init__(self, session: Session, view_keys: Mapping[str, int]) -> None:
        super().__init__()
        self._session = session
        self._health, self._filter_label, self._caption = Lines(), Lines(id="filter"), Lines(id="caption")
        tabs = [Tab(f"{number} {name}", id=name) for name, number in view_keys.items()]
        self.tabs = Tabs(*tabs)
        # The keys belong to the current view, also after a click on a tab.
        self.tabs.can_focus = False
        self.tabs.styles.width = sum(len(tab.label) + _TAB_PADDING for tab in tabs)

    def compose(self) -> ComposeResult:
        yield self._health
        yield Horizontal(self.tabs, self._filter_label)
        if self._session.caption:
            yield self._caption

    def watch_filter(self, text: str) -> None:
        self._filter_label.show(words(f"/{text}" if text else ""))

    def show_session(self) -> None:
        self._health.show(self._health_line())
        if self._session.caption:
            self._caption.show(words(self._session.caption()))

    def _health_line(self) -> Content:
        session, status = self._session, self._session.status
        parts = [words(" ds4ctl", f"bold {ACCENT}")]
        if session.simulated:
            parts.append(words(" simulated ", f"bold $background on {WARN}"))
        if session.outage or not status:
            parts.append(state_word("disconnected" if session.outage else "connecting"))
        else:
            parts.append(state_word(status.server.state))
            if queue := queue_in_brief(status, session.clock()):
                parts.append(words(f"‖ {queue}", WARN))
            if findings := needing_attention(status):
                parts.append(words(f"▲ {counted(len(findings), 'finding')}", WARN))
        if session.readonly:
            parts.append(words("read-only", MUTED))
        return words("  ").join([*parts, words(session.feed.title, MUTED)])


class FilterBox(Input):
    def __init__(self, text: str, hint: str) -> None:
        super().__init__(text, placeholder=f"/ {hint}", compact=True)
        self.cursor_blink = False


class KeyFooter(Footer):
    _built_for: object = None

    async def recompose(self) -> None:
        """Textual asks for this at every change of focus, and it mounts a new widget for each key."""
        keys = [(active.binding, active.enabled) for active in self.screen.active_bindings.values()]
        if (keys, self.show_command_palette) == self._built_for:
            return
        self._built_for = (keys, self.show_command_palette)
        await super().recompose()
        # Each key is bound to `compact`, and Textual 8.2 frees removed keys only when `compact` is set.
        # Without this, every change of view would keep about 200 KiB.
        self.mutate_reactive(Footer.compact)
