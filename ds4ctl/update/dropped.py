"""The commits of the pin that an update would leave behind."""

from collections.abc import Sequence

from ds4ctl.api.builds import Commit, Dropped
from ds4ctl.errors import BadInput
from ds4ctl.pin.checkout import Checkout
from ds4ctl.pin.guard import listing
from ds4ctl.pin.patches.applying import is_merged
from ds4ctl.pin.patches.patch import Patch, read_changes
from ds4ctl.pin.patches.tree import PatchedTree
from ds4ctl.units import counted, short_commit


def find_dropped(checkout: Checkout, pin: str, tip: str, patches: Sequence[Patch]) -> Dropped | None:
    """A commit is not dropped if the tip has a copy of it, or a patch carries it."""
    git = checkout.git
    if (base := git.merge_base(pin, tip)) == pin:
        return None
    lacking = set(
        git.text("rev-list", "--no-merges", "--cherry-pick", "--right-only", f"{tip}...{pin}").split()
    )
    for patch in patches:
        if patch.head:
            lacking -= set(git.text("rev-list", "--ignore-missing", patch.head, f"^{patch.base}").split())
    commits: list[Commit] = [commit for commit in checkout.commits(tip, pin) if commit.commit in lacking]
    if not commits or (base and _was_squashed(checkout, base, pin, tip)):
        return None
    return Dropped(commits, f"{short_commit(base)}..{short_commit(pin)}" if base else None)


def _was_squashed(checkout: Checkout, base: str, pin: str, tip: str) -> bool:
    try:
        patch = Patch("", "", base, pin, None, read_changes(checkout.git, base, pin, "The pin"))
    except BadInput:
        return False
    tree = PatchedTree(checkout.git, tip)
    return is_merged(tree, patch, tree.merge(patch))


def describe_dropped(dropped: Dropped) -> str:
    lines = [
        f"This update drops {counted(len(dropped.commits), 'commit')} that the pin has and the tip lacks:",
        listing([f"{short_commit(commit.commit)} {commit.subject}" for commit in dropped.commits]),
    ]
    if dropped.range:
        lines.append(
            f"To carry that work, run `ds4ctl patch add {dropped.range}`, before the update or after it."
        )
    return "\n".join(lines)
