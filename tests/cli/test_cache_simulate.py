import gzip
import json
import os
import re
import shlex
import time

import pytest

from ds4ctl.api.events import ListeningEvent
from ds4ctl.cache.defaults import better_schedule
from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.cache.simulation.simulator import ServerModel, simulate
from ds4ctl.cache.simulation.workload import WorkloadRequest, read_workload
from ds4ctl.config.load import load_config
from ds4ctl.demo.repository import write_model
from ds4ctl.ds4.save_schedule import SaveSchedule
from ds4ctl.home import Home
from ds4ctl.ledger.writer import LedgerWriter
from ds4ctl.units import GIB
from tests.support.command import ds4ctl, ds4ctl_json
from tests.support.workloads import Rotation, invent_workload

TURNS = invent_workload(1, 6, turns=10, apart=60)
TEXT = "".join(json.dumps(turn._asdict()) + "\n" for turn in TURNS)
ONE = ("--budget", "1GiB", "--policy", "lineage")


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "workload.jsonl"
    path.write_text(TEXT)
    return path


def test_one_budget_and_policy_give_one_object_however_the_file_comes(workload, tmp_path):
    row = ds4ctl_json("cache", "simulate", "-", *ONE, "--dir", tmp_path, input=TEXT)
    assert row["prefilled_tokens"] == simulate(TURNS, "lineage", Limits(GIB)).prefilled_tokens
    assert 0 < row["peak_bytes"] <= GIB < row["written_bytes"]
    assert row["estimate"] is False
    workload.write_bytes(gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-8-sig")))
    assert ds4ctl_json("cache", "simulate", workload, *ONE) == row


def test_the_servers_flags_are_options(workload):
    flags = ("--continued-interval", 4096, "--cold-max", 0, "--prefill-chunk", 8192)
    row = ds4ctl_json("cache", "simulate", workload, *ONE, *flags)
    expected = simulate(TURNS, "lineage", Limits(GIB), model=ServerModel(SaveSchedule(4096, 0, 8192)))
    assert (row["stores"], row["new_tokens"]) == (expected.stores, expected.new_tokens)
    assert row["stores"] != simulate(TURNS, "lineage", Limits(GIB)).stores


def test_several_give_a_list_or_a_chart(workload):
    args = (
        "cache",
        "simulate",
        workload,
        "--budget",
        "1GiB,2 GiB",
        "--policy",
        "lru",
        "--policy",
        "unlimited",
    )
    rows = ds4ctl_json(*args)
    assert [(r["policy"], r["budget_bytes"]) for r in rows] == [
        ("lru", GIB),
        ("lru", 2 * GIB),
        ("unlimited", None),
    ]
    assert f"{rows[0]['prefilled_tokens']:,}  {'#' * 24}" in ds4ctl(*args).stdout


@pytest.mark.parametrize(
    ("args", "text", "complaint"),
    [
        (["absent.jsonl"], "", "Cannot read absent.jsonl"),
        (["-"], "", "holds no requests"),
        (["-"], TEXT + "{", f"Request {len(TURNS) + 1} of standard input"),
        (["-"], TEXT.replace('"kept": 0', '"kept": -1'), "kept is -1"),
        (["-", "--budget", "16"], TEXT, "has no unit"),
        (["-", "--policy", "best"], TEXT, "Choose from original"),
        (["-", "--guard-seconds", "nan"], TEXT, "--guard-seconds"),
        (["-", "--cold-max", "100"], TEXT, "refuses a cold limit"),
        (["--dir", "."], "", "no history of requests"),
    ],
    ids=range(9),
)
def test_bad_input_is_named(args, text, complaint):
    assert complaint in ds4ctl("cache", "simulate", *args, input=text, expect=2).stderr


def test_whole_numbers_may_be_written_with_a_point():
    line = '{"t":1,"conversation":7,"system":0,"prompt":9000,"kept":0,"output":50}'
    assert read_workload([re.sub(r"(\d+)", r"\1.0", line)], "w") == read_workload([line], "w")


@pytest.mark.parametrize(("policy", "rule"), [("lineage", "lineage"), ("server", "upstream")])
def test_a_rotation_that_does_not_fit_is_estimated_rightly_and_gets_advice(tmp_path, policy, rule):
    home, ledger, model = Home.find(), [], tmp_path / "model.gguf"
    tuned = ServerModel(better_schedule(SaveSchedule(), 100_000))
    real = simulate(Rotation(4, 80_000).requests(), rule, Limits(4 * GIB), ledger, tuned)
    home.create()
    write_model(model)
    home.config.write_text(
        f'[server]\nmodel = "{model}"\nctx = 100000\n[cache]\nbudget = "4 GiB"\npolicy = "{policy}"\n'
    )
    database = LedgerWriter(home.database)
    database.save({}, ledger, {}, None)
    database.close()
    rows = ds4ctl_json("cache", "simulate", "--budget", "4GiB,8GiB", "--policy", rule)
    assert rows[0]["prefilled_tokens"] == pytest.approx(real.prefilled_tokens, rel=0.1)
    commands = " ".join(rows[0]["advice"]["commands"])
    assert "cache.budget" in commands and ("cache.policy lineage" in commands) == (policy == "server")


def test_the_nodes_own_history_gives_an_estimate_and_a_budget():
    assert "no history" in ds4ctl("cache", "simulate", expect=1).stderr
    home, ledger = Home.find(), []
    real = simulate(TURNS, "upstream", Limits(GIB), ledger)
    home.create()
    database = LedgerWriter(home.database)
    database.save({}, ledger, {}, None)
    database.close()
    text = ds4ctl("cache", "simulate").stdout
    assert text.startswith(f"Estimate from {len(TURNS)} requests")
    assert f"really prefilled {real.prefilled_tokens:,}" in text
    assert "Recommended budget: 4.0 GiB" in text
    text = ds4ctl("cache", "simulate", "--budget", "512GiB").stdout
    assert "is already within 10%" in text and "Recommended" not in text and "held to" not in text
    rows = ds4ctl_json("cache", "simulate")
    assert all(row["estimate"] for row in rows)
    assert [(r["policy"], r["budget_bytes"]) for r in rows if r["recommended"]] == [("lineage", 4 * GIB)]


def test_the_requests_to_another_model_are_left_out():
    home, ledger = Home.find(), []
    for cache, turns in (("/old/a", TURNS[:3]), ("/new/b", TURNS[3:10]), ("/new/a", TURNS[10:15])):
        ledger.append(ListeningEvent(time=turns[0].t, cache_dir=cache))
        simulate(turns, "upstream", Limits(GIB), ledger)
    for number, event in enumerate(ledger, 1):
        event.id = number
    home.create()
    database = LedgerWriter(home.database)
    database.save({}, ledger, {}, None)
    database.close()
    assert ds4ctl("cache", "simulate").stdout.startswith("Estimate from 8 requests")


def test_the_advised_commands_work_and_doctor_advises_the_same_budget(tmp_path):
    home, ledger, model = Home.find(), [], tmp_path / "model.gguf"
    long_prompts = invent_workload(1, 6, turns=10, apart=60, rewrites=0.5, shared=32_000)
    turns = [turn._replace(t=time.time() - 7200 + turn.t / 10) for turn in long_prompts]
    simulate(turns, "upstream", Limits(GIB), ledger)
    for event in ledger:
        if event.kind == "request":
            event.prefill_seconds = event.uncached_tokens / 400
    home.create()
    write_model(model)
    home.config.write_text(f'[server]\nmodel = "{model}"\nargs = ["--quality"]\n[cache]\nbudget = "1 GiB"\n')
    database = LedgerWriter(home.database)
    database.save({}, ledger, {}, None)
    database.close()
    advice = ds4ctl_json("cache", "simulate")[0]["advice"]
    assert advice["minutes_saved_a_day"] == pytest.approx(advice["tokens_saved_a_day"] / 400 / 60, abs=0.1)
    assert advice["minutes_saved_a_day"] > 1
    remedies = {finding["id"]: finding["remedy"] for finding in ds4ctl_json("doctor")["findings"]}
    assert shlex.split(re.findall("`(.*)`", remedies["early-eviction"])[0]) == shlex.split(
        advice["commands"][0]
    )
    elsewhere = os.environ | {"DS4CTL_HOME": str(tmp_path / "another")}
    rows = ds4ctl_json("--home", home.state, "cache", "simulate", env=elsewhere)
    for command in rows[0]["advice"]["commands"]:
        ds4ctl(*shlex.split(command)[1:], env=elsewhere)
    config = load_config(home.config)
    assert (
        config.cache.budget > GIB and config.server.args[0] == "--quality" and "12288" in config.server.args
    )
    assert "No change of settings is advised" in ds4ctl("cache", "simulate").stdout
    # A preset with a small context must not lower the cold limit that the others share.
    ds4ctl("config", "set", "presets.small.ctx", "20000")
    ds4ctl("use", "small")
    assert "No change of settings is advised" in ds4ctl("cache", "simulate").stdout


def test_flags_that_gain_nothing_are_not_advised_and_no_budget_is_judged_untried():
    home, ledger = Home.find(), []
    simulate([WorkloadRequest(0, "a", 1000, 2000, 10, 0)], "upstream", Limits(GIB), ledger)
    home.create()
    database = LedgerWriter(home.database)
    database.save({}, ledger, {}, None)
    database.close()
    text = ds4ctl("cache", "simulate", "--policy", "unlimited").stdout
    assert "No change of settings is advised" in text and "No budget tried" not in text
