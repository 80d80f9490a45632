import os

from ds4ctl.home import Home
from ds4ctl.queries.disk_use import disk_use
from ds4ctl.units import KIB
from tests.support.command import ds4ctl


def write(path, kib):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.urandom(kib * KIB))
    return path


def test_each_file_counts_once_and_holes_do_not(tmp_path, monkeypatch):
    home, downloads = Home.find(), tmp_path / "downloads"
    monkeypatch.setenv("DS4_GGUF_DIR", str(downloads))
    shards = [write(tmp_path / f"elsewhere/m-0000{n}-of-00002.gguf", 64) for n in (1, 2)]
    write(downloads / "b.gguf.0123abcd.partial", 64)
    write(downloads / "holiday.mp4", 64)
    (home.checkout / "ds4flash.gguf").symlink_to(write(home.checkout / "gguf/c.gguf", 64))
    (home.checkout / "outside").symlink_to(downloads)
    write(home.checkout / "ds4.c", 128)
    checkpoint = write(tmp_path / "kv/a.kv", 192)
    (tmp_path / "kv/.ds4ctl-kept").mkdir()
    os.link(checkpoint, tmp_path / "kv/.ds4ctl-kept/a.kv")
    write(home.caches / "old/b.kv", 128)
    write(home.builds / "one/ds4-server", 384)
    os.truncate(write(home.logs / "server-00000001.log", 64), 2**30)
    write(home.state / "index.db-wal", 448)
    home.config.write_text(f'[server]\nmodel = "{shards[0]}"\n[cache]\ndir = "{checkpoint.parent}"\n')
    disk = disk_use(home)
    parts = disk.models, disk.cache, disk.builds, disk.checkout, disk.logs, disk.database
    assert [size // KIB for size in parts] == [256, 320, 384, 128, 64, 448]
    assert disk.other == home.config.stat().st_size and disk.total == sum(parts) + disk.other


def test_an_empty_home_and_a_bad_age():
    assert "No requests yet" in ds4ctl("usage").stdout
    assert '"7d"' in ds4ctl("usage", "--since", "week", expect=2).stderr
    assert "minutes or months" in ds4ctl("usage", "--since", "1M", expect=2).stderr
