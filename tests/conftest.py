import gc
import os
import re
import resource
import shutil
import signal
import sys
from contextlib import closing
from functools import cache
from itertools import count

import pytest

from tests.support import warm

# Snapshots are stored in colour.
os.environ.pop("NO_COLOR", None)
# The tests start thousands of Python processes, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# In a shell's background SIGINT is ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

if not os.environ.get("FRESH"):
    warm.enable()

# With Python's threshold of 700, the collector takes a fifth of a dashboard test's time.
gc.set_threshold(50_000)

# A Mac allows 256 descriptors unless asked for more, and some tests open that many sockets.
_soft, _hard = resource.getrlimit(resource.RLIMIT_NOFILE)
if 0 <= _soft < 4096:
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096 if _hard < 0 else min(_hard, 4096), _hard))

# A test that uses one of these starts a daemon or draws a screen, so `make quick` leaves it out.
SLOW_FIXTURES = {"node", "snap_compare"}
# Nearly every test in these folders runs a command, a server or the dashboard.
SLOW_FOLDERS = {"cli", "demo", "faults", "fleet", "platforms", "service", "tui", "update"}

_numbers, _failures = count(), []


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("SOAK"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("soak")])
        items[:] = [item for item in items if not item.get_closest_marker("soak")]
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames) or item.path.parent.name in SLOW_FOLDERS:
            item.add_marker("slow")
    # Otherwise each full garbage collection walks all the collected tests and their modules.
    gc.freeze()


def pytest_runtest_logreport(report):
    if report.failed:
        _failures.append(report.nodeid)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """There are more workers than cores, because many tests spend their time waiting for a process."""
    return (os.cpu_count() or 1) + 4


@pytest.fixture
def tmp_path(request, tmp_path_factory):
    """A folder that stays only if its test fails.

    pytest's own fixture lists all earlier folders for each test, and leaves 100,000 files to a later run.
    """
    name = re.sub(r"\W", "_", request.node.name)[:30]
    folder, failures = tmp_path_factory.getbasetemp() / f"{name}{next(_numbers)}", len(_failures)
    folder.mkdir(mode=0o700)
    yield folder
    if len(_failures) == failures:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees a real home, the user's git settings or the machine's ds4 lock."""
    for name in list(os.environ):
        if name.startswith(("DS4", "XDG_", "GIT_")):
            monkeypatch.delenv(name)
    user = tmp_path / "user"
    user.mkdir()
    monkeypatch.setenv("HOME", str(user))
    monkeypatch.setenv("DS4CTL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DS4_LOCK_FILE", str(tmp_path / "ds4.lock"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("TZ", "UTC")


@cache
def _built_node(folder):
    """It is no session fixture, since that would be made before `isolated` has cleaned the environment."""
    from tests.support.node import Node

    folder.mkdir()
    with closing(Node(folder)) as built:
        built.run("build")
    return built


@pytest.fixture
def node(isolated, tmp_path, tmp_path_factory):
    """A configured node on the simulated server, not yet started."""
    from tests.support.node import Node

    made = Node(tmp_path, like=_built_node(tmp_path_factory.getbasetemp() / "built"))
    yield made
    made.close()
