"""A followed log and a finished log go through the same analysis."""

from pathlib import Path

import msgspec
import pytest

from ds4ctl.api.events import RequestEvent
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.counts import FindingCounts, Period
from ds4ctl.doctor.pipeline import LogAnalysis, analyze_log
from ds4ctl.doctor.rule import Case, Rule
from ds4ctl.doctor.rules import RULES, cache, engine, prompts, replies
from ds4ctl.doctor.server_setup import ServerSetup
from tests.support.captures import REPORTS, capture_log


def follow(log):
    """The findings and the events that `tui --log` gets."""
    analysis = LogAnalysis()
    indexer = Indexer(None, lambda: [log], CacheTarget(None), analysis)
    try:
        while not indexer.read_log():
            pass
        return indexer.snapshot().findings, indexer.take_new_events()
    finally:
        indexer.close()


def report(log):
    return analyze_log(log.read_text().splitlines(), log.stat().st_mtime).findings


def test_a_followed_log_has_the_findings_and_causes_of_its_report(tmp_path):
    log = tmp_path / "server.log"
    log.write_bytes(capture_log("original-pr159"))
    findings, events = follow(log)
    assert [finding.id for finding in findings] == ["early-eviction"]
    assert findings == report(log)
    requests = [event for event in events if isinstance(event, RequestEvent)]
    assert len(requests) == 46
    lost = sum(request.seconds_lost for request in requests if request.cause == "early-eviction")
    assert lost == pytest.approx(findings[0].seconds_lost, abs=0.5)


@pytest.mark.parametrize("log", REPORTS, ids=lambda log: log.stem)
def test_a_followed_excerpt_has_the_findings_of_its_report(log):
    def outline(findings):
        return [(finding.id, finding.summary, finding.remedy) for finding in findings]

    assert outline(follow(log)[0]) == outline(report(log))


def test_analysis_leaves_the_event_that_it_is_given_unchanged():
    request = RequestEvent(time=9, started_at=1, prompt_tokens=20_000, cached_tokens=0, source="cold")
    before = msgspec.to_builtins(request)
    assert Analyzer().analyze(request).cause == "long-prompt"
    assert msgspec.to_builtins(request) == before


def test_every_rule_is_listed_once():
    tables = (vars(module).values() for module in (cache, engine, prompts, replies))
    assert set(RULES) == {row for table in tables for row in table if isinstance(row, Rule)}
    assert len({rule.id for rule in RULES}) == len(RULES)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.id)
def test_every_template_of_a_rule_can_be_filled(rule):
    case = Case(FindingCounts(count=1), Period(0, 0), ServerSetup())
    for text in (rule.summary, rule.remedy):
        for each in text.values() if isinstance(text, dict) else [text] * isinstance(text, str):
            assert "{" not in case.say(each)


def test_the_manual_explains_every_finding():
    manual = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
    assert [rule.id for rule in RULES if f"`{rule.id}`" not in manual] == []
