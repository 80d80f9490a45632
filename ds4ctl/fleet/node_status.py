"""What is known of each node, and the words for it that `fleet` and the dashboard share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ds4ctl.fleet.remote import NodeFailed
from ds4ctl.units import format_share, format_size

Json = dict[str, Any]

_NUMBER = (int, float, type(None))
_TEXT = (str, type(None))
# What is read of a status. Another machine may run another version.
_STATUS: Json = {
    "server": {"state": str, "reason": _TEXT, "url": _TEXT, "commit": _TEXT},
    "pin": {"commit": _TEXT, "mode": str},
    "cache": {"entries": _NUMBER, "bytes": _NUMBER, "budget_bytes": _NUMBER, "over_budget": object},
    "totals": {"prompt_tokens": int, "cached_tokens": int},
    "findings": [{"id": str, "summary": str, "remedy": _TEXT}],
}
_FAILED_STATES = {
    "no-answer": "no answer",
    "no-ds4ctl": "no ds4ctl",
    "no-daemon": "no daemon",
    "failed": "error",
}


def _fits(value: object, shape: Any) -> bool:
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(k in value and _fits(value[k], s) for k, s in shape.items())
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    return isinstance(value, shape)


def checked_status(status: Json) -> Json:
    if not _fits(status, _STATUS):
        raise NodeFailed("failed", "Its status lacks fields that are needed.", "Upgrade ds4ctl on both.")
    return status


@dataclass(frozen=True)
class NodeStatus:
    """With neither status nor error, the node has yet to answer."""

    name: str
    kind: str = "ds4"
    status: Json | None = None
    error: NodeFailed | None = None

    def to_json(self) -> Json:
        return {
            "name": self.name,
            "kind": self.kind,
            "reachable": self.status is not None and bool(self.status.get("reachable", True)),
            "status": self.status,
            "error": self.error and self.error.to_json(),
        }

    @property
    def ds4(self) -> Json | None:
        return self.status if self.kind == "ds4" else None

    @property
    def vllm(self) -> Json | None:
        return self.status if self.kind == "vllm" else None

    @property
    def state(self) -> str:
        if self.error:
            return _FAILED_STATES.get(self.error.cause, self.error.cause)
        if self.ds4:
            return str(self.ds4["server"]["state"])
        return "connected" if self.vllm else "asking"

    @property
    def commit(self) -> str | None:
        return self.ds4["pin"]["commit"] if self.ds4 else None

    @property
    def pin(self) -> str:
        if not self.ds4:
            return "vLLM" if self.kind == "vllm" else "n/a"
        mode: str = self.ds4["pin"]["mode"]
        return (self.commit or "none")[:10] + f" {mode}" * (mode != "pinned")

    @property
    def cache(self) -> str:
        if self.vllm and self.vllm["index"]:
            return f"{self.vllm['blocks']:,} blocks{', partial' if self.vllm['index'] == 'partial' else ''}"
        if not self.ds4:
            return "n/a"
        cache = self.ds4["cache"]
        over = " OVER" * bool(cache["over_budget"])
        return f"{format_size(cache['bytes'])} of {format_size(cache['budget_bytes'])}{over}"

    @property
    def hit_rate(self) -> str:
        totals = self.ds4 and self.ds4["totals"]
        if not (totals and totals["prompt_tokens"]):
            return "n/a"
        return format_share(totals["cached_tokens"], totals["prompt_tokens"])

    @property
    def findings(self) -> str:
        if not self.ds4:
            return "n/a"
        return ", ".join(finding["id"] for finding in self.ds4["findings"]) or "none"


def differing_pins(node_statuses: Iterable[NodeStatus]) -> str | None:
    """A sentence, if the nodes that answered have more than one pin."""
    names: dict[str, list[str]] = {}
    for node_status in node_statuses:
        if node_status.commit:
            names.setdefault(node_status.commit, []).append(node_status.name)
    if len(names) < 2:
        return None
    places = (f"{commit[:10]} on {', '.join(holders)}" for commit, holders in names.items())
    return f"Pins differ: {'; '.join(places)}."
