"""Finding a Python on a stock Mac, whose python3 is 3.9."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.platforms import write_tool

MAKEFILE = Path(__file__).parents[2] / "Makefile"


@pytest.mark.parametrize(
    ("present", "said"),
    [
        (["python3.12", "uv"], "ran python3.12 -m venv .venv"),
        (["uv"], "ran uv venv"),
        ([], "brew install python"),
    ],
)
def test_a_newer_python_or_uv_is_found(tmp_path, present, said):
    tools = write_tool(tmp_path, "python3", "exit 1")
    for name in present:
        write_tool(tmp_path, name, f'[ "$1" = -c ] || echo ran {name} "$@"')
    command = [shutil.which("make"), "-f", MAKEFILE, ".venv/bin/pip"]
    done = subprocess.run(command, cwd=tmp_path, env={"PATH": str(tools)}, capture_output=True, text=True)
    assert said in done.stdout + done.stderr and done.stdout.count("ran ") <= 1
    assert (done.returncode == 0) == bool(present)
