"""Input that people really give, and that is easy to refuse or misread."""

import io
import json
import os

import pytest

from ds4ctl.cache.simulation.workload import LONGEST_REQUEST_LINE
from ds4ctl.demo.repository import add_commit
from ds4ctl.ds4.log import records
from ds4ctl.ds4.log.grammar import parse_body
from ds4ctl.ds4.log.reader import read_lines
from tests.prompt.vocabularies import write_small_gguf
from tests.support.command import ds4ctl, ds4ctl_json


@pytest.mark.parametrize("flags", ["...", "…", "[...]", "TOOLS ...", "(...)"])
def test_a_pasted_log_with_its_flags_elided(flags):
    assert isinstance(parse_body(0, f"chat ctx=0..9:9 {flags} prompt start"), records.PromptStart)
    assert parse_body(0, f"chat ctx=0..9:9 gen=3 {flags} finish=stop 1.0s").prompt == 9


def test_an_endless_line_is_refused_without_reading_on():
    with open("/dev/zero", "rb") as endless, pytest.raises(ValueError, match="over the limit of 1,048,576"):
        list(read_lines(endless, LONGEST_REQUEST_LINE))
    longest = "x" * LONGEST_REQUEST_LINE
    assert list(read_lines(io.BufferedReader(io.BytesIO(longest.encode())), len(longest))) == [longest]


@pytest.mark.slow
def test_a_workload_line_of_70_kb():
    turn = {"t": 0, "conversation": "a", "system": 0, "prompt": 900, "kept": 0, "output": 5}
    ds4ctl("cache", "simulate", "-", input=json.dumps(turn | {"note": "x" * 70_000}))


@pytest.mark.slow
def test_a_count_with_a_named_model_needs_no_valid_config(tmp_path):
    (tmp_path / "config.toml").write_text("[server\n")
    request = json.dumps({"messages": [{"role": "user", "content": "hello"}]})
    arguments = ("prompt", "count", "-", "--home", tmp_path)
    assert ds4ctl_json(*arguments, "--model", write_small_gguf(tmp_path / "v4.gguf"), input=request)["tokens"]
    ds4ctl(*arguments, input=request, expect=2)


def test_accents_in_an_ascii_locale(node):
    node.env |= {"LC_ALL": "POSIX", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    add_commit(node.repo, "Café")
    os.rename(node.model, model := node.folder / "modèle.gguf")
    node.set("server.model", model)
    pid = node.up()["pid"]
    status = node.json("restart", "--daemon")
    assert (status["server"]["pid"], status["warnings"]) == (pid, [])
    assert node.json("builds")[0]["subject"] == "Café"
