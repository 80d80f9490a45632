"""Real git repositories whose Makefile builds a tiny stand-in for ds4-server."""

import subprocess

SERVER = '#!/bin/sh\necho "usage: ds4-server"\n'
MAKEFILE = """\
all:
\t@echo "choose a target"

cpu cuda-generic cuda cuda-spark strix-halo:
\t@echo "$@ $(FLAVOUR)" > built-with
\tcp server.sh ds4-server
\tchmod +x ds4-server
"""
GITIGNORE = "/ds4-server\n/built-with\n/gguf/\n*.gguf\n"


def git(folder, *arguments, check=True):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    options = [*identity, "-c", "maintenance.auto=false"]
    done = subprocess.run(["git", *options, *arguments], cwd=folder, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done.stdout.strip()


def head(folder):
    return git(folder, "rev-parse", "HEAD")


def commit(folder, subject, files=None):
    """Write the files (None removes one), commit them even if ignored, and return the commit."""
    files = {"version": subject} if files is None else files
    for name, text in files.items():
        if text is None:
            git(folder, "rm", "-q", "--", name)
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    if written := [name for name, text in files.items() if text is not None]:
        git(folder, "add", "--force", "--", *written)
    git(folder, "commit", "-q", "--allow-empty", "-m", subject)
    return head(folder)


def make_repo(folder, files=None):
    """A repository with one buildable commit on `main`. `files` add to or replace the defaults."""
    folder.mkdir(parents=True)
    git(folder, "init", "-q", "-b", "main")
    defaults = {"Makefile": MAKEFILE, "server.sh": SERVER, ".gitignore": GITIGNORE, "version": "first"}
    commit(folder, "first", defaults | (files or {}))
    return folder


def pull_request(folder, number, subject):
    """A commit that only refs/pull/N/head holds, as on GitHub."""
    git(folder, "checkout", "-q", "--detach")
    made = commit(folder, subject)
    git(folder, "update-ref", f"refs/pull/{number}/head", made)
    git(folder, "checkout", "-q", "main")
    return made
