import os

import pytest

from ds4ctl.api.events import decode_event
from ds4ctl.cache.kept import KEPT_FOLDER, Kept, why_released
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.errors import Failed
from tests.support.checkpoints import write_checkpoint

KEPT = CacheFile("a.kv", 1, 0, 1, None, None)
STORED_AGAIN = KEPT._replace(inode=2)


@pytest.mark.parametrize(
    ("present", "kinds", "why"),
    [
        (KEPT, "", None),
        (KEPT, "load-failed store", "could not load"),
        (KEPT, "hit load-failed", None),
        (KEPT, "released load-failed", None),
        (KEPT, "discarded", None),
        (None, "eviction store discarded", None),
        (None, "consumed hit", None),
        (None, "deletion", None),
        (None, "eviction load-failed", "could not load"),
        (None, "discarded hit", "discarded"),
        (None, "restored eviction", "from outside"),
        (None, "", "from outside"),
        (STORED_AGAIN, "store eviction", None),
        (STORED_AGAIN, "replaced store", "replaced"),
        (STORED_AGAIN, "hit store replaced store", "replaced"),
    ],
)
def test_what_ends_a_keep(present, kinds, why):
    fields = {"time": 0, "reason": "", "message": "", "by": "governor"}
    found = why_released(KEPT, present, [decode_event({**fields, "kind": kind}) for kind in kinds.split()])
    assert why in found if why else found is None


def test_a_kept_file_outlives_its_name_and_never_replaces_a_newer_one(tmp_path):
    path, kept = write_checkpoint(tmp_path, "text"), Kept(tmp_path)
    inode = path.stat().st_ino
    kept.keep(path.name)
    kept.keep(path.name)
    assert os.listdir(tmp_path / KEPT_FOLDER) == [path.name]
    path.unlink()
    assert kept.restore(path.name) and path.stat().st_ino == inode
    path.unlink()
    write_checkpoint(tmp_path, "text")
    assert not kept.restore(path.name) and path.stat().st_ino != inode
    kept.release(path.name)
    assert path.exists() and not (tmp_path / KEPT_FOLDER).exists()


def test_a_linked_folder_is_not_followed(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    other, path = write_checkpoint(elsewhere, "other"), write_checkpoint(tmp_path, "text")
    (tmp_path / KEPT_FOLDER).symlink_to(elsewhere)
    assert Kept(tmp_path).files() == {}
    with pytest.raises(Failed, match="is a link"):
        Kept(tmp_path).keep(path.name)
    assert list(elsewhere.iterdir()) == [other]
