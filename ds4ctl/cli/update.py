"""Choosing and building the commit that the server runs."""

import os
import time

import click

from ds4ctl.api.builds import BuildEntry
from ds4ctl.api.status import (
    PinInfo,
)
from ds4ctl.cli.options import current_home, home_option, json_option, yes_option
from ds4ctl.cli.output import note, print_json, print_table, say
from ds4ctl.config.load import load_config
from ds4ctl.control.client import call, is_running
from ds4ctl.control.messages import (
    Change,
    CheckUpdate,
    GetStatus,
)
from ds4ctl.job import Job
from ds4ctl.pin.mode import read_source_spec
from ds4ctl.units import short_commit
from ds4ctl.update.build_listing import list_builds
from ds4ctl.update.provision import Provisioner
from ds4ctl.update.request import UpdateRequest, describe_prepared

now_option = click.option("--now", is_flag=True, help="Switch without waiting for the server to be idle.")


@click.command()
@click.argument("ref", required=False)
@now_option
@yes_option
@json_option
@home_option
def pin(ref: str | None, now: bool, yes: bool, as_json: bool) -> None:
    """Build REF and make it the pin. With no REF, show the pin.

    REF is a full or short commit, a branch, a tag, or a pull request such as pr/159.

    \b
    Example:
      ds4ctl pin pr/159
    """
    if ref is not None:
        _change(UpdateRequest("pin", ref, now, yes), as_json)
        return
    home = current_home()
    if is_running(home):
        current = call(home, GetStatus()).pin
    else:
        source = read_source_spec(load_config(home.config).source, home.checkout, os.environ)
        current = PinInfo(source.pin, source.mode, source.reason)
    if as_json:
        print_json(current)
    else:
        say(f"{current.commit or 'No pin'} ({current.mode})")
        if current.reason:
            say(current.reason)


@click.command()
@click.option("--check", is_flag=True, help="Only list the new commits.")
@now_option
@yes_option
@json_option
@home_option
def update(check: bool, now: bool, yes: bool, as_json: bool) -> None:
    """Build the tip of source.ref and make it the pin.

    A running server keeps serving until the build is ready and it is idle. If the new build cannot
    generate, the old one comes back.

    \b
    Example:
      ds4ctl update --check
      ds4ctl update
    """
    if not check:
        _change(UpdateRequest("update", None, now, yes), as_json)
        return
    home = current_home()
    if is_running(home):
        found = call(home, CheckUpdate(), note)
    else:
        with Provisioner(home, load_config(home.config), os.environ, Job(note)) as provisioner:
            found = provisioner.check_update()
    if as_json:
        print_json(found)
    elif found.commits:
        rows = [
            (short_commit(c.commit), time.strftime("%F", time.localtime(c.time)), c.subject)
            for c in found.commits
        ]
        print_table(("COMMIT", "DATE", "SUBJECT"), rows)
        note("`ds4ctl update` builds the first of these and switches to it.")
    else:
        say(f"No new commits. The tip is {short_commit(found.tip)}.")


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
    _change(UpdateRequest("build", None, now, yes), as_json)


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
    _change(UpdateRequest("rollback", None, now, yes), as_json)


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
        say("Nothing is built yet. `ds4ctl up` builds the pin.")


def _build_row(build: BuildEntry) -> list[str]:
    notes = []
    if build.current:
        notes.append("current")
    if build.previous:
        notes.append("previous")
    if build.slower:
        ratio, phase = min((build.prefill_ratio or 1, "prefill"), (build.decode_ratio or 1, "decode"))
        notes.append(f"{phase} {1 - ratio:.0%} slower than the build before")
    speeds = (
        "n/a" if speed is None else f"{speed:,.1f}" for speed in (build.prefill_speed, build.decode_speed)
    )
    return [
        short_commit(build.commit),
        build.backend,
        build.verdict,
        *speeds,
        ", ".join(notes),
        build.subject,
    ]


def _change(change: UpdateRequest, as_json: bool) -> None:
    home = current_home()
    if is_running(home):
        result = call(home, Change(change.command, change.ref, change.now, change.yes), note)
    else:
        result = describe_prepared(
            change.make_offline(home, load_config(home.config), Job(note)), serving=False
        )
    if result.warning:
        note(f"Warning: {result.warning}")
    if as_json:
        print_json(result)
    else:
        outcome = "is serving" if result.serving else "is built; `ds4ctl up` runs it"
        name = short_commit(result.commit) if result.commit else "The dev tree"
        say(f"{name} ({result.subject}) {outcome}.")
