"""What each release stored opens whole in this one."""

import pytest

from tests.support.stored_home import HOMES, as_far_as, restore, shown


@pytest.mark.parametrize("stored", sorted(HOMES.glob("*.json")), ids=lambda path: path.stem)
def test_a_stored_home_opens_whole(stored, node):
    then = restore(stored, node)
    node.start_daemon()
    now = shown(node)
    now["events"] = now["events"][: len(then["events"])]
    assert as_far_as(then, now) == then
    assert node.status()["warnings"] == []
