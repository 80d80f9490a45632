import time

import pytest

from tests.tui.driving import until_idle


@pytest.fixture(autouse=True)
def same_look_everywhere(isolated, monkeypatch):
    monkeypatch.delenv("COLORFGBG", raising=False)
    time.tzset()


@pytest.fixture(autouse=True)
def pilot_waits_on_conditions(monkeypatch):
    for module in ("textual.app", "textual.pilot"):
        monkeypatch.setattr(f"{module}.wait_for_idle", until_idle)
