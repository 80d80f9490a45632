import pytest

from ds4ctl.doctor.node_check import _shared_key_check


@pytest.mark.parametrize(("mode", "warns"), [(0o600, False), (0o400, False), (0o640, True), (0o604, True)])
def test_a_key_file_that_others_can_read_is_a_warning(tmp_path, mode, warns):
    (key := tmp_path / "the key").write_text("s3cret")
    key.chmod(mode)
    check = _shared_key_check(key)
    assert bool(check and check.warning and f"chmod 600 '{key}'" in check.detail) == warns
