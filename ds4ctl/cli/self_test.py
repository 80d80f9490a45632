"""`doctor --self-test`: a Markdown table of what works on this machine."""

import platform
import signal
import sys
import tempfile
from contextlib import closing
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from ds4ctl import __version__
from ds4ctl.cli.output import print_json, say
from ds4ctl.errors import Failed
from ds4ctl.selftest.machine import Outcome, try_machine
from ds4ctl.selftest.node import TrialNode
from ds4ctl.text import one_line


def print_self_test(as_json: bool) -> None:
    # The default for these signals would skip the clean-up, and leave a daemon running.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    outcomes = []
    if not as_json:
        say(f"{_versions()}\n\n| {'Call':<18} | Result | Detail |\n|{'-' * 20}|--------|--------|")
    with (
        tempfile.TemporaryDirectory(prefix="ds4ctl-self-test-") as folder,
        closing(TrialNode(Path(folder).absolute())) as node,
    ):
        for outcome in chain(try_machine(Path(folder)), node.try_all()):
            outcomes.append(outcome)
            if not as_json:
                say(_row(outcome))
    if as_json:
        print_json({"versions": _versions(), "self_test": outcomes})
    if failed := [outcome.name for outcome in outcomes if outcome.result == "failed"]:
        raise Failed(f"The self-test failed: {', '.join(failed)}.", "Paste its output into a bug report.")


def _versions() -> str:
    system = f"macOS {mac}" if (mac := platform.mac_ver()[0]) else f"{platform.system()} {platform.release()}"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("psutil", "watchdog"))
    python = f"Python {platform.python_version()}"
    return f"ds4ctl {__version__} on {system} ({platform.machine()}), {python}, {libraries}"


def _row(outcome: Outcome) -> str:
    detail = one_line(outcome.detail.replace(str(Path.home()), "~")).replace("|", "\\|")
    result = "FAILED" if outcome.result == "failed" else outcome.result
    return f"| {outcome.name:<18} | {result:<6} | {detail} |"
