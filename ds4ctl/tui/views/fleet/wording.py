"""The Fleet view's cells and details."""

from textual.content import Content

from ds4ctl.api.routing import BlockGroup
from ds4ctl.fleet.node_status import NodeStatus
from ds4ctl.tui.wording import ACCENT, MUTED, STATES, facts, lines, needing_attention, on_top, words
from ds4ctl.units import counted, format_share, format_size

_LOOKS = STATES | {"connected": ("●", "good"), "no daemon": ("○", "warn"), "asking": ("…", "muted")}
_BAR = 16


def state(node: NodeStatus) -> tuple[str, str]:
    glyph, tone = _LOOKS.get(node.state, ("✖", "bad"))
    return f"{glyph} {node.state}", tone


def pin(node: NodeStatus, usual: str | None) -> tuple[str, str]:
    if node.commit not in (None, usual):
        return f"≠ {node.pin}", "warn"
    return f"  {node.pin}", "plain" if node.commit else "muted"


def cache(node: NodeStatus) -> tuple[str, str]:
    if not node.ds4_status:
        return node.cache, "plain" if node.status else "muted"
    used, budget = node.ds4_status.cache.bytes, node.ds4_status.cache.budget_bytes
    text = f"{format_share(used, budget) if used is not None and budget else 'n/a'} of {format_size(budget)}"
    return (f"{text} OVER", "bad") if node.ds4_status.cache.over_budget else (text, "plain")


def findings(node: NodeStatus) -> tuple[str, str]:
    if node.ds4_status and (found := needing_attention(node.ds4_status)):
        return f"▲ {len(found)} {node.findings}", "warn"
    return (node.error.message if node.error else node.findings), "muted"


def _window(group: BlockGroup) -> str:
    return f"window {group.window:,}" if group.window else (group.kind or "full").replace("_", " ")


def coverage(nodes: list[NodeStatus]) -> Content:
    """Each vLLM node's attention groups."""
    rows = []
    for node in nodes:
        if not (vllm := node.vllm_status):
            continue
        totals = facts(counted(vllm.blocks, "block"), counted(vllm.partial_evictions, "partial eviction"))
        rows.append(
            words(f"{node.name}  ", "bold") + (words(totals) if vllm.index else words("no events yet", MUTED))
        )
        for group in vllm.groups:
            filled = round(_BAR * (group.coverage or 0))
            rows.append(
                words(f"  group {group.group:<2} {_window(group):<16}", MUTED)
                + words("█" * filled, ACCENT)
                + words("─" * (_BAR - filled), MUTED)
                + words(f" {format_share(group.blocks, vllm.blocks):>4}", "bold")
                + words(f"  {counted(group.blocks, 'block')}", MUTED)
            )
    return lines(*rows)


def details(node: NodeStatus, route: str) -> list[tuple[str, str]]:
    pairs = [("Reached", route)]
    if node.error:
        pairs += [("Problem", node.error.message), *(("", line) for line in node.error.hint.splitlines())]
    if (status := node.ds4_status) and status.pin:
        server, pinned = status.server, status.pin
        pairs += [
            ("Server", facts(server.state, server.reason, server.url)),
            (
                "Pin",
                facts(
                    pinned.commit or "none yet",
                    pinned.mode,
                    pinned.pinned_by,
                    on_top(pinned.patches, pinned.edits),
                ),
            ),
        ]
        if server.commit not in (None, pinned.commit):
            pairs.append(("Running", server.commit))
        pairs.append(("Cache", facts(node.cache, counted(status.cache.entries or 0, "checkpoint"))))
        for finding in status.findings:
            pairs += [("Finding", finding.summary), ("Remedy", finding.remedy or "n/a")]
    if vllm := node.vllm_status:
        pairs += [
            ("Index", facts(node.cache, *(f"{tier} {blocks:,}" for tier, blocks in vllm.tiers.items()))),
            (
                "Events",
                facts(
                    f"{vllm.batches:,} batches",
                    counted(vllm.gaps, "gap"),
                    counted(vllm.restarts, "restart"),
                ),
            ),
        ]
    return pairs
