"""A request as a row of a table."""

from collections.abc import Callable

import msgspec
from msgspec.structs import asdict

from ds4ctl.api.events import GOOD_OUTCOMES, RequestEvent
from ds4ctl.api.status import RunningRequest, product_name
from ds4ctl.ledger.speeds import prefill_speed_of
from ds4ctl.tui.widgets.event_rows import time_cell
from ds4ctl.tui.widgets.table import Column
from ds4ctl.tui.wording import number
from ds4ctl.units import format_duration, format_share

_SLOW_PREFILL_SECONDS = 10
ORDINARY_CAUSES = {
    "queued": "Most of the time went on waiting behind other requests.",
    "held": "Most of the time went on waiting for the server to start or to wake.",
    "long-prompt": "The prompt had much new text, which no cache could have held.",
    "long-reply": "Most of the time went on writing the reply.",
    "slow-prefill": "Prefill ran far below its usual speed. Look for other load on the GPU, or for swapping.",
}
_SOURCES = {"live": ("memory", "good"), "disk": ("disk", "accent"), "cold": ("cold", "warn")}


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
    return not isinstance(request, OpenRequest) and (
        request.outcome not in GOOD_OUTCOMES or request.client_left
    )


def failure_of(request: RequestEvent) -> str | None:
    return request.error or ("the client left" if request.client_left else request.outcome)


def source(request: RequestEvent) -> tuple[str, str]:
    return _SOURCES.get(request.source, (request.source, "plain"))


def _cached(request: RequestEvent) -> tuple[str, str]:
    cached = request.cached_tokens
    return format_share(cached, request.prompt_tokens), source(request)[1] if cached else "muted"


def _duration(request: RequestEvent, seconds: float | None) -> tuple[str, str]:
    if seconds is None:
        return "…" if isinstance(request, OpenRequest) else "n/a", "muted"
    return format_duration(seconds), "warn" if is_slow(request) else "plain"


def _wait(request: RequestEvent) -> tuple[str, str]:
    seconds = request.wait_seconds or 0
    return format_duration(seconds) if seconds >= 0.1 else "", "warn" if request.cause in (
        "queued",
        "held",
    ) else "muted"


def _figure(value: float | None) -> tuple[str, str]:
    return number(value), "muted"


def remark(request: RequestEvent) -> tuple[str, str]:
    if isinstance(request, OpenRequest) and request.client_left:
        return "▸ its client left", "warn"
    if isinstance(request, OpenRequest) and request.phase == "prefill":
        new = request.uncached_tokens
        done, speed = request.prefilled_tokens, request.prefill_speed
        left = f", ~{format_duration((new - done) / speed)} left" if speed else ""
        return f"▸ prefill {format_share(done, new) if new else ''}{left}", "accent"
    if isinstance(request, OpenRequest):
        return "▸ generating", "accent"
    cause, lost = request.cause, request.seconds_lost
    if has_failed(request):
        parts = (failure_of(request), cause)
        return f"✖ {', '.join(filter(None, parts))}", "bad"
    if request.is_verification:
        return "ds4ctl's verification", "muted"
    if cause in ORDINARY_CAUSES:
        return f"◆ {request.cause_in_words}", "plain"
    if cause:
        return f"▲ {cause}" + (f" +{format_duration(lost)}" if lost else ""), "warn"
    return ("◆ long prefill", "plain") if is_slow(request) else ("", "plain")


def request_columns(clock: Callable[[], float]) -> list[Column[RequestEvent]]:
    return [
        Column("Time", 8, lambda request: time_cell(request, clock())),
        Column("Client", 10, lambda request: product_name(request.client or "")),
        Column("Source", 6, source, min_table_width=96),
        Column("Prompt", 7, lambda request: number(request.prompt_tokens), right=True, min_table_width=88),
        Column("Cached", 6, _cached, right=True),
        Column("Wait", 6, _wait, right=True),
        Column("Prefill", 7, lambda request: _duration(request, request.prefill_seconds), right=True),
        Column(
            "In t/s", 6, lambda request: _figure(prefill_speed_of(request)), right=True, min_table_width=145
        ),
        Column("Output", 6, lambda request: _figure(request.output_tokens), right=True, min_table_width=125),
        Column("Out t/s", 7, lambda request: _figure(request.decode_speed), right=True, min_table_width=145),
        Column(
            "Total",
            7,
            lambda request: _duration(request, request.total_seconds or request.seconds),
            right=True,
            min_table_width=106,
        ),
        Column("Why slow", None, remark),
    ]
