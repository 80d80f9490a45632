import subprocess
import sys

import click
import pytest

from ds4ctl import __version__
from ds4ctl.cli.commands import _OTHER_WORDS, GROUPS, SUMMARIES
from tests.support import manual
from tests.support.command import ds4ctl

COMMANDS = {context.command_path: context for context in manual.walk(manual.root())}


@pytest.mark.parametrize("path", COMMANDS)
def test_help_has_an_example_of_the_command_that_parses(path):
    context = COMMANDS[path]
    _, example = manual.description_and_example(context.command)
    shown = [manual.parse(words) for line in example for words in manual.invocations(line)]
    assert any(f"{command} ".startswith(f"{path} ") for command in shown)
    assert example[0] in context.get_help()
    assert "...\n" not in f"{context.get_help()}\n".partition("\nCommands:")[2]
    assert all(option.help for option in context.command.params if isinstance(option, click.Option))


@pytest.mark.parametrize("line", ["status --jsno", "cache lss", "report", "events -k none"])
def test_a_wrong_example_would_not_parse(line):
    with pytest.raises(click.UsageError):
        manual.parse(line.split())


def test_the_main_help_groups_the_commands_and_loads_none_of_them():
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    script += "from ds4ctl.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "-h"], capture_output=True, text=True, check=True)
    assert all(f"\n{heading}:\n" in result.stdout for heading in GROUPS)
    assert all(f"\n  {name} " in result.stdout for name in SUMMARIES)
    assert "warmth" not in result.stdout
    loaded = {name for name in result.stderr.split() if name.startswith("ds4ctl.cli.")}
    assert loaded == {
        f"ds4ctl.cli.{name}" for name in ("main", "commands", "completers", "options", "output")
    }


def test_version():
    assert ds4ctl("--version").stdout == f"ds4ctl, version {__version__}\n"


def test_no_command_prints_the_help():
    assert "Diagnose:" in ds4ctl(expect=2).stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("stauts", "status"), ("UP", "up"), ("log", "logs"), ("du", "usage"), ("ls", "cache ls")],
)
def test_a_mistyped_command_suggests_the_right_one(typed, meant):
    assert f"Did you mean `ds4ctl {meant}`?" in ds4ctl(typed, expect=2).stderr


def test_upgrade_tells_ds4_from_ds4ctl():
    said = ds4ctl("upgrade", expect=2).stderr
    assert "`ds4ctl update` moves ds4 " in said and "ds4ctl itself" in said


def test_a_word_like_no_command_gets_no_guess():
    assert "Did you mean" not in ds4ctl("zzzz", expect=2).stderr


def test_every_suggestion_exists():
    assert all(f"ds4ctl {meant}" in COMMANDS for meant in _OTHER_WORDS.values() if meant[0] != "-")
