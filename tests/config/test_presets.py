from pathlib import Path

import pytest

from ds4ctl.config.edit import set_setting, unset_setting
from ds4ctl.config.load import load_config, parse_config
from ds4ctl.config.schema import effective
from ds4ctl.errors import BadInput

TEXT = """\
[server]
model = "/base.gguf"
args = ["--threads", "8"]
env = { A = "1", B = "2" }
preset = "small"
[presets.small]
ctx = 8192
env = { B = "3" }
[presets."v4.1"]
model = "big.gguf"
args = []
"""


def parse(text):
    return parse_config(text.encode(), Path("/etc/config.toml"))


def test_a_preset_takes_what_it_lacks_from_the_server_section_and_never_from_another_preset():
    small = parse(TEXT)
    big = small.with_preset("v4.1")
    assert (small.server.model, small.server.ctx) == (Path("/base.gguf"), 8192)
    assert (small.server.args, small.server.env) == (("--threads", "8"), {"A": "1", "B": "3"})
    assert (big.server.model, big.server.ctx) == (Path("/etc/big.gguf"), 100_000)
    assert (big.server.args, big.server.env) == ((), {"A": "1", "B": "2"})
    assert big == parse(TEXT.replace('preset = "small"', 'preset = "v4.1"'))
    assert big.with_preset(None) == parse(TEXT.replace('preset = "small"', ""))
    assert {key: value for key, _, value in effective(small)}["server", "ctx"] == 100_000


def test_an_unknown_preset_is_refused_with_its_line_and_the_choices():
    with pytest.raises(BadInput, match=r"line 5: server.preset: there is no 'tiny'.\nThe presets are small"):
        parse(TEXT.replace('= "small"', '= "tiny"'))


def test_the_server_needs_no_model_if_every_preset_has_one():
    text = '[server]\npreset = "a"\n[presets.a]\nmodel = "/a.gguf"\n'
    assert parse(text).server.model == Path("/a.gguf")
    with pytest.raises(BadInput, match=r"server\.model is missing"):
        parse(text + "[presets.b]\nctx = 4096\n")


def test_presets_are_edited_by_key_and_the_one_in_use_cannot_be_removed(tmp_path):
    file = tmp_path / "config.toml"
    file.write_text(TEXT)
    set_setting(file, "presets.v4.1.env.C", "4")
    set_setting(file, "presets.new.ctx", 512)
    presets = load_config(file).presets
    assert (presets["v4.1"].env, presets["new"].ctx) == ({"C": "4"}, 512)
    with pytest.raises(BadInput, match="there is no 'small'"):
        unset_setting(file, "presets.small")


def test_an_edit_warns_of_a_missing_key_file(node):
    missing = f"Cannot read the key file {node.folder / 'key'}"
    assert missing in node.run("config", "set", "proxy.api_key_file", node.folder / "key").stderr
    assert missing in node.run("config", "check").stderr


def test_use_lists_the_context_that_the_server_would_get(node):
    node.set("presets.a.args", ["--ctx", "9000"])
    node.set("presets.b.ctx", 8000)
    assert [preset["ctx"] for preset in node.json("use")] == [9000, 8000]
