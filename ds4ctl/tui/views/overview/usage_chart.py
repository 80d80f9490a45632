"""The time that requests took, as one bar for each day."""

from collections.abc import Sequence
from datetime import date, timedelta

from textual.content import Content

from ds4ctl.api.usage import UsageRow
from ds4ctl.tui.time_bar import time_bar, time_legend
from ds4ctl.tui.widgets.panels import Lines
from ds4ctl.tui.wording import MUTED, lines, words
from ds4ctl.units import abbreviated, format_duration

DAYS = 14
_LABELS_WIDTH = 34


def day_lines(days: Sequence[UsageRow], today: date, width: int, height: int) -> Content:
    """Today comes last. The chart has a week, and older days with work as far as there is room."""
    by_date = {day.name: day for day in days}
    dates = [today - timedelta(ago) for ago in reversed(range(min(height, DAYS)))]
    dates = [each for each in dates if str(each) >= (days[0].name or "") or (today - each).days < 7]
    longest = max((by_date[str(each)].time.whole for each in dates if str(each) in by_date), default=0)
    room, shown = max(width - _LABELS_WIDTH, 1), []
    for each in dates:
        line = words(f"{each:%a %d} ", MUTED)
        if day := by_date.get(str(each)):
            bar = time_bar(day.time, max(round(room * day.time.whole / (longest or 1)), 1))
            line += bar + words(f"{'':{room - len(bar)}} {format_duration(day.time.whole):>7}", "bold")
            line += words(f" {abbreviated(day.requests):>4} request{'s' * (day.requests != 1)}", MUTED)
        shown.append(line)
    return lines(*shown)


class UsageChart(Lines):
    def __init__(self) -> None:
        super().__init__("Usage by day", classes="panel chart")

    def show_days(self, days: Sequence[UsageRow], now: float, placeholder: str) -> None:
        if not days:
            self.show(words(placeholder or f"No requests in the last {DAYS} days.", MUTED))
            return
        self.show(day_lines(days, date.fromtimestamp(now), *self.size))
        legend = words("  ").join(time_legend(UsageRow.total(days).time, with_times=False))
        if legend.markup != self.border_subtitle:
            self.border_subtitle = legend
