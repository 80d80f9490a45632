"""The server's own eviction rules, by the names that `source_features` gives them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

GUARD_SECONDS = 60
_HALF_LIFE_SECONDS = 21600
_ANCHOR_REASONS = ("cold", "evict", "shutdown")


class Entry(Protocol):
    @property
    def tokens(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def hits(self) -> int: ...
    @property
    def reason(self) -> str: ...
    @property
    def last_used(self) -> float: ...


E = TypeVar("E", bound=Entry)


def evicts_first(rule: str) -> bool:
    """Whether this rule makes room before a store. The other rules write first, and exceed the budget."""
    return rule == "upstream"


def eviction_order(
    rule: str,
    entries: Iterable[E],
    now: float,
    just_stored: E | None = None,
    is_superseded: Callable[[E], bool] = lambda _: False,
) -> Iterator[E]:
    """The files in the order that one pass would delete them.

    `is_superseded` tells whether a file's text is a strict prefix of the one about to be stored. The first
    servers (`token-keyed`) also marked down prefixes of the live conversation, which is not modelled.
    """

    def score(entry: E) -> float:
        if entry is just_stored and rule in ("protect-new", "decay"):
            return float("inf")
        hits = float(entry.hits)
        if hits and rule in ("decay", "upstream"):
            hits *= 2 ** (-max(now - entry.last_used, 0) / _HALF_LIFE_SECONDS)
            hits = hits if hits >= 0.01 else 0
        value = (hits + 1) * entry.tokens / entry.size
        if rule != "upstream":
            return value
        if entry.reason == "continued" and is_superseded(entry):
            return value * (0.05 + 0.45 * hits / (hits + 1))
        return value * 2 if entry.reason in _ANCHOR_REASONS else value

    if rule == "guard":
        entries = (entry for entry in entries if entry.hits or not 0 <= now - entry.last_used < GUARD_SECONDS)
    return iter(sorted(entries, key=lambda entry: (score(entry), entry.last_used)))
