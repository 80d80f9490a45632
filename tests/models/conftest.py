import pytest

from tests.support.hub import Hub


@pytest.fixture
def hub(isolated, monkeypatch):
    """Commands that the test starts download from it."""
    made = Hub()
    monkeypatch.setenv("HF_ENDPOINT", made.url)
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    yield made
    made.close()
