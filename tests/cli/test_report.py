import gzip
import json
import time

import pytest

from ds4ctl.doctor.pipeline import analyze_log
from tests.support.captures import CAPTURES, DATA, REPORTS, capture_log, capture_truth
from tests.support.command import ds4ctl, ds4ctl_json


@pytest.mark.parametrize("name", CAPTURES)
def test_totals_of_captures(name):
    totals = ds4ctl_json("report", DATA / "captures" / name / "server.log.gz")["totals"]
    truth = capture_truth(name)
    seen, grep = truth["totals"], truth["grep"]
    expected = {
        "requests": seen.get("requests_reaching_engine", seen["requests_sent"]),
        "stores": seen["files_stored"],
        "evictions": seen["files_deleted"] - grep["consumed"] - grep["replaced"],
        "disk_hits": seen.get("files_loaded", grep["hits"]),
        "live_misses": capture_log(name).count(b"live kv cache miss"),
        "cached_tokens": seen.get("engine_cached_tokens", seen["api_cached_tokens"]),
        "disk_tokens": seen.get("engine_disk_tokens"),
    }
    # A prefill that is killed part of the way never gives the engine its whole prompt.
    if "lifecycle" not in name:
        expected["prompt_tokens"] = seen.get("engine_prompt_tokens", seen["api_prompt_tokens"])
    expected = {key: value for key, value in expected.items() if value is not None}
    assert {key: totals[key] for key in expected} == expected


@pytest.mark.parametrize("log", REPORTS, ids=lambda log: log.stem)
def test_counts_of_excerpts(log):
    totals = ds4ctl_json("report", "-", input=log.read_text())["totals"]
    truth = json.loads(log.with_suffix(".json").read_text())
    keys = ("requests", "stores", "disk_hits", "evictions", "live_misses")
    assert {key: totals[key] for key in keys} == {key: truth[key] for key in keys}


def test_the_table():
    assert "Evictions  3" in ds4ctl("report", DATA / "reports/self-eviction.log").stdout


def test_bad_input_names_its_cause(tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(capture_log("may-mixed"))[:500])
    assert "cut short" in ds4ctl("report", tmp_path / "cut.gz", expect=2).stderr
    assert "No such file" in ds4ctl("report", tmp_path / "missing", expect=2).stderr
    assert "Is a directory" in ds4ctl("report", tmp_path, expect=2).stderr
    assert "logs to stderr" in ds4ctl("report", "-", input="").stderr


@pytest.mark.parametrize("name", [name for name in CAPTURES if name.endswith("blank")])
def test_the_time_is_what_the_clients_of_a_real_server_measured(name):
    usage = analyze_log(capture_log(name).decode().splitlines(), time.time()).usage
    measured = sum(request["seconds"] for request in capture_truth(name)["requests"])
    assert usage.time.whole == pytest.approx(measured, rel=0.02) and usage.wait_seconds is None


def test_a_cost_beyond_the_log_is_called_extrapolated():
    log = next(log for log in REPORTS if log.stem == "history-rewritten-midway")
    text = " ".join(ds4ctl("report", log).stdout.split())
    assert (
        "Findings 4m 26s lost, with time that is extrapolated" in text and "its time is extrapolated" in text
    )


def test_a_prompt_whose_server_died_at_once_was_not_repeated_by_its_client():
    run = """\
1231 13:10:00 ds4-server: context buffers 14.29 MiB (ctx=65536, backend=cuda, prefill_chunk=0)
1231 13:10:00 ds4-server: listening on http://127.0.0.1:8000
1231 13:10:01 ds4-server: chat ctx=0..900:900 prompt start
1231 13:10:03 ds4-server: chat ctx=0..900:900 prompt done 2.000s
1231 13:10:04 ds4-server: chat ctx=0..900:900 gen=9 finish=stop 3.000s
1231 13:10:09 ds4-server: live kv cache miss live=909 prompt=53004 common=1 reason=token-mismatch
1231 13:10:10 ds4-server: chat ctx=0..53004:53004 prompt start
"""
    findings = ds4ctl_json("report", "-", input=run * 2)["findings"]
    assert {each["id"]: each["seconds_lost"] for each in findings} == {
        "no-disk-cache": None,
        "crashing": None,
    }


def test_lost_time_that_no_finding_explains_is_named():
    log = """\
1231 13:10:01 ds4-server: chat ctx=0..900:900 prompt start
1231 13:10:03 ds4-server: chat ctx=0..900:900 prompt done 2.000s
1231 13:10:08 ds4-server: chat ctx=0..900:900 gen=9 finish=error error="client stream write failed" 7.000s
"""
    assert "in no finding 5.0s: replies" in " ".join(ds4ctl("report", "-", input=log).stdout.split())
