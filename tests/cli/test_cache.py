import os

import pytest

from tests.support.captures import CAPTURES, capture_truth, restore_cache
from tests.support.checkpoints import MIB, write_checkpoint
from tests.support.command import ds4ctl, ds4ctl_json


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "kv").mkdir()
    return tmp_path / "kv"


@pytest.mark.parametrize("name", CAPTURES)
def test_headers_of_captures(folder, name):
    listed = ds4ctl_json("cache", "ls", "--dir", restore_cache(name, folder))
    expected = {file["name"]: file for file in capture_truth(name)["files"]}
    assert {file["name"] for file in listed if file["valid"]} == expected.keys()
    for file in filter(lambda file: file["valid"], listed):
        truth = {k: v for k, v in expected[file["name"]].items() if k not in ("ext_flags", "trailer_bytes")}
        assert {key: file[key] for key in truth} == truth


def test_everything_is_listed_and_nothing_blocks(folder):
    good = write_checkpoint(folder, "SECRET")
    os.mkfifo(folder / f"{'a' * 40}.kv")
    (folder / f"{'b' * 40}.kv").symlink_to(good)
    (folder / f"{'c' * 40}.kv").touch()
    (folder / f"{'d' * 40}.kv.tmp.12").write_bytes(b"KVC")
    (folder / "folder").mkdir()
    (folder / "odd\n\x1b[2J[red]é").touch()
    problems = [file["problem"] for file in ds4ctl_json("cache", "verify", "--dir", folder)["problems"]]
    assert problems == ["special", "link", "truncated", "temporary", "directory", "foreign"]
    stats = ds4ctl_json("cache", "stats", "--dir", folder)
    assert (stats["entries"], stats["bytes"], stats["ignored_files"]) == (1, MIB, 6)
    for command in (["ls"], ["stats"], ["verify"], ["show", "odd"], ["show", good.name[:6]]):
        output = ds4ctl("cache", *command, "--dir", folder).stdout
        assert "\x1b" not in output and "SECRET" not in output
    assert "SECRET" in ds4ctl("cache", "show", good, "--show-text").stdout
    assert "no text" in ds4ctl("cache", "show", "aaaaaa", "--show-text", "--dir", folder, expect=1).stderr


def test_a_text_of_four_gigabytes_is_never_read(folder):
    path = write_checkpoint(folder, "text")
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"\xff" * 4, 48)
        file.truncate(5 * 2**30)
    assert "text-too-long" in ds4ctl("cache", "verify", "--dir", folder).stdout
    assert "the limit is" in ds4ctl("cache", "show", path, "--show-text", expect=1).stderr


def test_bad_input_names_its_cause(folder):
    assert "No such file" in ds4ctl("cache", "ls", "--dir", folder / "missing", expect=2).stderr
    assert "--dir" in ds4ctl("cache", "ls", expect=2).stderr
    for name in ("x1", "x2"):
        (folder / name).touch()
    assert "more of the name" in ds4ctl("cache", "show", "x", "--dir", folder, expect=2).stderr
    assert "No cache file" in ds4ctl("cache", "show", "y", "--dir", folder, expect=2).stderr
