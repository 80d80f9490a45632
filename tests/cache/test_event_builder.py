import random

import pytest

from tests.support.captures import CAPTURES, capture_log, capture_truth
from tests.support.checkpoints import MIB, NOW, fold, stamped

STAND_IN = [name for name in CAPTURES if capture_truth(name)["engine"] == "stand-in"]


def details(events, kind):
    return [event.to_json() for event in events if event.kind == kind]


@pytest.mark.parametrize("name", STAND_IN)
def test_each_request_has_the_source_that_the_engine_saw(name):
    expected = []
    for request in capture_truth(name)["requests"]:
        if "engine_prompt_tokens" in request:
            cached = request["engine_cached_tokens"]
            expected.append(
                (cached, "disk" if request.get("engine_disk_tokens") else "live" if cached else "cold")
            )
    requests = details(fold(capture_log(name).decode())[1], "request")
    assert [(request["cached_tokens"], request["source"]) for request in requests] == expected


@pytest.mark.parametrize("name", [name for name in CAPTURES if name.startswith("august")])
def test_a_server_that_evicts_first_has_no_excursions(name):
    assert fold(capture_log(name).decode())[0].usage.count == 0


@pytest.mark.parametrize("name", ["original-pr159", "original-mixed", "may-pr159", "may-mixed"])
def test_the_log_alone_reveals_overshoots(name):
    event_builder, events = fold(capture_log(name).decode())
    excursions = details(events, "excursion")
    assert len(excursions) == event_builder.usage.count
    assert {excursion["cause"] for excursion in excursions} == {"overshoot"}
    peak = max(excursion["peak_bytes"] for excursion in excursions)
    assert peak == pytest.approx(capture_truth(name)["peak_dir_bytes"], abs=MIB)


@pytest.mark.parametrize("name", [name for name in STAND_IN if "lifecycle" not in name])
def test_the_level_follows_the_directory(name):
    level = fold(capture_log(name).decode())[0].usage.level
    assert level == pytest.approx(capture_truth(name)["final_kv_bytes"], abs=MIB)


def test_the_guard_leaves_one_lasting_excursion():
    event_builder, events = fold(capture_log("guard-excursion").decode())
    current = event_builder.usage.current
    assert (event_builder.usage.count, current.cause, current.end) == (1, "guard", None)
    assert current.peak_bytes == pytest.approx(capture_truth("guard-excursion")["peak_dir_bytes"], abs=MIB)
    assert len(details(events, "excursion-start")) == 1


@pytest.mark.parametrize("seed", range(10))
def test_batched_requests_keep_their_own_lines(seed):
    chance, scripts, bodies = random.Random(seed), [], ["batched mode enabled resident_sessions=4"]
    for n in range(1, 5):
        cached, prompt = n * 100, n * 1000
        span = f"chat ctx={cached}..{prompt}:{prompt - cached}"
        scripts.append(
            ([f"kv cache hit text tokens={cached} load=1.0 ms file=/kv/{n}.kv"] if n % 2 else [])
            + [
                f"{span} prompt start",
                f"{span} TOOLS prompt done {n}.000s",
                f"chat ctx={prompt}..{prompt + 50}:50 gen=50 decoding chunk=1.00 t/s avg={n}.50 t/s 1.0s",
                f"{span} gen=50 TOOLS DSML_START finish=stop 9.000s",
            ]
        )
    while scripts := [script for script in scripts if script]:
        bodies.append(chance.choice(scripts).pop(0))
    requests = details(fold(stamped(*bodies, at=NOW))[1], "request")
    fields = ("prompt_tokens", "source", "prefill_speed", "decode_speed", "outcome")
    assert sorted(tuple(map(request.get, fields)) for request in requests) == [
        (n * 1000, "disk" if n % 2 else "live", 900, n + 0.5, "stop") for n in range(1, 5)
    ]


def test_a_hit_that_rebuilds_a_tool_checkpoint_belongs_to_no_request():
    log = stamped(
        "chat ctx=0..9:9 prompt start",
        "kv cache hit text tokens=8 load=1.0 ms file=/kv/a.kv",
        "chat ctx=0..9:9 gen=1 finish=tool_calls 1.0s",
        "chat ctx=8..20:12 prompt start",
        "chat ctx=8..20:12 stream closed during prefill",
        "chat ctx=0..5:5 prompt start",
    )
    assert [(request["source"], request["outcome"]) for request in details(fold(log)[1], "request")] == [
        ("cold", "tool_calls"),
        ("live", "aborted"),
        ("cold", "unfinished"),
    ]
