"""`status`. Scripts poll this, so it imports next to nothing."""

import time

import click
from msgspec.structs import asdict

from ds4ctl.api.cache import CacheSummary
from ds4ctl.api.findings import Finding
from ds4ctl.api.host import Gpu, HostReading
from ds4ctl.api.status import (
    ContextFill,
    DaemonStatus,
    PinInfo,
    ProxyInfo,
    RunningRequest,
    ServerInfo,
    Status,
    Totals,
    WaitingRequest,
    model_label,
)
from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import for_this_home, print_fields, print_json, print_table, say
from ds4ctl.control.client import call
from ds4ctl.control.messages import GetReadings, GetStatus
from ds4ctl.units import counted, format_duration, format_share, format_size, short_commit


@click.command()
@click.option("--history", is_flag=True, help="Add the last hour's readings of the machine.")
@json_option
@home_option
def status(history: bool, as_json: bool) -> None:
    """Show the server's state, who runs and who waits, the pin, the cache and lifetime totals.

    \b
    Example:
      ds4ctl status --json | jq -r .server.state
    """
    node = call(current_home(), GetStatus())
    readings = call(current_home(), GetReadings()) if history else []
    if as_json:
        print_json({**asdict(node), "host_history": readings} if history else node)
        return
    print_fields([(label, for_this_home(text)) for label, text in status_fields(node)])
    if history:
        say("")
        headings = ("TIME", "CPU", "AVAILABLE", "SWAP", "SERVER", "DISK FREE", "GPU")
        print_table(headings, map(_reading, readings), right=headings[1:-1])


def status_fields(node: DaemonStatus) -> list[tuple[str, str]]:
    daemon = node.daemon
    return [
        ("Server", _server(node.server)),
        *(("Running", _request(request)) for request in node.requests),
        *(("Waiting", _waiting(request)) for request in node.waiting),
        ("Model", _model(node.server)),
        *_context(node.context),
        *_proxy(node.proxy),
        *([("Remote", remote)] if (remote := remote_access(node)) else []),
        ("Pin", _pin(node.pin, node.server)),
        ("Cache", _cache(node.cache)),
        *totals_fields(node.totals),
        *_host(node.host),
        ("Daemon", _lines(f"pid {daemon.pid}, up {_since(daemon.started_at)}", daemon.activity)),
        *(("Warning", warning) for warning in node.warnings),
        *(("Finding", _finding(finding)) for finding in node.findings),
    ]


def _lines(*lines: str | None) -> str:
    return "\n".join(filter(None, lines))


def _since(start: float | None) -> str:
    return "n/a" if start is None else format_duration(time.time() - start)


def _server(server: ServerInfo) -> str:
    facts = [
        server.url,
        f"pid {server.pid}" if server.pid else None,
        counted(server.restarts, "restart") if server.restarts else None,
    ]
    reason = "" if server.reason == "it answers" else f": {server.reason}"
    lines = [f"{server.state} for {_since(server.since)}{reason}", ", ".join(filter(None, facts))]
    if server.pending:
        lines.append(f"pending until it is idle: {', '.join(server.pending)}")
    if server.failure:
        lines += [*(f"| {line}" for line in server.failure.log), server.failure.hint]
    return _lines(*lines)


def _model(server: ServerInfo) -> str:
    if not server.model:
        return "n/a"
    family = f" ({server.model.family})" if server.model.family else ""
    return f"{model_label(server.model.name + family, server.preset)}, context {server.ctx or 0:,}"


def _context(context: ContextFill) -> list[tuple[str, str]]:
    tokens, limit = context.tokens, context.limit
    if not (tokens and limit):
        return []
    return [("Context", f"{tokens:,} of {limit:,} tokens ({format_share(tokens, limit)})")]


def _proxy(proxy: ProxyInfo | None) -> list[tuple[str, str]]:
    if not proxy:
        return []
    key = f"needs the key in {proxy.key_file}" if proxy.key_file else "asks for no key"
    return [("Proxy", f"pid {proxy.pid}, {key}")]


def _waiting(request: WaitingRequest) -> str:
    sender = f" from {request.client}" if request.client else ""
    return f"{request.request_id}{sender}, for {_since(request.arrived_at)}, {request.reason}"


def _request(request: RunningRequest) -> str:
    new = request.prompt_tokens - request.cached_tokens
    if request.phase == "prefill":
        doing = f"prefilled {request.prefilled_tokens:,} of {new:,} new tokens"
    else:
        doing = f"generated {request.output_tokens or 0:,} tokens"
    who = f"{request.request_id} from {request.client or 'an unknown client'}: " if request.request_id else ""
    ending = "; cancelled, but not yet stopped" if request.is_cancelled else "; its client has left"
    left = ending if request.client_left else ""
    waited = f", after waiting {format_duration(request.wait_seconds)}" * ((request.wait_seconds or 0) >= 1)
    return f"{who}{doing} in {_since(request.started_at)}{waited}{left}"


def _finding(finding: Finding) -> str:
    lost = f" About {format_duration(finding.seconds_lost)} lost." if finding.seconds_lost else ""
    advice = "That is too little to need attention." if finding.is_minor else finding.remedy
    return _lines(f"{finding.id}: {finding.summary}{lost}", advice)


def _pin(pin: PinInfo, server: ServerInfo) -> str:
    commit = short_commit(pin.commit) if pin.commit else "none yet"
    if pin.mode == "packaged":
        commit = pin.binary or commit
    elif pin.pinned_by:
        commit += f" from {pin.pinned_by}"
    head = f"{commit} ({', '.join(filter(None, (pin.mode, server.backend)))})"
    if server.commit not in (None, pin.commit):
        head += f", but the server's build is {short_commit(server.commit)}"
    return _lines(head, *carried_lines(pin), pin.reason)


def _cache(cache: CacheSummary) -> str:
    used, budget = cache.bytes or 0, cache.budget_bytes
    facts = [f"{format_size(used)} of {format_size(budget)} ({format_share(used, budget or 0)})"]
    if cache.over_budget:
        facts.append("OVER BUDGET")
    facts.append(counted(cache.entries or 0, "checkpoint"))
    if cache.excursions:
        facts.append(counted(cache.excursions, "excursion"))
    ignored = None
    if cache.ignored_files:
        files = counted(cache.ignored_files, "file")
        ignored = f"and {format_size(cache.ignored_bytes)} in {files} that the server ignores"
    return _lines(", ".join(facts), ignored, cache.dir)


def _host(host: HostReading) -> list[tuple[str, str]]:
    if host.time is None:
        return []
    resident, swapped = host.server.resident_bytes, host.swap_used_bytes
    available, total = host.memory_available_bytes, host.memory_total_bytes
    memory = [
        f"{format_size(available)} available of {format_size(total)}",
        f"server {format_size(resident)}" if resident else None,
        f"swap {format_size(swapped)}" if swapped else None,
        f"disk {format_size(host.disk.free_bytes)} free",
    ]
    gpus = ["n/a"] if host.gpus is None else map(_gpu, host.gpus)
    return [("Memory", ", ".join(filter(None, memory))), *(("GPU", gpu) for gpu in gpus)]


def _reading(host: HostReading) -> list[str]:
    sizes = (
        host.memory_available_bytes,
        host.swap_used_bytes,
        host.server.resident_bytes,
        host.disk.free_bytes,
    )
    return [
        time.strftime("%H:%M:%S", time.localtime(host.time)),
        _percent(host.cpu_percent),
        *map(format_size, sizes),
        "; ".join(map(_gpu, host.gpus or ())) or "n/a",
    ]


def _percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.0f}%"


def _gpu(gpu: Gpu) -> str:
    total, heat, power = gpu.memory_total_bytes, gpu.temperature_celsius, gpu.power_watts
    facts = [
        f"load {_percent(gpu.busy_percent)}",
        f"memory {format_size(gpu.memory_used_bytes)}"
        + (f" of {format_size(total)}" if total else "")
        + (" (unified)" if gpu.unified else ""),
        f"{heat:.0f} °C" if heat else None,
        f"{power:.0f} W" if power else None,
    ]
    return f"{gpu.name or gpu.vendor}: {', '.join(filter(None, facts))}"


def carried_lines(pin: PinInfo) -> list[str]:
    lines = [f"+ {patch.name} ({patch.state_with_files}) {patch.subject}".rstrip() for patch in pin.patches]
    if pin.edits:
        lines.append(f"+ local edits ({pin.edits})")
    if pin.binary and pin.mode != "packaged":
        lines.append(f"runs the program {pin.binary}")
    return lines


def totals_fields(totals: Totals) -> list[tuple[str, str]]:
    prompt, cached = totals.prompt_tokens, totals.cached_tokens
    deleted = f", {counted(totals.deletions, 'deletion')} by ds4ctl" if totals.deletions else ""
    # An excerpt of a log can have a hit whose request it leaves out.
    from_disk = min(totals.disk_hits, totals.requests - totals.live_hits)
    cold = totals.requests - totals.live_hits - from_disk
    sources = f": {totals.live_hits:,} from memory, {from_disk:,} from disk, {cold:,} cold"
    fields = [
        ("Requests", f"{totals.requests:,}{sources if totals.requests else ''}"),
        ("Tokens", prompt and f"{prompt:,} in prompts, {cached:,} cached ({format_share(cached, prompt)})"),
        ("Stores", totals.stores and f"{totals.stores:,} ({format_size(totals.stored_bytes)} written)"),
        ("Evictions", (totals.evictions or deleted) and f"{totals.evictions:,} by the server{deleted}"),
    ]
    return [(label, text) for label, text in fields if isinstance(text, str) and text]


def remote_access(status: Status) -> str | None:
    if not status.server.network_urls:
        return None
    first, *others = status.server.network_urls
    key = " --key-file FILE" if status.proxy and status.proxy.key_file else ""
    # With no backticks, the command does not get this node's --home added to it.
    lines = [f"ds4ctl launch claude --url {first}{key}"]
    if key:
        lines.append("FILE is a copy of the key on that machine.")
    if others:
        lines.append(f"It is also at {', '.join(others)}.")
    return "\n".join(lines)
