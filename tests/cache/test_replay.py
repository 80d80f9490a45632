import pytest

from ds4ctl.cache.event_builder import EventBuilder
from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.cache.simulation.replay import rebuild
from ds4ctl.cache.simulation.simulator import ServerModel, simulate
from ds4ctl.cache.simulation.workload import WorkloadRequest
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ds4.save_schedule import SaveSchedule
from ds4ctl.units import GIB
from tests.support.captures import capture_log, capture_truth
from tests.support.workloads import Rotation, invent_workload


def ledger_of(capture, names_stores):
    truth, event_builder = capture_truth(capture), EventBuilder()
    lines = capture_log(capture).decode().splitlines()
    events = event_builder.fold(LogParser(truth["runs"][-1]["started_at"] + 3600).parse(lines))
    names = (
        name
        for number, run in enumerate(truth["runs"], 1)
        for step in (*(request for request in truth["requests"] if request["run"] == number), run["at_stop"])
        for name in step.get("stored", ())
    )
    for event in events:
        # The daemon names a store from the directory, which a log alone cannot.
        event.file = next(names) if event.kind == "store" and names_stores else event.file and event.file[:12]
    return [*map(Analyzer().analyze, events + event_builder.end_run())]


def previous_turns(conversations):
    latest = {}
    for number, conversation in enumerate(conversations):
        yield latest.get(conversation)
        latest[conversation] = number


def share_linked_rightly(turns, conversations):
    pairs = zip(previous_turns(t.conversation for t in turns), previous_turns(conversations), strict=True)
    return sum(ours == true for ours, true in pairs) / len(turns)


# Without names, the conversations of pr159 cannot be told apart: they are all of one length.
@pytest.mark.parametrize(("scenario", "names_stores"), [("mixed", True), ("mixed", False), ("pr159", True)])
@pytest.mark.parametrize("era", ["original", "guard", "may", "august"])
def test_conversations_are_found_in_real_logs(era, scenario, names_stores):
    truth = capture_truth(f"{era}-{scenario}")
    replay = rebuild(ledger_of(f"{era}-{scenario}", names_stores))
    requests = [request for request in truth["requests"] if "engine_prompt_tokens" in request]
    assert [turn.prompt for turn in replay.turns] == [request["engine_prompt_tokens"] for request in requests]
    share = share_linked_rightly(replay.turns, [request["conversation"] for request in requests])
    rule = {"august": "upstream", "guard": "guard"}.get(era, "original")
    model = ServerModel(SaveSchedule(prefill_chunk=4096 if era == "august" else 2048))
    outcome = simulate(replay.turns, rule, Limits(truth["budget_bytes"]), model=model)
    ratio = outcome.prefilled_tokens / replay.prefilled_tokens
    print(f"{era}-{scenario} {names_stores}: {share:.0%} linked rightly, {ratio:.2f} of the real prefill")
    assert share >= 0.8
    assert ratio == pytest.approx(1, abs=0.07 if names_stores else 0.15)


@pytest.mark.parametrize("shared", [0, 15_000])
@pytest.mark.parametrize("recorded_under", ["upstream", "lineage"])
def test_a_round_trip_predicts_other_budgets(recorded_under, shared):
    turns, ledger = invent_workload(3, 16, turns=25, apart=300, shared=shared), []
    recorded = simulate(turns, recorded_under, Limits(4 * GIB), ledger)
    replay = rebuild(ledger)
    assert replay.prefilled_tokens == recorded.prefilled_tokens
    assert share_linked_rightly(replay.turns, [turn.conversation for turn in turns]) >= 0.9
    for budget in (4 * GIB, 16 * GIB):
        ours, true = (simulate(t, "lineage", Limits(budget)).prefilled_tokens for t in (replay.turns, turns))
        assert ours == pytest.approx(true, rel=0.2)


def test_a_governor_that_was_late_is_replayed_as_late():
    turns, ledger, limits = Rotation(4, 72_000).requests(), [], Limits(4 * GIB)
    late = [turn._replace(outran_governor=number % 3 == 2) for number, turn in enumerate(turns)]
    recorded = simulate(late, "lineage", limits, ledger).prefilled_tokens
    assert recorded > 1.5 * simulate(turns, "lineage", limits).prefilled_tokens
    assert simulate(rebuild(ledger).turns, "lineage", limits).prefilled_tokens == pytest.approx(
        recorded, rel=0.1
    )


@pytest.mark.parametrize("survivor", "ab")
def test_a_later_load_shows_which_of_two_equal_files_the_server_kept(survivor):
    turns = [WorkloadRequest(n / 10, name, 0, 40_000, 10, 0) for n, name in enumerate("abc")]
    turns.append(WorkloadRequest(5, survivor, 0, 40_100, 10, 40_010, loaded=40_010))
    model = ServerModel(SaveSchedule(continued=0))
    limits = Limits(round(2.5 * model.file_size(40_010)))
    assert simulate(turns, "upstream", limits, model=model).disk_hits == 1
