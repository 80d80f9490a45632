"""A followed log and a finished log go through the same analysis."""

from pathlib import Path

import msgspec
import pytest

from ds4ctl.api.events import RequestEvent
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.detectors import BLAME_ORDER, DETECTORS
from ds4ctl.doctor.detectors.lost_conversation import LostConversation
from ds4ctl.doctor.pipeline import LogAnalysis, analyze_log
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


def test_every_detector_is_listed_where_it_has_to_be():
    kinds = {*Detector.__subclasses__(), *LostConversation.__subclasses__()} - {LostConversation}
    assert set(DETECTORS) == kinds
    assert set(BLAME_ORDER) == {kind for kind in DETECTORS if "take_blame" in vars(kind)}
    assert len({kind.id for kind in DETECTORS}) == len(DETECTORS)


def test_the_manual_explains_every_finding():
    manual = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
    assert [kind.id for kind in DETECTORS if f"`{kind.id}`" not in manual] == []
