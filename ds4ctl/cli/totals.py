"""The totals, in words."""

from ds4ctl.units import format_share, format_size


def totals_fields(totals: dict[str, int]) -> list[tuple[str, str]]:
    prompt, cached = totals["prompt_tokens"], totals["cached_tokens"]
    deleted = f", {totals['deletions']:,} deletions by ds4ctl" if totals["deletions"] else ""
    return [
        ("Requests", f"{totals['requests']:,}"),
        ("Tokens", f"{prompt:,} in prompts, {cached:,} cached ({format_share(cached, prompt)})"),
        (
            "Hits",
            "{live_hits:,} in memory, {disk_hits:,} on disk; {live_misses:,} misses in memory".format(
                **totals
            ),
        ),
        ("Stores", f"{totals['stores']:,} ({format_size(totals['stored_bytes'])} written)"),
        ("Evictions", f"{totals['evictions']:,} by the server" + deleted),
    ]
