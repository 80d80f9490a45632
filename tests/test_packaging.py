"""The wheel is whole, and works away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.command import ds4ctl_json

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--retries=0", "-w", folder, ROOT]
    result = subprocess.run(command, capture_output=True, text=True)
    if "No matching distribution found for hatchling" in result.stdout + result.stderr:
        pytest.skip("pip cannot fetch the build backend")
    assert result.returncode == 0, result.stdout + result.stderr
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        yield archive


def test_the_wheel_holds_every_source_file_and_the_licence(wheel):
    sources = [
        path for pattern in ("*.py", "*.tcss", "*.lua", "*.js") for path in (ROOT / "ds4ctl").rglob(pattern)
    ]
    names = wheel.namelist()
    assert {name for name in names if ".dist-info/" not in name} == {
        str(path.relative_to(ROOT)) for path in sources
    }
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_demo_runs_from_the_wheel(wheel, tmp_path):
    site = tmp_path / "site"
    wheel.extractall(site)
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    origin = subprocess.check_output([sys.executable, "-c", "import ds4ctl; print(ds4ctl.__file__)"], **away)
    assert origin.decode().startswith(str(site))
    assert ds4ctl_json("demo", "--seconds", 1, **away)["server"]["state"] == "serving"
