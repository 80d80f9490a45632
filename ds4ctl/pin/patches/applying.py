"""Decides for each patch whether it applies, conflicts or has been merged."""

from collections import Counter
from collections.abc import Iterable

from ds4ctl.api.builds import PatchInfo
from ds4ctl.pin.git import Git
from ds4ctl.pin.patches.patch import Patch, changed_lines, id_of, lines_of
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
    if not merge.conflicts:
        if not merge.changes:
            return True
        # This comes before any look at the history, so that a patch which upstream reverted applies again.
        if _is_absent(patch, merge):
            return False
    # Upstream may have taken the patch, and changed the same lines afterwards.
    git = tree.git
    if patch.head and git.is_ancestor(patch.head, tree.commit):
        return True
    return _was_copied(git, patch, tree.commit)


def _is_absent(patch: Patch, merge: Merge) -> bool:
    """Whether the whole patch has yet to be made, and its new lines are not elsewhere in the same files."""
    wanted = changed_lines(patch.files.values())
    if changed_lines(merge.changes.values()) != wanted:
        return False
    new = wanted.keys() - {line for change in patch.files.values() for line in lines_of(change.before)}
    present = {line for change in merge.changes.values() for line in lines_of(change.before)}
    return not new or not new <= present


def _was_copied(git: Git, patch: Patch, commit: str) -> bool:
    """Whether an earlier commit had the patch, as after a squash, a rebase or a cherry-pick."""
    wanted = changed_lines(patch.files.values())
    shared = Counter[str]()
    for candidate, lines in _changes_by_commit(git, patch, commit).items():
        if wanted and lines == wanted:
            return True
        shared[candidate] = sum(len(line.strip()) for line in lines.keys() & wanted.keys())
    for candidate, _ in (+shared).most_common(_COMMITS_TRIED):
        merge = PatchedTree(git, candidate).merge(patch)
        if not merge.changes and not merge.conflicts:
            return True
    return False


def _changes_by_commit(git: Git, patch: Patch, commit: str) -> dict[str, dict[bytes, int]]:
    """What each commit since the patch's base did to the patch's files, in the form of `changed_lines`."""
    log = git.output(
        *("log", f"--max-count={_COMMITS_READ}", "--format=%x00%H", "--patch", "--unified=0"),
        *("--no-color", "--no-ext-diff", "--no-textconv", "--no-renames", "--ignore-missing"),
        *("--output-indicator-new=>", "--output-indicator-old=<"),
        *(commit, f"^{patch.base}", "--", *patch.files),
    )
    changes = {}
    for text in (b"\n" + log).split(b"\n\0")[1:]:
        id, *lines = text.split(b"\n")
        net = Counter(line[1:] for line in lines if line.startswith(b">"))
        net.subtract(line[1:] for line in lines if line.startswith(b"<"))
        changes[id.decode()] = {line: count for line, count in net.items() if count}
    return changes
