"""The Overview's charts. Each is worked out again only for new data."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import ClassVar

from rich.segment import Segment
from textual.content import Content

from ds4ctl.api.cache import CacheSummary
from ds4ctl.api.host import HostReading
from ds4ctl.ledger.timeline import Bucket, Timeline
from ds4ctl.text import one_line
from ds4ctl.tui.views.overview import plot
from ds4ctl.tui.views.overview.wording import server_memory
from ds4ctl.tui.widgets.panels import RowPanel
from ds4ctl.tui.wording import BAD, WARN, facts, speed, words
from ds4ctl.units import GIB, MIB, abbreviated, counted, format_share, format_size

_LEAST_COLUMNS = 10
# A reading is taken every 15 seconds, and stands for the time until the next.
_READING_HOLDS_SECONDS = 30


class Chart(RowPanel):
    COMPONENT_CLASSES: ClassVar[set[str]] = {"tone--frame", "tone--area"}

    def __init__(self) -> None:
        super().__init__(classes="panel chart")
        self.cache: CacheSummary | None = None
        self.readings: Sequence[HostReading] = ()
        self.total = Bucket()
        """What the legend counts. It is what the tiles count, since the bins cover a little less time."""
        self._bin_ends = range(0)
        self._rows: Sequence[plot.Row] = ()
        self._last_shown: tuple[Timeline, float, int, str] | None = None
        self._drawn_from: object = None

    def show(self, timeline: Timeline, now: float, span: int, placeholder: str) -> None:
        """A `placeholder` is shown in place of the chart, and says why there is nothing to draw."""
        self._last_shown = (timeline, now, span, placeholder)
        columns, height = self.size.width - plot.GUTTER, self.size.height - 1
        if not self.display or not self.size:
            return
        width = plot.round_seconds(span, max(columns, 1), timeline.step)
        end = (int(now) // width + 1) * width
        source = (timeline, end, span, placeholder, self.size, self.cache, self.readings, self.total)
        if source == self._drawn_from:
            return
        self._drawn_from, self._bin_ends = source, range(end - span + width, end + 1, width)
        bins = timeline.bins(end, width, span // width)
        title, legend = self.captions(self.total, plot.short_duration(span), plot.short_duration(width))
        # With no readings, zeros in the legend would pass for measurements.
        self.border_title, self.border_subtitle = title, None if placeholder else legend
        if placeholder or columns < _LEAST_COLUMNS or height < 1:
            rows: list[plot.Row] = [()] * ((self.size.height - 1) // 2)
            rows.append(((one_line(placeholder).center(self.size.width), "muted"),))
        else:
            rows = [*self.draw(bins, columns, height), plot.time_axis(span, columns)]
        self._rows = rows
        self.refresh()

    def on_resize(self) -> None:
        if self._last_shown:
            self.show(*self._last_shown)

    def row(self, y: int) -> list[Segment]:
        return (
            [Segment(text, self.tone_style(tone)) for text, tone in self._rows[y]]
            if y < len(self._rows)
            else []
        )

    def captions(self, total: Bucket, span: str, width: str) -> tuple[Content, Content]:
        """The title and the legend."""
        raise NotImplementedError

    def draw(self, bins: Sequence[Bucket], columns: int, height: int) -> list[plot.Row]:
        raise NotImplementedError


def _axis_top(*series: Sequence[float | None]) -> float:
    return plot.round_up(max(value or 0 for values in series for value in values))


class CacheChart(Chart):
    def captions(self, total: Bucket, span: str, width: str) -> tuple[Content, Content]:
        is_over = self.cache and self.cache.excursion
        # The ledger has an excursion only once it has ended.
        count = total.excursions + 1 if is_over else total.excursions
        excursions = words(f"▲ {counted(count, 'excursion')}", BAD if is_over else "")
        legend = words("__ budget", WARN) + words("  ") + excursions + words(f" in the last {span}")
        return words("Disk cache") + (_usage_label(self.cache) if self.cache else words("")), legend

    def draw(self, bins: Sequence[Bucket], columns: int, height: int) -> list[plot.Row]:
        budgets = [bucket.budget for bucket in bins]
        budgets[-1] = budgets[-1] or (self.cache.budget_bytes if self.cache else None)
        return plot.use_against_budget([bucket.peak for bucket in bins], budgets, columns, height)


def _usage_label(cache: CacheSummary) -> Content:
    used, budget = cache.bytes, cache.budget_bytes
    if used is None:
        return words(f": n/a of {format_size(budget)}")
    contents = words(f" · {counted(cache.entries or 0, 'checkpoint')}", "not bold")
    if not budget:
        return words(f": {format_size(used)}, the budget is not known") + contents
    head = words(f": {format_size(used)} of {format_size(budget)}, {format_share(used, budget)}")
    if used > budget:
        head += words(" OVER BUDGET", BAD)
    return head + contents


def _memory_in_use(host: HostReading) -> int | None:
    total, free = host.memory_total_bytes, host.memory_available_bytes
    return total - free if total and free is not None else None


class MemoryChart(Chart):
    def captions(self, total: Bucket, span: str, width: str) -> tuple[Content, Content]:
        host = self.readings[-1] if self.readings else HostReading()
        title = (
            f"Memory: {format_size(_memory_in_use(host))} of {format_size(host.memory_total_bytes)} in use"
        )
        now = facts(f"server {format_size(server_memory(host))}", f"swap {format_size(host.swap_used_bytes)}")
        return words(title if self.readings else "Memory"), words(f"{now} · keeps the last 1h")

    def _readings_by_bin(self) -> list[Sequence[HostReading]]:
        times, ends = [reading.time or 0 for reading in self.readings], self._bin_ends
        bins = []
        for end in ends:
            first, last = bisect_right(times, end - ends.step), bisect_right(times, end)
            if first == last and first and end - times[first - 1] <= _READING_HOLDS_SECONDS:
                first -= 1
            bins.append(self.readings[first:last])
        return bins

    def draw(self, bins: Sequence[Bucket], columns: int, height: int) -> list[plot.Row]:
        readings = self._readings_by_bin()
        server = [max((server_memory(host) or 0 for host in each), default=0) for each in readings]
        in_use = [max((_memory_in_use(host) or 0 for host in each), default=0) for each in readings]
        swap = [max((host.swap_used_bytes or 0 for host in each), default=0) for each in readings]
        total = max(MIB, *server, *(host.memory_total_bytes or 0 for host in self.readings))
        lanes = [
            plot.Lane("server", server, "accent", total),
            plot.Lane("in use", in_use, "muted", total),
            plot.Lane("swap", swap, "warn", plot.round_up(max(swap) / GIB) * GIB),
        ]
        return plot.lanes(lanes, columns, height, plot.size_label)


class TokenChart(Chart):
    def captions(self, total: Bucket, span: str, width: str) -> tuple[Content, Content]:
        legend = facts(
            f"last {span}: {abbreviated(total.memory_tokens)} memory",
            f"{abbreviated(total.disk_tokens)} disk",
            f"{abbreviated(total.prefilled_tokens)} prefilled",
        )
        return words(f"Prompt tokens per {width}"), words(legend)

    def draw(self, bins: Sequence[Bucket], columns: int, height: int) -> list[plot.Row]:
        series = {
            ("memory", "good"): [bucket.memory_tokens for bucket in bins],
            ("disk", "accent"): [bucket.disk_tokens for bucket in bins],
            ("prefilled", "warn"): [bucket.prefilled_tokens for bucket in bins],
        }
        top = _axis_top(*series.values())
        lanes = [plot.Lane(name, values, tone, top) for (name, tone), values in series.items()]
        return plot.lanes(lanes, columns, height, abbreviated)


class HitChart(Chart):
    def captions(self, total: Bucket, span: str, width: str) -> tuple[Content, Content]:
        legend = facts(
            f"last {span}: {counted(total.hits, 'hit')}",
            counted(total.evictions, "eviction"),
            counted(total.deletions, "deletion"),
        )
        return words(f"Hits and evictions per {width}"), words(legend)

    def draw(self, bins: Sequence[Bucket], columns: int, height: int) -> list[plot.Row]:
        series = {
            ("hits", "good"): [bucket.hits for bucket in bins],
            ("evictions", "bad"): [bucket.evictions for bucket in bins],
            ("deletions", "accent"): [bucket.deletions for bucket in bins],
        }
        lanes = [plot.Lane(name, values, tone, _axis_top(values)) for (name, tone), values in series.items()]
        return plot.lanes(lanes, columns, height, lambda number: f"{number:,.0f}")


class SpeedChart(Chart):
    def captions(self, total: Bucket, span: str, width: str) -> tuple[Content, Content]:
        legend = f"last {span}: prefill {speed(total.prefill_speed)} · decode {speed(total.decode_speed)}"
        return words(f"Speed, mean of each {width}"), words(legend)

    def draw(self, bins: Sequence[Bucket], columns: int, height: int) -> list[plot.Row]:
        series = {
            ("prefill", "warn"): [bucket.prefill_speed for bucket in bins],
            ("decode", "accent"): [bucket.decode_speed for bucket in bins],
        }
        lanes = [plot.Lane(name, values, tone, _axis_top(values)) for (name, tone), values in series.items()]
        return plot.lanes(lanes, columns, height, lambda top: f"{abbreviated(top)} t/s")
