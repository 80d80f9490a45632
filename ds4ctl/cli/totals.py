"""The totals, in words."""

from ds4ctl.api.status import (
    Totals,
)
from ds4ctl.units import counted, format_share, format_size


def totals_fields(totals: Totals) -> list[tuple[str, str]]:
    prompt, cached = totals.prompt_tokens, totals.cached_tokens
    deleted = f", {counted(totals.deletions, 'deletion')} by ds4ctl" if totals.deletions else ""
    hits = f"{totals.live_hits:,} in memory, {totals.disk_hits:,} on disk"
    misses = "miss" if totals.live_misses == 1 else "misses"
    return [
        ("Requests", f"{totals.requests:,}"),
        ("Tokens", f"{prompt:,} in prompts, {cached:,} cached ({format_share(cached, prompt)})"),
        ("Hits", f"{hits}; {totals.live_misses:,} {misses} in memory"),
        ("Stores", f"{totals.stores:,} ({format_size(totals.stored_bytes)} written)"),
        ("Evictions", f"{totals.evictions:,} by the server{deleted}"),
    ]
