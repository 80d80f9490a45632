"""Runs git in one repository, so that it never prompts, hangs or runs the user's hooks."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from ds4ctl.errors import Failed
from ds4ctl.host.system import require_tool
from ds4ctl.job import Finished, Job
from ds4ctl.text import plain

_TIMEOUT_SECONDS = 3600
_LOCAL_SILENCE_SECONDS = 300
_SETTINGS = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.askPass=",
    "gc.auto=0",
    "maintenance.auto=false",
    "submodule.recurse=false",
    "log.showSignature=false",
)
_VARIABLES = {
    "LC_ALL": "C",
    # ds4's repository uses SHA-1, and a repository made with SHA-256 cannot fetch from it.
    "GIT_DEFAULT_HASH": "sha1",
    "GIT_TERMINAL_PROMPT": "0",
    "SSH_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_LITERAL_PATHSPECS": "1",
}
_PROGRESS = re.compile(r"(remote: )?(\w+ (objects|deltas|files):|Total \d)")


def error_text(finished: Finished) -> str:
    """The last lines of git's error output, without its progress meters."""
    lines = [line for line in finished.errors.splitlines() if line.strip() and not _PROGRESS.match(line)]
    return plain("\n".join(lines[-8:])) or f"git exited with code {finished.code}"


class Git:
    def __init__(self, tree: Path, job: Job, environ: Mapping[str, str]) -> None:
        self.tree = tree
        self.job = job
        self.environ = environ

    def attempt(
        self, *arguments: str, index: Path | None = None, silence: float = _LOCAL_SILENCE_SECONDS
    ) -> Finished:
        require_tool("git", self.environ)
        # A damaged checkout must not lead git to a repository further up.
        own = {**_VARIABLES, "GIT_CEILING_DIRECTORIES": str(self.tree.resolve().parent)}
        if index:
            own["GIT_INDEX_FILE"] = str(index)
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        return self.job.run(
            ["git", *settings, *arguments],
            cwd=self.tree,
            env=self.environ,
            own=own,
            timeout=_TIMEOUT_SECONDS,
            silence=silence,
        )

    def text(self, *arguments: str, index: Path | None = None) -> str:
        return os.fsdecode(self.output(*arguments, index=index)).removesuffix("\n")

    def output(self, *arguments: str, index: Path | None = None) -> bytes:
        """Exactly what a command printed."""
        finished = self.attempt(*arguments, index=index)
        if finished.code:
            raise Failed(f"git failed in {self.tree}:\n{error_text(finished)}")
        return finished.output

    def fields(self, *arguments: str) -> list[str]:
        """The output of a command that was given `-z`."""
        return [field for field in self.text(*arguments).split("\0") if field]

    def commit(self, name: str) -> str | None:
        """The full commit that a checked name stands for here, without the network."""
        finished = self.attempt("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")
        if finished.code > 1:
            raise Failed(f"git cannot read {self.tree}:\n{error_text(finished)}")
        return None if finished.code else finished.output.decode().strip()

    def is_ancestor(self, commit: str, of: str) -> bool:
        """False also for a commit that is not here."""
        return not self.attempt("merge-base", "--is-ancestor", commit, of).code

    def merge_base(self, one: str, other: str) -> str | None:
        return self.attempt("merge-base", one, other).output.decode().strip() or None

    @cached_property
    def folder(self) -> Path:
        usual = self.tree / ".git"
        return usual if usual.is_dir() else Path(self.text("rev-parse", "--absolute-git-dir"))

    def clear_own_ref_locks(self) -> None:
        """Only ds4ctl writes under refs/ds4ctl/, so with the checkout locked any lock there is stale."""
        for lock in (self.folder / "refs" / "ds4ctl").rglob("*.lock"):
            lock.unlink(missing_ok=True)
