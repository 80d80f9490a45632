"""The Fleet view's cells and details."""

from textual.content import Content

from ds4ctl.fleet.node_status import NodeStatus
from ds4ctl.tui.feeds.feed import Json
from ds4ctl.tui.wording import ACCENT, MUTED, STATES, facts, lines, words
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
    if not node.ds4:
        return node.cache, "plain" if node.status else "muted"
    used, budget, is_over = (node.ds4["cache"][key] for key in ("bytes", "budget_bytes", "over_budget"))
    text = f"{format_share(used, budget) if used is not None and budget else 'n/a'} of {format_size(budget)}"
    return (f"{text} OVER", "bad") if is_over else (text, "plain")


def findings(node: NodeStatus) -> tuple[str, str]:
    if node.ds4 and (found := node.ds4["findings"]):
        return f"▲ {len(found)} {node.findings}", "warn"
    return (node.error.message if node.error else node.findings), "muted"


def _window(group: Json) -> str:
    return f"window {group['window']:,}" if group["window"] else (group["kind"] or "full").replace("_", " ")


def coverage(nodes: list[NodeStatus]) -> Content:
    """Each vLLM node's attention groups."""
    rows = []
    for node in nodes:
        if not (view := node.vllm):
            continue
        totals = facts(
            counted(view["blocks"], "block"), counted(view["partial_evictions"], "partial eviction")
        )
        rows.append(
            words(f"{node.name}  ", "bold")
            + (words(totals) if view["index"] else words("no events yet", MUTED))
        )
        for group in view["groups"]:
            filled = round(_BAR * (group["coverage"] or 0))
            rows.append(
                words(f"  group {group['group']:<2} {_window(group):<16}", MUTED)
                + words("█" * filled, ACCENT)
                + words("─" * (_BAR - filled), MUTED)
                + words(f" {format_share(group['blocks'], view['blocks']):>4}", "bold")
                + words(f"  {counted(group['blocks'], 'block')}", MUTED)
            )
    return lines(*rows)


def details(node: NodeStatus, way: str) -> list[tuple[str, str]]:
    pairs = [("Reached", way)]
    if node.error:
        pairs += [("Problem", node.error.message), *(("", line) for line in node.error.hint.splitlines())]
    if status := node.ds4:
        server, pinned = status["server"], status["pin"]
        pairs += [
            ("Server", facts(server["state"], server["reason"], server["url"])),
            ("Pin", facts(pinned["commit"] or "none yet", pinned["mode"])),
        ]
        if server["commit"] not in (None, pinned["commit"]):
            pairs.append(("Running", server["commit"]))
        pairs.append(("Cache", facts(node.cache, counted(status["cache"]["entries"] or 0, "checkpoint"))))
        for finding in status["findings"]:
            pairs += [("Finding", finding["summary"]), ("Remedy", finding["remedy"] or "n/a")]
    if view := node.vllm:
        pairs += [
            ("Index", facts(node.cache, *(f"{tier} {blocks:,}" for tier, blocks in view["tiers"].items()))),
            (
                "Events",
                facts(
                    f"{view['batches']:,} batches",
                    counted(view["gaps"], "gap"),
                    counted(view["restarts"], "restart"),
                ),
            ),
        ]
    return pairs
