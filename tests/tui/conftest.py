import time

import pytest


@pytest.fixture(autouse=True)
def same_look_everywhere(isolated, monkeypatch):
    monkeypatch.delenv("COLORFGBG", raising=False)
    time.tzset()
