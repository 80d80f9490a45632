"""A dev tree: a checkout that is a link, whose own binary runs in place."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ds4ctl.build.builder import Builder
from ds4ctl.build.make import binary_stamp
from ds4ctl.errors import Failed
from ds4ctl.job import Cancelled, Job
from ds4ctl.pin.checkout import Checkout, locked
from ds4ctl.pin.export import edits_digest
from ds4ctl.pin.mode import SourceSpec
from ds4ctl.update.prepared import PreparedBuild


def prepare_dev_tree(
    source: SourceSpec, builder: Builder, job: Job, environ: Mapping[str, str], rebuild: bool
) -> PreparedBuild:
    link = source.checkout
    tree = Path(os.path.realpath(link))
    if not os.path.isdir(tree):
        problem = "is not a folder" if os.path.exists(tree) else "does not exist"
        raise Failed(
            f"The checkout {link} is a dangling link: {tree} {problem}.",
            "Point the link at a ds4 tree, or remove it and ds4ctl will clone.",
        )
    with locked(tree, job):
        if built := rebuild or binary_stamp(tree) is None:
            builder.build_in_place(tree)
    commit, subject, edits = _describe(Checkout(tree, source.repo, job, environ))
    build = replace(builder.describe_in_place(tree, commit, subject), edits=edits)
    if not build.is_runnable:
        raise Failed(f"{build.binary} is not executable.", "Rebuild it with `ds4ctl build`.")
    return PreparedBuild(build, "dev", commit, built=built)


def _describe(checkout: Checkout) -> tuple[str | None, str, str | None]:
    """The commit, its subject and a digest of the edits. A dev tree need not be a git repository."""
    try:
        head = checkout.describe("HEAD")
        return head.commit, head.subject, edits_digest(checkout.git, untracked="no")
    except Cancelled:
        raise
    except Failed:
        return None, "", None
