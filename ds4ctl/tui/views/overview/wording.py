"""The Overview's words: the server, its request, the machine, the figures, and what to act on."""

from textual.content import Content
from textual.geometry import Size

from ds4ctl.api.findings import Finding
from ds4ctl.api.host import Gpu, HostReading
from ds4ctl.api.status import Request, Status, model_label
from ds4ctl.cache.ledger.timeline import Timeline
from ds4ctl.tui.feeds.feed import Outage
from ds4ctl.tui.wording import (
    ACCENT,
    COLOURS,
    MUTED,
    STATES,
    WARN,
    Figure,
    abbreviated,
    facts,
    lines,
    number,
    on_top,
    speed,
    state_word,
    words,
    wrapped,
)
from ds4ctl.units import counted, format_duration, format_share, format_size, short_commit

_SOURCES = {"live": "from memory", "disk": "from disk"}
_NEARLY_FULL = 0.95


def _age(seconds: float) -> str:
    """Past the first minute the age changes once a minute, so that an idle screen is rarely drawn."""
    if seconds < 60:
        return f"{max(int(seconds), 0)}s"
    return f"{int(seconds // 60)}m" if seconds < 3600 else format_duration(seconds)


def _bar(share: float, width: int, colour: str) -> Content:
    filled = round(min(max(share, 0), 1) * width)
    return words("■" * filled, colour) + words("·" * (width - filled), MUTED)


def server_lines(status: Status, now: float, width: int, usual_speed: float | None) -> Content:
    server = status.server
    head = state_word(server.state)
    if server.since is not None:
        head += words(f" for {_age(now - server.since)}")
    restarts = server.restarts and counted(server.restarts, "restart")
    model = server.model and model_label(server.model.name, server.preset)
    where = facts(server.url, server.pid and f"pid {server.pid}", model, server.reason)
    return lines(
        head + words("   ") + _pin(status) + words(f" · {restarts}" if restarts else "", WARN),
        _activity_line(status, now, width, usual_speed),
        words(where, MUTED),
    )


def _pin(status: Status) -> Content:
    pin, server = status.pin, status.server
    if pin is None:
        return words(facts("not run by ds4ctl", server.reason), MUTED)
    text = words(f"{pin.mode} ", MUTED) + words(
        short_commit(pin.commit) if pin.commit else "none yet", "bold"
    )
    if pin.mode == "packaged":
        text = words("packaged server", MUTED)
    if pin.pinned_by:
        text += words(f" from {pin.pinned_by}", MUTED)
    if extra := on_top(pin.patches, pin.edits):
        text += words(f" {extra}", WARN if pin.edits else MUTED)
    if server.commit not in (None, pin.commit):
        text += words(f" ▲ runs {short_commit(server.commit)}", WARN)
    return text + words(f" · {server.backend}" if server.backend else "", MUTED)


def _activity_line(status: Status, now: float, width: int, usual_speed: float | None) -> Content:
    requests, activity = status.requests, status.daemon and status.daemon.activity
    if not requests:
        if activity:
            return words(f"▸ {activity}", ACCENT)
        return words("no request in flight" if status.totals else "", MUTED)
    request = requests[0]
    cached, prompt = request.cached_tokens, request.prompt_tokens
    source = f"{format_share(cached, prompt)} {_SOURCES[request.source]}" if cached else "cold"
    rest = (len(requests) > 1 and f"{len(requests) - 1} more", source)
    if request.phase != "prefill":
        made = request.output_tokens and f" {counted(request.output_tokens, 'token')}"
        rate = request.decode_speed and speed(request.decode_speed)
        return words(f"▸ generating{made or ''}", ACCENT) + words(f" · {facts(rate, *rest, activity)}", MUTED)
    new, done = prompt - cached, request.prefilled_tokens
    rate = request.prefill_speed and speed(request.prefill_speed)
    return (
        words("▸ prefill ", ACCENT)
        + _bar(done / new if new else 1, max(min(width - 64, 40), 10), ACCENT)
        + words(f" {done:,} of {new:,} · ")
        + words(_eta(request, now, usual_speed), "bold")
        + words(f" · {facts(*rest, rate, activity)}", MUTED)
    )


def _eta(request: Request, now: float, usual_speed: float | None) -> str:
    """The server reports once a chunk, so the time since its last report is taken off."""
    if not (rate := request.prefill_speed or usual_speed):
        return "ETA n/a"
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


def machine_lines(host: HostReading | None, width: int) -> Content:
    def meter(name: str, share: float | None, remark: str, warns: bool = True) -> Content:
        label = words(f"{name:<7}", MUTED)
        if share is None:
            return label + words("n/a") + words(f"  {remark}", MUTED)
        bar = _bar(share, max(min(width - 46, 24), 8), WARN if warns and share > _NEARLY_FULL else ACCENT)
        return label + bar + words(f" {share:>4.0%}  ", "bold") + words(remark, MUTED)

    def room(name: str, free: int | None, total: int | None) -> Content:
        if free is None or not total:
            return meter(name, None, "")
        return meter(name, 1 - free / total, f"{format_size(free)} free")

    if not host:
        return lines(*(meter(name, None, "") for name in ("GPU", "Memory", "Disk")))
    gpu, disk = _busiest(host), host.disk
    busy = gpu.busy_percent if gpu else None
    return lines(
        meter("GPU", None if busy is None else busy / 100, _gpu_facts(gpu) if gpu else "", warns=False),
        room("Memory", host.memory_available_bytes, host.memory_total_bytes),
        room("Disk", disk.free_bytes, disk.total_bytes),
    )


def machine_in_brief(host: HostReading | None) -> str:
    if not host:
        return ""
    busy = gpu.busy_percent if (gpu := _busiest(host)) else None
    free = format_size(host.memory_available_bytes)
    return f"GPU {'n/a' if busy is None else f'{busy:.0f}%'} · free memory {free}"


def figures(status: Status, timeline: Timeline, since: float) -> dict[str, Figure]:
    totals, cache = status.totals, status.cache
    if totals is None:
        names = ("hit-rate", "hits", "evictions", "excursions", "saved", "speed")
        return dict.fromkeys(names, Figure("n/a", "needs --log"))
    live, disk, recent = totals.live_hits, totals.disk_hits, timeline.total(since)
    stores = totals.stores
    saved, prefill = timeline.seconds_saved(recent), recent.prefill_speed
    return {
        "hit-rate": Figure(
            format_share(totals.cached_tokens, totals.prompt_tokens),
            f"of {abbreviated(totals.prompt_tokens)} tokens",
        ),
        "hits": Figure(f"{live + disk:,}", f"{abbreviated(live)} memory, {abbreviated(disk)} disk"),
        "evictions": Figure(
            f"{totals.evictions:,}", "of 1 store" if stores == 1 else f"of {abbreviated(stores)} stores"
        ),
        "excursions": Figure(number(cache.excursions), "▲ over now" if cache.excursion else "times over"),
        "saved": Figure("n/a", "no speed known yet")
        if saved is None
        else Figure(format_duration(saved), f"and {format_duration(recent.seconds_lost)} lost"),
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
    remedy = words(f"→ {finding.remedy}", ACCENT)
    if not room:
        return [text, remedy]
    rows, most = wrapped(text, room.width), max(room.height - len(wrapped(remedy, room.width)), 1)
    if len(rows) > most:
        rows[most - 1 :] = [rows[most - 1].rstrip().truncate(room.width - 1) + "…"]
    return [*rows, remedy]


def notices(status: Status, room: Size | None = None) -> Content:
    """Whatever the operator should act on, each with its next step. Empty if all is well.

    A finding's summary is cut so that it and its remedy fit in `room`.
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
    for finding in status.findings:
        found += _finding(finding, room)
    return lines(*found)
