"""A folder becomes a home only if that costs its owner nothing."""

import shutil

import pytest

from ds4ctl.daemon.backups import BackupExclusion
from ds4ctl.errors import Refused
from ds4ctl.home import Home
from ds4ctl.server.state_file import SavedState


@pytest.mark.parametrize("name", ["builds.json", "node.json", "index.db", "daemon.sock", "logs/daemon.log"])
def test_a_file_under_one_of_our_names_is_in_the_way(tmp_path, name):
    (file := tmp_path / "project" / name).parent.mkdir(parents=True)
    file.write_text('{"format": 1, "mine": true}')
    home = Home(tmp_path / "project")
    with pytest.raises(Refused, match=f"would overwrite {name}"):
        home.create()
    shutil.move(file, tmp_path / "moved")
    home.create()
    # Once the folder is a home, such a file is a damaged one of ours.
    file.write_text("{")
    home.create()


def test_a_home_from_before_the_mark_is_known_by_its_files(tmp_path):
    home = Home(tmp_path)
    SavedState(home.record).save().result()
    home.build_history.write_text("damaged")
    home.create()
    assert home.logs.is_dir()


def test_a_shared_folder_is_not_made_private(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o1777)
    (shared / "theirs").touch()
    with pytest.raises(Refused, match="shared by all users"):
        Home(shared).create()
    assert shared.stat().st_mode & 0o777 == 0o777


def test_no_command_overwrites_a_file_of_the_folder(node):
    (node.home.state / ".ds4ctl-home").unlink()
    files = [node.home.build_history, node.home.record, node.home.logs / "start-error.txt"]
    for file in files:
        file.write_text("mine")
    for command in ("up", "build"):
        assert "builds.json, node.json" in node.run(command, expect=4).stderr
    assert [file.read_text() for file in files] == ["mine"] * 3


def test_a_folder_with_the_users_files_stays_in_backups(tmp_path, monkeypatch):
    monkeypatch.setattr("ds4ctl.host.macos.find_tmutil", lambda: None)
    home = Home(tmp_path)
    (home.caches / f"{'a' * 16}-abi2").mkdir(parents=True)
    (home.builds / "release-1.0").mkdir(parents=True)
    BackupExclusion(None).mark_all(home, None)
    assert list(tmp_path.glob("*/CACHEDIR.TAG")) == [home.caches / "CACHEDIR.TAG"]
