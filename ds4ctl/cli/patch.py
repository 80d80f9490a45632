"""`ds4ctl patch`: what is carried on top of the pin."""

import os
import re
import sys
from pathlib import Path

import click

from ds4ctl.api.builds import PatchInfo
from ds4ctl.api.status import PinInfo
from ds4ctl.cli.options import current_home, home_option, json_option, yes_option
from ds4ctl.cli.output import advise, note, print_json, print_table
from ds4ctl.cli.update import make_change, now_option
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config
from ds4ctl.control.client import call
from ds4ctl.control.messages import Change, GetStatus
from ds4ctl.errors import BadInput, NotRunning
from ds4ctl.home import Home
from ds4ctl.job import Job
from ds4ctl.pin.mode import SourceSpec, source_of
from ds4ctl.pin.patches.from_commits import WHAT_TO_NAME
from ds4ctl.pin.patches.from_file import PatchFile, read_patch_file
from ds4ctl.pin.patches.store import PatchStore
from ds4ctl.update.check import describe_moved
from ds4ctl.update.listing import list_patches
from ds4ctl.update.patch_set import find_entry
from ds4ctl.update.provision import Provisioner

_PULL_REQUEST = re.compile(
    r"(?:#|pr[ #/-]*|(?P<repo>https?://\S+)/pull/)(?P<number>[0-9]{1,9})(?:[/#?.]\S*)?", re.I
)


@click.group(invoke_without_command=True)
@json_option
@home_option
@click.pass_context
def patch(context: click.Context, as_json: bool) -> None:
    """Carry pull requests, commits and patch files on top of the pin.

    \b
    Example:
      ds4ctl patch add pr/489
      ds4ctl patch ls
    """
    if context.invoked_subcommand is None:
        context.invoke(ls, as_json=as_json)
    elif as_json:
        raise click.UsageError(f"Put --json after `{context.invoked_subcommand}`.")


@patch.command()
@click.argument("patches", metavar="PATCH...", nargs=-1, required=True, type=click.Path(readable=False))
@now_option
@yes_option
@json_option
@home_option
def add(patches: tuple[str, ...], now: bool, yes: bool, as_json: bool) -> None:
    """Build the pin with more patches, and switch to it.

    PATCH is a pull request, a commit, a branch, a range A..B, a patch file, or - for standard input.
    Its content is fixed now. Adding it again takes its present content, in the same place in the order.

    \b
    Example:
      ds4ctl patch add pr/489 ~/fix.patch
    """
    home = current_home()
    config = load_config(home.config)
    wanted = [_read(word, config.source.repo) for word in patches]
    with Provisioner(home, config, os.environ, Job(note)) as provisioner:
        change = provisioner.store_patches(wanted)
    make_change(Change("patch", now=now, yes=yes, add=change.add), as_json)


def _read(word: str, repo: str) -> str | PatchFile:
    """A file is read here. A name in the repository is returned, to be fetched."""
    if word == "-":
        return read_patch_file(sys.stdin.buffer, "stdin", None)
    path = Path(os.path.expanduser(word))
    # ds4 has folders with the names of branches, so a folder does not count as a file.
    if (os.path.exists(path) and not path.is_dir()) or word.startswith(("/", "./", "../", "~")):
        try:
            with path.open("rb") as file:
                if path.is_file():
                    return read_patch_file(file, path.name.lstrip("-"), str(path.resolve()))
                return read_patch_file(file, "pipe", None)
        except OSError as error:
            raise BadInput(f"Cannot read {word}: {error.strerror}.", WHAT_TO_NAME) from error
    if not (pull := _PULL_REQUEST.fullmatch(word)):
        return word
    if pull["repo"] and _project(pull["repo"]) != _project(repo):
        raise BadInput(
            f"{word} is not a pull request of source.repo.",
            f"If source.repo is a mirror, name it pr/{pull['number']}. Or else add its diff as a file.",
        )
    return f"pr/{pull['number']}"


def _project(address: str) -> list[str]:
    """The owner and the name, which are the same over HTTPS and SSH."""
    return re.split("[/:]", address.lower().rstrip("/").removesuffix(".git"))[-2:]


@patch.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@now_option
@yes_option
@json_option
@home_option
def rm(names: tuple[str, ...], now: bool, yes: bool, as_json: bool) -> None:
    """Build the pin without these patches, and switch to it.

    \b
    Example:
      ds4ctl patch rm pr/489
    """
    home = current_home()
    carried, store = load_config(home.config).source.patches, PatchStore(home)
    entries = tuple(find_entry(store, carried, name) for name in names)
    make_change(Change("patch", now=now, yes=yes, remove=entries), as_json)


@patch.command()
@json_option
@home_option
def ls(as_json: bool) -> None:
    """List the patches in the order in which they apply, with their state on the pin.

    \b
    Example:
      ds4ctl patch ls --json
    """
    home = current_home()
    config = load_config(home.config)
    patches = list_patches(home, config, Job(note))
    # The states are those on the pin, which is not what runs in every mode.
    if patches and (reason := _why_not_applied(home, config)):
        note(f"Warning: {reason}")
    if as_json:
        print_json(patches)
    elif patches:
        print_table(("PATCH", "STATE", "ID", "SUBJECT"), map(_row, patches))
        for each in patches:
            if each.moved_to:
                note(describe_moved(each.name, each.moved_to))
    else:
        advise("No patches. `ds4ctl patch add` takes a pull request, a commit, a range or a patch file.")


def _why_not_applied(home: Home, config: Config) -> str | None:
    """A running daemon's environment chooses the mode, and this command's does not."""
    pin: PinInfo | SourceSpec
    try:
        pin = call(home, GetStatus()).pin
    except NotRunning:
        pin = source_of(config, home, os.environ)
    return None if pin.mode in ("pinned", "override") else pin.reason


def _row(patch: PatchInfo) -> tuple[str, ...]:
    return patch.name, patch.state_with_files, patch.id, patch.subject
