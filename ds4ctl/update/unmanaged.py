"""Servers that ds4ctl runs but does not pin: a packaged binary, and a dev tree."""

import os
from dataclasses import replace
from pathlib import Path

from ds4ctl.build.builder import Builder
from ds4ctl.build.make import binary_stamp
from ds4ctl.build.store import packaged_build
from ds4ctl.errors import Failed
from ds4ctl.job import Cancelled, Job
from ds4ctl.pin.checkout import Checkout, locked
from ds4ctl.pin.export import edits_digest
from ds4ctl.update.prepared import PreparedBuild

UNPACKAGE = "build from source with `ds4ctl config unset server.binary`"


def prepare_packaged(binary: Path, backend: str) -> PreparedBuild:
    build = packaged_build(binary, backend)
    if not build.is_runnable:
        raise Failed(f"server.binary names {binary}, which is no program.", f"Correct it, or {UNPACKAGE}.")
    return PreparedBuild(build, "packaged", None)


def prepare_dev_tree(checkout: Checkout, builder: Builder, job: Job, rebuild: bool) -> PreparedBuild:
    """The checkout is a link to a tree, whose own binary runs in place."""
    tree = Path(os.path.realpath(checkout.path))
    if not os.path.isdir(tree):
        problem = "is not a folder" if os.path.exists(tree) else "does not exist"
        raise Failed(
            f"The checkout {checkout.path} is a dangling link: {tree} {problem}.",
            "Point the link at a ds4 tree, or remove it and ds4ctl will clone.",
        )
    with locked(tree, job):
        if built := rebuild or binary_stamp(tree) is None:
            builder.build_in_place(tree)
    try:
        head = checkout.describe("HEAD")
        commit, subject, edits = head.commit, head.subject, edits_digest(checkout.git, untracked="no")
    except Cancelled:
        raise
    except Failed:  # A dev tree need not be a git repository.
        commit, subject, edits = None, "", None
    build = replace(builder.describe_in_place(tree, commit, subject), edits=edits)
    if not build.is_runnable:
        raise Failed(f"{build.binary} is not executable.", "Rebuild it with `ds4ctl build`.")
    return PreparedBuild(build, "dev", commit, built=built)
