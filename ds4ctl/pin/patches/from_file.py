"""Makes a patch of a file that `git diff`, `git format-patch` or `diff -u` wrote."""

import hashlib
import os
import re
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from ds4ctl.errors import BadInput, Failed
from ds4ctl.pin.git import Git, error_text
from ds4ctl.pin.patches.applying import likeliest_commits
from ds4ctl.pin.patches.patch import Patch, check_path, make_entry, read_changes
from ds4ctl.pin.patches.saved_text import restore_text, subject_of
from ds4ctl.pin.patches.tree import PatchedTree
from ds4ctl.text import one_line
from ds4ctl.units import MIB, short_commit

LARGEST_FILE = 16 * MIB
_HOW_TO_MAKE = "Save the output of `git diff`, `git format-patch` or `diff -u`, as plain text."
_FILE_HEADER = re.compile(r"^--- ([^\t\n]++).*\n\+\+\+ ([^\t\n]++).*\n@@ ", re.MULTILINE)
_GIT_HEADER = re.compile(r"^diff --git (\S+) (.+)|^(?:rename|copy) (?:from|to) (.+)", re.MULTILINE)
_HUNK = re.compile(r"@@ -([0-9]{1,9})(?:,([0-9]{1,9}))? \+[0-9]+(?:,([0-9]{1,9}))? @@")
_REFUSED_FILE = re.compile(
    r"^error: (.+): (?:patch does not apply|does not exist in|already exists in)", re.M
)


@dataclass(frozen=True)
class PatchFile:
    name: str
    path: str | None
    text: str


def read_patch_file(file: BinaryIO, name: str, path: str | None) -> PatchFile:
    """Refuses what is no patch, or names a path outside the tree, before anything is fetched or stored."""
    data = file.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise BadInput(f"{name} is over {LARGEST_FILE // MIB} MiB, the limit for a patch file.", "Split it.")
    text = restore_text(data)
    if re.match(r"\s*<(?:!doctype|html|!--|\?xml)", text, re.IGNORECASE):
        raise BadInput(
            f"{name} is not a patch, but a web page, which alters the lines that it shows.",
            "Download the raw file, or name the pull request, such as pr/489.",
        )
    headers = [*_FILE_HEADER.findall(text), *_GIT_HEADER.findall(text)]
    if not headers:
        raise BadInput(f"{name} is not a patch: it holds no unified diff.", _HOW_TO_MAKE)
    for named in (named.strip('" ') for header in headers for named in header):
        if named != os.devnull:
            check_path(re.sub(r"^[ab]/", "", named), name)
    _check_hunks(text, name)
    return PatchFile(name, path, text if text.endswith("\n") else text + "\n")


def _check_hunks(text: str, name: str) -> None:
    """git silently drops added lines past a hunk's count, and puts those with no context at the end."""
    new_lines_left, is_after_hunk = 0, False
    for number, line in enumerate(text.split("\n"), 1):
        if hunk := _HUNK.match(line):
            if hunk[2] == "0" and hunk[1] != "0":
                raise BadInput(
                    f"{name} has no context around the change at its line {number}.",
                    "Make it again without -U0.",
                )
            new_lines_left, is_after_hunk = int(hunk[3] or 1), True
        elif new_lines_left:
            new_lines_left -= not line.startswith(("-", "\\"))
        elif is_after_hunk and line.startswith("+"):
            raise BadInput(
                f"{name} is not a whole patch: line {number} is past the count in its hunk's @@ line.",
                "If it was edited by hand, make it again with `git diff`.",
            )
        else:
            is_after_hunk = False


def patch_from_file(file: PatchFile, onto: PatchedTree) -> Patch:
    """A diff has little context. Applying it once gives the whole files, which later merges need."""
    with tempfile.TemporaryDirectory() as folder:
        git = _scratch_repository(onto, Path(folder))
        before, after, command = _apply(git, file, short_commit(onto.commit))
        files = read_changes(git, before, after, file.name)
        id = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()
        patch = Patch(
            make_entry(file.name, id), subject_of(file.text)[:200], onto.commit, None, file.path, files
        )
        if command and not _ever_applied(git, command, patch, onto):
            raise BadInput(
                f"{file.name} applies only in reverse, and no commit up to {short_commit(onto.commit)} made "
                "this change. It seems to have been made the wrong way round.",
                "Make it again with the original first, as in `diff -u OLD NEW` or `git diff OLD NEW`.",
            )
    return patch if file.path else replace(patch, entry=make_entry(f"{file.name}-{id[:6]}", id))


def _ever_applied(git: Git, command: tuple[str, ...], patch: Patch, tree: PatchedTree) -> bool:
    """A merged patch applies just before its merge, and a copy of a carried one applies to the pin."""
    index = git.folder / "attempt"
    parents = [
        f"{commit}^" for commit in likeliest_commits(tree.git, replace(patch, base="0" * 40), tree.commit)
    ]
    return any(
        not git.attempt("read-tree", commit, index=index).code and not git.attempt(*command, index=index).code
        for commit in (tree.commit, *parents)
    )


def _scratch_repository(tree: PatchedTree, folder: Path) -> Git:
    """Its index holds the tree. It borrows the checkout's objects, and ignores the user's git settings."""
    checkout = tree.git
    plain = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_COUNT": "0"}
    git = Git(folder, checkout.job, {**checkout.environ, **plain})
    git.text("init", "--quiet", "--template=")
    objects = checkout.tree / checkout.text("rev-parse", "--git-path", "objects")
    (git.folder / "objects/info/alternates").write_bytes(os.fsencode(objects.resolve()) + b"\n")
    git.text("read-tree", tree.commit)
    if removed := [name for name, content in tree.changed.items() if not content]:
        git.text("update-index", "--force-remove", "--", *removed)
    if written := {name: content for name, content in tree.changed.items() if content}:
        for number, content in enumerate(written.values()):
            (git.folder / str(number)).write_bytes(content.data)
        blobs = git.text("hash-object", "-w", "--no-filters", *(f".git/{n}" for n in range(len(written))))
        entries = zip(written.items(), blobs.split(), strict=True)
        git.text(
            "update-index",
            "--add",
            *(f for (name, c), blob in entries for f in ("--cacheinfo", c.mode, blob, name)),
        )
    return git


def _apply(git: Git, file: PatchFile, commit: str) -> tuple[str, str, tuple[str, ...] | None]:
    """The trees without the patch and with it, and the command that applies it if the tree has it."""
    diff, index = git.folder / "patch", git.folder / "attempt"
    diff.write_bytes(file.text.encode(errors="surrogateescape"))
    # `git diff --no-prefix` and `diff -u OLD NEW` put no folder in front of a file's name.
    headers = [*_FILE_HEADER.findall(file.text), *(found[:2] for found in _GIT_HEADER.findall(file.text))]
    top = set(git.fields("ls-tree", "-z", "--name-only", start := git.text("write-tree")))
    names = [new if new != os.devnull else old for old, new in headers if new]
    has_prefix = all(
        "/" in name and name.strip('"').partition("/")[0] not in top - {"a", "b"} for name in names
    )
    command = ("apply", "--cached", "--whitespace=nowarn", "-p1" if has_prefix else "-p0")
    refusals = []
    for manner in ((), ("--reverse",), ("--3way",)):
        shutil.copy(git.folder / "index", index)
        finished = git.attempt(*command, *manner, str(diff), index=index)
        if not finished.code:
            result = git.text("write-tree", index=index)
            return (
                (result, start, (*command, str(diff))) if manner == ("--reverse",) else (start, result, None)
            )
        refusals.append(finished)
    cause = error_text(refusals[0]).removeprefix("error: ")
    if re.search("beyond a symbolic link|invalid path", refusals[0].errors):
        raise BadInput(f"{file.name} touches a path outside the source tree: {cause}", _HOW_TO_MAKE)
    if not (files := ", ".join(dict.fromkeys(_REFUSED_FILE.findall(refusals[0].errors)))):
        raise BadInput(f"{file.name} is not a whole patch: {cause}", _HOW_TO_MAKE)
    raise Failed(
        f"The patch {file.name} conflicts with {commit} in {one_line(files)}. Nothing has changed.",
        "Pin the commit that it was made for, or make it again on this one. "
        "If it was pasted, check that its tabs and spaces have survived.",
    )
