"""What every kind of ledger event has. The kinds themselves are in `ds4ctl.api.events`."""

from typing import Any, ClassVar, Literal

import msgspec

from ds4ctl.units import format_size

Tone = Literal["plain", "muted", "good", "accent", "warn", "bad"]
Group = Literal["Hits", "Stores", "Evictions", "Excursions", "Restarts and alerts"]

COMMON_FIELDS = ("id", "time", "kind", "file", "tokens", "size")


class Event(msgspec.Struct, kw_only=True, tag_field="kind"):
    """A subclass is one kind of event, and its tag is the kind's public name."""

    id: int | None = None
    """The indexer numbers an event when it adds the event to the ledger."""
    time: float
    file: str | None = None
    tokens: int | None = None
    size: int | None = None

    meaning: ClassVar[str | None] = None
    """A sentence that explains the kind to someone who has not read the manual."""
    removes_file: ClassVar[bool] = False
    unusable_reason: ClassVar[str | None] = None
    """If the kind shows that the server cannot use the file, the reason to give for releasing a kept one."""
    glyph: ClassVar[str] = "◆"
    tone: ClassVar[Tone] = "accent"
    group: ClassVar[Group | None] = None
    """The dashboard's filter that shows the kind."""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def describe(self) -> str:
        """The event as one line of plain text, which is not markup."""
        return self._about_file(None)

    def to_json(self) -> dict[str, Any]:
        """The public JSON form, with the common fields first."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return dict.fromkeys(COMMON_FIELDS) | fields

    def _about_file(self, remark: str | None) -> str:
        parts = (self.tokens and f"{self.tokens:,} tokens", self.size and format_size(self.size), remark)
        words = ", ".join(part for part in parts if part)
        return f"{self.file[:8]} {words}".strip() if self.file else words


class UnreadableEvent(Event, kw_only=True, tag="unreadable"):
    """An event of a kind that this release does not know, or one whose fields are damaged."""

    stored_kind: str
    stored_fields: dict[str, Any]

    @property
    def kind(self) -> str:
        return self.stored_kind

    def describe(self) -> str:
        remark = self.stored_fields.get("message") or self.stored_fields.get("reason")
        return self._about_file(str(remark or "this version of ds4ctl cannot read the event"))

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COMMON_FIELDS} | self.stored_fields
