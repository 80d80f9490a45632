"""The Overview's words: the server, its request, the machine and the figures."""

from textual.content import Content

from ds4ctl.api.cache import CacheSummary
from ds4ctl.api.host import Gpu, HostReading
from ds4ctl.api.status import Status, product_name
from ds4ctl.api.words import source_name
from ds4ctl.ledger.speeds import LEAST_PREFILLED
from ds4ctl.ledger.timeline import Bucket, Timeline
from ds4ctl.tui.views.ledger.request_rows import eta
from ds4ctl.tui.wording import (
    ACCENT,
    BAD,
    MUTED,
    WARN,
    Figure,
    age,
    facts,
    lines,
    needing_attention,
    number,
    on_top,
    speed,
    state_word,
    words,
)
from ds4ctl.units import abbreviated, counted, format_duration, format_share, format_size, short_commit

TILES = {
    "wait": "Wait",
    "speed": "Speed",
    "saved": "Est. saved",
    "hits": "Hits",
    "evictions": "Evictions",
    "excursions": "Excursions",
}
_NEARLY_FULL = 0.95
_CONTEXT_NEARLY_FULL, _CONTEXT_FULL = 0.9, 0.99


def _bar(share: float, width: int, colour: str) -> Content:
    filled = round(min(max(share, 0), 1) * width)
    return words("■" * filled, colour) + words("·" * (width - filled), MUTED)


def server_title(status: Status) -> Content:
    """The preset comes first, since a long file name is cut at the end of the border."""
    model, preset = status.server.model, status.server.preset
    return words(
        facts(preset and f"Preset {preset}", f"Model {model.name.removesuffix('.gguf')}")
        if model
        else "Server"
    )


def server_lines(status: Status, now: float, width: int, usual_speed: float | None, is_tall: bool) -> Content:
    server = status.server
    head = state_word(server.state)
    if server.since is not None:
        head += words(f" for {age(server.since, now)}")
    head += words(f"  {server.url}" if server.url else "")
    activity = _activity_line(status, now, width, usual_speed) or _idle_line(status)
    fill = _context(status) + words("   ") + _cache(status.cache)
    if not is_tall:
        return lines(head + words("  ") + _pin(status), activity, fill)
    restarts = server.restarts and counted(server.restarts, "restart")
    process = words(facts(server.backend, server.pid and f"pid {server.pid}", restarts), MUTED)
    return lines(head, activity, fill, words(" · ", MUTED).join(filter(None, (_pin(status), process))))


def _context(status: Status) -> Content:
    tokens, limit = status.context.tokens or 0, status.context.limit or status.server.ctx
    label = words("context ", MUTED)
    if not limit:
        return label + words(f"{tokens:,} tokens" if tokens else "n/a")
    share = tokens / limit
    colour = BAD if share >= _CONTEXT_FULL else WARN if share >= _CONTEXT_NEARLY_FULL else ""
    figure = f" {'▲ ' if colour else ''}{format_share(tokens, limit)} of {limit:,}"
    return label + _bar(share, 8, colour or ACCENT) + words(figure, colour)


def _cache(cache: CacheSummary) -> Content:
    label, used, budget = words("cache ", MUTED), cache.bytes, cache.budget_bytes
    if used is None or not budget:
        return label + words(f"n/a of {format_size(budget)}" if budget else format_size(used))
    colour = BAD if used > budget else ""
    figure = f" {format_share(used, budget)} of {format_size(budget)}{' OVER' if colour else ''}"
    return label + _bar(used / budget, 8, colour or ACCENT) + words(figure, colour)


def _idle_line(status: Status) -> Content:
    if status.server.state == "sleeping":
        return words("the model is unloaded, and the next request wakes it", MUTED)
    if status.server.state != "serving" and status.daemon:
        return words(status.server.reason, MUTED)
    return words("idle" if status.totals and status.server.state == "serving" else "", MUTED)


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
    """What the server is doing. The table of requests has those that wait."""
    activity = status.daemon and status.daemon.activity
    if not status.requests:
        # The server logs a request only after it has saved one checkpoint and loaded another.
        is_sent = status.proxy and status.proxy.open and status.server.state == "serving"
        doing = facts(is_sent and "taking up a request", activity)
        return words(f"▸ {doing}" if doing else "", ACCENT)
    request = status.requests[0]
    head = words("▸ ", ACCENT) + words(f"{product_name(request.client)} " if request.client else "", "bold")
    cached, prompt = request.cached_tokens, request.prompt_tokens
    source = f"{format_share(cached, prompt)} from {source_name(request.source)}" if cached else "cold"
    so_far = f"{format_duration(now - request.started_at)} so far"
    if request.phase != "prefill":
        made = request.output_tokens and counted(request.output_tokens, "token")
        rate = request.decode_speed and speed(request.decode_speed)
        return head + words("decoding", ACCENT) + words(f" · {facts(made, rate, so_far, activity)}", MUTED)
    new, done = prompt - cached, request.prefilled_tokens
    rate = new >= LEAST_PREFILLED and request.prefill_speed and speed(request.prefill_speed)
    return (
        head
        + words("prefilling ", ACCENT)
        + _bar(done / new if new else 1, max(min(width - 85, 40), 8), ACCENT)
        + words(f" {done:,} of {new:,} · ")
        + words(eta(request, now, usual_speed) or so_far, "bold")
        + words(f" · {facts(rate, source, activity)}", MUTED)
    )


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
    cached = recent.memory_tokens + recent.disk_tokens
    share = format_share(cached, cached + recent.prefilled_tokens)
    saved, prefill = timeline.seconds_saved(recent), recent.prefill_speed
    # A full cache evicts all the time, which is wrong only when it takes what is needed.
    evicts_early = any(finding.id == "early-eviction" for finding in needing_attention(status))
    deleted = f"+{counted(recent.deletions, 'deletion')}" if recent.deletions else "by the server"
    wait = Figure("n/a", "" if status.proxy else "no proxy")
    if status.proxy and recent.requests:
        mean = recent.wait_seconds / recent.requests
        wait = Figure(f"{format_duration(mean)} each", f"{format_duration(recent.wait_seconds)} in all")
    return {
        "wait": wait,
        "speed": Figure(speed(recent.decode_speed), f"prefill {number(prefill)}"),
        "saved": Figure(format_duration(saved), f"{format_duration(recent.seconds_lost)} lost"),
        "hits": Figure(
            f"{recent.hits:,} of {abbreviated(recent.requests)}", f"{share} of tokens" if cached else ""
        ),
        "evictions": Figure(f"{recent.evictions:,}", "▲ too early", "warn")
        if evicts_early and recent.evictions
        else Figure(f"{recent.evictions:,}", deleted),
        "excursions": Figure(f"{recent.excursions + 1:,}", "▲ over now", "bad")
        if status.cache.excursion
        else Figure(f"{recent.excursions:,}", "over budget"),
    }
