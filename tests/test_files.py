"""Files of other people that lie in a home, and a home that root touches."""

import os

import pytest

from ds4ctl.build.store import BuildStore, build_id
from ds4ctl.config.edit import set_setting
from ds4ctl.errors import Refused
from ds4ctl.home import Home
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
    assert len(list(tmp_path.glob("*-cuda-spark-*.log"))) == 10


def test_server_logs_that_are_named_by_date_are_not_pruned(tmp_path):
    logs = [tmp_path / f"server-2026{month:02}{day:02}.log" for month in (1, 2, 3) for day in range(1, 29)]
    for log in logs:
        log.touch()
    prune_logs(tmp_path, logs[-1])
    assert sorted(tmp_path.glob("*.log")) == logs


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write another user's config")
def test_root_leaves_a_config_with_its_owner_and_does_not_run_their_node(tmp_path):
    (config := tmp_path / "config.toml").write_text('[server]\nmodel = "/m"\n')
    os.chown(config, NOBODY, NOBODY)
    set_setting(config, "server.port", 8001)
    assert (config.stat().st_uid, config.stat().st_gid) == (NOBODY, NOBODY)
    (home := Home(tmp_path)).daemon_lock.touch()
    home.refuse_root()
    os.chown(home.daemon_lock, NOBODY, NOBODY)
    with pytest.raises(Refused, match=f"belongs to user {NOBODY}"):
        home.refuse_root()
