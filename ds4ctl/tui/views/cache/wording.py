"""What the Cache view says about a file and about the directory as a whole, and its columns."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping

from textual.content import Content

from ds4ctl.api.cache import CacheEntry
from ds4ctl.api.words import conversation_name, stored_when
from ds4ctl.ds4 import kv
from ds4ctl.ds4.payload import byte_split
from ds4ctl.tui.views.cache.catalog import NEXT_VICTIMS, Catalog, role_of
from ds4ctl.tui.views.cache.conversations import Conversation, used_at
from ds4ctl.tui.widgets.table import Column
from ds4ctl.tui.wording import (
    ACCENT,
    COLOURS,
    GOOD,
    MUTED,
    SHORT_NAME,
    WARN,
    age,
    facts,
    fields,
    lines,
    number,
    stacked_bar,
    words,
)
from ds4ctl.units import KIB, MIB, counted, format_share, format_size

# The tone and the meaning of each role.
ROLES = {
    "live": ("good", "the end of the conversation in memory"),
    "tip": ("plain", "the end of a conversation"),
    "anchor": ("accent", "a start that conversations can share"),
    "ancestor": ("muted", "a prefix of a longer checkpoint"),
    "dead-branch": ("warn", "its conversation went another way"),
    "unusable": ("warn", "counted, but the server cannot load it"),
    "agent": ("plain", "saved by ds4-agent"),
    "ignored": ("warn", "the server never counts or removes it"),
    "unknown": ("muted", "its text could not be read"),
}
_PATTERNS = (("█", ACCENT), ("▓", GOOD), ("▒", WARN), ("░", MUTED))


def _size(size: int) -> str:
    return f"{size} B" if size < KIB else f"{size / KIB:.0f} KiB" if size < MIB else format_size(size)


def _guard_left(file: CacheEntry, now: float) -> int:
    return max(math.ceil((file.guarded_until or 0) - now), 0)


def fate(file: CacheEntry, now: float) -> tuple[str, str]:
    """What will happen to the file, as text and tone."""
    guard, rank = _guard_left(file, now), file.victim_rank
    if file.problem:
        return file.problem, "warn"
    if file.kept:
        return "★ kept", "good"
    if guard > 0:
        return f"guarded {guard}s" if guard < 600 else f"guarded {guard // 60}m", "accent"
    if rank and rank <= NEXT_VICTIMS:
        return f"▼ next {rank}", "warn"
    return f"  #{rank:,}" if rank else "", "muted"


def contents(catalog: Catalog, now: float) -> Content:
    listing, guarded = catalog.listing, len(catalog.guards) - bisect_right(catalog.guards, now)
    ignored = listing.ignored_files
    return words(
        facts(
            counted(listing.entries, "checkpoint"),
            catalog.kept and f"{len(catalog.kept):,} kept",
            guarded and f"{guarded:,} guarded",
            ignored and f"{ignored:,} ignored ({_size(listing.ignored_bytes)})",
            "the governor deletes" if listing.policy == "lineage" else "the server evicts",
        )
    )


def split(file: CacheEntry) -> dict[str, int]:
    """The file's bytes by kind of state, if the formula matches its size. The parts add up to that size."""
    if not file.valid:
        return {}
    header = kv.Header._make(getattr(file, name, 0) for name in kv.Header._fields)
    parts = byte_split(header) or {"payload": file.payload_bytes or 0}
    parts = {name.replace("_", " "): size for name, size in parts.items() if name != "bookkeeping"}
    parts = dict(sorted(parts.items(), key=lambda part: -part[1]))
    return parts | {"text and rest": file.size - sum(parts.values())}


def _role(file: CacheEntry) -> Content:
    tone, meaning = ROLES.get(role_of(file), ("plain", ""))
    return words(role_of(file), f"bold {COLOURS[tone]}".strip()) + words(f"  {meaning}", MUTED)


def name_of(conversation: Conversation) -> tuple[str, str]:
    if conversation.is_shared:
        return "shared start", "accent"
    if not (known := conversation.owner.conversation):
        return conversation.end.name[:SHORT_NAME], "muted"
    if conversation.owner.beside:
        return "  side request", "muted"
    name = conversation_name(known) + (f" +{conversation.sides}" if conversation.sides else "")
    return name, "good" if conversation.end.role == "live" else "plain"


def place_of(conversation: Conversation) -> tuple[str, str]:
    role = role_of(conversation.end)
    if role == "live":
        return "in memory", "good"
    return "on disk" if role in ("tip", "anchor", "ancestor") else role, "muted"


def details(file: CacheEntry, catalog: Catalog, now: float) -> Content:
    text, tone = fate(file, now)
    if file.victim_rank and not (file.problem or file.kept or _guard_left(file, now)):
        text = f"number {file.victim_rank:,} of {len(catalog.victims):,} to go"
    rows = [("Fate", words(text or "never deleted by ds4ctl", "" if tone == "muted" else COLOURS[tone]))]
    if file.tokens:
        parent, children = catalog.parent(file.name), catalog.children.get(file.name, ())
        start = catalog.files[parent] if parent else None
        extends = start and f"{start.name[:SHORT_NAME]} by {file.tokens - (start.tokens or 0):,} tokens"
        pairs = (
            ("Tokens", f"{file.tokens:,} ({_size(file.text_bytes or 0)} of text)"),
            ("Extends", extends or "nothing"),
            ("Leads to", counted(len(children), "checkpoint") if children else "nothing"),
            ("Stored", f"{age(file.created_at, now)} ago, {stored_when(file.reason)}"),
            ("Hits", f"{file.hits:,}, last used {age(used_at(file), now)} ago"),
            ("Made by", f"{file.quant_bits}-bit, context {file.ctx_size:,}, format {file.payload_abi}"),
        )
        rows += [(label, words(value)) for label, value in pairs]
    rows.append(("Size", words(_size(file.size))))
    return lines(_role(file), fields(rows))


def bytes_by_kind(file: CacheEntry, width: int) -> Content:
    shown = []
    if parts := split(file):
        shown += [
            words(""),
            words("Its bytes, by kind of model state", MUTED),
            stacked_bar(list(parts.values()), _PATTERNS, width),
        ]
        shown += (
            words(f"{pattern} ", colour)
            + words(f"{name:<15}{_size(size):>10}{format_share(size, file.size):>6}")
            for (name, size), (pattern, colour) in zip(parts.items(), _PATTERNS, strict=False)
        )
    return lines(*shown)


def space_by_role(catalog: Catalog, width: int) -> Content:
    largest, room = max(catalog.sizes.values(), default=0) or 1, max(width - 31, 1)
    return lines(
        *(
            words(f"{role:<12}{catalog.counts[role]:>6,}{format_size(size):>11}  ")
            + words("■" * math.ceil(room * size / largest), COLOURS[ROLES.get(role, ("plain",))[0]])
            for role, size in catalog.sizes.most_common()
        )
    )


def conversation_columns(
    catalog: Catalog, now: Callable[[], float], first_lines: Mapping[str, str] | None
) -> list[Column[CacheEntry]]:
    """A row is a conversation's last checkpoint."""
    whole = catalog.conversations
    # The first lines take the room of the columns that tell conversations apart the least.
    wide = 0 if first_lines is None else 120
    columns: list[Column[CacheEntry]] = [
        Column("Client", 10, lambda file: whole[file.name].owner.client or ("n/a", "muted")),
        Column("Conversation", 15, lambda file: name_of(whole[file.name])),
        Column("Where", 11, lambda file: place_of(whole[file.name]), min_table_width=max(wide, 96)),
        Column("Tokens", 7, lambda file: number(file.tokens), right=True),
        Column(
            "Files",
            5,
            lambda file: number(len(whole[file.name].files)),
            right=True,
            min_table_width=max(wide, 84),
        ),
        Column("Size", 10, lambda file: format_size(whole[file.name].size), right=True, min_table_width=wide),
        Column("Used", 5, lambda file: age(whole[file.name].last_used, now()), right=True),
        Column("Fate", 11, lambda file: fate(file, now()), min_table_width=wide),
    ]
    if first_lines is None:
        return columns
    return [*columns, Column("First line", None, lambda file: first_lines.get(file.name, "…"))]


def file_columns(
    now: Callable[[], float], branches: Mapping[str, str], marked: str | None
) -> list[Column[CacheEntry]]:
    """`branches` has the lines of the tree that go before each name."""

    def name(file: CacheEntry) -> tuple[str, str]:
        text = f"{branches.get(file.name, '')} {file.name[:SHORT_NAME] if file.valid else file.name}".strip()
        return (
            (f"{text} ✓", "accent") if file.name == marked else (text, "plain" if file.counted else "muted")
        )

    return [
        Column("Name", None, name),
        Column("Role", 11, lambda file: (role_of(file), ROLES.get(role_of(file), ("plain",))[0])),
        Column("Fate", 12, lambda file: fate(file, now())),
        Column("Tokens", 7, lambda file: number(file.tokens), right=True),
        Column("Size", 10, lambda file: format_size(file.size), right=True),
        Column("Hits", 5, lambda file: number(file.hits), right=True, min_table_width=90 if branches else 0),
        Column("Used", 5, lambda file: age(used_at(file), now()), right=True),
        Column("Stored", 7, lambda file: age(file.created_at, now()), right=True, min_table_width=110),
        Column("Reason", 17, lambda file: (stored_when(file.reason), "muted"), min_table_width=100),
    ]
