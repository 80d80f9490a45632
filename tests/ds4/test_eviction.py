"""The models of the server's rules, against what real server code evicted."""

from dataclasses import dataclass
from itertools import islice

import pytest

from ds4ctl.ds4.eviction import eviction_order, evicts_first
from ds4ctl.ds4.log import records as r
from ds4ctl.ds4.log.parser import LogParser
from tests.support.captures import CAPTURES, capture_log, capture_truth

RULES = {"original": "original", "guard": "guard", "may": "decay", "august": "upstream"}


@dataclass(eq=False)
class File:
    tokens: int
    size: int
    reason: str = "evict"
    last_used: float = 0
    hits: int = 0
    name: str = ""
    conversation: str = ""


def stores_in_order(truth):
    """The name of each file that was written, and the conversations being served and left."""
    left = None
    for number, run in enumerate(truth["runs"], 1):
        for request in truth["requests"]:
            if request["run"] == number:
                yield from ((name, request.get("conversation"), left) for name in request.get("stored", ()))
                left = request.get("conversation") if "engine_prompt_tokens" in request else left
        yield from ((name, left, left) for name in run["at_stop"].get("stored", ()))


def passes(capture):
    """For each pass: the directory before it, the time, the file being stored, and the victims."""
    truth = capture_truth(capture)
    lines = capture_log(capture).decode(errors="replace").splitlines()
    records = list(LogParser(truth["runs"][-1]["started_at"] + 3600).parse(lines))
    names, first = stores_in_order(truth), evicts_first(RULES[truth["era"]])
    stores = {}
    for at, record in enumerate(records):
        if isinstance(record, r.Stored):
            name, served, left = next(names)
            conversation = left if record.reason == "evict" else served
            stores[at] = File(record.tokens, record.size, record.reason, record.time, 0, name, conversation)
    files, victims, serving, before = {}, [], False, None
    for at, record in enumerate(records):
        if isinstance(record, r.Evicted):
            victims.append(files[record.file[:12]])
            continue
        if victims:
            store = stores.get(at) if first else before if serving else None
            yield list(files.values()), record.time, store, victims
            files, victims = {name: file for name, file in files.items() if file not in victims}, []
        if isinstance(record, r.Stored):
            before = files[stores[at].name] = stores[at]
        elif isinstance(record, r.Hit) and not record.consumed:
            files[record.file[:12]].hits += 1
            files[record.file[:12]].last_used = record.time
        elif isinstance(record, (r.Hit, r.Dropped)):
            del files[record.file[:12]]
        elif isinstance(record, (r.Loaded, r.Listening)):
            serving = isinstance(record, r.Listening)
    if victims:
        yield list(files.values()), records[-1].time, before, victims


def predicted(era, rule):
    right = total = 0
    for capture in CAPTURES:
        if capture.startswith(era) and "upgrade" not in capture:
            for files, now, store, victims in passes(capture):

                def is_superseded(file, store=store):
                    return (
                        bool(store) and file.conversation == store.conversation and file.tokens < store.tokens
                    )

                order = islice(eviction_order(rule, files, now, store, is_superseded), len(victims))
                right, total = right + len(set(order) & set(victims)), total + len(victims)
    return right, total


@pytest.mark.parametrize("era", RULES)
def test_each_rule_predicts_its_own_servers_victims_best(era):
    shares = {rule: predicted(era, rule) for rule in RULES.values()}
    right, total = shares.pop(RULES[era])
    print(f"{era}: {right} of {total} victims; other rules: {shares}")
    assert total > 50
    assert right / total >= 0.95
    assert all(other < right for other, _ in shares.values())


def test_old_hits_fade_only_where_the_server_lets_them():
    once_popular, dense = File(1000, 100, hits=9), File(2000, 100, last_used=200_000)
    first = {rule: next(eviction_order(rule, [once_popular, dense], 300_000)) for rule in RULES.values()}
    assert first == {"original": dense, "guard": dense, "decay": once_popular, "upstream": once_popular}


def test_the_guard_lapses_after_a_minute_or_a_hit():
    fresh, hit = File(1000, 100), File(1000, 100, hits=1)
    assert list(eviction_order("guard", [fresh, hit], 59)) == [hit]
    assert list(eviction_order("guard", [fresh, hit], 60)) == [fresh, hit]
