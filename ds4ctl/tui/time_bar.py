"""Where time went, as one bar of its parts. Each part has a pattern, so the bar needs no colour."""

from textual.content import Content

from ds4ctl.api.usage import TimeSplit
from ds4ctl.tui.wording import ACCENT, GOOD, WARN, brief_time, stacked_bar, words

_LOOKS = (("█", WARN), ("░", "$foreground"), ("▓", ACCENT), ("▒", GOOD))


def time_bar(split: TimeSplit, width: int) -> Content:
    return stacked_bar(list(split.parts.values()), _LOOKS, width)


def time_legend(split: TimeSplit, with_times: bool = True) -> list[Content]:
    """One entry for each part that took any time."""
    return [
        words(f"{pattern} ", colour) + words(f"{name} {brief_time(seconds)}" if with_times else name)
        for (name, seconds), (pattern, colour) in zip(split.parts.items(), _LOOKS, strict=True)
        if seconds >= 0.001
    ]
