"""The status as Prometheus metrics. A figure that is unknown has no sample."""

import time
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from ds4ctl.api.host import Gpu
from ds4ctl.api.status import DaemonStatus
from ds4ctl.api.usage import UsageRow
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.text import one_line

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Figure = tuple[str, float | None, str]
"""A metric's name, value and help. A name that ends in _total is a counter."""
_Labels = Mapping[str, object]


class _Snapshot(Collector):
    def __init__(self, samples: Iterable[tuple[_Figure, _Labels]]) -> None:
        self._samples = samples

    def collect(self) -> Iterable[Metric]:
        metrics: dict[str, Metric] = {}
        for (short_name, value, help_text), labels in self._samples:
            if value is not None:
                name, kind = f"ds4ctl_{short_name}", "counter" if short_name.endswith("_total") else "gauge"
                metric = metrics.setdefault(name, Metric(name.removesuffix("_total"), help_text, kind))
                known = {label: one_line(str(text)) for label, text in labels.items() if text is not None}
                metric.add_sample(name, known, value)
        return metrics.values()


def render_metrics(
    status: DaemonStatus, healthy: bool, warnings: list[str], alerts: Mapping[str, int], work: UsageRow
) -> bytes:
    return generate_latest(_Snapshot(_samples(status, healthy, warnings, alerts, work)))


def _samples(
    status: DaemonStatus, healthy: bool, warnings: list[str], alerts: Mapping[str, int], work: UsageRow
) -> Iterator[tuple[_Figure, _Labels]]:
    server = status.server
    build = {"version": status.daemon.version, "commit": server.commit, "backend": server.backend}
    yield ("info", 1, "The version of ds4ctl, and the server's build."), build
    yield ("healthy", healthy, "Whether /health answers 200."), {}
    for state in State:
        yield (
            ("server_state", state == server.state, "1 for the state that the server is in."),
            {"state": state},
        )
    for subject in warnings:
        yield ("warning", 1, "1 for each warning that stands."), {"subject": subject}
    for subject, count in alerts.items():
        yield ("alerts_total", count, "Alerts since the daemon started."), {"subject": subject}
    for figure in (*_node_figures(status), *_time_figures(status, work)):
        yield figure, {}
    for number, gpu in enumerate(status.host.gpus or []):
        for figure in _gpu_figures(gpu):
            yield figure, {"gpu": number, "name": gpu.name or gpu.vendor}


def _node_figures(status: DaemonStatus) -> list[_Figure]:
    totals, cache, host = status.totals, status.cache, status.host
    return [
        ("requests_open", len(status.requests), "Requests with no end in the log yet."),
        ("requests_held", status.proxy.held if status.proxy else None, "Requests held for an absent server."),
        ("daemon_start_time_seconds", status.daemon.started_at, "When the daemon started."),
        ("server_start_time_seconds", status.server.started_at, "When the server started."),
        ("server_restarts_total", status.server.restarts, "Restarts after faults, since the last down."),
        ("requests_total", totals.requests, "Requests started."),
        ("prompt_tokens_total", totals.prompt_tokens, "Tokens in prompts."),
        ("cached_tokens_total", totals.cached_tokens, "Prompt tokens that needed no prefill."),
        ("cache_live_hits_total", totals.live_hits, "Requests that continued the live context."),
        ("cache_live_misses_total", totals.live_misses, "Requests that did not match the live context."),
        ("cache_disk_hits_total", totals.disk_hits, "Checkpoints loaded."),
        ("cache_stores_total", totals.stores, "Checkpoints stored."),
        ("cache_stored_bytes_total", totals.stored_bytes, "Size of the checkpoints stored."),
        ("cache_evictions_total", totals.evictions, "Checkpoints that the server deleted for the budget."),
        ("cache_deletions_total", totals.deletions, "Checkpoints that ds4ctl deleted."),
        ("cache_excursions_total", cache.excursions, "Times that the cache went over its budget."),
        ("cache_entries", cache.entries, "Checkpoints in the cache."),
        ("cache_bytes", cache.bytes, "Size of the cache."),
        ("cache_budget_bytes", cache.budget_bytes, "The cache's budget."),
        ("server_cpu_ratio", _ratio(host.server.cpu_percent), "The server's CPU use, where 1 is one core."),
        ("server_resident_bytes", host.server.resident_bytes, "The server's RAM, with its mapped model."),
        ("server_private_bytes", host.server.private_bytes, "The server's memory, without mapped files."),
        ("host_cpu_ratio", _ratio(host.cpu_percent), "The machine's CPU use, where 1 is all cores."),
        ("host_memory_size_bytes", host.memory_total_bytes, "The machine's RAM."),
        ("host_memory_available_bytes", host.memory_available_bytes, "RAM to be had without swapping."),
        ("host_swap_size_bytes", host.swap_total_bytes, "Swap space."),
        ("host_swap_used_bytes", host.swap_used_bytes, "Swap in use."),
        ("disk_size_bytes", host.disk.total_bytes, "Size of the cache's file system."),
        ("disk_free_bytes", host.disk.free_bytes, "Free space on the cache's file system."),
    ]


def _time_figures(status: DaemonStatus, work: UsageRow) -> list[_Figure]:
    longest = max((time.time() - request.arrived_at for request in status.waiting), default=0)
    waits: list[_Figure] = [
        ("requests_waiting", len(status.waiting), "Requests that the server has not begun."),
        ("longest_wait_seconds", round(longest, 3), "How long the first of those has waited."),
        ("wait_seconds_total", work.wait_seconds, "Time that requests waited, since the daemon started."),
    ]
    return [
        *(waits if status.proxy else ()),
        ("load_seconds_total", work.load_seconds, "Time loading checkpoints, since the daemon started."),
        ("prefill_seconds_total", work.prefill_seconds, "Time prefilling, since the daemon started."),
        ("decode_seconds_total", work.decode_seconds, "Time decoding, since the daemon started."),
    ]


def _gpu_figures(gpu: Gpu) -> list[_Figure]:
    return [
        ("gpu_busy_ratio", _ratio(gpu.busy_percent), "The GPU's load, from 0 to 1."),
        ("gpu_memory_used_bytes", gpu.memory_used_bytes, "GPU memory in use."),
        ("gpu_memory_size_bytes", gpu.memory_total_bytes, "GPU memory."),
        ("gpu_server_bytes", gpu.server_bytes, "GPU memory that the server holds."),
        ("gpu_temperature_celsius", gpu.temperature_celsius, "The GPU's temperature."),
        ("gpu_power_watts", gpu.power_watts, "The GPU's power draw."),
    ]


def _ratio(percent: float | None) -> float | None:
    return None if percent is None else round(percent / 100, 4)
