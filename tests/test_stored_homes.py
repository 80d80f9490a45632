"""What each release stored opens whole in this one."""

import pytest

from tests.support.stored_home import HOMES, restore, shown


def as_far_as(then, now):
    """`now`, less the fields that have been added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: as_far_as(then[key], value) for key, value in now.items() if key in then}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [*map(as_far_as, then, now)]
    return now


@pytest.mark.parametrize("stored", sorted(HOMES.glob("*.json")), ids=lambda path: path.stem)
def test_a_stored_home_opens_whole(stored, node):
    then = restore(stored, node)
    node.start_daemon()
    now = shown(node)
    now["events"] = now["events"][: len(then["events"])]
    assert as_far_as(then, now) == then
    assert node.status()["warnings"] == []
