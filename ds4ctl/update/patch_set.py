"""Turns what the operator names into changes to `source.patches`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ds4ctl.config.value_types import MOST_PATCHES
from ds4ctl.errors import BadInput
from ds4ctl.pin.checkout import Checkout
from ds4ctl.pin.patches.applying import apply_in_order
from ds4ctl.pin.patches.from_commits import patch_from_commits
from ds4ctl.pin.patches.from_file import PatchFile, patch_from_file
from ds4ctl.pin.patches.patch import Patch, id_of, name_of
from ds4ctl.pin.patches.store import PatchStore
from ds4ctl.pin.patches.tree import PatchedTree
from ds4ctl.pin.upstream import pull_number

_SHORTEST_COMMIT = 7


@dataclass(frozen=True)
class PatchChange:
    """A change and not a whole list, so that two commands at once cannot undo each other."""

    add: tuple[str, ...] = ()
    remove: tuple[str, ...] = ()

    def applied_to(self, entries: Sequence[str]) -> tuple[str, ...]:
        """A patch that is added again keeps its place in the order."""
        by_name = {name_of(entry): entry for entry in entries if entry not in self.remove}
        for entry in self.add:
            if name_of(entry) in by_name or id_of(entry) not in map(id_of, by_name.values()):
                by_name[name_of(entry)] = entry
        _require_room(len(by_name))
        return tuple(by_name.values())


def _require_room(count: int) -> None:
    if count > MOST_PATCHES:
        raise BadInput(f"That makes more than {MOST_PATCHES} patches, the limit.", "Remove some first.")


class _Trees:
    """The pin with patches on top. A list that extends the last one costs only its new patches."""

    def __init__(self, store: PatchStore, checkout: Checkout, pin: str) -> None:
        self._store, self._tree = store, PatchedTree(checkout.git, pin)
        self._entries: tuple[str, ...] = ()

    def with_patches(self, entries: tuple[str, ...]) -> PatchedTree:
        if entries[: len(self._entries)] != self._entries:
            self._tree, self._entries = PatchedTree(self._tree.git, self._tree.commit), ()
        apply_in_order(self._tree, self._store.load(entries[len(self._entries) :]))
        self._entries = entries
        return self._tree


def store_patches(
    store: PatchStore,
    checkout: Checkout,
    pin: str,
    ref: str,
    carried: tuple[str, ...],
    wanted: Sequence[str | PatchFile],
) -> PatchChange:
    """Fixes the content of each patch in the store. Nothing uses it until the change is made."""
    # The count is checked before any of the work, which takes a moment for each patch.
    names = {source.path or source.name if isinstance(source, PatchFile) else source for source in wanted}
    again = {name_of(entry) for entry in carried} | {patch.path for patch in map(store.get, carried) if patch}
    _require_room(len(carried) + len(names - again - set(carried)))
    change, trees = PatchChange(), _Trees(store, checkout, pin)
    for source in wanted:
        entries = change.applied_to(carried)
        if isinstance(source, PatchFile):
            patch = _from_file(store, trees, entries, source)
        else:
            patch = store.get(source) or patch_from_commits(checkout, source, ref, pin)
        store.save(patch)
        change = replace(change, add=(*change.add, patch.entry))
    return change


def _from_file(store: PatchStore, trees: _Trees, entries: tuple[str, ...], file: PatchFile) -> Patch:
    stored = {name_of(entry): store.get(entry) for entry in entries}
    namesake = stored.get(file.name)
    if namesake and file.path and namesake.path != file.path:
        # Another file of the same name is another patch, and must not replace this one.
        file = replace(file, name=f"{Path(file.path).parent.name}/{file.name}")
    earlier = entries[: list(stored).index(file.name)] if file.name in stored else entries
    return patch_from_file(file, trees.with_patches(earlier))


def find_entry(store: PatchStore, entries: Sequence[str], word: str) -> str:
    """The patch that `patch rm` means by a name, an id, a commit or the path of a file."""
    names = {name_of(entry): entry for entry in entries}
    number = pull_number(word)
    if entry := names.get(f"pr/{number}" if number else word):
        return entry
    for entry in entries:
        patch = store.get(entry)
        ids = (id_of(entry), (patch and patch.head) or "")
        is_id = len(word) >= _SHORTEST_COMMIT and any(id.startswith(word.lower()) for id in ids)
        if is_id or word == entry or (patch and patch.path == str(Path(word).expanduser().resolve())):
            return entry
    raise BadInput(
        f"No patch is called {word[:200]!r}.",
        f"The patches are {', '.join(names)}." if names else "This node carries no patches.",
    )
