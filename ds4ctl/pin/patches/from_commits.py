"""Makes a patch of a pull request, a branch, a commit or a range."""

import hashlib
import itertools
import re

from ds4ctl.errors import BadInput
from ds4ctl.pin.checkout import Checkout
from ds4ctl.pin.patches.patch import Patch, make_entry, read_changes
from ds4ctl.pin.upstream import Unreachable, pull_number
from ds4ctl.units import counted, short_commit

WHAT_TO_NAME = (
    "Name a pull request such as pr/489, a commit, a branch, a range such as A..B, or a patch file."
)
_STEPS_BACK = re.compile(r"(.+?)((?:[~^][0-9]{0,4}){0,20})")
# These mean another commit tomorrow, so the patch is named after its commits.
_RELATIVE = re.compile(r"\bHEAD\b|[~^]")


def patch_from_commits(checkout: Checkout, name: str, ref: str, pin: str) -> Patch:
    """`ref` is the branch that the node follows."""
    checkout.upstream.deepen()
    first, is_range, last = name.replace("...", "..").partition("..")
    if is_range:
        head = _resolve(checkout, last)
        base = _fork_point(checkout, _resolve(checkout, first), head, name)
        if base == head:
            raise BadInput(f"The range {name} holds no commits.", "Write it as OLDER..NEWER.")
        id = hashlib.sha256(f"{base}..{head}".encode()).hexdigest()
        if _RELATIVE.search(name):
            name = f"{short_commit(base)}..{short_commit(head)}"
    else:
        id = head = _resolve(checkout, name)
        if number := pull_number(name):
            name = f"pr/{number}"
        if number or (name != ref and checkout.upstream.is_branch(name)):
            base = _start_of_branch(checkout, head, _resolve(checkout, ref, local_names=False), pin, name)
        else:
            base = _parent(checkout, head)
            if _RELATIVE.search(name):
                name = short_commit(head)
    files = read_changes(checkout.git, base, head, name)
    commits = checkout.commits(base, head)
    checkout.git.job.report(
        f"{name} is {counted(len(commits), 'commit')} up to {short_commit(head)}, "
        f"in {counted(len(files), 'file')}"
    )
    subject = commits[-1 if base != checkout.git.commit(f"{head}^") else 0].subject
    return Patch(make_entry(name, id), subject, base, head, None, files)


def _resolve(checkout: Checkout, text: str, local_names: bool = True) -> str:
    if not (parts := _STEPS_BACK.fullmatch(text)):
        raise BadInput(f"{text[:200]!r} names no commit.", WHAT_TO_NAME)
    name, steps = parts.groups()
    try:
        commit = (
            checkout.head() if name == "HEAD" else checkout.upstream.resolve(name, local_names=local_names)
        )
    except BadInput as error:
        raise BadInput(f"{error.message} There is no such file either.", WHAT_TO_NAME) from error
    except Unreachable:
        # Adding a pull request again is how its new head is taken, so an old one must not stand in.
        if pull_number(name) or not (commit := checkout.upstream.last_known(name, local_names=local_names)):
            raise
        checkout.git.job.report(f"Using {name} as it was last fetched")
    if not (found := commit and checkout.git.commit(commit + steps)):
        raise BadInput(f"{text} names no commit.", WHAT_TO_NAME)
    return found


def _parent(checkout: Checkout, commit: str) -> str:
    if not (parent := checkout.git.commit(f"{commit}^")):
        raise BadInput(f"{short_commit(commit)} has no parent here, so it is no change.", WHAT_TO_NAME)
    return parent


def _fork_point(checkout: Checkout, one: str, other: str, name: str) -> str:
    if not (base := checkout.git.merge_base(one, other)):
        raise BadInput(
            f"{name} shares no history with this source.",
            "If source.repo is shallow, run `git fetch --unshallow` there. Or add it as a patch file.",
        )
    return base


def _start_of_branch(checkout: Checkout, head: str, tip: str, pin: str, name: str) -> str:
    """The commit after which the branch's own work begins, even if upstream has merged it since."""
    git = checkout.git
    if (base := _fork_point(checkout, head, tip, name)) != head:
        return base
    later = set(git.text("rev-list", "--ancestry-path", f"{head}..{tip}").split())
    mainline = git.text("rev-list", "--first-parent", f"{head}..{tip}").split()
    # The oldest commit of the followed branch that has the head is the merge, if there was one.
    merge = next((commit for commit in reversed(mainline) if commit in later), None)
    if merge and (before_merge := _parent(checkout, merge)) != head:
        return _fork_point(checkout, head, before_merge, name)
    git.job.report(f"Upstream has {name} with no record of its start; taking its author's last commits")
    log = git.fields("log", "-z", "--first-parent", "--format=%H %ae", f"{pin}..{head}", "--")
    commits = [line.split(" ", 1) for line in log]
    own = [commit for commit, _ in itertools.takewhile(lambda each: each[1] == commits[0][1], commits)]
    return _parent(checkout, own[-1] if own else head)
