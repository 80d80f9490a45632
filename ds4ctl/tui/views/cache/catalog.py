"""One listing of the cache, with its orders, its filter and its tree."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ds4ctl.api.cache import CacheEntry, CacheListing
from ds4ctl.api.words import conversation_name, stored_when
from ds4ctl.tui.views.cache.conversations import Owner, group_files, used_at

NEXT_VICTIMS = 5
_WIDEST_BRANCH = 11


def role_of(file: CacheEntry) -> str:
    return "ignored" if file.problem else file.role or "unknown"


def _eviction_order(file: CacheEntry) -> float:
    """The next victim first, and kept files last."""
    return 3e9 if file.kept else file.victim_rank or 2e9


# For each heading: the sort key, and whether the largest value comes first.
ORDERS: dict[str, tuple[Callable[[CacheEntry], Any], bool]] = {
    "Used": (used_at, True),
    "Fate": (_eviction_order, False),
    "Size": (lambda file: file.size, True),
    "Tokens": (lambda file: file.tokens or 0, True),
    "Hits": (lambda file: file.hits or 0, True),
    "Role": (role_of, False),
    "Name": (lambda file: file.name, False),
    "Reason": (lambda file: file.reason or "", False),
    "Stored": (lambda file: file.created_at or 0, True),
}
CONVERSATION_ORDERS = ("Used", "Fate", "Size", "Tokens", "Client")


def is_descending(order: str) -> bool:
    return order in ORDERS and ORDERS[order][1]


def _searched_text(file: CacheEntry, owner: Owner) -> str:
    is_next = (file.victim_rank or NEXT_VICTIMS + 1) <= NEXT_VICTIMS
    marks = (file.kept and "kept", file.guarded_until and "guarded", is_next and "next")
    name = owner.conversation and conversation_name(owner.conversation)
    terms = (file.name, owner.client, name, role_of(file), stored_when(file.reason), file.problem, *marks)
    return " ".join(str(term) for term in terms if term).lower()


def _narrowed(branch: str) -> str:
    return branch if len(branch) <= _WIDEST_BRANCH else "…" + branch[1 - _WIDEST_BRANCH :]


class Catalog:
    def __init__(self, listing: CacheListing, owners: Mapping[str, Owner] | None = None) -> None:
        """`owners` has the files for which the ledger knows one."""
        self.listing, self._owners = listing, owners or {}
        files = sorted(listing.files, key=lambda file: file.name)
        self.files: dict[str, CacheEntry] = {file.name: file for file in files}
        self._texts = {
            file.name: _searched_text(file, self._owners.get(file.name, Owner())) for file in files
        }
        self.children: dict[str | None, list[str]] = defaultdict(list)
        for name in self.files:
            self.children[self.parent(name)].append(name)
        downwards = list(self.children[None])
        for name in downwards:
            downwards.extend(self.children.get(name, ()))
        self._downwards = [self.files[name] for name in downwards]
        self.fold_sides(opened=())
        self._subtree_sizes = dict.fromkeys(downwards, 1)
        for name in reversed(downwards):
            if parent := self.parent(name):
                self._subtree_sizes[parent] += self._subtree_sizes[name]
        self.victims = [file for file in files if file.victim_rank]
        self.guards = sorted(file.guarded_until for file in files if file.guarded_until)
        self.kept = [file for file in files if file.kept]
        self.counts = Counter(map(role_of, files))
        self.sizes: Counter[str] = Counter()
        for file in files:
            self.sizes[role_of(file)] += file.size

    def parent(self, name: str) -> str | None:
        parent = self.files[name].parent
        return parent if parent in self.files else None

    def fold_sides(self, opened: Collection[str | None]) -> None:
        self.conversations = group_files(self._downwards, self._owners, opened)

    def names(self, order: str, reverse: bool, filter: str) -> Sequence[str]:
        """The names of the files that match every word of the filter."""
        key, descending = ORDERS.get(order, ORDERS["Used"])
        names = [file.name for file in sorted(self.files.values(), key=key, reverse=descending != reverse)]
        for word in filter.lower().split():
            names = [name for name in names if word in self._texts[name]]
        return names

    def conversation_ends(self, order: str, reverse: bool, names: Sequence[str]) -> list[str]:
        """The last checkpoint of each conversation that has one of these files."""
        found = {self.conversations[name].end.name: self.conversations[name] for name in names}
        if order in ("Client", "Size", "Used"):
            keys: dict[str, Callable[[str], Any]] = {
                "Client": lambda name: found[name].owner.client or "~",
                "Size": lambda name: found[name].size,
                "Used": lambda name: found[name].last_used,
            }
            ends = sorted(found, key=keys[order], reverse=is_descending(order) != reverse)
        else:
            ends = [name for name in self.names(order, reverse, "") if name in found]
        # A side request that is shown goes under its conversation.
        places = {found[name].owner.conversation or name: at for at, name in enumerate(ends)}

        def place(name: str) -> tuple[int, bool]:
            owner = found[name].owner
            return places.get(owner.beside or "", places[owner.conversation or name]), bool(owner.beside)

        return sorted(ends, key=place)

    def tree(self, names: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """These files and their ancestors, each below its parent, and the lines to draw before each name.

        As in a graph of commits, a chain stays in its column and only a side branch steps to the right.
        Conversations and branches come in the order of their first file.
        """
        below: dict[str | None, list[str]] = defaultdict(list)
        shown: set[str] = set()
        at: str | None
        for at in names:
            while at and at not in shown:
                shown.add(at)
                below[self.parent(at)].append(at)
                at = self.parent(at)
        branches: dict[str, str] = {}
        stack = [(root, "◆", "") for root in reversed(below[None])]
        while stack:
            name, branch, indent = stack.pop()
            branches[name] = _narrowed(branch)
            if not (children := below.get(name)):
                continue
            if len(children) > 1 and self.files[name].role == "anchor":
                # The conversations that share a system prompt are equals.
                last = children[-1]
                stack.append((last, f"{indent}╰─●", f"{indent}  "))
            else:
                last = max(children, key=self._subtree_sizes.__getitem__)
                stack.append((last, f"{indent}●", indent))
            stack += [(side, f"{indent}├─●", f"{indent}│ ") for side in reversed(children) if side != last]
        return list(branches), branches
