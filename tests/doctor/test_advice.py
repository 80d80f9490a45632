"""A cause is named only on evidence, a remedy fits its node, and a finding closes."""

import time

import pytest

from ds4ctl.api.events import EvictionEvent, ListeningEvent, StoreEvent
from ds4ctl.api.findings import Finding, SettingChange
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.cache_advice import name_short_lived_stores
from ds4ctl.doctor.dismissals import without_dismissed
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.ledger.speeds import Speeds
from ds4ctl.units import GIB
from tests.doctor.test_findings import START, Log, analyze, events_of, eviction, found, store


def live(log, *more_events):
    analyzer = Analyzer(closes=True)
    analyzer.analyze_all([*events_of(log.text), *more_events])
    return analyzer


def ids(analyzer, setup=None):
    return [finding.id for finding in analyzer.findings(setup=setup)]


def with_timestamps(turns=6):
    log = Log().turn(8000)
    for _ in range(turns):
        log.turn(log.live + 500, common=3)
    return log


def append(log, turns):
    for _ in range(turns):
        log.turn(log.live + 500)
    return log


def taking_turns(side_request=None):
    log = Log().turn(20000).turn(20500)
    for _ in range(6):
        own = log.live
        log.turn(side_request or 9000, common=2, before=[store(own)]).turn(own + 500, own, common=2)
    return log


def test_a_fixed_client_closes_the_finding_and_a_relapse_starts_from_nothing():
    log = append(with_timestamps(), 18)
    assert ids(live(log)) == ["history-rewritten"]
    analyzer = live(append(log, 3))
    assert ids(analyzer) == []
    assert [each.reason for each in analyzer.closed(ServerSetup())] == [
        "It did not come back in the next 20 requests."
    ]
    assert "history-rewritten" in found(log.text), "the report of a log tells all that happened"
    log.turn(log.live + 500, common=log.live - 50)
    assert "In 1 request " in live(log).findings()[0].summary


def test_a_rare_fault_needs_a_longer_quiet_and_new_conversations_show_nothing():
    log = Log().turn(20000)
    for _ in range(3):
        append(log, 8).turn(log.live + 500, common=log.live - 3000)
    assert ids(live(append(log, 40))) == ["history-rewritten"]
    assert ids(live(append(log, 20))) == []
    log = with_timestamps()
    for _ in range(30):
        log.turn(500, common=2)
    assert ids(live(log)) == ["history-rewritten"]


def test_quiet_does_not_close_what_happened_once():
    log = Log().turn(20000).turn(20500).turn(21000, common=12000)
    assert ids(live(append(log, 100))) == ["history-rewritten"]


def test_a_finding_closes_once_its_setting_is_in_place():
    analyzer, raised = live(Log().turn(45000)), ServerSetup(cold_max=100000)
    assert (ids(analyzer), ids(analyzer, raised)) == (["cold-limit"], [])
    assert [each.id for each in analyzer.closed(raised)] == ["cold-limit"]


def test_a_loss_under_the_old_budget_is_not_blamed_on_the_new_one():
    def causes(budget):
        log = Log().turn(20000).turn(20500).turn(300, common=2, before=[store(20600), eviction(20600)])
        events = events_of(log.turn(21000, common=2).text)
        restart = ListeningEvent(time=START, cache_dir="/kv", budget_bytes=budget)
        analyzer = Analyzer()
        analyzer.analyze_all([*events[:-2], restart, *events[-2:]])
        return ids(analyzer)

    assert "early-eviction" in causes(64 * GIB)
    assert "early-eviction" not in causes(128 * GIB)


@pytest.mark.parametrize(("folder", "cause"), [("/kv", "early-eviction"), ("/other", "long-prompt")])
def test_another_models_cache_is_no_cause(folder, cause):
    log = Log().turn(9000)
    log.say(store(8990, "cold"), eviction(8990), "shutdown requested, draining requests")
    log.say("context buffers 9.00 MiB (ctx=100000, backend=metal)")
    log.say(f"KV disk cache {folder} (budget=65536 MiB, min=512)", "listening on http://h:1")
    span = "chat ctx=0..9300:9300"
    log.say(f"{span} prompt start", store(8990, "cold"), f"{span} prompt done 46.5s")
    log.say(f"{span} gen=1 finish=stop 47.0s")
    assert analyze(log.text)[1][-1].cause == cause


def test_a_new_conversation_as_long_as_one_on_disk_is_not_slot_stealing():
    log = Log().turn(12100).turn(20000).turn(300, common=2, before=[store(20100)])
    log.turn(21000, cached=12000, common=2)
    assert analyze(log.text)[1][-1].cause == "long-prompt"


def test_a_new_session_in_another_folder_is_not_a_rewrite():
    assert found(Log().turn(11500).turn(13800).turn(11100, common=8857).text) == {}


def test_the_requests_add_up_to_their_finding():
    analyzer, requests = analyze(with_timestamps().text)
    assert [each.cause for each in requests[1:]] == ["history-rewritten"] * 6
    assert sum(each.seconds_lost for each in requests[1:]) == pytest.approx(
        analyzer.findings()[0].seconds_lost, abs=0.03
    )


def test_a_trimmed_reply_is_not_a_retry():
    assert [*found(Log(cold_max=100000).turn(31200).turn(31236, common=31225).text)] == ["history-rewritten"]


def test_a_small_loss_is_minor():
    assert found(taking_turns(300).text)["slot-stealing"].is_minor
    assert not found(with_timestamps().text)["history-rewritten"].is_minor


@pytest.mark.parametrize("fills_empty_slots", [True, False])
def test_more_slots_are_advised_only_where_they_help(fills_empty_slots):
    setup = ServerSetup(managed=True, eviction="upstream", fills_empty_slots=fills_empty_slots)
    remedy = found(taking_turns().text, setup=setup)["slot-stealing"].remedy
    assert ("--batched-session 2" in remedy) == fills_empty_slots


@pytest.mark.parametrize(
    ("agent", "said", "unsaid"),
    [
        ("claude-cli/2.1.358", "CLAUDE_CODE_DISABLE_TERMINAL_TITLE=1", "NONESSENTIAL"),
        ("opencode/1.19.5", "agent.title.disable=true", "CLAUDE"),
        ("codex_cli_rs/0.177.3", "no setting stops", "CLAUDE"),
        ("curl/8.5.0", "side requests", "CLAUDE"),
    ],
)
def test_a_remedy_is_for_the_client_that_the_proxy_saw(agent, said, unsaid):
    events = events_of(taking_turns(300).text)
    for event in events:
        if event.kind == "request":
            event.client = agent if event.prompt_tokens < 3000 else "pi/1"
    analyzer = Analyzer()
    analyzer.analyze_all(events)
    remedy = analyzer.findings()[0].remedy
    assert said in remedy
    assert unsaid not in remedy


def test_a_change_keeps_the_other_flags_and_goes_where_the_flags_are():
    args = ("--kv-cache-cold-max-tokens", "9", "--quality", "--kv-disk-space-mb", "1")
    setup = ServerSetup(managed=True, ctx=100000, args=args, args_key="presets.big.args")
    assert found(Log().turn(45000).text, setup=setup)["cold-limit"].change == SettingChange(
        "presets.big.args", '["--quality", "--kv-disk-space-mb", "1", "--kv-cache-cold-max-tokens", "100000"]'
    )
    assert setup.budget_change(GIB).value.endswith('"--kv-disk-space-mb", "1024"]')
    assert found(Log().turn(45000).text)["cold-limit"].change is None


@pytest.mark.parametrize(
    ("finding_id", "seen_after", "days", "is_shown"),
    [
        ("slot-stealing", 60, 6, False),
        ("slot-stealing", 60, 8, True),
        ("gpu-fault", -60, 1, False),
        ("gpu-fault", 60, 1, True),
    ],
)
def test_when_a_dismissed_finding_comes_back(finding_id, seen_after, days, is_shown):
    at = time.time()
    finding = Finding(finding_id, "", (), None, "", last_seen=at + seen_after)
    shown, hidden = without_dismissed([finding], {finding_id: at}, at + days * 86400)
    assert (len(shown), len(hidden)) == (is_shown, not is_shown)


def test_a_verification_counts_in_no_speed():
    (request,) = (event for event in events_of(Log().turn(500).text) if event.kind == "request")
    assert Speeds([request]).typical("prefill") == 200
    request.is_verification = True
    assert Speeds([request]).typical("prefill") is None
    assert request.describe().startswith("verification by ds4ctl")


def test_the_eviction_of_a_checkpoint_that_could_not_match_is_no_cause():
    log = Log().turn(9000)
    for _ in range(4):
        earlier = log.live
        log.turn(earlier + 2000, common=earlier - 100, before=[store(earlier), eviction(earlier)])
    assert [each.cause for each in analyze(log.text)[1][1:]] == ["history-rewritten"] * 4


def test_a_client_that_misses_every_turn_is_followed_through_long_steps_and_pruning():
    log = with_timestamps(4)
    for change in (9000, -2000, 400):
        log.turn(log.live + change, common=3)
    log.turn(8020, common=3)
    causes = [each.cause for each in analyze(log.text)[1]]
    assert causes[1:] == ["history-rewritten"] * 7 + ["long-prompt"]


def test_openings_that_hold_the_time_are_not_one_checkpoint_that_keeps_being_evicted():
    log = Log().turn(8000)
    for turn in range(40):
        span = f"chat ctx=0..{9000 + turn * 500}:{9000 + turn * 500}"
        log.say(f"live kv cache miss live={log.live} prompt={9000 + turn * 500} common=3")
        log.say(f"{span} prompt start", store(7990, "cold"), f"{eviction(7990)} file=/kv/{turn:040}.kv")
        log.say(f"{span} prompt done 40.0s", f"{span} gen=100 finish=stop 45.0s")
        log.now, log.live = log.now + 50, 9100 + turn * 500
    assert {each.cause for each in analyze(log.text)[1][4:]} == {"history-rewritten"}


def test_a_change_behind_a_side_request_is_seen_by_the_checkpoint_that_it_missed():
    log = append(Log().turn(9000), 8)
    own = log.live
    log.turn(400, common=2, before=[store(own)]).turn(own + 500, common=2)
    assert [*found(log.text)] == ["history-rewritten"]


def test_a_store_that_no_scan_saw_gets_its_name_from_its_eviction():
    stores = [StoreEvent(time=1, tokens=1504, file=name) for name in (None, "seen", None, None)]
    evictions = [EvictionEvent(time=2, tokens=1504, file=name) for name in ("seen", "first", "second")]
    name_short_lived_stores([*stores, *evictions])
    assert [each.file for each in stores] == ["first", "seen", "second", None]
