"""Choosing and building the commit that the server runs."""

import os
import shlex
import sys
import time

import click

from ds4ctl.api.builds import BuildEntry, UpdateCheck
from ds4ctl.build.store import describe_source
from ds4ctl.cli.options import current_home, home_option, json_option, yes_option
from ds4ctl.cli.output import advise, note, print_json, print_table, say
from ds4ctl.cli.pin_variables import ignored_variables
from ds4ctl.cli.status import carried_lines
from ds4ctl.config.load import load_config
from ds4ctl.control.client import call, is_running
from ds4ctl.control.messages import Change, CheckUpdate, GetStatus
from ds4ctl.errors import Refused
from ds4ctl.job import Job
from ds4ctl.units import short_commit
from ds4ctl.update.check import describe_dropped, describe_moved
from ds4ctl.update.listing import list_builds, pin_without_daemon
from ds4ctl.update.provision import Provisioner
from ds4ctl.update.request import change_offline

now_option = click.option("--now", is_flag=True, help="Switch without waiting for the server to be idle.")
_skip_option = click.option(
    "--skip-answer-check", is_flag=True, help="Verify the new build with one token only."
)


@click.command()
@click.argument("ref", required=False)
@now_option
@_skip_option
@yes_option
@json_option
@home_option
def pin(ref: str | None, now: bool, skip_answer_check: bool, yes: bool, as_json: bool) -> None:
    """Build REF and make it the pin. With no REF, show the pin.

    REF is a full or short commit, a branch, a tag, or a pull request such as pr/159.

    \b
    Example:
      ds4ctl pin pr/159
    """
    if ref is not None:
        make_change(Change("pin", ref, now, yes, checks_answers=not skip_answer_check), as_json)
        return
    home = current_home()
    if is_running(home):
        current = call(home, GetStatus()).pin
    else:
        current = pin_without_daemon(home, load_config(home.config), Job(note))
    if as_json:
        print_json(current)
    else:
        name = f" from {current.pinned_by}" if current.pinned_by else ""
        say(f"{current.commit or 'No pin'}{name} ({current.mode})")
        for line in filter(None, (*carried_lines(current), current.reason)):
            advise(line)


@click.command()
@click.option("--check", is_flag=True, help="Only list the new commits, and what becomes of the patches.")
@now_option
@_skip_option
@yes_option
@json_option
@home_option
def update(check: bool, now: bool, skip_answer_check: bool, yes: bool, as_json: bool) -> None:
    """Build the tip of source.ref and make it the pin.

    A running server keeps serving until the build is ready and it is idle. If the new build cannot
    generate, or gets questions wrong that the old one gets right, the old one comes back. If the pin has
    commits that the tip lacks, it lists them, and on a terminal it asks first, unless --yes is given.

    \b
    Example:
      ds4ctl update --check
      ds4ctl update
    """
    if not check:
        if not yes and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
            _confirm_dropping()
        make_change(Change("update", None, now, yes, checks_answers=not skip_answer_check), as_json)
    elif as_json:
        print_json(_check())
    else:
        _print_check(_check())


def _check() -> UpdateCheck:
    home = current_home()
    if is_running(home):
        return call(home, CheckUpdate(), note)
    with Provisioner(home, load_config(home.config), os.environ, Job(note)) as provisioner:
        return provisioner.check_update()


def _confirm_dropping() -> None:
    if dropped := _check().dropped:
        note(describe_dropped(dropped))
        if not click.confirm("Update, and drop them?", err=True):
            raise Refused("Nothing was changed.")


def _print_check(found: UpdateCheck) -> None:
    if found.commits:
        rows = [
            (
                short_commit(c.commit),
                time.strftime("%F", time.localtime(c.time)),
                f"{c.subject} (marked bad)" if c.bad else c.subject + (f" ({c.slow})" if c.slow else ""),
            )
            for c in found.commits
        ]
        print_table(("COMMIT", "DATE", "SUBJECT"), rows)
    else:
        say(f"No new commits. The tip is {short_commit(found.tip)}.")
    if found.patches:
        say()
        states = [(p.name, "applies" if p.state == "applied" else p.state_with_files) for p in found.patches]
        print_table(("PATCH", "ON THE TIP"), states)
    for patch in found.patches:
        if patch.moved_to:
            advise(describe_moved(patch.name, patch.moved_to))
    if found.dropped:
        advise(describe_dropped(found.dropped))
    if conflicts := shlex.join(patch.name for patch in found.patches if patch.state == "conflict"):
        note(f"`ds4ctl update` would fail. `ds4ctl patch rm {conflicts}` clears the way.")
    elif found.commits and found.commits[0].bad:
        note(f"`ds4ctl update` waits for a newer commit, since the tip failed here: {found.commits[0].bad}")
    elif found.commits and found.commits[0].slow:
        note(f"`ds4ctl update` switches to the newest commit, though it was {found.commits[0].slow} here.")
    elif found.commits:
        note("`ds4ctl update` builds the newest commit and switches to it.")


@click.command()
@now_option
@yes_option
@json_option
@home_option
def build(now: bool, yes: bool, as_json: bool) -> None:
    """Build the pin if it is not built. A dev tree is rebuilt in place.

    \b
    Example:
      ds4ctl build
    """
    if refusal := ignored_variables(current_home()):
        raise refusal
    make_change(Change("build", None, now, yes), as_json)


@click.command()
@now_option
@yes_option
@json_option
@home_option
def rollback(now: bool, yes: bool, as_json: bool) -> None:
    """Go back to the previous build, without compiling. A second rollback undoes the first.

    \b
    Example:
      ds4ctl rollback --now
    """
    make_change(Change("rollback", None, now, yes), as_json)


@click.command()
@json_option
@home_option
def builds(as_json: bool) -> None:
    """List the kept builds, with their verdicts and measured speeds in tokens a second.

    \b
    Example:
      ds4ctl builds
    """
    rows = list_builds(current_home())
    if as_json:
        print_json(rows)
    elif rows:
        headings = ("COMMIT", "BACKEND", "VERDICT", "PREFILL", "DECODE", "NOTE", "SUBJECT")
        print_table(headings, map(_build_row, rows), right=("PREFILL", "DECODE"))
    else:
        advise("Nothing is built yet. `ds4ctl up` builds the pin.")


def _build_row(build: BuildEntry) -> list[str]:
    notes = (
        "current" if build.current else "previous" if build.previous else None,
        build.pinned_by and f"from {build.pinned_by}",
        *(f"+ {p.name}" if p.state == "applied" else f"+ {p.name} ({p.state})" for p in build.patches),
        build.edits and f"+ local edits {build.edits[:7]}",
        build.slowdown,
        f"bench: {build.bench.outcome or build.bench.model}" if build.bench else None,
    )
    speeds = ("n/a" if speed is None else f"{speed:,.1f}" for speed, _ in build.speeds.values())
    remarks = ", ".join(filter(None, notes))
    return [short_commit(build.commit), build.backend, build.verdict, *speeds, remarks, build.subject]


def make_change(change: Change, as_json: bool) -> None:
    home = current_home()
    if is_running(home):
        result = call(home, change, note)
    else:
        result = change_offline(change, home, load_config(home.config), Job(note)).result(serving=False)
    if result.warning:
        note(f"Warning: {result.warning}")
    if as_json:
        print_json(result)
    else:
        outcome = "is serving" if result.serving else "is built; `ds4ctl up` runs it"
        name = "The packaged server" if result.mode == "packaged" else "The dev tree"
        if result.commit:
            name = describe_source(result.commit, result.patches, result.edits)
        advise(f"{name} ({result.subject}) {outcome}.")
