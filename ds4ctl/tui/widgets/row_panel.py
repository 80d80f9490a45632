"""A framed panel that is drawn row by row, at a fraction of Textual's usual cost."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from ds4ctl.tui.wording import COLOURS


class _FramedRow(Strip):
    __slots__ = ()

    def divide(self, cuts: Iterable[int]) -> Sequence[Strip]:
        """An uncut Strip caches itself, a cycle that only the garbage collector can free."""
        cuts = list(cuts)
        return [self] if cuts == [self.cell_length] else super().divide(cuts)


class RowPanel(Widget):
    """Textual works out the border and padding anew for each row, which costs more than the row itself.

    Here the first row lends them to the rest, and a row that has only moved is not drawn again.
    """

    COMPONENT_CLASSES: ClassVar[set[str]] = {f"tone--{name}" for name in COLOURS}
    DEFAULT_CSS = """
    Rows > .tone--plain { color: $foreground; }
    Rows > .tone--muted { color: $muted; }
    Rows > .tone--accent { color: $primary; }
    Rows > .tone--good { color: $success; }
    Rows > .tone--warn { color: $warning; }
    Rows > .tone--bad { color: $error; text-style: bold; }
    """

    row_width: int
    _frame: object = None
    _drawn: dict[tuple[Segment, ...], Strip]

    @cached_property
    def looks(self) -> dict[str, Style]:
        """By tone, for each component class `tone--NAME`. Textual would look them up at every refresh."""
        classes = (name for kind in type(self).__mro__ for name in vars(kind).get("COMPONENT_CLASSES", ()))
        tones = (name for name in classes if name.startswith("tone--"))
        return {name.removeprefix("tone--"): self.get_component_rich_style(name) for name in tones}

    def notify_style_update(self) -> None:
        super().notify_style_update()
        vars(self).pop("looks", None)

    def row(self, y: int) -> Iterable[Segment]:
        """It is cut or padded to `row_width`."""
        raise NotImplementedError

    def set_extent(self, size: Size) -> None:
        """Assigning to `virtual_size` would lay out the whole screen, and draw the panel twice."""
        if size != self.virtual_size:
            self.set_reactive(Widget.virtual_size, size)
            self._scroll_update(size)

    def render_line(self, y: int) -> Strip:
        return Strip(self.row(y)).adjust_cell_length(self.row_width, self.looks["plain"])

    def render_lines(self, crop: Region) -> list[Strip]:
        self.row_width = self.scrollable_content_region.width
        (width, height), gutter = self.outer_size, self.styles.gutter
        first, end = max(crop.y, gutter.top), min(crop.bottom, height - gutter.bottom)
        is_plain = self.styles.text_opacity == self.opacity == 1 and not self.get_line_filters()
        if end - first < 3 or crop.x or crop.width != width or not is_plain:
            return super().render_lines(crop)
        strips = super().render_lines(Region(0, crop.y, width, first + 1 - crop.y))
        left, _, right = map(tuple, strips[-1].divide([gutter.left, width - gutter.right, width]))
        frame = (left, right, width, self.looks["plain"])
        before = self._drawn if frame == self._frame else {}
        self._frame, self._drawn = frame, {}
        for y in range(first + 1, end):
            row = tuple(self.row(y - gutter.top))
            if (strip := before.get(row)) is None:
                inside = Segment.adjust_line_length(list(row), width - gutter.width, self.looks["plain"])
                strip = _FramedRow([*left, *inside, *right], width)
            self._drawn[row] = strip
            strips.append(strip)
        return strips + super().render_lines(Region(0, end, width, crop.bottom - end))
