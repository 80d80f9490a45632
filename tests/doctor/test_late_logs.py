"""Logs in the formats of ds4 from September 2026 on. They are made up, since no such server was run."""

import pytest

from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ds4.log.records import NonServerLine
from tests.support.captures import DATA
from tests.support.checkpoints import NOW, fold

LOGS = DATA / "late/logs"


def findings(text):
    analyzer = Analyzer()
    analyzer.analyze_all(fold(text)[1])
    analyzer.finish()
    return {finding.id: finding for finding in analyzer.findings()}


def test_a_save_that_falls_inside_a_sweep_is_no_failure():
    log = (LOGS / "v41-mid-prefill-skip.log").read_text()
    assert "store-failing" not in findings(log)
    assert "store-failing" in findings(log.replace("session has no valid checkpoint to stage", "No space"))


def test_changed_images_are_blamed_for_their_own_cost():
    log = (LOGS / "images.log").read_text()
    found = findings(log)
    assert list(found) == ["images-bypass-cache"]
    assert found["images-bypass-cache"].seconds_lost == pytest.approx(202, rel=0.02)
    assert "images-bypass-cache" not in findings(log.replace("vision=mismatch", "vision=match"))


def test_every_line_about_slots_is_the_servers():
    log = (LOGS / "slots.log").read_text()
    assert not any(isinstance(record, NonServerLine) for record in LogParser(NOW).parse(log.splitlines()))
    assert not findings(log)
