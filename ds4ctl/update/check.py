"""What an update would bring and leave behind, and what it would do to the patches."""

import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from ds4ctl.api.builds import Commit, Dropped, PatchInfo, UpdateCheck
from ds4ctl.build.history import BuildHistory, edit_history
from ds4ctl.build.store import source_key
from ds4ctl.errors import BadInput, Failed
from ds4ctl.home import Home
from ds4ctl.pin.checkout import Checkout
from ds4ctl.pin.guard import listing
from ds4ctl.pin.patches.applying import apply_in_order, is_merged
from ds4ctl.pin.patches.patch import Patch, id_of, name_of, read_changes
from ds4ctl.pin.patches.store import PatchStore
from ds4ctl.pin.patches.tree import PatchedTree
from ds4ctl.text import one_line
from ds4ctl.units import counted, short_commit


def check_update(
    home: Home, checkout: Checkout, pin: str | None, tip: str, entries: tuple[str, ...]
) -> UpdateCheck:
    patches, history = PatchStore(home).load(entries), BuildHistory.read(home.build_history)
    current = pin or checkout.head()
    commits = [
        replace(commit, bad=history.bad.get(key), slow=history.slow.get(key))
        for commit in (checkout.commits(current, tip) if current else [])
        for key in [source_key(commit.commit, entries)]
    ]
    moved = find_moved(home, checkout, entries)
    outcomes = apply_in_order(PatchedTree(checkout.git, tip), patches)
    return UpdateCheck(
        pin,
        tip,
        commits,
        patches=[replace(outcome, moved_to=moved.get(outcome.entry)) for outcome in outcomes],
        dropped=find_dropped(checkout, pin, tip, patches) if pin else None,
    )


def notes_on_update(
    home: Home, checkout: Checkout, pin: str | None, tip: str, entries: tuple[str, ...]
) -> tuple[str, ...]:
    """What an update leaves behind: the pin's own commits, and the new heads of pull requests."""
    notes = [describe_moved(name_of(e), head) for e, head in find_moved(home, checkout, entries).items()]
    if pin and (dropped := find_dropped(checkout, pin, tip, PatchStore(home).load(entries))):
        notes.append(describe_dropped(dropped))
    return tuple(notes)


def find_moved(home: Home, checkout: Checkout, entries: Sequence[str]) -> dict[str, str]:
    """By entry, the new head of each pull request that has moved. It is noted for `patch ls`."""
    heads = checkout.upstream.pull_heads([name_of(entry) for entry in entries])
    moved = {
        entry: head
        for entry in entries
        if (head := heads.get(name_of(entry))) and not head.startswith(id_of(entry))
    }
    with edit_history(home.build_history) as history:
        history.moved = moved
    return moved


def describe_moved(name: str, head: str) -> str:
    return (
        f"{name} has moved to {short_commit(head)}, and stays as it was added. "
        f"`ds4ctl patch add {shlex.quote(name)}` takes the new head."
    )


def refuse_conflicts(
    outcomes: Sequence[PatchInfo], commit: str, is_pin: bool, carried: Sequence[str]
) -> None:
    """`carried` are the entries in the config, so any other patch is just being added."""
    if not (conflicts := [patch for patch in outcomes if patch.state == "conflict"]):
        return
    lines = [
        f"The patch {patch.name} conflicts with {short_commit(commit)} in {one_line(', '.join(patch.files))}."
        for patch in conflicts
    ]
    if names := shlex.join(patch.name for patch in conflicts if patch.entry in carried):
        hint = (
            f"To go on without it, run `ds4ctl patch rm {names}` and repeat the command. "
            "Once it has been rebased, add it again."
        )
    elif renewed := [patch for patch in conflicts if patch.name in map(name_of, carried)]:
        # The version that is carried would stop the update that the new one needs.
        names, entries = shlex.join(p.name for p in renewed), shlex.join(p.entry for p in renewed)
        hint = (
            "If it has been rebased on newer source, run "
            f"`ds4ctl patch rm {names} && ds4ctl update && ds4ctl patch add {entries}`. "
            "The server runs without the patch in between."
        )
    else:
        hint = (
            "If it was made for newer source, run `ds4ctl update` and add it again. "
            "If it clashes with an earlier patch, remove that one, or add this one rebased on it."
        )
    stay = "" if is_pin else " Or stay on this pin."
    raise Failed("\n".join([*lines, "Nothing has changed."]), hint + stay)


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
