"""Charts as rows of text. No widget and no clock, so that the same data always gives the same rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from ds4ctl.units import GIB, MIB

Row = tuple[tuple[str, str], ...]
"""Runs of text, each with its tone."""

GUTTER = 11
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_ROUND = (1, 2, 3, 4, 5, 6, 8, 10)
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_ROUND_SECONDS = (
    *(1, 2, 5, 10, 15, 30),
    *(minutes * _MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * _HOUR for hours in (1, 2, 3, 6, 12, 24)),
)
_ROOM_FOR_A_TIME = 10


@dataclass(frozen=True)
class Lane:
    name: str
    values: Sequence[float | None]
    tone: str
    top: float


def round_up(value: float) -> float:
    """The next number that reads well on an axis, and at least 1."""
    power = 10 ** math.floor(math.log10(max(value, 1)))
    return float(next(factor * power for factor in _ROUND if factor * power >= value))


def short_duration(seconds: int) -> str:
    unit, size = next(
        (unit, size)
        for unit, size in (("d", _DAY), ("h", _HOUR), ("m", _MINUTE), ("s", 1))
        if seconds % size == 0
    )
    return f"{seconds // size}{unit}"


def round_seconds(span: int, most: int, step: int = 1) -> int:
    """The shortest round multiple of `step` that cuts the span evenly into at most `most` parts."""
    fitting = (s for s in _ROUND_SECONDS if s % step == 0 and span % s == 0 and span // s <= most)
    return next(fitting, span)


def _value_index_by_column(count: int, columns: int) -> list[int]:
    return [column * count // columns for column in range(columns)]


def _eighths(value: float | None, per_row: float) -> int:
    """A value above zero gets at least one eighth, so that it is visible."""
    return max(round(8 * value / per_row), 1) if value else 0


def _cell(eighths: int, row: int) -> str:
    return _EIGHTHS[min(max(eighths - 8 * row, 0), 8)]


def _row(label: str, label_tone: str, axis: str, cells: Sequence[tuple[str, str]]) -> Row:
    runs = (("".join(glyph for glyph, _ in run), tone) for tone, run in groupby(cells, lambda cell: cell[1]))
    return ((f"{label:>{GUTTER - 2}} ", label_tone), (axis, "frame"), *runs)


def time_axis(span: int, columns: int) -> Row:
    every = round_seconds(span, max(columns // _ROOM_FOR_A_TIME, 1))
    cells = [("─", "frame")] * columns
    for ago in range(0, span + 1, every):
        label = f" -{short_duration(ago)} " if ago else " now"
        start = max(min(columns * (span - ago) // span - len(label) // 2, columns - len(label)), 0)
        cells[start : start + len(label)] = [(letter, "muted") for letter in label]
    return _row("", "muted", "└", cells)


def lanes(series: Sequence[Lane], columns: int, height: int, label: Callable[[float], str]) -> list[Row]:
    """One strip of bars for each series, with its name and its scale. With too few rows, the first stay."""
    series = series[:height]
    gaps = len(series) - 1
    has_gaps = height - gaps >= 3 * len(series) or height % len(series) == gaps
    lane_height, spare = divmod(height - gaps if has_gaps else height, len(series))
    blank = _row("", "muted", "│", [(" " * columns, "muted")])
    rows = [blank] * spare
    for lane in series:
        if has_gaps and lane is not series[0]:
            rows.append(blank)
        heights = [
            _eighths(lane.values[at], lane.top / lane_height)
            for at in _value_index_by_column(len(lane.values), columns)
        ]
        for row in reversed(range(lane_height)):
            cells = [(_cell(e, row), lane.tone) if e or row else ("_", "frame") for e in heights]
            if is_top := row == lane_height - 1:
                # The name stands inside the chart, so that the margin holds only the scale.
                name = f" {lane.name} "[:columns]
                cells[: len(name)] = [(letter, lane.tone) for letter in name]
            tick = label(lane.top) if is_top else "0" if has_gaps and not row else ""
            rows.append(_row(tick, "muted", "┤" if tick else "│", cells))
    return rows


def size_label(size: float) -> str:
    unit, name = (GIB, "GiB") if size >= GIB else (MIB, "MiB")
    places = 2 if size < 10 * unit else 1 if size < 1000 * unit else 0
    return f"{round(size / unit, places):g} {name}" if size else "0"


def _size_scale(peak: int, budget: int | None, height: int) -> tuple[float, int]:
    """Bytes in a row, and rows between ticks. The budget falls between two rows, with room above it."""
    if budget and (below := min(height - 1, height * budget // max(peak, 1))):
        below -= below % 2 if below > 6 else 0
        return budget / below, below // (4 if below % 4 == 0 and below > 4 else 2 if below % 2 == 0 else 1)
    every = 2 if height > 2 else 1
    least = max(peak / height * every, MIB)
    return 2 ** math.ceil(math.log2(least)) / every, every


def use_against_budget(
    peaks: Sequence[int | None], budgets: Sequence[int | None], columns: int, height: int
) -> list[Row]:
    """An area under the budget line. A column that went over is hatched, with a mark on its top.

    A row's label is the size at its foot. The scale fits the last budget.
    """
    highest = max((peak or 0 for peak in peaks), default=0)
    budget = budgets[-1]
    per_row, every = _size_scale(max(highest, *(b or 0 for b in budgets)), budget, height)
    shapes = []
    for peak, limit in zip(peaks, budgets, strict=True):
        limit = limit or budget
        line = min(round(limit / per_row), height - 1) if limit else None
        eighths = _eighths(peak, per_row)
        is_over = bool(peak and limit and peak > limit)
        if line is not None and limit and not is_over and line * per_row >= limit - 1:
            eighths = min(eighths, 8 * line)
        column = [(_cell(eighths, row), "area") for row in range(height)]
        if line is not None and is_over:
            top = min(max((eighths - 1) // 8, line), height - 1)
            column[line : top + 1] = [("▒", "bad")] * (top - line) + [("▲", "bad")]
        elif line is not None and column[line][0] == " ":
            column[line] = ("_", "warn")
        shapes.append(column)
    shown = [shapes[at] for at in _value_index_by_column(len(shapes), columns)]
    rows = []
    for row in reversed(range(height)):
        is_tick, is_budget = row % every == 0, bool(budget and math.isclose(row * per_row, budget))
        label = size_label(row * per_row) if is_tick else ""
        cells = [shape[row] for shape in shown]
        rows.append(_row(label, "warn" if is_budget else "muted", "┤" if is_tick else "│", cells))
    return rows
