"""`status`. Scripts poll this, so it imports next to nothing."""

import time
from typing import Any

import click

from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import print_fields, print_json, print_table, say
from ds4ctl.cli.totals import totals_fields
from ds4ctl.control.client import call
from ds4ctl.units import counted, format_duration, format_share, format_size


@click.command()
@click.option("--history", is_flag=True, help="Add the last hour's readings of the machine.")
@json_option
@home_option
def status(history: bool, as_json: bool) -> None:
    """Show the server's state, the pin, the cache and lifetime totals.

    \b
    Example:
      ds4ctl status --json | jq -r .server.state
    """
    node = call(current_home(), "status")
    if history:
        node["host_history"] = call(current_home(), "readings")
    if as_json:
        print_json(node)
        return
    daemon = node["daemon"]
    fields = [
        ("Server", _server(node["server"])),
        *(("Request", _request(request)) for request in node["requests"]),
        ("Pin", _pin(node["pin"], node["server"])),
        ("Cache", _cache(node["cache"])),
        *totals_fields(node["totals"]),
        *_host(node.get("host")),
        ("Daemon", _lines(f"pid {daemon['pid']}, up {_since(daemon['started_at'])}", daemon["activity"])),
        *(("Warning", warning) for warning in node["warnings"]),
        *(("Finding", _finding(finding)) for finding in node.get("findings", ())),
    ]
    print_fields(fields)
    if history:
        say("")
        headings = ("TIME", "CPU", "AVAILABLE", "SWAP", "SERVER", "DISK FREE", "GPU")
        print_table(headings, map(_reading, node["host_history"]), right=headings[1:-1])


def _lines(*lines: str | None) -> str:
    return "\n".join(filter(None, lines))


def _since(start: float) -> str:
    return format_duration(time.time() - start)


def _server(server: dict[str, Any]) -> str:
    head = f"{server['state']} for {_since(server['since'])}: {server['reason']}"
    facts = [
        server["url"],
        server["pid"] and f"pid {server['pid']}",
        f"{counted(server['restarts'], 'restart')}",
    ]
    failure = server["failure"] or {"log": (), "hint": None}
    return _lines(
        head,
        ", ".join(filter(None, facts)),
        server["pending"] and f"pending until it is idle: {', '.join(server['pending'])}",
        *(f"| {line}" for line in failure["log"]),
        failure["hint"],
    )


def _request(request: dict[str, Any]) -> str:
    new = request["prompt_tokens"] - request["cached_tokens"]
    if request["phase"] == "prefill":
        doing = f"prefilled {request['prefilled_tokens']:,} of {new:,} new tokens"
    else:
        doing = f"generated {request['output_tokens'] or 0:,} tokens"
    return f"{doing}, open for {_since(request['started_at'])}"


def _finding(finding: dict[str, Any]) -> str:
    lost = f" About {format_duration(finding['seconds_lost'])} lost." if finding["seconds_lost"] else ""
    return _lines(f"{finding['id']}: {finding['summary']}{lost}", finding["remedy"])


def _pin(pin: dict[str, Any], server: dict[str, Any]) -> str:
    head = (
        f"{(pin['commit'] or 'none yet')[:10]} ({', '.join(filter(None, (pin['mode'], server['backend'])))})"
    )
    if server["commit"] not in (None, pin["commit"]):
        head += f", but the server's build is {server['commit'][:10]}"
    return _lines(head, pin["reason"])


def _cache(cache: dict[str, Any]) -> str:
    used, budget = cache["bytes"], cache["budget_bytes"]
    head = f"{format_size(used)} of {format_size(budget)} ({format_share(used, budget or 0)})"
    return _lines(
        f"{head}{', OVER BUDGET' * cache['over_budget']}, {counted(cache['entries'], 'checkpoint')}, "
        f"{counted(cache['excursions'], 'excursion')}",
        cache["ignored_files"]
        and f"and {format_size(cache['ignored_bytes'])} in "
        f"{counted(cache['ignored_files'], 'file')} that the server ignores",
        cache["dir"],
    )


def _host(host: dict[str, Any] | None) -> list[tuple[str, str]]:
    if not (host and host["time"]):
        return []
    resident, swapped = host["server"]["resident_bytes"], host["swap_used_bytes"]
    available, total = host["memory_available_bytes"], host["memory_total_bytes"]
    memory = [
        f"{format_size(available)} available of {format_size(total)}",
        resident and f"server {format_size(resident)}",
        swapped and f"swap {format_size(swapped)}",
        f"disk {format_size(host['disk']['free_bytes'])} free",
    ]
    gpus = ["n/a"] if host["gpus"] is None else map(_gpu, host["gpus"])
    return [("Memory", ", ".join(filter(None, memory))), *(("GPU", gpu) for gpu in gpus)]


def _reading(host: dict[str, Any]) -> list[str]:
    sizes = (
        host["memory_available_bytes"],
        host["swap_used_bytes"],
        host["server"]["resident_bytes"],
        host["disk"]["free_bytes"],
    )
    return [
        time.strftime("%H:%M:%S", time.localtime(host["time"])),
        _percent(host["cpu_percent"]),
        *map(format_size, sizes),
        "; ".join(map(_gpu, host["gpus"] or ())) or "n/a",
    ]


def _percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.0f}%"


def _gpu(gpu: dict[str, Any]) -> str:
    busy, total, heat, power = (
        gpu[key] for key in ("busy_percent", "memory_total_bytes", "temperature_celsius", "power_watts")
    )
    facts = [
        f"load {_percent(busy)}",
        f"memory {format_size(gpu['memory_used_bytes'])}"
        + (f" of {format_size(total)}" if total else "")
        + (" (unified)" if gpu["unified"] else ""),
        heat and f"{heat:.0f} °C",
        power and f"{power:.0f} W",
    ]
    return f"{gpu['name'] or gpu['vendor']}: {', '.join(filter(None, facts))}"
