"""Choosing and building the commit that the server runs."""

import os
import time
from typing import Any

import click

from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import note, print_json, print_table, say
from ds4ctl.config.load import load_config
from ds4ctl.daemon.background import find_daemon
from ds4ctl.daemon.client import call, is_running
from ds4ctl.daemon.pinning import describe_prepared, list_new_commits, preparation
from ds4ctl.daemon.provision import Provisioner
from ds4ctl.home import Home
from ds4ctl.job import Job
from ds4ctl.pin.intent import read_intent


@click.command()
@click.argument("ref", required=False)
@json_option
@home_option
def pin(ref: str | None, as_json: bool) -> None:
    """Build REF and make it the pin. With no REF, show the pin.

    REF is a full or short commit, a branch, a tag, or a pull request such as pr/159.

    \b
    Example:
      ds4ctl pin pr/159
    """
    if ref is not None:
        _change("pin", ref, as_json)
        return
    home = current_home()
    if is_running(home):
        current = call(home, "status")["pin"]
    else:
        intent = read_intent(load_config(home.config).source, home.checkout, os.environ)
        current = {"commit": intent.pin, "mode": intent.mode, "reason": intent.reason}
    if as_json:
        print_json(current)
    else:
        say(f"{current['commit'] or 'No pin'} ({current['mode']})")
        if current["reason"]:
            say(current["reason"])


@click.command()
@click.option("--check", is_flag=True, help="Only list the new commits.")
@json_option
@home_option
def update(check: bool, as_json: bool) -> None:
    """Build the tip of source.ref and make it the pin.

    \b
    Example:
      ds4ctl update --check
      ds4ctl update
    """
    if not check:
        _change("update", None, as_json)
        return
    home = current_home()
    if is_running(home):
        found = call(home, "check_update", note)
    else:
        with _provisioner(home) as provisioner:
            found = list_new_commits(provisioner)
    if as_json:
        print_json(found)
    elif found["commits"]:
        rows = [
            (c["commit"][:10], time.strftime("%F", time.localtime(c["time"])), c["subject"])
            for c in found["commits"]
        ]
        print_table(("COMMIT", "DATE", "SUBJECT"), rows)
        note("`ds4ctl update` builds the first of these and switches to it.")
    else:
        say(f"No new commits. The tip is {found['tip'][:10]}.")


@click.command()
@json_option
@home_option
def build(as_json: bool) -> None:
    """Build the pin if it is not built. A dev tree is rebuilt in place.

    \b
    Example:
      ds4ctl build
    """
    _change("build", None, as_json)


def _provisioner(home: Home) -> Provisioner:
    return Provisioner(home, load_config(home.config), os.environ, Job(note))


def _change(command: str, ref: str | None, as_json: bool) -> None:
    home = current_home()
    result: dict[str, Any]
    if find_daemon(home):
        result = call(home, "change", note, command=command, ref=ref)
    else:
        with _provisioner(home) as provisioner:
            prepared = preparation(command, ref)(provisioner)
            provisioner.settle(prepared)
        result = describe_prepared(prepared, serving=False)
    if result["warning"]:
        note(f"Warning: {result['warning']}")
    if as_json:
        print_json(result)
    else:
        outcome = "is serving" if result["serving"] else "is built; `ds4ctl up` runs it"
        say(f"{(result['commit'] or 'The dev tree')[:12]} ({result['subject']}) {outcome}.")
