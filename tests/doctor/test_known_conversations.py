"""With the proxy, a finding goes by what the client really sent, and names that client."""

import pytest

from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.server_setup import ServerSetup
from tests.doctor.test_findings import START, Log, events_of, eviction, store

CLAUDE, CODEX, PI = "claude-cli/2.1", "codex_cli_rs/0.1", "pi/1"


def analyze(log, *records, setup=None, closes=False):
    """Each record is a request's client, conversation and change, and perhaps more of its fields."""
    events, last = events_of(log.text), {}
    requests = [event for event in events if event.kind == "request"]
    for number, (request, record) in enumerate(zip(requests, records, strict=True)):
        request.client, request.conversation, request.change, *more = record
        request.request_id, request.follows = str(number), last.get(request.conversation)
        for name, value in (more[0] if more else {}).items():
            setattr(request, name, value)
        last[request.conversation] = request.request_id
    analyzer = Analyzer(closes=closes)
    requests = [event for event in map(analyzer.analyze, events) if event.kind == "request"]
    return requests, {finding.id: finding for finding in analyzer.findings(setup=setup)}


def test_a_rewrite_behind_another_agent_is_found_and_only_its_client_is_advised():
    log = Log().turn(20000).turn(9000, common=1).turn(21000, common=1)
    requests, found = analyze(log, (CODEX, "a", None), (PI, "b", None), (CODEX, "a", "system"))
    assert requests[2].cause == "history-rewritten"
    finding = found["history-rewritten"]
    assert "codex_cli_rs changed the system prompt" in finding.summary
    assert "In Codex" in finding.remedy and "In pi" not in finding.remedy


def test_clients_that_only_append_are_not_blamed_for_a_lost_checkpoint():
    log, lengths = Log().turn(20000), {"a": 20000, "b": 19900}
    records = [(CLAUDE, "a", None)]
    for number, name in enumerate("bababa"):
        lengths[name] += 500
        gone = [store(log.live), eviction(log.live)]
        log.turn(lengths[name], common=12000, before=gone)
        records.append((CLAUDE, name, "appended" if number else None))
    requests, found = analyze(log, *records)
    assert list(found) == ["early-eviction"]
    assert {each.cause for each in requests[2:]} == {"early-eviction"}


@pytest.mark.parametrize("change", ["reply", "history", "appended"])
@pytest.mark.parametrize(("has_left", "cause"), [(True, "interrupted-turn"), (False, "long-prompt")])
def test_the_turn_after_a_reply_that_ended_early_is_not_the_historys_fault(change, has_left, cause):
    log = Log().turn(20000)
    log.say("chat ctx=20100..20500:400 prompt start", "chat ctx=20100..20500:400 prompt done 1.0s")
    log.live = 20520
    log.turn(20600, common=20450)
    stopped = (CLAUDE, "a", "appended", {"client_left": has_left})
    requests, found = analyze(log, (CLAUDE, "a", None), stopped, (CLAUDE, "a", change))
    assert requests[2].cause == cause
    assert "history-rewritten" not in found


def test_a_stopped_reply_is_not_charged_to_the_next_request_of_its_length():
    log = Log().turn(300).turn(300, common=1)
    stopped = {"client_left": True, "started_at": START, "time": START + 30, "seconds": 30}
    waited = {"started_at": START + 30, "time": START + 32, "seconds": 2, "queued_seconds": 25}
    (first, second), _ = analyze(log, (CLAUDE, "a", None, stopped), (PI, "b", None, waited))
    assert first.cause == "interrupted-turn" and first.seconds_lost > 25
    assert (second.cause, second.seconds_lost) == ("queued", None)


@pytest.mark.parametrize(("is_resent", "cause"), [(True, "long-prompt"), (False, "repeated-prompt")])
def test_only_a_clients_own_retry_is_a_repeated_prompt(is_resent, cause):
    log = Log().turn(20000).turn(20000, common=20000)
    again = (PI, "a", "repeated", {"request_id": "0"} if is_resent else {})
    assert analyze(log, (PI, "a", None), again)[0][1].cause == cause


def test_the_client_that_took_the_slot_is_named():
    log, records = Log().turn(20000), [(PI, "a", None)]
    for number in range(4):
        log.turn(300, common=1).turn(20500 + 500 * number, common=1)
        records += [(CLAUDE, f"title {number}", None), (PI, "a", "appended")]
    finding = analyze(log, *records)[1]["slot-stealing"]
    assert "a side request of claude-cli" in finding.summary
    assert "In Claude Code" in finding.remedy and "In pi" not in finding.remedy


@pytest.mark.parametrize(
    ("waits", "words"),
    [
        ({"queued_seconds": 48, "behind": (CODEX,)}, "queued behind codex_cli_rs"),
        ({"held_seconds": 8}, "held"),
        ({"queued_seconds": 1}, ""),
    ],
)
def test_a_long_wait_is_a_cause(waits, words):
    assert analyze(Log().turn(100), (PI, "a", None, waits))[0][0].cause_in_words == words


def test_a_bare_log_gets_guessed_conversations_that_a_later_reading_keeps():
    events = events_of(Log().turn(20000).turn(20500).turn(700, common=1).text)
    first = [event for event in map(Analyzer().analyze, events) if event.kind == "request"]
    names = [each.conversation for each in first]
    assert names[0] == names[1] != names[2] and all(name.startswith("guess-") for name in names)
    assert [each.conversation for each in map(Analyzer().analyze, first[1:])] == names[1:]


def test_conversations_that_begin_in_the_same_second_get_names_of_their_own():
    log = Log().turn(1500, speed=1e9)
    for _ in range(3):
        log.now = START
        log.turn(1500, common=1, speed=1e9)
    requests = [event for event in map(Analyzer().analyze, events_of(log.text)) if event.kind == "request"]
    assert len({each.conversation for each in requests}) == 4


@pytest.mark.parametrize(
    ("common", "cause"), [(0, "server-lost-state"), (20050, "server-lost-state"), (3, "long-prompt")]
)
def test_a_miss_after_a_client_only_appended_is_the_servers(common, cause):
    log = Log().turn(20000).turn(20500).turn(21000, common=common)
    assert analyze(log, (PI, "a", None), *[(PI, "a", "appended")] * 2)[0][2].cause == cause


@pytest.mark.parametrize(("opening", "cause"), [("same", "no-disk-cache"), ("other", "long-prompt")])
def test_a_new_conversation_loses_only_an_opening_that_was_seen_before(opening, cause):
    log = Log(cache=False).turn(14000).turn(14200, common=11000)
    records = (PI, "a", None, {"opening": "same"}), (PI, "b", None, {"opening": opening})
    assert analyze(log, *records)[0][1].cause == cause


def test_at_a_small_context_the_compactions_are_named_and_not_the_replies():
    log, records = Log(), []
    log.parts[0] = log.parts[0].replace("ctx=100000", "ctx=32768")
    for number in range(4):
        log.turn(13200, 12800 * bool(number), common=12850 if number else None).turn(14700, common=13210)
        log.now -= 19
        records += [(CLAUDE, str(number), None), (CLAUDE, str(number), "reply")]
    log.turn(13200, 12800, common=12850)
    requests, found = analyze(log, *records, (CLAUDE, "last", None))
    assert [*found] == ["context-full"]
    assert "32,768 tokens left so little room that claude-cli compacted" in found["context-full"].summary
    assert found["context-full"].seconds_lost == pytest.approx(
        sum(each.seconds_lost or 0 for each in requests)
    )


@pytest.mark.parametrize(
    ("client", "change", "setup", "said", "unsaid"),
    [
        (CODEX, "system", {"inlines_late_system": False}, "inline_late_system_messages true", "In pi"),
        (CODEX, "system", {"inlines_late_system": None}, "append-only", "late system"),
        ("curl/8", "system", {"inlines_late_system": None}, "inline_late_system_messages true", "In Codex"),
        ("curl/8", "system", {"inlines_late_system": True}, "append-only", "late system"),
        (PI, "reply", {"restores_reasoning": True}, "The proxy puts back", "with its reasoning"),
        (PI, "reply", {}, "unset proxy.restore_reasoning", "In pi"),
    ],
)
def test_a_remedy_does_not_advise_what_is_on(client, change, setup, said, unsaid):
    log, setup = Log().turn(20000).turn(21000, common=20000 - 5), ServerSetup(managed=True, **setup)
    remedy = analyze(log, (client, "a", None), (client, "a", change), setup=setup)[1][
        "history-rewritten"
    ].remedy
    assert said in remedy and unsaid not in remedy


@pytest.mark.parametrize(("quiet_client", "is_open"), [(PI, True), (CODEX, False)])
def test_only_the_quiet_of_the_client_at_fault_closes_a_finding(quiet_client, is_open):
    log = Log().turn(20000)
    for common in (900, 900, 900, *[None] * 25):
        log.turn(log.live + 300, common=common)
    records = (CODEX, "a", None), *[(CODEX, "a", "system")] * 3, *[(quiet_client, "b", "appended")] * 25
    assert ("history-rewritten" in analyze(log, *records, closes=True)[1]) == is_open


@pytest.mark.parametrize(("asks_for_summary", "expected"), [(True, []), (False, ["history-rewritten"])])
def test_a_compaction_that_keeps_the_last_messages_is_no_rewrite(asks_for_summary, expected):
    log, records = Log(cold_max=100000).turn(5000).turn(85000), [(PI, "a", None), (PI, "a", "appended")]
    if asks_for_summary:
        log.turn(60000, common=1)
        records.append((PI, "summary", None))
    log.now -= 19
    requests, found = analyze(log.turn(25000, common=1), *records, (PI, "a", "history"))
    assert [*found] == expected
    assert requests[-1].cause == ("context-full" if asks_for_summary else "history-rewritten")
