"""One listing of the cache, prepared so that sorting, filtering and the tree are quick."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ds4ctl.tui.feed import Json

NEXT_VICTIMS = 5
_WIDEST_BRANCH = 11


def role_of(file: Json) -> str:
    return "ignored" if file["problem"] else file["role"] or "unknown"


def used_at(file: Json) -> float:
    return file["last_used"] or file["created_at"] or 0


def _fate(file: Json) -> float:
    """The next victim first, and kept files last."""
    return 3e9 if file["kept"] else file["victim_rank"] or 2e9


# By heading: the key, and whether the largest comes first.
ORDERS: dict[str, tuple[Callable[[Json], Any], bool]] = {
    "Used": (used_at, True),
    "Fate": (_fate, False),
    "Size": (lambda file: file["size"], True),
    "Tokens": (lambda file: file["tokens"] or 0, True),
    "Hits": (lambda file: file["hits"] or 0, True),
    "Role": (role_of, False),
    "Name": (lambda file: file["name"], False),
    "Reason": (lambda file: file["reason"] or "", False),
    "Stored": (lambda file: file["created_at"] or 0, True),
}


def _searched_text(file: Json) -> str:
    is_next = (file["victim_rank"] or NEXT_VICTIMS + 1) <= NEXT_VICTIMS
    marks = (file["kept"] and "kept", file["guarded_until"] and "guarded", is_next and "next")
    terms = (file["name"], role_of(file), file["reason"], file["problem"], *marks)
    return " ".join(str(term) for term in terms if term).lower()


class Catalog:
    def __init__(self, listing: Json) -> None:
        self.listing = listing
        files = sorted(listing["files"], key=lambda file: file["name"])
        self.files: dict[str, Json] = {file["name"]: file for file in files}
        self._texts = {name: _searched_text(file) for name, file in self.files.items()}
        self.children: dict[str | None, list[str]] = defaultdict(list)
        for name in self.files:
            self.children[self.parent(name)].append(name)
        downwards = list(self.children[None])
        for name in downwards:
            downwards.extend(self.children.get(name, ()))
        self._weights = dict.fromkeys(downwards, 1)
        for name in reversed(downwards):
            if parent := self.parent(name):
                self._weights[parent] += self._weights[name]
        ranked = (file for file in files if file["victim_rank"])
        self.victims = sorted(ranked, key=lambda file: file["victim_rank"])
        self.guards = sorted(file["guarded_until"] for file in files if file["guarded_until"])
        self.kept = [file for file in files if file["kept"]]
        self.counts = Counter(map(role_of, files))
        self.sizes: Counter[str] = Counter()
        for file in files:
            self.sizes[role_of(file)] += file["size"]

    def parent(self, name: str) -> str | None:
        parent = self.files[name]["parent"]
        return parent if parent in self.files else None

    def table(self, order: str, reverse: bool, filter: str) -> list[Json]:
        """The files that match every word of the filter."""
        names = list(self.files)
        for word in filter.lower().split():
            names = [name for name in names if word in self._texts[name]]
        key, descending = ORDERS[order]
        return sorted((self.files[name] for name in names), key=key, reverse=descending != reverse)

    def tree(self, files: Sequence[Json]) -> tuple[list[Json], dict[str, str]]:
        """These files and their ancestors, each below its parent, and the lines to draw before each name.

        As in a graph of commits, a chain stays in its column and only a side branch steps to the right.
        Conversations and branches come in the order of their first file.
        """
        below: dict[str | None, list[str]] = defaultdict(list)
        placed: set[str] = set()
        for file in files:
            name = file["name"]
            while name and name not in placed:
                placed.add(name)
                parent = self.parent(name)
                below[parent].append(name)
                name = parent
        rows, branches = [], {}
        stack = [(name, "◆", "") for name in reversed(below[None])]
        while stack:
            name, branch, indent = stack.pop()
            rows.append(self.files[name])
            branches[name] = branch if len(branch) <= _WIDEST_BRANCH else "…" + branch[1 - _WIDEST_BRANCH :]
            if not (children := below.get(name)):
                continue
            if len(children) > 1 and self.files[name]["role"] == "anchor":
                # The conversations that share a system prompt are equals.
                last = children[-1]
                stack.append((last, f"{indent}╰─●", f"{indent}  "))
            else:
                last = max(children, key=self._weights.__getitem__)
                stack.append((last, f"{indent}●", indent))
            stack += [(child, f"{indent}├─●", f"{indent}│ ") for child in reversed(children) if child != last]
        return rows, branches

    def neighbours(self, name: str) -> list[Json]:
        """Where the closest other branch can be: beside the file, or else beside its nearest ancestor.

        With no other branch, its parent or children. Those stored closest in time come first.
        """
        found: list[str] = []
        at: str | None = name
        while at and not found:
            beside = self.children[self.parent(at)]
            found = [other for other in beside if other != at and self.files[other]["valid"]]
            at = self.parent(at)
        parent, stored = self.parent(name), self.files[name]["created_at"]
        found = found or ([parent] if parent else self.children.get(name, []))
        return sorted((self.files[other] for other in found), key=lambda f: abs(f["created_at"] - stored))
