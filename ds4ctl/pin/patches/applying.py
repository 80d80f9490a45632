"""Decides for each patch whether it applies, conflicts or has been merged."""

from collections import Counter
from collections.abc import Collection, Iterable

from ds4ctl.api.builds import PatchInfo
from ds4ctl.pin.git import Git
from ds4ctl.pin.patches.patch import Patch, changed_lines, id_of
from ds4ctl.pin.patches.tree import Merge, PatchedTree

_COMMITS_READ = 1000
_COMMITS_TRIED = 10


def apply_in_order(tree: PatchedTree, patches: Iterable[Patch]) -> list[PatchInfo]:
    """A patch that conflicts or has been merged is left out of the tree."""
    outcomes = []
    for patch in patches:
        merge = tree.merge(patch)
        if is_merged(tree, patch, merge):
            state = "merged"
        elif merge.conflicts:
            state = "conflict"
        else:
            state = "applied"
            tree.apply(merge)
        conflicts = merge.conflicts if state == "conflict" else ()
        outcomes.append(
            PatchInfo(patch.name, state, id_of(patch.entry), patch.subject, patch.head, conflicts)
        )
    return outcomes


def is_merged(tree: PatchedTree, patch: Patch, merge: Merge) -> bool:
    if not merge.conflicts and not merge.changes:
        return True
    # Upstream may have taken the patch, and then changed or replaced its lines.
    git = tree.git
    is_ancestor = patch.head and git.is_ancestor(patch.head, tree.commit)
    if not is_ancestor and not _was_copied(git, patch, tree.commit):
        return False
    return bool(merge.conflicts) or not _was_reverted(git, patch, tree.commit, merge)


def _was_reverted(git: Git, patch: Patch, commit: str, merge: Merge) -> bool:
    """The whole patch is absent, and a commit that removed some of it calls itself a revert."""
    wanted = changed_lines(patch.files.values())
    if changed_lines(merge.changes.values()) != wanted:
        return False
    reverts = _changes_by_commit(git, patch, commit, "--grep=revert", "--regexp-ignore-case").values()
    undone = {line for lines in reverts for line, count in lines.items() if count * wanted.get(line, 0) < 0}
    return _is_most_of(undone, wanted)


def _is_most_of(lines: Iterable[bytes], wanted: Collection[bytes]) -> bool:
    return _length(line for line in lines if line in wanted) * 2 > _length(wanted)


def _length(lines: Iterable[bytes]) -> int:
    """Counting characters keeps braces and blank lines from deciding anything."""
    return sum(len(line.strip()) for line in lines)


def _was_copied(git: Git, patch: Patch, commit: str) -> bool:
    """Whether an earlier commit had the patch, as after a squash, a rebase or a cherry-pick."""
    wanted = changed_lines(patch.files.values())
    changes = _changes_by_commit(git, patch, commit)
    if wanted and wanted in changes.values():
        return True
    if not _is_most_of({line for lines in changes.values() for line in lines}, wanted):
        return False
    for candidate in _by_shared_lines(changes, wanted):
        merge = PatchedTree(git, candidate).merge(patch)
        if not merge.changes and not merge.conflicts:
            return True
    return False


def likeliest_commits(git: Git, patch: Patch, commit: str) -> list[str]:
    """The commits since the patch's base that are most like it."""
    return _by_shared_lines(_changes_by_commit(git, patch, commit), changed_lines(patch.files.values()))


def _by_shared_lines(changes: dict[str, dict[bytes, int]], wanted: dict[bytes, int]) -> list[str]:
    shared = Counter({id: _length(lines.keys() & wanted.keys()) for id, lines in changes.items()})
    return [id for id, _ in shared.most_common(_COMMITS_TRIED)]


def _changes_by_commit(git: Git, patch: Patch, commit: str, *filters: str) -> dict[str, dict[bytes, int]]:
    """What each commit since the patch's base did to the patch's files, in the form of `changed_lines`."""
    log = git.output(
        *("log", f"--max-count={_COMMITS_READ}", "--format=%x00%H", "--patch", "--unified=0"),
        *("--no-color", "--no-ext-diff", "--no-textconv", "--no-renames", "--ignore-missing"),
        *("--output-indicator-new=>", "--output-indicator-old=<"),
        *(*filters, commit, f"^{patch.base}", "--", *patch.files),
    )
    changes = {}
    for text in (b"\n" + log).split(b"\n\0")[1:]:
        id, *lines = text.split(b"\n")
        net = Counter(line[1:] for line in lines if line.startswith(b">"))
        net.subtract(line[1:] for line in lines if line.startswith(b"<"))
        changes[id.decode()] = {line: count for line, count in net.items() if count}
    return changes
