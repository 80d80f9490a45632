"""Files of other people that lie in a home, and a home that root touches."""

import os

import pytest

from ds4ctl.build.store import BuildStore, build_id
from ds4ctl.config.edit import set_setting
from ds4ctl.server.logs import prune_logs

NOBODY = 65534


def test_only_the_logs_and_drafts_of_builds_are_tidied(tmp_path):
    theirs = {f"nightly-{number}.log" for number in range(15)} | {".draft-20260101"}
    for name in theirs:
        (tmp_path / name).mkdir() if name.startswith(".") else (tmp_path / name).touch()
    store = BuildStore(tmp_path)
    for number in range(15):
        store.log(build_id(f"{number:012x}", "cuda-spark", {}, None)).touch()
    store.tidy()
    assert theirs <= set(os.listdir(tmp_path))
    assert len(os.listdir(tmp_path)) == len(theirs) + 10


def test_server_logs_that_are_named_by_date_are_not_pruned(tmp_path):
    logs = [tmp_path / f"server-2026{month:02}{day:02}.log" for month in (1, 2, 3) for day in range(1, 29)]
    for log in logs:
        log.touch()
    prune_logs(tmp_path, logs[-1])
    assert sorted(tmp_path.iterdir()) == logs


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write another user's config")
def test_a_config_that_root_edits_stays_its_owners(tmp_path):
    (config := tmp_path / "config.toml").write_text('[server]\nmodel = "/m"\n')
    os.chown(config, NOBODY, NOBODY)
    set_setting(config, "server.port", 8001)
    assert (config.stat().st_uid, config.stat().st_gid) == (NOBODY, NOBODY)
