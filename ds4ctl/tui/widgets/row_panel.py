"""The base class of the panels that use Textual's line API, so that only visible rows cost anything."""

from collections.abc import Iterable
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip
from textual.widget import Widget

from ds4ctl.tui.wording import COLOURS


class RowPanel(Widget):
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
