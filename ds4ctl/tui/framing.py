"""Drawing a framed panel whose every row changes, at a fraction of the usual cost."""

from rich.segment import Segment
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget


class QuickRows(Widget):
    """Textual works out the border and padding anew for each row, which costs more than the row itself.

    They are the same for all rows, so here the first row lends them to the rest.
    """

    def set_extent(self, size: Size) -> None:
        """Assigning to `virtual_size` would lay out the whole screen, and draw the panel twice."""
        if size != self.virtual_size:
            self.set_reactive(Widget.virtual_size, size)
            self._scroll_update(size)

    def render_lines(self, crop: Region) -> list[Strip]:
        (width, height), gutter = self.outer_size, self.styles.gutter
        first, end = max(crop.y, gutter.top), min(crop.bottom, height - gutter.bottom)
        is_plain = self.styles.text_opacity == self.opacity == 1 and not self.get_line_filters()
        if end - first < 3 or crop.x or crop.width != width or not is_plain:
            return super().render_lines(crop)
        strips = super().render_lines(Region(0, crop.y, width, first + 1 - crop.y))
        left, _, right = strips[-1].divide([gutter.left, width - gutter.right, width])
        base, room = self.rich_style, width - gutter.width
        for y in range(first + 1, end):
            row = self.render_line(y - gutter.top).adjust_cell_length(room, base)
            filled = (s if s.style and s.style.bgcolor else Segment(s.text, base + s.style) for s in row)
            strips.append(Strip([*left, *filled, *right], width))
        return strips + super().render_lines(Region(0, end, width, crop.bottom - end))
