"""What is known of each node, and the words for it that `fleet` and the dashboard share."""

from collections.abc import Iterable
from dataclasses import dataclass

from ds4ctl.api.routing import VllmStatus
from ds4ctl.api.status import (
    Status,
)
from ds4ctl.fleet.remote import NodeFailed
from ds4ctl.units import format_share, format_size, short_commit

_FAILED_STATES = {
    "no-answer": "no answer",
    "no-ds4ctl": "no ds4ctl",
    "no-daemon": "no daemon",
    "failed": "error",
}


@dataclass(frozen=True)
class NodeStatus:
    """With neither status nor error, the node has yet to answer."""

    name: str
    kind: str = "ds4"
    status: Status | VllmStatus | None = None
    error: NodeFailed | None = None

    def to_json(self) -> dict[str, object]:
        return {
            "name": self.name,
            "kind": self.kind,
            "reachable": self.vllm_status.reachable if self.vllm_status else self.status is not None,
            "status": self.status,
            "error": self.error and self.error.to_json(),
        }

    @property
    def ds4_status(self) -> Status | None:
        return self.status if isinstance(self.status, Status) else None

    @property
    def vllm_status(self) -> VllmStatus | None:
        return self.status if isinstance(self.status, VllmStatus) else None

    @property
    def state(self) -> str:
        if self.error:
            return _FAILED_STATES.get(self.error.cause, self.error.cause)
        if self.ds4_status:
            return self.ds4_status.server.state
        return "connected" if self.vllm_status else "asking"

    @property
    def commit(self) -> str | None:
        status = self.ds4_status
        return status.pin.commit if status and status.pin else None

    @property
    def pin(self) -> str:
        if not (self.ds4_status and (pin := self.ds4_status.pin)):
            return "vLLM" if self.kind == "vllm" else "n/a"
        commit = short_commit(pin.commit) + (f"+{len(pin.patches)}" if pin.patches else "")
        return commit if pin.mode == "pinned" else f"{commit} {pin.mode}"

    @property
    def cache(self) -> str:
        if (vllm := self.vllm_status) and vllm.index:
            return f"{vllm.blocks:,} blocks{', partial' if vllm.index == 'partial' else ''}"
        if not self.ds4_status:
            return "n/a"
        cache = self.ds4_status.cache
        usage = f"{format_size(cache.bytes)} of {format_size(cache.budget_bytes)}"
        return f"{usage} OVER" if cache.over_budget else usage

    @property
    def hit_rate(self) -> str:
        totals = self.ds4_status.totals if self.ds4_status else None
        if not (totals and totals.prompt_tokens):
            return "n/a"
        return format_share(totals.cached_tokens, totals.prompt_tokens)

    @property
    def findings(self) -> str:
        if not self.ds4_status:
            return "n/a"
        return ", ".join(finding.id for finding in self.ds4_status.findings) or "none"


def differing_pins(node_statuses: Iterable[NodeStatus]) -> str | None:
    """A sentence, if the nodes that answered have more than one pin."""
    names: dict[str, list[str]] = {}
    for node_status in node_statuses:
        if node_status.commit:
            names.setdefault(node_status.commit, []).append(node_status.name)
    if len(names) < 2:
        return None
    places = (f"{short_commit(commit)} on {', '.join(holders)}" for commit, holders in names.items())
    return f"Pins differ: {'; '.join(places)}."
