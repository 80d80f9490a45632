"""The git checkout that holds the pin."""

import errno
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ds4ctl.api.builds import Commit
from ds4ctl.errors import BadInput, Failed, Refused
from ds4ctl.job import Job
from ds4ctl.pin.git import Git
from ds4ctl.pin.guard import check_move
from ds4ctl.pin.move import move
from ds4ctl.pin.upstream import Upstream, locate
from ds4ctl.text import one_line
from ds4ctl.units import short_commit

_CLONED_MARK = "ds4ctl-clone"
_PINS = "refs/ds4ctl/pins"


class Checkout:
    def __init__(
        self, path: Path, repo: str, job: Job, environ: Mapping[str, str], *, fetched: bool = False
    ) -> None:
        self.path = path
        self.git = Git(path, job, environ)
        self.upstream = Upstream(self.git, repo, fetched=fetched)

    @property
    def is_our_clone(self) -> bool:
        return (self.git.folder / _CLONED_MARK).exists()

    def head(self) -> str | None:
        return self.git.commit("HEAD")

    def describe(self, commit: str) -> Commit:
        return self._log("-1", commit)[0]

    def commits(self, after: str, until: str) -> list[Commit]:
        """Newest first."""
        return self._log(f"{after}..{until}")

    def keep(self, commit: str) -> None:
        """Hold the commit, so that it outlives a force-push and never looks like local work."""
        name = f"{_PINS}/{commit}"
        if not self.git.commit(name):
            self.git.clear_own_ref_locks()
            self.git.text("update-ref", name, commit)
            # This ref now holds its ancestors, so they need none of their own.
            held = self.git.text("for-each-ref", "--format=%(refname)", "--merged", commit, _PINS)
            for ancestor in set(held.split()) - {name}:
                self.git.text("update-ref", "-d", ancestor)

    def move_to(self, commit: str) -> None:
        """Keep the commit and put HEAD there, unless a guard rail refuses."""
        head = self.head()
        if head != commit:
            check_move(self.git, head, commit)
        self.keep(commit)
        if head != commit:
            self.git.job.report(f"Moving the checkout to {short_commit(commit)}")
            move(self.git, head, commit)

    def _log(self, *revisions: str) -> list[Commit]:
        entries = self.git.fields("log", "-z", "--encoding=UTF-8", "--format=%H %ct %s", *revisions, "--")
        parts = (entry.split(" ", 2) for entry in entries)
        return [Commit(commit, one_line(subject), float(time or 0)) for commit, time, subject in parts]


@contextmanager
def locked(tree: Path, job: Job) -> Iterator[None]:
    """Several homes may name one checkout. Locking a folder leaves no file behind."""
    descriptor = os.open(tree / ".git" if (tree / ".git").exists() else tree, os.O_RDONLY)
    try:
        try:
            job.lock(descriptor, f"Waiting for another ds4ctl that is using {tree}")
        except OSError as error:
            # Network file systems cannot lock a folder; the home's lock still holds there.
            if error.errno not in (errno.EBADF, errno.ENOLCK, errno.ENOTSUP):
                raise
        yield
    finally:
        os.close(descriptor)


def ensure_clone(
    path: Path, repo: str, ref: str, job: Job, environ: Mapping[str, str], *, need_ref: bool
) -> Checkout:
    """The checkout at `path`, cloned at the tip of `ref` if there is none. It appears whole or not at all."""
    if (path / ".git").exists():
        return Checkout(path, repo, job, environ)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        beside = shlex.quote(f"{path}-ds4")
        raise Refused(
            f"{path} is in the way: it is not a git checkout.",
            f"Move it, or name another folder: `ds4ctl config set source.checkout {beside}`.",
        )
    # Several homes may clone to one place. They take turns, and each clears what a killed clone left.
    drafts = path.with_name(f".{path.name}.{_CLONED_MARK}")
    drafts.mkdir(parents=True, exist_ok=True)
    with locked(drafts, job):
        try:
            if is_ours := not (path / ".git").exists():
                job.report(f"Cloning into {path}")
                draft = drafts / os.urandom(4).hex()
                draft.mkdir(parents=True)
                _fill(Checkout(draft, repo, job, environ), repo, ref, need_ref)
                draft.rename(path)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)
    return Checkout(path, repo, job, environ, fetched=is_ours)


def _fill(draft: Checkout, repo: str, ref: str, need_ref: bool) -> None:
    draft.git.text("init", "--quiet")
    draft.git.text("remote", "add", "--", "origin", locate(repo))
    (draft.git.folder / _CLONED_MARK).touch()
    draft.upstream.fetch()
    draft.git.text("fetch", "--quiet", ".", "refs/ds4ctl/upstream/heads/*:refs/remotes/origin/*")
    try:
        commit: str | None = draft.upstream.resolve(ref, local_names=False)
    except BadInput:
        if need_ref:
            raise
        commit = draft.upstream.any_branch()
    if not commit:
        raise Failed(f"{one_line(repo)} has no branches.", "Check source.repo.")
    draft.keep(commit)
    draft.git.text("checkout", "--quiet", "--detach", commit, "--")
