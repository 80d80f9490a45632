"""Fetches the source repository and turns a name into a commit.

Fetches go by URL into refs/ds4ctl/upstream/, so a checkout's own remotes, branches and tags never change.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from ds4ctl.errors import BadInput, Failed
from ds4ctl.job import TimedOut
from ds4ctl.pin.git import Git, error_text
from ds4ctl.text import one_line

SILENCE_SECONDS = 60.0
_MIRROR = "refs/ds4ctl/upstream"
_HEX = re.compile(r"[0-9a-fA-F]{4,40}")
_PULL = re.compile(r"(?:pr|(?:refs/)?pull)/([0-9]{1,9})(?:/head)?")
_NOT_A_NAME = re.compile(r"^[-+/.]|[\x00-\x20\x7f~^:?*\[\\\ud800-\udfff]|\.\.|@\{|//|/\.|[/.]$|^@$")
_NOT_THERE = re.compile(r"couldn't find remote ref|not our ref|unadvertised object", re.IGNORECASE)
_NAME_HINT = "Name a commit, a branch, a tag, or a pull request such as pr/159."


class Unreachable(Failed):
    pass


def is_full_commit(name: str) -> bool:
    return len(name) == 40 and bool(_HEX.fullmatch(name))


def pull_number(name: str) -> int | None:
    return int(pull[1]) if (pull := _PULL.fullmatch(name)) else None


def is_commit_id(name: str, commit: str) -> bool:
    """Whether the name is the commit's own hash, in full or in part."""
    return commit.startswith(name.lower())


def check_name(name: str) -> None:
    if not 0 < len(name) <= 250 or _NOT_A_NAME.search(name):
        raise BadInput(f"{name[:250]!r} is not a name that can be pinned.", _NAME_HINT)


def locate(repo: str) -> str:
    """A relative path must not change its meaning when git runs in the checkout."""
    path = os.path.expanduser(repo)
    return os.path.abspath(path) if os.path.exists(path) else repo


class Upstream:
    def __init__(self, git: Git, repo: str, *, fetched: bool = False) -> None:
        self._git = git
        self._repo = locate(repo)
        self._shown = one_line(repo)
        self._fetched = fetched

    def fetch(self) -> None:
        if not self._fetched:
            self._git.job.report(f"Fetching {self._shown}")
            self._fetch(f"+refs/heads/*:{_MIRROR}/heads/*", f"+refs/tags/*:{_MIRROR}/tags/*")
            self._fetched = True

    def deepen(self) -> None:
        """A shallow checkout lacks the history that says where a branch began. Offline, it stays shallow."""
        if self._git.text("rev-parse", "--is-shallow-repository") == "true":
            self._git.job.report(f"The checkout is shallow, so fetching the history of {self._shown}")
            with suppress(Unreachable):
                self._fetch(f"+refs/heads/*:{_MIRROR}/heads/*", depth="--unshallow")

    def resolve(self, name: str, *, local_names: bool = True) -> str:
        """What `name` means now. Only a commit that is already here is answered without a fetch.

        With `local_names`, the checkout's own branches and tags count when upstream has no such name.
        """
        check_name(name)
        if _HEX.fullmatch(name) and (commit := self.last_known(name, local_names=False)):
            return commit
        if pull := _PULL.fullmatch(name):
            self._git.job.report(f"Fetching pull request {pull[1]} of {self._shown}")
            if self._fetch(f"+refs/pull/{pull[1]}/head:{_MIRROR}/pull/{pull[1]}"):
                return self._git.commit(f"{_MIRROR}/pull/{pull[1]}") or self._unknown(name)
        self.fetch()
        commit = self.last_known(name, local_names=local_names)
        if not commit and is_full_commit(name) and self._fetch(name.lower()):
            commit = self._git.commit(name)
        if not commit and _HEX.fullmatch(name):
            self._git.job.report(f"Looking for {name} in the pull requests of {self._shown}")
            self._fetch(f"+refs/pull/*/head:{_MIRROR}/pull/*")
            commit = self._git.commit(name)
        return commit or self._unknown(name)

    def last_known(self, name: str, *, local_names: bool = True) -> str | None:
        """What `name` meant at the last fetch."""
        check_name(name)
        if is_full_commit(name):
            return self._git.commit(name)
        places = [f"{_MIRROR}/tags/{name}", f"{_MIRROR}/heads/{name}"]
        if pull := _PULL.fullmatch(name):
            places.insert(0, f"{_MIRROR}/pull/{pull[1]}")
        for prefix, folder in (("origin/", "heads/"), ("refs/", "")):
            if name.startswith(prefix):
                places.append(f"{_MIRROR}/{folder}{name.removeprefix(prefix)}")
        if local_names or _HEX.fullmatch(name):
            places.append(name)
        return next(filter(None, map(self._git.commit, places)), None)

    def is_branch(self, name: str) -> bool:
        """Upstream's as last fetched, or the checkout's own."""
        folders, branch = (f"{_MIRROR}/heads", "refs/heads"), name.removeprefix("origin/")
        return not _NOT_A_NAME.search(name) and any(self._git.commit(f"{f}/{branch}") for f in folders)

    def pull_heads(self, names: Sequence[str]) -> dict[str, str]:
        """The present head of each name that is a pull request. One call asks for all, and fetches none."""
        refs = {f"refs/pull/{number}/head": name for name in names if (number := pull_number(name))}
        if not refs:
            return {}
        finished = self._git.attempt("ls-remote", "--", self._repo, *refs, silence=SILENCE_SECONDS)
        if finished.code:
            raise Unreachable(f"Cannot ask {self._shown}:\n{error_text(finished)}", "Check the network.")
        rows = (line.split() for line in finished.output.decode(errors="replace").splitlines())
        return {refs[ref]: commit for commit, ref in rows if ref in refs}

    def any_branch(self) -> str | None:
        newest = ("--count=1", "--sort=-committerdate", "--format=%(objectname)")
        return self._git.text("for-each-ref", *newest, f"{_MIRROR}/heads") or None

    def _fetch(self, *refspecs: str, depth: str = "--update-shallow") -> bool:
        """False if the repository answered that it has no such thing."""
        self._git.clear_own_ref_locks()
        hint = "Check the network and source.repo. A private repository needs a key or stored credentials."
        options = ("--progress", "--prune", "--no-tags", "--no-recurse-submodules", "--refmap=")
        try:
            # Without --update-shallow, git fetches no branch from a shallow clone, and yet exits 0.
            finished = self._git.attempt(
                "fetch", *options, depth, "--", self._repo, *refspecs, silence=SILENCE_SECONDS
            )
        except TimedOut as error:
            raise Unreachable(f"Cannot fetch {self._shown}: {error.message}", hint) from error
        if "mismatched algorithms" in finished.errors:
            hint = "The checkout and source.repo must both use SHA-1, as ds4's own repository does."
        if finished.code and not _NOT_THERE.search(finished.errors):
            raise Unreachable(f"Cannot fetch {self._shown}:\n{error_text(finished)}", hint)
        return not finished.code

    def _unknown(self, name: str) -> NoReturn:
        if _HEX.fullmatch(name) and len(self._git.text("rev-parse", f"--disambiguate={name}").split()) > 1:
            raise BadInput(f"{name} could mean several commits.", "Give more of its digits.")
        raise BadInput(f"{self._shown} has nothing called {name!r}.", _NAME_HINT)
