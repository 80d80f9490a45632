import json
import subprocess
import urllib.request

import pytest

from ds4ctl.prompt.checkpoint_texts import read_template, read_text
from tests.prompt.replays import checkpoints_in, request_for
from tests.prompt.vocabularies import write_gguf, write_small_gguf
from tests.support.captures import DATA, restore_cache
from tests.support.command import DS4CTL, ds4ctl, ds4ctl_json
from tests.support.waiting import until

CASE = json.loads((DATA / "token-cases.json").read_bytes())["cases"][1]
REQUEST = {
    "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why so slow?"}]
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_small_gguf(tmp_path_factory.mktemp("model") / "v4.gguf")


@pytest.fixture(scope="module")
def whole_model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("model") / "v4.gguf")


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "input").write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        return tmp_path / "input"

    return save


def test_a_text_is_counted_byte_for_byte(whole_model, saved):
    text = CASE["text"].encode()
    assert (
        ds4ctl("prompt", "count", saved(text), "--model", whole_model).stdout
        == f"{len(CASE['ids'])} tokens\n"
    )
    with open(saved(b"\xef\xbb\xbf<think>" + text + b"\xff"), "rb") as file:
        report = ds4ctl_json("prompt", "count", "-", "--model", whole_model, stdin=file)
    assert (report["tokens"], report["estimate"]) == (len(CASE["ids"]) + 3, False)


def test_a_request_is_counted_by_part_however_it_was_saved(model, saved):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        report = ds4ctl_json("prompt", "count", saved(json.dumps(REQUEST).encode(encoding)), "--model", model)
        counts = {part["label"]: part["tokens"] for part in report["parts"]}
        assert counts == {"begin": 1, "messages[0] system": 3, "messages[1] user": 5, "reply": 2}
        assert (report["tokens"], bool(report["notes"])) == (11, encoding != "utf-8")


def test_a_broken_request_is_not_taken_for_text_silently(model, saved):
    fenced = saved(f"```json\n{json.dumps(REQUEST)}\n```".encode())
    assert "Counted as plain text" in ds4ctl("prompt", "count", fenced, "--model", model).stderr
    file = saved(json.dumps(REQUEST).encode()[:-5])
    assert "Counted as plain text" in ds4ctl("prompt", "count", file, "--model", model).stderr
    assert "not valid JSON at line 1" in ds4ctl("prompt", "check", file, "--model", model, expect=2).stderr


def test_estimates_are_labelled(model, whole_model, saved):
    with_tool = saved({**REQUEST, "tools": [{"function": {"name": "read"}}]})
    result = ds4ctl("prompt", "count", with_tool, "--model", whole_model)
    assert "tools[0] read" in result.stdout and "(an estimate, within 25)" in result.stdout
    assert "may be off by 25 tokens" in result.stderr
    file = saved(b"one two three\n" * 5_000_000)
    report = ds4ctl_json("prompt", "count", file, "--estimate", "--model", model)
    assert report["estimate"] and report["tokens"] == pytest.approx(20_000_000, rel=0.02)
    assert "--estimate" in ds4ctl("prompt", "count", file, "--model", model, expect=2).stderr


def test_bad_input_names_the_next_step(saved, tmp_path):
    file = saved(b"some text")
    assert "--model GGUF" in ds4ctl("prompt", "count", file, expect=2).stderr
    assert "Cannot read" in ds4ctl("prompt", "count", tmp_path / "absent", expect=2).stderr
    other = write_gguf(tmp_path / "llama.gguf", [], [], family="llama")
    assert "usage.prompt_tokens" in ds4ctl("prompt", "count", file, "--model", other, expect=2).stderr


def test_a_prompt_as_long_as_the_context_does_not_fit(model, saved):
    check = ("prompt", "check", saved(REQUEST), "--model", model)
    assert [ds4ctl_json(*check, "--ctx", ctx)["fits"] for ctx in (11, 12)] == [False, True]
    report = ds4ctl_json(*check)
    assert [report[key] for key in ("fits", "cached_tokens", "prefill_seconds")] == [None] * 3


def test_check_finds_the_checkpoint_and_where_a_changed_request_parts(whole_model, saved, tmp_path):
    cache = restore_cache("august-mixed", tmp_path / "kv")
    files = checkpoints_in(cache)
    stored = next(file for file in files if read_text(cache, file.name).count(b"<tool_result>") == 9)
    body = json.loads(raw := request_for(read_text(cache, stored.name).decode(), read_template(cache, files)))
    options = ("--model", whole_model, "--dir", cache, "--ctx", stored.ctx_size)
    report = ds4ctl_json("prompt", "check", saved(raw), *options)
    assert (report["checkpoint"], report["cached_tokens"]) == (stored.name, stored.tokens)
    assert report["fits"] and not report["estimate"] and report["prefill_tokens"] < 10

    last = max(at for at, message in enumerate(body["messages"]) if message["role"] == "tool")
    before, _, after = raw.rpartition(b'"role": "tool", "content": "')
    file = saved(before + b'"role": "tool", "content": "SECRET' + after)
    report = ds4ctl_json("prompt", "check", file, *options)
    assert (report["nearest"]["name"], report["nearest"]["where"]) == (stored.name, f"messages[{last}] tool")
    assert report["checkpoint"] != stored.name
    assert "SECRET" not in json.dumps(report) + ds4ctl("prompt", "check", file, *options).stdout
    assert "SECRET" in ds4ctl("prompt", "check", file, *options, "--show-text").stdout

    smaller = ds4ctl("prompt", "check", saved(raw), *options[:-1], stored.ctx_size - 1).stdout
    assert "no checkpoint matches" in smaller and "stored with a larger context" in smaller


def test_trim_writes_only_the_text(model, saved):
    def trimmed(data, *options):
        done = subprocess.run([*DS4CTL, "prompt", "trim", "-", *options], input=data, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        return done.stdout

    assert trimmed(b"\xff\x1b[1m\r\n", "--max-tokens", "7") == b"\xff\x1b[1m\r\n"
    kept = trimmed(b"".join(b"line %d\r\n" % n for n in range(9000)), "--max-tokens", "80", "--model", model)
    assert kept.startswith(b"line 0\r\n") and kept.endswith(b"line 8999\r\n")
    assert 76 <= ds4ctl_json("prompt", "count", saved(kept), "--model", model)["tokens"] <= 80


def test_a_node_supplies_its_model_context_cache_and_speed(node, model, saved):
    node.set("server.model", str(model))
    node.set("server.ctx", "50000")
    # An instant prefill may be logged as 0.000 s, which gives no speed.
    node.set("server.env.DS4_SIM_PREFILL_TPS", "50000")
    node.up()
    request = {
        "model": "deepseek-chat",
        "max_tokens": 2,
        "messages": [{"role": "user", "content": "go on " * 3000}],
    }
    with urllib.request.urlopen(f"{node.url}/v1/chat/completions", json.dumps(request).encode()) as reply:
        reply.read()
    until(lambda: node.events("request") and node.status()["cache"]["entries"])
    report = node.json("prompt", "check", saved(request))
    assert (report["ctx"], report["fits"]) == (50000, True)
    assert report["checkpoint"] in [file["name"] for file in node.json("cache", "ls")]
    assert 0 < report["prefill_tokens"] < report["tokens"]
    assert report["prefill_speed"] == node.json("builds")[0]["prefill_speed"]
    assert report["prefill_seconds"] == round(report["prefill_tokens"] / report["prefill_speed"], 1)
