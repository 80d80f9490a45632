"""The Overview's words: the server, its request, the machine, the figures, and what to act on."""

from collections.abc import Sequence
from http import HTTPStatus
from itertools import islice
from typing import TypeGuard

from textual.content import Content
from textual.geometry import Size

from ds4ctl.api.events import GOOD_OUTCOMES, Event, ProxiedEvent, RequestEvent
from ds4ctl.api.findings import Finding
from ds4ctl.api.host import Gpu, HostReading
from ds4ctl.api.status import RunningRequest, Status, product_name
from ds4ctl.ledger.speeds import LEAST_PREFILLED
from ds4ctl.ledger.timeline import Bucket, Timeline
from ds4ctl.tui.feeds.feed import Outage
from ds4ctl.tui.wording import (
    ACCENT,
    BAD,
    COLOURS,
    MUTED,
    STATES,
    WARN,
    Figure,
    abbreviated,
    age,
    facts,
    lines,
    needing_attention,
    on_top,
    remedy_on_screen,
    speed,
    state_word,
    words,
    wrapped,
)
from ds4ctl.units import counted, format_duration, format_share, format_size, short_commit

TILES = {
    "hit-rate": "Hit rate",
    "hits": "Hits",
    "evictions": "Evictions",
    "deletions": "Deletions",
    "excursions": "Excursions",
    "saved": "Est. saved",
    "speed": "Prefill t/s",
}
_SOURCES = {"live": "from memory", "disk": "from disk"}
_NEARLY_FULL = 0.95
_CONTEXT_NEARLY_FULL, _CONTEXT_FULL = 0.9, 0.99


def _bar(share: float, width: int, colour: str) -> Content:
    filled = round(min(max(share, 0), 1) * width)
    return words("■" * filled, colour) + words("·" * (width - filled), MUTED)


def server_title(status: Status) -> Content:
    """The preset comes first, since a long file name is cut at the end of the border."""
    model, preset = status.server.model, status.server.preset
    return words(
        facts(preset and f"Preset {preset}", model.name.removesuffix(".gguf")) if model else "Server"
    )


def server_lines(
    status: Status,
    now: float,
    width: int,
    usual_speed: float | None,
    events: Sequence[Event] = (),
    has_fourth_line: bool = False,
) -> Content:
    server = status.server
    head = state_word(server.state)
    if server.since is not None:
        head += words(f" for {age(server.since, now)}")
    restarts = server.restarts and counted(server.restarts, "restart")
    head += words(f"  {server.url}" if server.url else "")
    shown = [
        head if has_fourth_line else head + words("  ") + _pin(status),
        _context_line(status) + words(f" · {restarts}" if restarts else "", MUTED),
        _activity_line(status, now, width, usual_speed) or _idle_line(status, events),
    ]
    if has_fourth_line:
        process = words(facts(server.backend, server.pid and f"pid {server.pid}"), MUTED)
        shown.append(words(" · ", MUTED).join(filter(None, (_pin(status), process))))
    return lines(*shown)


def _context_line(status: Status) -> Content:
    tokens, limit = status.context.tokens or 0, status.context.limit or status.server.ctx
    label = words("context ", MUTED)
    if not limit:
        return label + words(f"{tokens:,} tokens" if tokens else "n/a")
    share = tokens / limit
    colour = BAD if share >= _CONTEXT_FULL else WARN if share >= _CONTEXT_NEARLY_FULL else ""
    remark = " ▲ nearly full" if colour else ""
    return (
        label
        + _bar(share, 12, colour or ACCENT)
        + words(f" {format_share(tokens, limit)}{remark}", f"bold {colour}".strip())
        + words(f"  {tokens:,} of {limit:,} tokens")
    )


def _ends_a_request(event: Event) -> TypeGuard[RequestEvent | ProxiedEvent]:
    """Only the proxy knows of a request that was refused, since the server logs nothing then."""
    if isinstance(event, ProxiedEvent):
        return (event.status or 0) >= HTTPStatus.BAD_REQUEST
    return isinstance(event, RequestEvent) and not event.is_verification


def _ended_at(event: RequestEvent | ProxiedEvent) -> float:
    if isinstance(event, RequestEvent) and event.arrived_at and event.total_seconds is not None:
        return event.arrived_at + event.total_seconds
    return event.time


def _refusal(event: ProxiedEvent) -> str:
    if event.prompt_tokens and event.context_tokens:
        return f"refused, as its {event.prompt_tokens:,} tokens do not fit the context"
    return event.describe()


def _idle_line(status: Status, events: Sequence[Event]) -> Content:
    if status.server.state == "sleeping":
        return words("the model is unloaded, and the next request wakes it", MUTED)
    if status.server.state != "serving" and status.daemon:
        return words(status.server.reason, MUTED)
    if not status.totals:
        return Content()
    # A refusal can reach the ledger before the log has told of the request that ended ahead of it.
    if not (last := max(islice(filter(_ends_a_request, reversed(events)), 8), key=_ended_at, default=None)):
        return words("no request in flight", MUTED)
    if not isinstance(last, RequestEvent):
        return words(f"✖ last request: {_refusal(last)}", BAD)
    if last.outcome not in GOOD_OUTCOMES:
        return words("idle; last request: ", MUTED) + words(f"✖ {last.error or last.outcome}", WARN)
    # The speed of a short prefill is mostly overhead.
    prefill = last.uncached_tokens >= LEAST_PREFILLED and last.prefill_speed
    speeds = facts(
        f"{format_share(last.cached_tokens, last.prompt_tokens)} cached",
        prefill and f"prefill {speed(prefill)}",
        last.decode_speed and f"decode {speed(last.decode_speed)}",
    )
    return words("idle; last request: ", MUTED) + words(speeds)


def _pin(status: Status) -> Content:
    pin, server = status.pin, status.server
    if pin is None:
        return words(facts("not run by ds4ctl", server.reason), MUTED)
    if pin.mode == "packaged":
        return words("packaged server", MUTED)
    text = words(f"{pin.mode} ", MUTED) + words(short_commit(pin.commit), "bold")
    if server.commit not in (None, pin.commit):
        text += words(f" ▲ runs {short_commit(server.commit)}", WARN)
    return text + words(f" {on_top(pin.patches, pin.edits)}".rstrip(), WARN if pin.edits else MUTED)


def _activity_line(status: Status, now: float, width: int, usual_speed: float | None) -> Content:
    requests, activity = status.requests, status.daemon and status.daemon.activity
    held, sent = (status.proxy.held, status.proxy.open) if status.proxy else (0, 0)
    if held and not requests:
        why = activity or status.server.reason
        return words(f"‖ {counted(held, 'request')} waiting", WARN) + words(f" · {why}", MUTED)
    if not requests:
        # The server logs a request only after it has saved one checkpoint and loaded another.
        doing = facts(sent and f"{counted(sent, 'request')} at the server", activity)
        return words(f"▸ {doing}" if doing else "", ACCENT)
    request = requests[0]
    cached, prompt = request.cached_tokens, request.prompt_tokens
    source = f"{format_share(cached, prompt)} {_SOURCES[request.source]}" if cached else "cold"
    waiting = len(status.waiting)
    client = request.client and product_name(request.client) + (" has left" if request.client_left else "")
    rest = (
        client,
        waiting and f"{waiting} waiting",
        len(requests) > 1 and f"{len(requests) - 1} more",
        source,
    )
    so_far = f"{format_duration(now - request.started_at)} so far"
    if request.phase != "prefill":
        made = request.output_tokens and f" {counted(request.output_tokens, 'token')}"
        rate = request.decode_speed and speed(request.decode_speed)
        head = words(f"▸ generating{made or ''}", ACCENT)
        return head + words(f" · {facts(rate, *rest, so_far, activity)}", MUTED)
    new, done = prompt - cached, request.prefilled_tokens
    rate = new >= LEAST_PREFILLED and request.prefill_speed and speed(request.prefill_speed)
    return (
        words("▸ prefill ", ACCENT)
        + _bar(done / new if new else 1, max(min(width - 70, 40), 8), ACCENT)
        + words(f" {done:,} of {new:,} · ")
        + words(_eta(request, now, usual_speed) or so_far, "bold")
        + words(f" · {facts(rate, *rest, activity)}", MUTED)
    )


def _eta(request: RunningRequest, now: float, usual_speed: float | None) -> str | None:
    """The server reports once a chunk, so the time since its last report is taken off."""
    if not (rate := request.prefill_speed or usual_speed):
        return None
    left = request.prompt_tokens - request.cached_tokens - request.prefilled_tokens
    seconds = left / rate - max(now - request.updated_at, 0)
    if seconds < -max(left / rate, 5):
        return "ETA passed"
    return f"ETA {format_duration(seconds) if seconds >= 10 else f'{max(round(seconds), 1)}s'}"


def disconnected_lines(last: Status | None) -> Content:
    if not last:
        return lines(state_word("disconnected"), words("no daemon has answered yet"))
    seen = f"the server was last seen {last.server.state}, and the figures below are old"
    return lines(state_word("disconnected"), words(seen))


def _gpu_facts(gpu: Gpu) -> str:
    used, total = gpu.memory_used_bytes, gpu.memory_total_bytes
    heat, power = gpu.temperature_celsius, gpu.power_watts
    return facts(
        used is not None and format_size(used) + (f" of {format_size(total)}" if total else ""),
        heat is not None and f"{heat:.0f}°C",
        power is not None and f"{power:.0f} W",
    )


def _busiest(host: HostReading) -> Gpu | None:
    return max(host.gpus or [], key=lambda gpu: gpu.busy_percent or 0, default=None)


def server_memory(host: HostReading) -> int | None:
    """Where the GPU uses the machine's memory, the resident size can leave out what the driver holds."""
    on_gpus = sum(gpu.server_bytes or 0 for gpu in host.gpus or () if gpu.unified)
    return max(host.server.resident_bytes or 0, on_gpus) or None


def _server_share(host: HostReading) -> str:
    return f"server {format_size(size)}" if (size := server_memory(host)) else ""


def machine_lines(host: HostReading | None, width: int) -> Content:
    def meter(name: str, share: float | None, remark: str, warns: bool = True) -> Content:
        label = words(f"{name:<7}", MUTED)
        if share is None:
            return label + words("n/a") + words(f"  {remark}", MUTED)
        bar = _bar(share, max(min(width - 48, 24), 4), WARN if warns and share > _NEARLY_FULL else ACCENT)
        return label + bar + words(f" {share:>4.0%} ", "bold") + words(remark, MUTED)

    def room(name: str, free: int | None, total: int | None, remark: str = "") -> Content:
        if free is None or not total:
            return meter(name, None, "")
        return meter(name, 1 - free / total, facts(remark, f"{format_size(free)} free"))

    if not host:
        return lines(*(meter(name, None, "") for name in ("GPU", "Memory", "Swap", "Disk")))
    gpu, disk = _busiest(host), host.disk
    busy = gpu.busy_percent if gpu else None
    swap = host.swap_used_bytes
    swap_share = None if swap is None else swap / (host.swap_total_bytes or 1)
    return lines(
        meter("GPU", None if busy is None else busy / 100, _gpu_facts(gpu) if gpu else "", warns=False),
        room("Memory", host.memory_available_bytes, host.memory_total_bytes, _server_share(host)),
        meter("Swap", swap_share, "" if swap is None else f"{format_size(swap)} used", warns=False),
        room("Disk", disk.free_bytes, disk.total_bytes),
    )


def machine_in_brief(host: HostReading | None) -> str:
    if not host:
        return ""
    busy = gpu.busy_percent if (gpu := _busiest(host)) else None
    swap = host.swap_used_bytes
    return facts(
        busy is not None and f"GPU {busy:.0f}%",
        "memory: " + facts(_server_share(host), f"{format_size(host.memory_available_bytes)} free"),
        swap is not None and f"swap {format_size(swap)}",
    )


def figures(status: Status, timeline: Timeline, recent: Bucket) -> dict[str, Figure]:
    """Every figure covers the same time."""
    if status.totals is None:
        return dict.fromkeys(TILES, Figure("n/a", "needs --log"))
    is_over = bool(status.cache.excursion)
    cached = recent.memory_tokens + recent.disk_tokens
    prompt = cached + recent.prefilled_tokens
    saved, prefill = timeline.seconds_saved(recent), recent.prefill_speed
    # A full cache evicts all the time, which is wrong only when it takes what is needed.
    evicts_early = any(finding.id == "early-eviction" for finding in needing_attention(status))
    return {
        "hit-rate": Figure(format_share(cached, prompt), f"of {abbreviated(prompt)} tokens"),
        "hits": Figure(f"{recent.hits:,}", f"of {abbreviated(recent.requests)} sent"),
        "evictions": Figure(f"{recent.evictions:,}", "▲ too early", "warn")
        if evicts_early and recent.evictions
        else Figure(f"{recent.evictions:,}", "by the server"),
        "deletions": Figure(f"{recent.deletions:,}", "by ds4ctl"),
        "excursions": Figure(f"{recent.excursions + 1:,}", "▲ over now", "bad")
        if is_over
        else Figure(f"{recent.excursions:,}", "over budget"),
        "saved": Figure("n/a", "no speed yet")
        if saved is None
        else Figure(format_duration(saved), f"{format_duration(recent.seconds_lost)} lost"),
        "speed": Figure(f"{prefill:,.0f}" if prefill else "n/a", f"decode {speed(recent.decode_speed)}"),
    }


def _notice(glyph: str, tone: str, message: str, hint: str | None = None) -> list[Content]:
    first, *rest = message.splitlines() or [""]
    return [
        words(f"{glyph} {first}", f"bold {COLOURS[tone]}"),
        *map(words, rest),
        *([words(f"→ {hint}")] if hint else []),
    ]


def outage_notice(outage: Outage) -> Content:
    hint = f"{outage.hint} This screen connects by itself.".strip()
    return lines(*_notice("✖", "bad", outage.message, hint))


def _finding(finding: Finding, room: Size | None) -> list[Content]:
    lost = finding.seconds_lost
    head = words(f"▲ About {format_duration(lost)} lost. " if lost else "▲ ", f"bold {WARN}")
    text = head + words(finding.summary)
    remedy = words(f"→ {remedy_on_screen(finding)}", ACCENT)
    if not room:
        return [text + words(f" ({finding.id})", MUTED), remedy]
    cause = _cut(text, room.width, room.height - 1)
    return [*cause, *_cut(remedy, room.width, room.height - len(cause))]


def _cut(text: Content, width: int, height: int) -> list[Content]:
    rows = wrapped(text, width)
    if len(rows) > height:
        rows[height - 1 :] = [rows[height - 1].rstrip().truncate(width - 1) + "…"]
    return rows


def minor_findings(status: Status) -> Content:
    minor = [words(f"· {f.summary} → {remedy_on_screen(f)}", MUTED) for f in status.findings if f.is_minor]
    return lines(words(""), words("Too small to act on", "bold"), *minor) if minor else Content()


def notices(status: Status, room: Size | None = None) -> Content:
    """Whatever the operator should act on, each with its next step. Empty if all is well.

    A finding is cut to fit in `room`, where its cause comes before its remedy.
    """
    server, found = status.server, []
    state, failure = server.state, server.failure
    if state in ("failed", "backoff"):
        hint = (failure and failure.hint) or "`ds4ctl logs` has the rest; `ds4ctl start` tries again."
        found += _notice(*STATES[state], server.reason, hint)
    elif state == "stopped" and status.daemon and not status.daemon.activity:
        found += _notice("○", "warn", "The server is stopped.", "Start it with `ds4ctl start`.")
    if server.pending:
        waiting = f"Pending until the server is idle: {', '.join(server.pending)}."
        found += _notice("▲", "warn", waiting, "`ds4ctl restart` applies it now.")
    for warning in filter(None, (status.pin.reason if status.pin else None, *status.warnings)):
        found += _notice("▲", "warn", warning)
    # The log comes after the hints and is cut short, so that it cannot push them off the screen.
    found += [words(f"│ {line}", MUTED) for line in (failure.log[-3:] if failure else ())]
    for finding in needing_attention(status):
        found += [words("")] if found and not room else []
        found += _finding(finding, room)
    return lines(*found)
