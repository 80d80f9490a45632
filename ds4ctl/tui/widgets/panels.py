"""Small widgets that are drawn again only when what they show has changed."""

from collections.abc import Iterable
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.geometry import Size
from textual.strip import Strip
from textual.widget import Widget

from ds4ctl.tui import wording
from ds4ctl.tui.wording import COLOURS


class Lines(Widget):
    """Text that is cut at the right edge."""

    def __init__(self, title: str | None = None, *, id: str | None = None, classes: str = "") -> None:
        super().__init__(id=id, classes=classes, markup=False)
        self.border_title = title
        self._lines, self._footnote = Content(), ""

    def show(self, lines: Content, resize: bool = False) -> None:
        if not lines.is_same(self._lines):
            self._lines = lines
            self.refresh(layout=resize)

    def set_title(self, title: Content) -> None:
        if title.markup != self.border_title:
            self.border_title = title

    def set_footnote(self, text: str) -> None:
        if text != self._footnote:
            self._footnote, self.border_subtitle = text, wording.words(text)

    def render(self) -> Content:
        return self._lines


class Prose(Lines):
    """Lines that wrap."""

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(wording.wrapped(self._lines, width))

    def render(self) -> Content:
        return wording.lines(*wording.wrapped(self._lines, self.size.width))


class Scroller(VerticalScroll):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "scroll_down", show=False),
        Binding("k", "scroll_up", show=False),
        Binding("g", "scroll_home", show=False),
        Binding("G", "scroll_end", show=False),
    ]


class Tile(Lines):
    """One figure, with a remark under it."""

    def show_figure(self, figure: wording.Figure, period: str) -> None:
        self.set_footnote(period)
        value = wording.words(figure.value, f"bold {COLOURS[figure.tone]}".strip())
        self.show(wording.lines(value, wording.words(figure.remark, wording.MUTED)))


class RowPanel(Widget):
    """Uses Textual's line API, so that only visible rows cost anything."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {f"tone--{name}" for name in COLOURS}

    @property
    def row_width(self) -> int:
        return self.scrollable_content_region.width

    def tone_style(self, tone: str) -> Style:
        """The style that the stylesheet gives to the component class `tone--NAME`."""
        return self.get_component_rich_style(f"tone--{tone}")

    def row(self, y: int) -> Iterable[Segment]:
        """The row is then cut or padded to `row_width`."""
        raise NotImplementedError

    def render_line(self, y: int) -> Strip:
        return Strip(self.row(y)).adjust_cell_length(self.row_width, self.tone_style("plain"))
