import codecs
import random
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from ds4ctl.config.edit import set_setting, unset_setting
from ds4ctl.config.load import load_config
from ds4ctl.errors import BadInput

TEXT = '# Mine.\n[source]\npin = "old"  # known good\n\n# The big one.\n[server]\nmodel = "/m.gguf"\n'


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(TEXT)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_the_value_changes(path, encoding, newline):
    path.write_text(TEXT, encoding, newline=newline)
    set_setting(path, "source.pin", "new")
    assert path.read_bytes() == TEXT.replace("old", "new").replace("\n", newline).encode(encoding)


def test_a_new_section_follows_the_files_line_ends(path):
    path.write_bytes(codecs.BOM_UTF8 + b'[server]\r\nmodel = "/m"')
    set_setting(path, "source.pin", "abc")
    assert (
        path.read_bytes() == codecs.BOM_UTF8 + b'[server]\r\nmodel = "/m"\r\n\r\n[source]\r\npin = "abc"\r\n'
    )


def test_a_link_and_the_mode_survive(path, tmp_path):
    path.chmod(0o640)
    link = tmp_path / "link.toml"
    link.symlink_to(path)
    set_setting(link, "server.port", 9)
    assert link.is_symlink() and load_config(path).server.port == 9
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("server.port", 0),
        ("server.prot", 1),
        ("server", 1),
        ("server.env.A B", "c"),
        ("server.args", ["\udcff"]),
        ("nodes.a.url", "http://a"),
    ],
)
def test_a_bad_change_leaves_the_file_alone(path, key, value):
    with pytest.raises(BadInput):
        set_setting(path, key, value)
    assert path.read_text() == TEXT


def test_bad_keys_are_repaired_one_by_one_and_never_block_the_pin(path):
    path.write_text(TEXT + "port = 0\nctx = nan\nhots = 1\n")
    set_setting(path, "source.pin", "new")
    with pytest.raises(BadInput, match="65535"):
        set_setting(path, "server.port", -1)
    set_setting(path, "server.port", 1)
    set_setting(path, "server.ctx", 2)
    assert unset_setting(path, "server.hots")
    config = load_config(path)
    assert (config.source.pin, config.server.port, config.server.ctx) == ("new", 1, 2)


def test_broken_toml_is_not_rewritten(path):
    path.write_text("[server\n")
    with pytest.raises(BadInput, match="line 1"):
        set_setting(path, "source.pin", "new")
    assert path.read_text() == "[server\n"


def test_unset(path):
    assert unset_setting(path, "source.pin")
    assert not unset_setting(path, "source.pin")
    with pytest.raises(BadInput, match=r"server\.model is missing"):
        unset_setting(path, "server.model")
    with pytest.raises(BadInput, match=r"Did you mean cache\.budget"):
        unset_setting(path, "cache.bugdet")
    assert load_config(path).source.pin is None
    assert "# The big one." in path.read_text()


def test_concurrent_editors_lose_nothing(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: set_setting(path, f"server.env.V{number}", str(number)), range(24)))
    assert load_config(path).server.env == {f"V{number}": str(number) for number in range(24)}


@pytest.mark.parametrize(
    "layout",
    [
        TEXT,
        'server.model = "/m"\nsource.ref = "x"\nserver.env.A = "1"\n',
        'source.ref = "x"\n[server]\nmodel = "/m"\n',
        'server = { model = "/m" }\nsource = {}',
        '[server.env]\nA = "1"\n[cache]\n[server]\nmodel = "/m"\n',
        '[server]\nmodel = "/m"\n[cache]\n[server.env]\nA = "1"\n',
    ],
    ids=["plain", "dotted", "mixed", "inline", "child-first", "out-of-order"],
)
def test_any_edits_of_any_layout_read_back(path, layout):
    keys = ["source.pin", "source.ref", "cache.dir", "server.env.A", "server.env.B", "build.vars.C"]

    def read():
        found = {}
        for key in keys:
            value = tomllib.loads(path.read_text())
            for name in key.split("."):
                value = (value or {}).get(name)
            found[key] = value
        return found

    for seed in range(10):
        chance = random.Random(seed)
        path.write_text(layout)
        expected = read()
        for _ in range(12):
            key, value = chance.choice(keys), chance.choice([None, None, "a", 'q"\\ # é😀', "[x]"])
            unset_setting(path, key) if value is None else set_setting(path, key, value)
            expected[key] = value
            assert read() == expected
