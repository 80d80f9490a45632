"""A request as a row of a table."""

from collections.abc import Callable

import msgspec
from msgspec.structs import asdict

from ds4ctl.api.events import GOOD_OUTCOMES, RequestEvent
from ds4ctl.api.status import RunningRequest
from ds4ctl.tui.widgets.event_rows import time_cell
from ds4ctl.tui.widgets.table import Column
from ds4ctl.tui.wording import number
from ds4ctl.units import format_duration, format_share

_SLOW_PREFILL_SECONDS = 10
ORDINARY_CAUSES = {
    "long-prompt": "The prompt had much new text, which no cache could have held.",
    "long-reply": "Most of the time went on writing the reply.",
    "slow-prefill": "Prefill ran far below its usual speed. Look for other load on the GPU, or for swapping.",
}
_SOURCES = {"live": ("memory", "good"), "disk": ("disk", "accent"), "cold": ("cold", "warn")}
_BAR = 6


class OpenRequest(RequestEvent, kw_only=True):
    """A request in flight, in the shape of the event that it will become."""

    phase: str

    @classmethod
    def of(cls, request: RunningRequest, number: int) -> "OpenRequest":
        """The id is negative, so that it differs from every id in the ledger."""
        return msgspec.convert(asdict(request) | {"id": -number, "time": request.started_at}, cls)


def is_slow(request: RequestEvent) -> bool:
    return bool(request.cause) or (request.prefill_seconds or 0) >= _SLOW_PREFILL_SECONDS


def has_failed(request: RequestEvent) -> bool:
    return not isinstance(request, OpenRequest) and request.outcome not in GOOD_OUTCOMES


def bar(part: int, whole: int, width: int) -> str:
    """The bar is empty only if `part` is 0, and full only if `part` is very nearly `whole`."""
    filled = min(max(int(width * part / whole + 0.25), 1 if part else 0), width) if whole else 0
    return "━" * filled + "·" * (width - filled)


def source(request: RequestEvent) -> tuple[str, str]:
    return _SOURCES.get(request.source, (request.source, "plain"))


def _cached(request: RequestEvent) -> tuple[str, str]:
    cached, prompt = request.cached_tokens, request.prompt_tokens
    tone = source(request)[1] if cached else "muted"
    return f"{bar(cached, prompt, _BAR)} {format_share(cached, prompt):>4}", tone


def _duration(request: RequestEvent, seconds: float | None) -> tuple[str, str]:
    if seconds is None:
        return "…" if isinstance(request, OpenRequest) else "n/a", "muted"
    return format_duration(seconds), "warn" if is_slow(request) else "plain"


def _figure(value: float | None) -> tuple[str, str]:
    return number(value), "muted"


def remark(request: RequestEvent) -> tuple[str, str]:
    if isinstance(request, OpenRequest) and request.phase == "prefill":
        new = request.uncached_tokens
        done, speed = request.prefilled_tokens, request.prefill_speed
        left = f", ~{format_duration((new - done) / speed)} left" if speed else ""
        return f"▸ prefill {format_share(done, new) if new else ''}{left}", "accent"
    if isinstance(request, OpenRequest):
        return "▸ generating", "accent"
    cause, lost = request.cause, request.seconds_lost
    if has_failed(request):
        parts = (request.error or request.outcome, cause)
        return f"✖ {', '.join(filter(None, parts))}", "bad"
    if request.is_verification:
        return "ds4ctl's verification", "muted"
    if cause in ORDINARY_CAUSES:
        return f"◆ {cause}", "plain"
    if cause:
        return f"▲ {cause}" + (f" +{format_duration(lost)}" if lost else ""), "warn"
    return ("◆ long prefill", "plain") if is_slow(request) else ("", "plain")


def request_columns(clock: Callable[[], float]) -> list[Column[RequestEvent]]:
    return [
        Column("Time", 8, lambda request: time_cell(request, clock())),
        Column("Source", 6, source),
        Column("Prompt", 7, lambda request: number(request.prompt_tokens), right=True),
        Column("Cached", _BAR + 5, _cached),
        Column("Prefill", 7, lambda request: _duration(request, request.prefill_seconds), right=True),
        Column("In t/s", 6, lambda request: _figure(request.prefill_speed), right=True, min_table_width=130),
        Column("Output", 6, lambda request: _figure(request.output_tokens), right=True, min_table_width=110),
        Column("Out t/s", 7, lambda request: _figure(request.decode_speed), right=True, min_table_width=130),
        Column(
            "Total", 7, lambda request: _duration(request, request.seconds), right=True, min_table_width=96
        ),
        Column("Why slow", None, remark),
    ]
