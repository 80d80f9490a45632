"""The status document in Prometheus's text format. A figure that is unknown has no sample."""

from collections.abc import Iterator, Mapping
from typing import Any

from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.text import one_line

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Sample = tuple[Mapping[str, object], float | None]

# Name, place in the document, help. A name that ends in _total is a counter.
_FIGURES = (
    ("daemon_start_time_seconds", "daemon.started_at", "When the daemon started."),
    ("server_start_time_seconds", "server.started_at", "When the server started."),
    ("server_restarts_total", "server.restarts", "Restarts after faults, since the last down."),
    ("requests_total", "totals.requests", "Requests started."),
    ("prompt_tokens_total", "totals.prompt_tokens", "Tokens in prompts."),
    ("cached_tokens_total", "totals.cached_tokens", "Prompt tokens that needed no prefill."),
    ("cache_live_hits_total", "totals.live_hits", "Requests that continued the live context."),
    ("cache_live_misses_total", "totals.live_misses", "Requests that did not match the live context."),
    ("cache_disk_hits_total", "totals.disk_hits", "Checkpoints loaded."),
    ("cache_stores_total", "totals.stores", "Checkpoints stored."),
    ("cache_stored_bytes_total", "totals.stored_bytes", "Size of the checkpoints stored."),
    ("cache_evictions_total", "totals.evictions", "Checkpoints that the server deleted for the budget."),
    ("cache_deletions_total", "totals.deletions", "Checkpoints that ds4ctl deleted."),
    ("cache_excursions_total", "cache.excursions", "Times that the cache went over its budget."),
    ("cache_entries", "cache.entries", "Checkpoints in the cache."),
    ("cache_bytes", "cache.bytes", "Size of the cache."),
    ("cache_budget_bytes", "cache.budget_bytes", "The cache's budget."),
    ("server_cpu_ratio", "host.server.cpu_percent", "The server's CPU use, where 1 is one core."),
    ("server_resident_bytes", "host.server.resident_bytes", "The server's RAM, with its mapped model."),
    ("server_private_bytes", "host.server.private_bytes", "The server's memory, without mapped files."),
    ("host_cpu_ratio", "host.cpu_percent", "The machine's CPU use, where 1 is all cores."),
    ("host_memory_size_bytes", "host.memory_total_bytes", "The machine's RAM."),
    ("host_memory_available_bytes", "host.memory_available_bytes", "RAM to be had without swapping."),
    ("host_swap_size_bytes", "host.swap_total_bytes", "Swap space."),
    ("host_swap_used_bytes", "host.swap_used_bytes", "Swap in use."),
    ("disk_size_bytes", "host.disk.total_bytes", "Size of the cache's file system."),
    ("disk_free_bytes", "host.disk.free_bytes", "Free space on the cache's file system."),
)
_GPU_FIGURES = (
    ("gpu_busy_ratio", "busy_percent", "The GPU's load, from 0 to 1."),
    ("gpu_memory_used_bytes", "memory_used_bytes", "GPU memory in use."),
    ("gpu_memory_size_bytes", "memory_total_bytes", "GPU memory."),
    ("gpu_server_bytes", "server_bytes", "GPU memory that the server holds."),
    ("gpu_temperature_celsius", "temperature_celsius", "The GPU's temperature."),
    ("gpu_power_watts", "power_watts", "The GPU's power draw."),
)


def render_metrics(
    status: Mapping[str, Any], healthy: bool, warnings: list[str], alerts: Mapping[str, int]
) -> str:
    lines = []
    for name, meaning, samples in _families(status, healthy, warnings, alerts):
        if known := [(labels, value) for labels, value in samples if value is not None]:
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [f"# HELP ds4ctl_{name} {meaning}", f"# TYPE ds4ctl_{name} {kind}"]
            lines += [f"ds4ctl_{name}{_labels(labels)} {value}" for labels, value in known]
    return "\n".join(lines) + "\n"


def _families(
    status: Mapping[str, Any], healthy: bool, warnings: list[str], alerts: Mapping[str, int]
) -> Iterator[tuple[str, str, list[Sample]]]:
    server = status["server"]
    build = {"version": status["daemon"]["version"], "commit": server["commit"], "backend": server["backend"]}
    yield "info", "The version of ds4ctl, and the server's build.", [(build, 1)]
    yield "healthy", "Whether /health answers 200.", [({}, int(healthy))]
    states: list[Sample] = [({"state": state}, int(state == server["state"])) for state in State]
    yield "server_state", "1 for the state that the server is in.", states
    yield "requests_open", "Requests with no end in the log yet.", [({}, len(status["requests"]))]
    yield "warning", "1 for each warning that stands.", [({"subject": name}, 1) for name in warnings]
    raised: list[Sample] = [({"subject": name}, count) for name, count in alerts.items()]
    yield "alerts_total", "Alerts since the daemon started.", raised
    for name, place, meaning in _FIGURES:
        yield name, meaning, [({}, _figure(status, place))]
    gpus = (status.get("host") or {}).get("gpus") or []
    labelled = [({"gpu": at, "name": gpu["name"] or gpu["vendor"]}, gpu) for at, gpu in enumerate(gpus)]
    for name, place, meaning in _GPU_FIGURES:
        yield name, meaning, [(labels, _figure(gpu, place)) for labels, gpu in labelled]


def _figure(document: Mapping[str, Any], place: str) -> float | None:
    value: Any = document
    for key in place.split("."):
        if (value := value.get(key)) is None:
            return None
    figure: float = round(value / 100, 4) if place.endswith("_percent") else value
    return figure


def _labels(labels: Mapping[str, object]) -> str:
    pairs = [f'{name}="{_escaped(value)}"' for name, value in labels.items() if value is not None]
    return f"{{{','.join(pairs)}}}" if pairs else ""


def _escaped(value: object) -> str:
    return one_line(str(value)).replace("\\", "\\\\").replace('"', '\\"')
