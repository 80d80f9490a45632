"""A node with no daemon whose repository has a source file that patches can change."""

import io
import os

from ds4ctl.config.load import load_config
from ds4ctl.control.messages import Change
from ds4ctl.home import Home
from ds4ctl.job import Job
from ds4ctl.pin.patches.from_file import read_patch_file
from ds4ctl.update.listing import list_patches
from ds4ctl.update.provision import Provisioner
from ds4ctl.update.request import change_offline
from tests.support.repos import commit, git, make_repo


def source(**edits):
    """Thirty lines. `l5="x"` replaces the fifth."""
    return "".join(edits.get(f"l{n}", f"line {n}") + "\n" for n in range(1, 31))


def open_pull(origin, number, *steps, start="main"):
    """One commit for each mapping of files, held only by refs/pull/N/head."""
    git(origin, "checkout", "-q", "--detach", start)
    made = [commit(origin, f"pull {number} step {at}", files) for at, files in enumerate(steps, 1)][-1]
    git(origin, "update-ref", f"refs/pull/{number}/head", made)
    git(origin, "checkout", "-q", "main")
    return made


def patch_file(data, name="fix.patch", folder="/patches"):
    return read_patch_file(
        io.BytesIO(data.encode() if isinstance(data, str) else data), name, f"{folder}/{name}"
    )


class PatchedNode:
    def __init__(self, folder):
        self.origin = make_repo(folder / "origin", {"ds4.c": source()})
        self.home = Home(folder / "a home")
        self.home.create()
        self.home.config.write_text(
            f'[source]\nrepo = "{self.origin}"\n[build]\nbackend = "cpu"\n[server]\nmodel = "/m.gguf"\n'
        )
        self.first = self.do("build").build

    @property
    def config(self):
        return load_config(self.home.config)

    def open(self):
        return Provisioner(self.home, self.config, os.environ, Job())

    def do(self, command, ref=None, patches=None):
        return change_offline(
            Change(command, ref, **(vars(patches) if patches else {})), self.home, self.config, Job()
        )

    def add(self, *wanted):
        with self.open() as provisioner:
            change = provisioner.store_patches(wanted)
        return self.do("patch", patches=change).build

    def check(self):
        with self.open() as provisioner:
            return provisioner.check_update()

    def states(self):
        return [(patch.name, patch.state) for patch in list_patches(self.home, self.config, Job())]
