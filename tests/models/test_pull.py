"""`ds4ctl model pull`, against a stand-in hub."""

import hashlib
import random
import signal
import subprocess
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from ds4ctl.cli.commands import cli
from ds4ctl.cli.model import pull_model
from ds4ctl.config.installs import models_folder
from ds4ctl.demo.repository import write_model
from ds4ctl.errors import BadInput, Failed, Refused
from ds4ctl.home import Home
from ds4ctl.host import macos
from ds4ctl.models import hub as hub_module
from ds4ctl.models.catalog import SOURCES
from ds4ctl.models.ownership import model_files
from tests.support.command import DS4CTL, ds4ctl
from tests.support.platforms import write_tool
from tests.support.waiting import until

DATA = random.Random(1).randbytes(300_000)
PATIENCE_SECONDS = hub_module.PATIENCE_SECONDS
NAME = "me/models/m.gguf"


@pytest.fixture(autouse=True)
def pauses(hub, monkeypatch):
    """Aims this process at the stand-in hub, and lists the pauses in place of making them."""
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    made = []
    monkeypatch.setattr(hub_module, "time", SimpleNamespace(sleep=made.append))
    monkeypatch.setattr(hub_module, "PATIENCE_SECONDS", 100)
    hub.files[NAME] = DATA
    return made


def pull(name=NAME, folder=None):
    return pull_model(Home.find(), name, folder)


def names():
    return sorted(path.name for path in models_folder().glob("*"))


@pytest.mark.slow
def test_ctrl_c_leaves_no_half_model_and_the_next_run_resumes(hub):
    hub.bytes_per_reply = 200_000
    hub.may_hang_up.clear()
    with subprocess.Popen([*DS4CTL, "model", "pull", NAME], stderr=subprocess.DEVNULL) as command:
        until(lambda: any(file.stat().st_size for file in models_folder().glob("*")), "the first bytes")
        with pytest.raises(Refused, match="Another ds4ctl"):
            pull()
        command.send_signal(signal.SIGINT)
    assert command.returncode == 130
    [partial] = models_folder().iterdir()
    kept = partial.stat().st_size
    assert partial.suffix == ".partial"

    hub.bytes_per_reply = None
    hub.may_hang_up.set()
    assert ds4ctl("model", "pull", NAME).stdout == f"{models_folder() / 'm.gguf'}\n"
    assert (hub.starts, names()) == ([0, kept], ["m.gguf"])
    assert (models_folder() / "m.gguf").read_bytes() == DATA


def test_a_link_that_keeps_breaking_is_resumed_and_a_dead_one_keeps_what_came(hub):
    hub.bytes_per_reply, hub.ignores_ranges = 70_000, True
    with pytest.raises(Failed, match="goes on from there"):
        pull()
    hub.ignores_ranges, hub.starts = False, []
    assert pull().read_bytes() == DATA
    assert hub.starts == [70_000, 140_000, 210_000, 280_000]


def test_a_mirror_that_ignores_ranges_or_new_weights_cannot_spoil_a_resumed_file(hub):
    hub.bytes_per_reply, hub.ignores_ranges = 70_000, True
    for data in (DATA[::-1], DATA):
        hub.files[NAME] = data
        with pytest.raises(Failed):
            pull()
    hub.bytes_per_reply = None
    assert pull().read_bytes() == DATA


def test_both_kinds_of_checksum_are_verified(hub):
    for wrong in ("0" * 64, "0" * 40):
        hub.announced = {"X-Linked-Etag": wrong}
        with pytest.raises(Failed, match="checksum"):
            pull()
        assert not any(file.stat().st_size or file.suffix == ".gguf" for file in models_folder().iterdir())
    hub.announced = {"X-Linked-Etag": hashlib.sha1(b"blob 300000\0" + DATA).hexdigest()}
    assert pull().read_bytes() == DATA


def test_parts_are_joined_but_never_with_one_missing(hub, tmp_path):
    write_model(tmp_path / "whole")
    whole, source = (tmp_path / "whole").read_bytes(), SOURCES["ds41f-q4"]
    hub.files[f"{source}.part1"] = whole[:1000]
    with pytest.raises(Failed, match=r"no file .*\.part2"):
        pull("ds41f-q4")
    hub.files[f"{source}.part2"] = whole[1000:2000]
    with pytest.raises(Failed, match="lacks a part"):
        pull(source)
    hub.files[f"{source}.part3"] = whole[2000:]
    assert pull("ds41f-q4").read_bytes() == whole


def test_all_shards_come_with_the_first(hub):
    hub.files |= {f"me/models/q4/s-0000{n}-of-00002.gguf": DATA[n:] for n in (1, 2)}
    assert pull("me/models/q4/s-00002-of-00002.gguf").name == "s-00001-of-00002.gguf"
    assert names() == ["s-00001-of-00002.gguf", "s-00002-of-00002.gguf"]


def test_disk_space_is_checked_before_the_first_byte(hub):
    hub.announced = {"X-Linked-Size": 2**60}
    with pytest.raises(Refused, match="disk space"):
        pull()
    assert not hub.starts and not names()


def test_a_file_that_is_there_is_neither_fetched_nor_replaced(hub):
    path = pull()
    assert pull(f"https://huggingface.co/{NAME.replace('/m.', '/blob/main/m.')}") == path
    path.write_bytes(DATA[::-1])
    with pytest.raises(Refused, match="never replaces"):
        pull()
    assert (path.read_bytes(), hub.starts) == (DATA[::-1], [0])


def test_a_name_that_has_gone_lists_what_is_there(hub):
    with pytest.raises(Failed, match="does not offer antirez/deepseek-v4-gguf"):
        pull("ds4f-q2")
    hub.files |= {"antirez/deepseek-v4-gguf/newer.gguf": b"", "antirez/deepseek-v4-gguf/README.md": b""}
    with pytest.raises(Failed, match=r"pull`:\n  antirez/deepseek-v4-gguf/newer.gguf$"):
        pull("ds4f-q2")


@pytest.mark.parametrize(
    "name", ["ds4f-q3", "me/models", "me/models/..", "a b/c/d", "a/b/c\0", "a/b/" + "c" * 2000]
)
def test_a_bad_name_is_refused(name):
    with pytest.raises(BadInput):
        pull(name)


def test_no_model_goes_into_the_home():
    with pytest.raises(BadInput, match="outside the home"):
        pull(folder=Home.find().checkout / "gguf")


@pytest.mark.parametrize(
    "pasted",
    [
        "https://huggingface.co/me/models/resolve/main/Q4/a%20b%2B.gguf?download=true",
        "huggingface.co/me/models/blob/main/Q4/a%20b+.gguf#top",
        "me/models/blob/main/Q4/a b+.gguf",
        "hf://me/models/Q4/a b+.gguf",
    ],
)
def test_an_address_is_read_as_people_paste_it(hub, pasted):
    hub.files["me/models/Q4/a b+.gguf"] = DATA
    assert pull(pasted) == models_folder() / "a b+.gguf"


@pytest.mark.slow
def test_a_known_name_is_the_same_in_capitals_and_a_near_miss_is_named(hub):
    hub.files[SOURCES["ds4f-dspark"]] = DATA
    assert "To serve it" not in ds4ctl("model", "pull", "DS4F-DSPARK").stderr
    assert "ds4f-q2 has not been downloaded" in ds4ctl("init", "--model", "DS4F-Q2", expect=2).stderr
    assert "Did you mean qwen38-q2?" in ds4ctl("init", "--model", "qwen3.8-q2", expect=2).stderr


def test_a_login_page_is_not_saved_as_the_model(hub):
    hub.announced = {"X-Repo-Commit": "", "X-Linked-Etag": ""}
    with pytest.raises(Failed, match="is not a hub"):
        pull()
    assert names() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value"), [("HF_TOKEN", "“s3cret”"), ("ALL_PROXY", "socks://me:s3cret@127.0.0.1")]
)
def test_a_token_or_web_proxy_that_cannot_be_used_is_named_and_not_quoted(monkeypatch, name, value):
    for bypass in ("no_proxy", "NO_PROXY", "all_proxy"):
        monkeypatch.delenv(bypass, raising=False)
    monkeypatch.setenv(name, value)
    error = ds4ctl("model", "pull", NAME, expect=2).stderr
    assert name in error and "s3cret" not in error


def test_an_outage_of_ten_minutes_is_waited_out(hub, pauses, monkeypatch):
    monkeypatch.setattr(hub_module, "PATIENCE_SECONDS", PATIENCE_SECONDS)
    hub.faults["GET"] = [None, (503, {})] * 13
    assert pull().read_bytes() == DATA
    assert sum(pauses) > 600 and max(pauses) == 30


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("header", [{"Retry-After": 55}, {"RateLimit": '"resolvers";r=0;t=55'}])
def test_a_rate_limit_is_waited_out_for_as_long_as_it_asks(hub, pauses, method, header):
    hub.faults[method] = [(429, header)]
    assert (pull().read_bytes(), pauses) == (DATA, [55])


def test_a_403_is_final_for_a_name_and_a_stale_address_for_a_range(hub):
    hub.faults = {"HEAD": [(403, {})], "GET": [(403, {})] * 3}
    with pytest.raises(Failed, match="HF_TOKEN"):
        pull()
    assert pull().read_bytes() == DATA


@pytest.mark.parametrize(
    "reply",
    [
        (200, {}, b"<html>Log in</html>" * 9000),
        (200, {"Content-Type": "text/html"}, b"x" * len(DATA)),
        (206, {"Content-Type": "text/html"}, b"<html>Log in</html>"),
        (206, {"Content-Range": f"bytes 0-99/{len(DATA)}"}, DATA[:100]),
        (511, {}, b"Log in"),
    ],
    ids=["page", "page-of-the-same-size", "page-as-a-range", "another-range", "511"],
)
def test_nothing_but_the_file_goes_into_a_partial_file(hub, reply):
    hub.announced, hub.bytes_per_reply, hub.ignores_ranges = {"X-Linked-Etag": "none"}, 70_000, True
    with pytest.raises(Failed, match="is kept"):
        pull()
    hub.faults["GET"], hub.bytes_per_reply, hub.ignores_ranges = [reply], None, False
    assert pull().read_bytes() == DATA


def test_a_dead_hub_is_named_at_once_and_without_its_password(hub, pauses, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", hub.url.replace("//", "//me:s3cret@"))
    hub.faults["HEAD"] = [None]
    with pytest.raises(Failed, match="The link to") as failure:
        pull()
    assert "s3cret" not in str(failure.value) and not pauses


def test_a_mac_stays_awake_during_a_pull(hub, tmp_path, monkeypatch):
    tools = write_tool(tmp_path, "caffeinate", f'echo "$1" >"{tmp_path}/flag"; exec sleep 600')
    monkeypatch.setattr(macos, "find_caffeinate", lambda: f"{tools}/caffeinate")
    flag, hub.faults["GET"] = tmp_path / "flag", [None]
    hub_module.time.sleep = lambda _: until(lambda: flag.exists() and flag.read_text(), "caffeinate to run")
    pull()
    assert flag.read_text() == "-i\n"


def rm(*words, answer="y\n"):
    return CliRunner().invoke(cli, ["model", "rm", *map(str, words)], input=answer)


def configure(text):
    Home.find().create()
    Home.find().config.write_text(text)


@pytest.mark.parametrize("name", [NAME, "m.gguf", "path", "ds4f-q2"])
def test_rm_deletes_a_download_after_asking(hub, name):
    hub.files[SOURCES["ds4f-q2"]] = DATA
    path = pull(name if name in SOURCES else NAME)
    name = path if name == "path" else name
    assert type(rm(name, answer="n\n").exception) is Refused and "--yes" in rm(name, answer="").exception.hint
    assert rm(name, "--dry-run").exit_code == 0 and [file.stat().st_size for file in model_files(None)] == [
        len(DATA)
    ]
    assert rm(name).exit_code == 0 and names() == []
    assert type(rm(name).exception) is BadInput


def test_rm_takes_all_shards_and_what_was_begun(hub):
    hub.files |= {f"me/models/s-0000{n}-of-00002.gguf": DATA[: 200_000 // n] for n in (1, 2)}
    hub.bytes_per_reply, hub.ignores_ranges = 150_000, True
    with pytest.raises(Failed):
        pull("me/models/s-00001-of-00002.gguf")
    assert len(names()) == 2 and sum(file.stat().st_size for file in model_files(None)) == 250_000
    assert rm("s-00001-of-00002.gguf").exit_code == 0 and names() == []


@pytest.mark.parametrize("how", ["found there", "written over", "link"])
def test_rm_leaves_what_pull_did_not_write(tmp_path, how):
    models_folder().mkdir(parents=True)
    path = models_folder() / "m.gguf"
    if how == "link":
        path.symlink_to(pull(folder=tmp_path / "other"))
    elif how == "found there":
        path.write_bytes(DATA)
    pull()
    if how == "written over":
        path.write_bytes(b"my own weights")
    assert "does not carry the mark" in rm(NAME, "--yes").exception.message and path.exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('model = "{path}"', "server.model"),
        ('model = "{link}"', "server.model"),
        ('model = "/x"\n[presets.a]\nmodel = "{path}"', "presets.a.model"),
        ('model = "/x"\nargs = ["--vision", "{link}"]', "server.args"),
        ('model = "{path}', "config.toml"),
    ],
)
def test_rm_leaves_what_the_config_names_or_may_name(tmp_path, text, cause):
    (tmp_path / "link.gguf").symlink_to(path := pull())
    configure("[server]\n" + text.format(path=path, link=tmp_path / "link.gguf"))
    assert cause in rm(NAME, "--yes").exception.message and path.exists()


@pytest.mark.parametrize(("name", "cause"), [("", "is empty"), (" ", "is empty"), (".", "is a folder")])
def test_rm_takes_no_folder_for_a_model(name, cause):
    assert cause in str(rm(name).exception)
