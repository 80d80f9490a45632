import random

import pytest

from ds4ctl.tui.views.overview import plot
from ds4ctl.units import GIB, MIB, parse_size


def text(rows):
    return ["".join(run for run, _ in row) for row in rows]


def test_the_cache_chart_fits_and_marks_exactly_the_columns_that_went_over():
    chance = random.Random(0)
    for _ in range(500):
        budget, columns, height = (
            chance.randint(MIB, 900 * GIB),
            chance.randint(10, 90),
            chance.randint(1, 25),
        )
        choices = [None, 0, 1, budget, budget + 1, chance.randint(0, budget * chance.choice([1, 2, 50]))]
        peaks = chance.choices(choices, k=columns)
        budgets = [budget] * columns
        rows = text(plot.use_against_budget(peaks, budgets, columns, height))
        assert [len(row) for row in rows] == [plot.GUTTER + columns] * height
        for at, peak in enumerate(peaks):
            column = "".join(row[plot.GUTTER + at] for row in rows)
            assert ("▲" in column) == ((peak or 0) > budget)


@pytest.mark.parametrize("height", range(2, 30))
def test_the_budget_line_is_labelled_with_the_budget(height):
    rows = text(plot.use_against_budget([5 * GIB] * 20, [32 * GIB] * 20, 20, height))
    (line,) = (row for row in rows if "_" in row)
    assert parse_size(line.partition("┤")[0]) == 32 * GIB


def test_lanes_fit_and_have_a_name_and_a_scale_without_colour():
    for height in range(3, 30):
        series = [plot.Lane(name, [0, 1, None, 400], "good", 400) for name in ("one", "two", "three")]
        rows = text(plot.lanes(series, 40, height, "{:.0f}".format))
        assert [len(row) for row in rows] == [plot.GUTTER + 40] * height
        assert all(lane.name in "".join(rows) for lane in series)
        assert "".join(rows).count("400") == "".join(rows).count("▁" * 10) == 3
        assert {row[: plot.GUTTER - 1].strip() for row in rows} <= {"400", "0", ""}


@pytest.mark.parametrize("height", [1, 2])
def test_with_fewer_rows_than_lanes_the_first_are_drawn(height):
    series = [plot.Lane(name, [400], "good", 400) for name in ("one", "two", "three")]
    rows = text(plot.lanes(series, 40, height, "{:.0f}".format))
    assert [row.split()[2] for row in rows] == ["one", "two"][:height]
    assert all(row.endswith("█") for row in rows)


@pytest.mark.parametrize(("value", "top"), [(0, 1), (1, 1), (7, 8), (101, 200), (34_527, 40_000)])
def test_scales_are_round(value, top):
    assert plot.round_up(value) == top


def test_the_time_axis_has_round_ticks():
    assert text([plot.time_axis(7 * 86400, 80)])[0].replace("─", "").split() == [
        *("└", "-7d", "-6d", "-5d", "-4d", "-3d", "-2d", "-1d", "now")
    ]
