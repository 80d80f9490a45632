import pytest

from ds4ctl.demo.repository import add_commit
from ds4ctl.demo.traffic import Conversation, filler
from tests.support import guard_scenario
from tests.support.checkpoints import write_checkpoint
from tests.support.waiting import until


def open_findings(node):
    return {finding["id"]: finding for finding in node.status()["findings"]}


def test_a_finding_is_raised_once_and_outlives_the_daemon(node):
    node.set("server.env", {"HF_TOKEN": "hunter2"})
    node.set("server.args", ["--kv-cache-cold-max-tokens", "100000", "--kv-cache-min-tokens", "50000"])
    node.up()
    assert open_findings(node) == {}
    for _ in range(3):
        node.ask(6000)
    until(lambda: len(node.events("request")) == 3)
    assert [*open_findings(node)] == ["repeated-prompt"]
    assert [event["cause"] for event in node.events("request")] == [None, *["repeated-prompt"] * 2]
    assert "repeated-prompt" in node.run("status").stdout

    node.kill_daemon()
    checkup = node.json("doctor")
    assert [finding["id"] for finding in checkup["findings"]] == ["repeated-prompt"]
    assert checkup["totals"]["requests"] == 3
    assert {check["name"]: check["ok"] for check in checkup["checks"]}["port"]
    report = node.run("doctor", "--markdown").stdout
    assert node.first_commit in report
    assert not [text for text in ("hunter2", str(node.folder), filler(6000, 0)[:20]) if text in report]
    assert isinstance(node.json("doctor", "--show-text")["misses"], list)

    node.up()
    assert [*open_findings(node)] == ["repeated-prompt"]
    node.ask(6000)
    until(lambda: len(node.events("request")) == 4)
    assert [event["alert"] for event in node.events("alert")].count("finding-repeated-prompt") == 1


def test_orphaned_files_come_and_go(node):
    folder = node.folder / "kv"
    folder.mkdir()
    node.set("cache.dir", str(folder))
    (folder / "notes.txt").write_text("mine")
    orphan = write_checkpoint(folder, "cut short")
    orphan.write_bytes(orphan.read_bytes()[:1000])
    checkup = node.json("doctor")
    assert [len(finding["evidence"]) for finding in checkup["findings"]] == [1]
    assert checkup["checks"][0]["detail"] == "nothing is built yet"
    node.up()
    until(lambda: "orphaned-files" in open_findings(node))
    node.run("cache", "prune", "--ignored", "--yes")
    until(lambda: not open_findings(node))


def test_a_gpu_fault_is_the_cause_of_its_request(node):
    pid = node.up()["pid"]
    node.set_faults("gpu-fault")
    node.ask_in_background().exception()
    node.set_faults()
    node.until_state("serving", other_than=pid)
    assert until(lambda: node.events("request"))[0]["cause"] == "gpu-fault"
    assert [*open_findings(node)] == ["gpu-fault"]


@pytest.mark.soak
def test_a_slower_build_is_a_finding_until_it_is_rolled_back(node):
    def ask_a_few(build):
        for seed in range(3):
            # The speed of an instant prefill is noise, and one this short is not compared.
            node.ask(100, seed=f"{build}{seed}", max_tokens=10)

    node.set("server.env", {"DS4_SIM_DECODE_TPS": "200"})
    node.up()
    ask_a_few("first")
    add_commit(node.repo, "Slow", fault="slow-decode")
    node.run("update")
    ask_a_few("second")
    until(lambda: len([event for event in node.events("request") if event["output_tokens"] == 10]) >= 6)
    assert [finding["id"] for finding in node.json("doctor")["findings"]] == ["slow-build"]
    node.run("rollback")
    assert node.json("doctor")["findings"] == []


def test_show_text_compares_a_prompt_with_its_own_conversation_and_leaves_out_side_requests(node):
    node.up()
    talk = Conversation(node.url, "-")
    for minute in range(3):
        talk.messages[0]["content"] = f"{filler(5000)} Now: 2026-05-21 10:0{minute} {filler(2000, 1)}"
        talk.say(filler(50, minute), max_tokens=2)
        node.ask(700, minute + 2)
    until(lambda: len(node.events("request")) == 6 and all(event["file"] for event in node.events("store")))
    assert [miss["cause"] for miss in node.json("doctor", "--show-text")["misses"]] == ["timestamp"] * 2


def test_a_bug_report_never_shows_text(node):
    assert "do not go together" in node.run("doctor", "--markdown", "--show-text", expect=2).stderr


def test_a_remedy_applied_or_dismissed_closes_its_finding_and_verification_is_labelled(node):
    node.set("server.args", ["--kv-cache-cold-max-tokens", "4000"])
    node.set("server.ctx", 32768)
    node.up()
    talk = Conversation(node.url, "-")
    for minute in range(4):
        talk.messages[0]["content"] = f"Now: 10:0{minute} {filler(3100)}"
        talk.say(filler(200, minute), max_tokens=2)
    until(lambda: [event["cause"] for event in node.events("request")][1:] == ["history-rewritten"] * 3)
    assert "history-rewritten" in node.run("doctor", "--dismiss", "typo", expect=2).stderr
    assert "It comes back on" in node.run("doctor", "--dismiss", "history-rewritten").stdout
    assert open_findings(node) == {}

    node.ask(9000, seed=5)
    change = until(lambda: open_findings(node).get("cold-limit"))["change"]
    node.run("config", "set", change["key"], change["value"])
    until(lambda: not open_findings(node))
    assert {each["id"] for each in node.json("doctor")["closed"]} == {"cold-limit", "history-rewritten"}

    add_commit(node.repo, "Another")
    node.run("update", "--skip-answer-check")
    node.ask(2, max_tokens=1)
    until(lambda: node.events("request")[-1]["prompt_tokens"] == 6)
    marks = [event["is_verification"] for event in node.events("request")]
    assert marks == [False] * 5 + [True] * (len(marks) - 6) + [False] and len(marks) > 6


@pytest.mark.soak
def test_the_remedy_of_early_eviction_ends_it_and_is_not_followed_by_another(node):
    guard_scenario.prepare(node, "server", overdraft="2GiB")
    node.up()
    assert guard_scenario.follow_up_hits(node.url) == 0
    change = until(lambda: open_findings(node).get("early-eviction"))["change"]
    pid = node.status()["server"]["pid"]
    node.run("config", "set", change["key"], change["value"])
    node.until_state("serving", other_than=pid)
    until(lambda: "early-eviction" not in open_findings(node))
    assert guard_scenario.follow_up_hits(node.url) == guard_scenario.FOLLOW_UPS
    until(lambda: len(node.events("request")) == 50)
    assert "early-eviction" not in open_findings(node)
    assert [each["id"] for each in node.json("doctor")["closed"]] == ["early-eviction"]


def test_an_open_host_is_a_warning_and_no_failed_check(node):
    node.set("server.host", "0.0.0.0")
    [check] = [check for check in node.json("doctor")["checks"] if check["name"] == "key"]
    assert (check["ok"], check["warning"]) == (True, True)
    assert "warning: Anyone who can reach 0.0.0.0" in node.run("doctor").stdout
