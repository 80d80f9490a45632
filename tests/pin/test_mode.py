import pytest

from ds4ctl.config.settings import SourceSettings
from ds4ctl.pin.mode import read_source_spec

SOURCE = SourceSettings(repo="/repo", ref="main", pin="abc123")


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, ("pinned", "/repo", "main", "abc123")),
        ({"DS4_SUPPORT_REPO": ""}, ("pinned", "/repo", "main", "abc123")),
        ({"DS4_SUPPORT_PIN": "v1"}, ("override", "/repo", "main", "v1")),
        ({"DS4_SUPPORT_PIN": ""}, ("frozen", "/repo", "main", None)),
        ({"DS4_SUPPORT_REPO": "/fork"}, ("frozen", "/fork", "main", None)),
        ({"DS4_SUPPORT_BRANCH": "rocm"}, ("frozen", "/repo", "rocm", None)),
        ({"DS4_SUPPORT_REPO": "/fork", "DS4_SUPPORT_PIN": "v1"}, ("override", "/fork", "main", "v1")),
    ],
)
def test_variables_choose_the_mode(tmp_path, environ, expected):
    intent = read_source_spec(SOURCE, tmp_path / "checkout", environ)
    assert (intent.mode, intent.repo, intent.ref, intent.pin) == expected
    assert intent.reason is None if intent.mode == "pinned" else "DS4_SUPPORT_" in intent.reason


def test_a_link_is_a_dev_tree_whatever_else_is_set(tmp_path):
    (tmp_path / "checkout").symlink_to(tmp_path / "gone")
    intent = read_source_spec(SOURCE, tmp_path / "checkout", {"DS4_SUPPORT_PIN": "v1"})
    assert (intent.mode, intent.pin) == ("dev", None)
    assert "gone" in intent.reason
