"""A request as a row of a table. One that is in flight has a `phase`."""

from collections.abc import Callable

from ds4ctl.tui.feeds.feed import Json
from ds4ctl.tui.widgets.event_rows import time_column
from ds4ctl.tui.widgets.table import Column
from ds4ctl.tui.wording import number
from ds4ctl.units import format_duration, format_share

_SLOW_PREFILL_SECONDS = 10
ORDINARY_CAUSES = {
    "long-prompt": "The prompt had much new text, which no cache could have held.",
    "long-reply": "Most of the time went on writing the reply.",
    "slow-prefill": "Prefill ran far below its usual speed. Look for other load on the GPU, or for swapping.",
}
GOOD_ENDS = ("stop", "length", "tool_calls")
_SOURCES = {"live": ("memory", "good"), "disk": ("disk", "accent"), "cold": ("cold", "warn")}
_BAR = 6


def is_slow(request: Json) -> bool:
    if "cause" in request:
        return bool(request["cause"])
    return bool((request["prefill_seconds"] or 0) >= _SLOW_PREFILL_SECONDS)


def bar(part: int, whole: int, width: int) -> str:
    """Empty only for nothing, and full only for very nearly all."""
    filled = min(max(int(width * part / whole + 0.25), part > 0), width) if whole else 0
    return "━" * filled + "·" * (width - filled)


def source(request: Json) -> tuple[str, str]:
    return _SOURCES.get(request["source"], (request["source"], "plain"))


def _cached(request: Json) -> tuple[str, str]:
    cached, prompt = request["cached_tokens"], request["prompt_tokens"]
    tone = source(request)[1] if cached else "muted"
    return f"{bar(cached, prompt, _BAR)} {format_share(cached, prompt):>4}", tone


def _seconds(request: Json, field: str) -> tuple[str, str]:
    if request.get(field) is None:
        return "…" if "phase" in request else "n/a", "muted"
    return format_duration(request[field]), "warn" if is_slow(request) else "plain"


def _figure(field: str) -> Callable[[Json], tuple[str, str]]:
    return lambda request: (number(request.get(field)), "muted")


def remark(request: Json) -> tuple[str, str]:
    if request.get("phase") == "prefill":
        new = request["prompt_tokens"] - request["cached_tokens"]
        done, speed = request["prefilled_tokens"], request["prefill_speed"]
        left = f", ~{format_duration((new - done) / speed)} left" if speed else ""
        return f"▸ prefill {format_share(done, new) if new else ''}{left}", "accent"
    if "phase" in request:
        return "▸ generating", "accent"
    cause, lost = request.get("cause"), request.get("seconds_lost")
    if request["outcome"] not in GOOD_ENDS:
        parts = (request["error"] or request["outcome"], cause)
        return f"✖ {', '.join(filter(None, parts))}", "bad"
    if cause in ORDINARY_CAUSES:
        return f"◆ {cause}", "plain"
    if cause:
        return f"▲ {cause}" + (f" +{format_duration(lost)}" if lost else ""), "warn"
    return ("◆ long prefill", "plain") if is_slow(request) else ("", "plain")


def request_columns(clock: Callable[[], float]) -> list[Column[Json]]:
    return [
        time_column(clock),
        Column("Source", 6, source),
        Column("Prompt", 7, lambda request: number(request["prompt_tokens"]), right=True),
        Column("Cached", _BAR + 5, _cached),
        Column("Prefill", 7, lambda request: _seconds(request, "prefill_seconds"), right=True),
        Column("In t/s", 6, _figure("prefill_speed"), right=True, min_table_width=130),
        Column("Output", 6, _figure("output_tokens"), right=True, min_table_width=110),
        Column("Out t/s", 7, _figure("decode_speed"), right=True, min_table_width=130),
        Column("Total", 7, lambda request: _seconds(request, "seconds"), right=True, min_table_width=96),
        Column("Why slow", None, remark),
    ]
