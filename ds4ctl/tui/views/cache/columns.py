"""The columns of the Cache view's table, for conversations and for single files."""

from collections.abc import Callable, Mapping

from ds4ctl.api.cache import CacheEntry
from ds4ctl.api.words import stored_when
from ds4ctl.tui.views.cache import wording as say
from ds4ctl.tui.views.cache.catalog import Catalog, role_of
from ds4ctl.tui.views.cache.conversations import used_at
from ds4ctl.tui.widgets.table import Column
from ds4ctl.tui.wording import SHORT_NAME, age, number
from ds4ctl.units import format_size


def conversation_columns(
    catalog: Catalog, now: Callable[[], float], first_lines: Mapping[str, str] | None
) -> list[Column[CacheEntry]]:
    """A row is a conversation's last checkpoint."""
    whole = catalog.conversations
    # The first lines take the room of the columns that tell conversations apart the least.
    wide = 0 if first_lines is None else 120
    columns: list[Column[CacheEntry]] = [
        Column("Client", 10, lambda file: whole[file.name].owner.client or ("n/a", "muted")),
        Column("Conversation", 15, lambda file: say.name_of(whole[file.name])),
        Column("Where", 11, lambda file: say.place_of(whole[file.name]), min_table_width=max(wide, 96)),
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
        Column("Fate", 11, lambda file: say.fate(file, now()), min_table_width=wide),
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
        Column("Role", 11, lambda file: (role_of(file), say.ROLES.get(role_of(file), ("plain",))[0])),
        Column("Fate", 12, lambda file: say.fate(file, now())),
        Column("Tokens", 7, lambda file: number(file.tokens), right=True),
        Column("Size", 10, lambda file: format_size(file.size), right=True),
        Column("Hits", 5, lambda file: number(file.hits), right=True, min_table_width=90 if branches else 0),
        Column("Used", 5, lambda file: age(used_at(file), now()), right=True),
        Column("Stored", 7, lambda file: age(file.created_at, now()), right=True, min_table_width=110),
        Column("Reason", 17, lambda file: (stored_when(file.reason), "muted"), min_table_width=100),
    ]
