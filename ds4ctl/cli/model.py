"""`ds4ctl model`: list, download and delete models."""

import glob
import os
import re
import shlex
import sys
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import click

from ds4ctl.build.backend import detect_backend
from ds4ctl.cli import completers
from ds4ctl.cli.options import current_home, home_flag, home_option, json_option
from ds4ctl.cli.output import note, print_json, print_table, say
from ds4ctl.config.installs import find_installs, models_folder, nearby_checkouts
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config
from ds4ctl.ds4.model_file import shards_of
from ds4ctl.errors import BadInput, Refused
from ds4ctl.files import take_lock
from ds4ctl.home import Home
from ds4ctl.host.macos import Awake, staying_awake
from ds4ctl.models.catalog import COMPANIONS, MODELS, SOURCES
from ds4ctl.models.fit import Machine, Placement, family_named, recommend
from ds4ctl.models.listing import ModelEntry, list_models
from ds4ctl.models.ownership import is_download, named_in
from ds4ctl.text import one_line
from ds4ctl.units import counted, format_size

# People paste the address of a file's page, too.
_ADDRESS = re.compile(r"(?:https?://)?(?:[^/]+/)?([^/]+/[^/]+)/(?:blob|resolve)/main/([^?#]+).*")
_SOURCE = re.compile(r"(?:hf://)?([^/]+/[^/]+)/(.+)")
_LONGEST_SOURCE = 1024
_HOW_IT_FITS = {
    Placement.MEMORY: "yes",
    Placement.ONE_CARD: "on one card",
    Placement.SEVERAL_CARDS: "across cards",
    Placement.STREAMING: "by streaming",
}

_folder_option = click.option(
    "--dir",
    "folder",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    shell_complete=completers.folders,
    help="The folder of models (default: DS4_GGUF_DIR, else ~/.local/share/ds4ctl/models).",
)


@click.group()
def model() -> None:
    """List, download and delete models.

    \b
    Example:
      ds4ctl model ls
      ds4ctl model pull ds4f-q2
    """


@model.command()
@_folder_option
@json_option
@home_option
def ls(folder: Path | None, as_json: bool) -> None:
    """List the known and the local models, and how each fits this machine.

    \b
    Example:
      ds4ctl model ls
    """
    config = _config_if_any(current_home())
    entries, machine = models_here(current_home(), config, folder)
    if as_json:
        print_json(entries)
        return
    headings = ("NAME", "FAMILY", "SIZE", "MEMORY", "FITS", "PATH")
    print_table(headings, (_row(entry, machine) for entry in entries), right=("SIZE", "MEMORY"))
    best = recommend(machine)
    say(f"\n{machine.description}" + (f" Recommended: {best.name}." if best else ""))


def models_here(
    home: Home, config: Config | None, folder: Path | None = None
) -> tuple[list[ModelEntry], Machine]:
    backend = config.build.backend if config else "auto"
    args, env = (config.server.args, config.server.env) if config else ((), {})
    machine = Machine.read(detect_backend() if backend == "auto" else backend, args, {**os.environ, **env})
    files = [config.with_preset(name).server.model for name in (None, *config.presets)] if config else []
    if folder:
        files += sorted(folder.expanduser().glob("*.gguf"))
    checkout = (config and config.source.checkout) or home.checkout
    files += [install.model for install in find_installs(checkout, *nearby_checkouts())]
    return list_models(files, machine), machine


def _row(entry: ModelEntry, machine: Machine) -> tuple[str, ...]:
    fits = _HOW_IT_FITS[entry.placement] if entry.placement else "n/a" if entry.fits is None else "no"
    if entry.placement and entry.family and machine.backend in family_named(entry.family).refused_backends:
        fits = f"yes, but not on {machine.backend}"
    sizes = map(format_size, (entry.size_bytes, entry.resident_bytes))
    return (entry.name, entry.family or "n/a", *sizes, fits, entry.path or "")


@model.command()
@click.argument("name", metavar="NAME|REPO/FILE", shell_complete=completers.words(SOURCES))
@_folder_option
@json_option
@home_option
def pull(name: str, folder: Path | None, as_json: bool) -> None:
    """Download a model from Hugging Face, and print its path.

    It waits out a broken link for an hour. After that, or Ctrl-C, the same command goes on where it stopped.

    \b
    Example:
      ds4ctl model pull ds4f-q2
      ds4ctl model pull antirez/glm-5.3-flash-gguf/GLM-5.3-Flash-Q2.gguf --dir /mnt/models
    """
    home = current_home()
    path = pull_model(home, name, folder)
    if as_json:
        print_json({"path": str(path)})
        return
    say(str(path))
    if path.suffix == ".gguf" and known_name(name) not in COMPANIONS:
        step = "use" if home.config.exists() else "init --model"
        note(f"To serve it: ds4ctl{home_flag(home)} {step} {shlex.quote(str(path))}")


@staying_awake(Awake.ALWAYS)
def pull_model(home: Home, name: str, folder: Path | None = None) -> Path:
    name = known_name(name) or name.strip()
    repo, file_path = _source(name)
    folder = _absolute(folder)
    _refuse_own_folder(home, folder)
    # huggingface_hub is slow to import, and only a download needs it.
    try:
        from ds4ctl.models import download, hub
    except ValueError:
        # It reads its variables as it loads, and its message can quote a part of a password.
        raise BadInput(
            "HF_ENDPOINT is not a valid URL, or another HF_ variable is not a number.",
            "Correct it. In a password, write / as %2F, ? as %3F and # as %23.",
        ) from None

    # On a terminal, the progress bar has not ended its line.
    patience = hub.Patience(lambda line: note(f"\n{line}" if sys.stderr.isatty() else line))
    files = hub.find_files(repo, file_path, MODELS[name].parts if name in MODELS else 1, patience)
    folder.mkdir(parents=True, exist_ok=True)
    download.check_space(files, folder)
    for file in files:
        path, partial = folder / file.name, download.partial_path(file, folder)
        for old in set(folder.glob(f"{glob.escape(file.name)}.*.partial")) - {partial}:
            remove = shlex.join(["ds4ctl", "model", "rm", str(old)])
            note(f"{old.name} is the start of another version of this file. `{remove}` deletes it.")
        if not download.can_verify(file):
            note(f"Warning: the hub gave no checksum for {file.name}, so only its size is checked.")
        is_there = os.path.lexists(path)
        verb = "Checking" if is_there else "Resuming" if partial.exists() else "Downloading"
        note(one_line(f"{verb} {file.name} ({format_size(file.size)})"))
        with click.progressbar(length=file.size, file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
            if is_there:
                download.verify_existing(file, path, bar.update)
            else:
                download.download(file, folder, bar.update, patience)
    return folder / files[-1].name


@model.command()
@click.argument("name", metavar="NAME|FILE", shell_complete=completers.words(SOURCES))
@_folder_option
@click.option("-y", "--yes", is_flag=True, help="Delete without asking.")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@json_option
@home_option
def rm(name: str, folder: Path | None, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Delete a model that `model pull` downloaded and that this node does not use, after asking.

    \b
    Example:
      ds4ctl model rm ds4f-q2
    """
    from ds4ctl.cli.cache_changes import confirm

    home, files = current_home(), _files_called(name, _absolute(folder))
    _check_removable(home, files)
    sizes = {file: file.stat().st_size for file in files}
    total = f"{counted(len(files), 'file')} ({format_size(sum(sizes.values()))})"
    for file, size in sizes.items():
        note(one_line(f"{file} ({format_size(size)})"))
    if not dry_run:
        confirm(f"Delete {total}?", yes)
        # While the question waited, a setting may have changed or a download may have begun.
        _check_removable(home, files)
        for file in files:
            file.unlink()
    if as_json:
        print_json({"dry_run": dry_run, "bytes": sum(sizes.values()), "paths": list(map(str, files))})
    else:
        say(f"{'Would delete' if dry_run else 'Deleted'} {total}.")


def _files_called(name: str, folder: Path) -> list[Path]:
    """The model's file or shards, and what has been downloaded of them."""
    if not name.strip():
        raise BadInput("The model's name is empty.", "`ds4ctl model ls` lists the models.")
    known, typed = known_name(name), Path(os.path.abspath(os.path.expanduser(name)))
    if known or not (os.path.lexists(typed) or name.startswith(("/", "./", "../", "~"))):
        is_source = known or "/" in name
        typed = folder / (PurePosixPath(_source(known or name.strip())[1]).name if is_source else name)
    if os.path.isdir(typed):
        raise BadInput(f"{typed} is a folder, not a model.", "`ds4ctl model ls` lists the models.")
    paths = shards_of(typed) if os.path.isdir(typed.parent) else []
    if files := [*filter(os.path.lexists, paths), *_partials(typed)]:
        return files
    raise BadInput(
        f"There is no {typed.name!r:.300} in {typed.parent}.",
        "`ds4ctl model ls` lists the models. For one in another folder, give its path or --dir.",
    )


def _check_removable(home: Home, files: list[Path]) -> None:
    from ds4ctl.server.state_file import SavedState

    # A config that cannot be read may name the model, so its error stands.
    users = list(named_in(load_config(home.config))) if os.path.lexists(home.config) else []
    if (saved := SavedState.load(home.record)).launch and (saved.run or saved.wanted):
        users += [("the server's last start", word) for word in saved.launch.args]
    for file in files:
        if not is_download(file):
            raise Refused(
                f"{file} does not carry the mark of `ds4ctl model pull`, or has changed since.",
                "Nothing was deleted. If you are sure, delete it yourself.",
            )
        for user, word in users:
            # A relative path may count from several folders, so its file name alone is enough.
            path = home.config.parent / os.path.expanduser(word)
            is_alike = not os.path.isabs(word) and path.name == file.name
            if is_alike or os.path.realpath(path) == os.path.realpath(file):
                raise Refused(
                    f"{file.name} is named by {user}, so nothing was deleted.",
                    f"Switch with `ds4ctl use`, and take its name out of {home.config}.",
                )
        with file.open("rb") as stream:
            if not take_lock(stream.fileno()):
                raise Refused(f"Another ds4ctl is downloading {file.name}.", "Stop that first.")


def _partials(path: Path) -> list[Path]:
    name = re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-?????", glob.escape(path.name))
    return sorted(path.parent.glob(f"{name}.{'?' * 8}.partial"))


def _absolute(folder: Path | None) -> Path:
    return Path(os.path.abspath((folder or models_folder()).expanduser()))


def known_name(typed: str) -> str | None:
    name = typed.strip().lower()
    return name if name in SOURCES else None


def _source(name: str) -> tuple[str, str]:
    """The repository, and the file's path in it."""
    if len(name) > _LONGEST_SOURCE:
        raise BadInput(f"The model's name is over {_LONGEST_SOURCE:,} characters.", "Check what was pasted.")
    repo = path = ""
    if found := _ADDRESS.fullmatch(name):
        repo, path = found[1], unquote(found[2])
    elif found := _SOURCE.fullmatch(SOURCES.get(name, name)):
        repo, path = found.groups()
    if {"", ".", ".."} & set(path.split("/")) or not path.isprintable():
        close = "".join(f"Did you mean {match}? " for match in get_close_matches(name, SOURCES, n=1))
        hint = f"{close}`ds4ctl model ls` lists the names. Any other file is OWNER/REPOSITORY/FILE."
        raise BadInput(f"{name!r:.200} is neither a known model nor a file on the hub.", hint)
    return repo, path


def _config_if_any(home: Home) -> Config | None:
    with suppress(BadInput):
        return load_config(home.config)
    return None


def _refuse_own_folder(home: Home, folder: Path) -> None:
    """People delete a home or a checkout to start afresh, and must not lose a model that way."""
    config = _config_if_any(home)
    for own in filter(None, (home.state, config.source.checkout if config else None)):
        if folder.resolve().is_relative_to(own.resolve()):
            raise BadInput(
                f"{folder} is inside {own}, and models live outside the home and the checkout.",
                "Name another folder with `ds4ctl model pull --dir` or DS4_GGUF_DIR.",
            )
