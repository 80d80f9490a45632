import codecs
import dataclasses
import os
import random
import re
from pathlib import Path

import pytest

from ds4ctl.config.load import load_config, parse_config
from ds4ctl.config.schema import SETTINGS, effective
from ds4ctl.config.settings import Config, ModelSettings, NodeSettings, PresetSettings, ServerSettings
from ds4ctl.config.toml_file import MAX_BYTES, MAX_DOTS_IN_LINE, format_key, format_value, key_lines
from ds4ctl.errors import BadInput
from ds4ctl.units import GIB, MIB

PATH = Path("/etc/node/config.toml")
MODEL = 'server.model = "/m.gguf"\n'
EVERYTHING = """\
[source]
repo = "git@example.org:me/ds4.git"  # a fork
ref = "pr/159"
pin = "be43477"
checkout = "src/ds4"
[build]
backend = "cuda"
vars = { CUDA_ARCH = "sm_120", JOBS = 4 }
[server]
model = "/models/modèle.gguf"
host = "0.0.0.0"
port = 8080
ctx = 4096
args = [
  "--port", 9000,  # wins
  " ",
]
env = { DS4_LOCK_FILE = "/tmp/b.lock" }
stall_seconds = 300
[cache]
dir = "/kv"
budget = "1.5 GB"
policy = "server"
guard_seconds = 0.5
overdraft = "512m"
[metrics]
listen = "127.0.0.1:9184"
[alerts]
command = ["notify", "-u"]
[routing]
strategy = "hybrid-model"
[models."llama-3.1"]
windows = [0, 4096]
[nodes.spark]
ssh = "me@spark"
home = "~/node"
url = "http://spark:8000"
[nodes.second]
home = "second"
[nodes.vllm]
vllm_events = "tcp://gpu:5557"
"""


def parse(text):
    return parse_config(text.encode(), PATH)


def rejection(text):
    with pytest.raises(BadInput) as caught:
        parse_config(text if isinstance(text, bytes) else text.encode(), PATH)
    return str(caught.value)


def test_only_the_model_is_needed():
    assert parse(MODEL) == Config(ServerSettings(Path("/m.gguf")))
    assert "server.model is missing" in rejection("")


def test_every_setting_is_read():
    config = parse(EVERYTHING)
    assert (config.source.repo, config.source.pin) == ("git@example.org:me/ds4.git", "be43477")
    assert config.source.checkout == Path("/etc/node/src/ds4")
    assert config.build.vars == {"CUDA_ARCH": "sm_120", "JOBS": "4"}
    assert config.server.args == ("--port", "9000", " ")
    assert (config.cache.budget, config.cache.overdraft) == (1536 * MIB, 512 * MIB)
    assert config.metrics.listen == ("127.0.0.1", 9184)
    assert config.models["llama-3.1"].windows == (0, 4096)
    assert config.nodes["spark"] == NodeSettings(ssh="me@spark", home="~/node", url="http://spark:8000")
    assert config.nodes["second"].home == "/etc/node/second"


def test_settings_as_shown_read_back_the_same():
    config = parse(EVERYTHING)
    shown = [(key, kind.to_toml(value)) for key, kind, value in effective(config) if value is not None]
    assert parse("".join(f"{format_key(key)} = {format_value(value)}\n" for key, value in shown)) == config


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + EVERYTHING.encode(),
        EVERYTHING.replace("\n", "\r\n").encode(),
        EVERYTHING.replace("\n", "\r").encode(),
        EVERYTHING.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + EVERYTHING.encode("utf-16-be"),
        EVERYTHING.rstrip().encode(),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "utf-16-be", "no-last-newline"],
)
def test_files_as_editors_save_them(data):
    assert parse_config(data, PATH) == parse(EVERYTHING)


@pytest.mark.parametrize(
    ("key", "written", "expected"),
    [
        ("cache.budget", '"32g"', 32 * GIB),
        ("cache.budget", '"32\u00a0GB"', 32 * GIB),
        ("cache.overdraft", "0", 0),
        ("cache.guard_seconds", '"2m"', 120),
        ("cache.dir", '""', None),
        ("cache.dir", '"../kv"', Path("/etc/node/../kv")),
        ("server.port", '" 8001 "', 8001),
        ("server.host", '"localhost"', "localhost"),
        ("build.backend", '"CUDA"', "cuda"),
        ("source.pin", '""', None),
        ("source.repo", '"fork"', "/etc/node/fork"),
        ("source.repo", '"/src/a:b"', "/src/a:b"),
        ("source.repo", '"file:///src/ds4"', "file:///src/ds4"),
    ],
)
def test_values_as_people_write_them(key, written, expected):
    section, name = key.split(".")
    assert getattr(getattr(parse(f"{MODEL}{key} = {written}"), section), name) == expected


@pytest.mark.parametrize("home", ["~", "$HOME", "${HOME}"])
def test_home_is_expanded_and_links_are_kept(home, tmp_path):
    (Path.home() / "link").symlink_to(tmp_path)
    assert parse(f'{MODEL}source.checkout = "{home}/link"').source.checkout == Path.home() / "link"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("server.prot = 1", "Did you mean server.port?"),
        ("server.Port = 1", "Did you mean server.port?"),
        ('server.budget = "1g"', "`budget` under [cache]"),
        ('source.branch = "x"', "source.ref"),
        ("port = 1", "`port` under [server]"),
        ("[cahce]", "Did you mean [cache]?"),
        ("server.zzz = 1", "model, host, port"),
        ("[[cache]]", "under [cache]"),
        ('nodes.ssh = "a"', "under [nodes.NAME]"),
        ('nodes.a.shh = "a"', "Did you mean nodes.a.ssh?"),
        ("presets.a.context = 1", "Did you mean presets.a.ctx?"),
        ("presets.a.flags = []", "Did you mean presets.a.args?"),
        ("presets.a.port = 1", "A preset has only model, ctx, args, env."),
        ("[presets.qwen3.8]\nctx = 9000", '[presets."qwen3.8"]'),
        ("[models.llama-3.1]\nwindows = [0]", '[models."llama-3.1"]'),
        ("[nodes.a]", "`ssh`"),
        ('nodes.local.ssh = "a"', "another name"),
        ('nodes.a = { ssh = "-oProxyCommand=x" }', "me@spark"),
        ("server.port = 0", "1 to 65535"),
        ("server.port = 65536", "1 to 65535"),
        ("server.port = true", "whole number"),
        ("server.ctx = 100.000", "whole number"),
        ('server.host = "::1"', "IPv4"),
        ('server.args = "--cpu"', "not a list"),
        ('server.args = ["a\\u0000"]', "NUL"),
        ('server.env = { "A=B" = "c" }', "variable's name"),
        ("build.vars = { VERSION = 13.10 }", "double quotes"),
        ("server.stall_seconds = nan", "seconds"),
        ("source.pin = 84e5664", "double quotes"),
        ("cache.budget = 32", '"32 GiB"'),
        ('cache.budget = "512k"', '"1 MiB"'),
        ('cache.dir = "~no-such-user-here/kv"', "no known user"),
        ('build.backend = "gpu"', "metal, cuda"),
        ('metrics.listen = "9184"', "127.0.0.1:9184"),
        ("models.a.windows = []", "[0, 4096]"),
        ("cache.budget = 32 GiB", "text in quotes"),
        ("cache.dir = “/kv”", "curly quotes"),
        ('cache.dir\u00a0= "/kv"', "U+00A0"),
        ('server.model = "again"', "only once"),
        ("a." * 50_000 + "a = 1", f"more than {MAX_DOTS_IN_LINE} dots"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_names_its_line_and_the_fix(line, advice):
    error = rejection(f"# first\n{MODEL}{line}\n")
    assert error.startswith(f"{PATH}, line 3: ")
    assert advice in error


def test_several_mistakes_are_reported_at_once():
    error = rejection(MODEL + "".join(f"server.key{number} = 1\n" for number in range(12)))
    assert "line 2: server.key0" in error and "line 11: server.key9" in error
    assert error.endswith("There are 2 more problems.")


def test_lines_are_not_confused_by_strings_and_comments():
    text = '[a] # [b]\nx = """\ny = 1\n[c]""""\nw = [\n "]", \'[\', # ]\n]\n'
    text += "\"y=\".z = '''\n'''\n[[d.e]]\ny = 2"
    assert key_lines(text) == {
        ("a",): 1,
        ("a", "x"): 2,
        ("a", "w"): 5,
        ("a", "y="): 8,
        ("a", "y=", "z"): 8,
        ("d",): 10,
        ("d", "e"): 10,
        ("d", "e", "y"): 11,
    }


def test_what_is_not_a_config(tmp_path):
    assert "line 10: this is not UTF-8" in rejection(EVERYTHING.encode("latin-1"))
    assert "256 KiB" in rejection(MODEL + "#" * MAX_BYTES)
    assert "nested too deep" in rejection(MODEL + "server.args = " + "[" * 5000)
    dotted = f"{{ {'a.' * MAX_DOTS_IN_LINE}a = [\n"
    assert str(PATH) in rejection(f"{MODEL}server.args = [{dotted * 100}{']}' * 100}]")
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "link").symlink_to("gone")
    cases = {"none": "`ds4ctl init`", "fifo": "not a file", ".": "not a file", "link": "link to gone"}
    for name, words in cases.items():
        with pytest.raises(BadInput, match=words):
            load_config(tmp_path / name)


def test_damaged_configs_load_or_are_rejected_by_name():
    chance = random.Random(1)
    pieces = [*"[]{}\"'=.,#\n\\~ -0", '"""', "'''", "true", "inf", "1979-05-27", "9" * 5000, "[[x]]", "{a=1}"]
    outcomes = set()
    for _ in range(1500):
        start = chance.randrange(len(EVERYTHING))
        text = EVERYTHING[:start] + chance.choice(pieces) + EVERYTHING[start + chance.randrange(8) :]
        try:
            outcomes.add(type(parse(text)))
        except BadInput as error:
            assert error.message.startswith(str(PATH))
            outcomes.add(BadInput)
    assert outcomes == {Config, BadInput}


def test_each_default_passes_the_check_of_its_own_setting():
    for key, value_type, value in effective(parse(MODEL)):
        if value is not None:
            assert value_type.check(value_type.to_toml(value), PATH.parent) == value, key


def test_a_semicolon_in_a_value_stays_with_the_value():
    error = rejection(f'{MODEL}cache.budget = "1; 2"')
    assert error.endswith("""'1; 2' is not a size.\nWrite it like "32 GiB" or "512 MiB".""")


def test_the_manual_lists_each_setting_in_use_with_its_default():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    documented = dict(re.findall(r"^\| `(\w+\.[\w.]+)` \| (.+?) \|", page, re.MULTILINE))
    assert set(documented) == set(SETTINGS)
    assert documented.pop("server.model") == "required"
    blank = dataclasses.replace(
        parse(MODEL),
        models={"NAME": ModelSettings()},
        nodes={"NAME": NodeSettings()},
        presets={"NAME": PresetSettings()},
    )
    defaults = {
        format_key(key): "not set" if value is None else f"`{format_value(kind.to_toml(value))}`"
        for key, kind, value in effective(blank)
    }
    assert documented.items() <= defaults.items()
