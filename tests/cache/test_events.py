import json
import re
from pathlib import Path

import msgspec
import pytest

from ds4ctl.api.event_base import COMMON_FIELDS, UnreadableEvent
from ds4ctl.api.events import KINDS, decode_event
from ds4ctl.ledger.rows import event_from_row, event_row
from tests.support.captures import CAPTURES, capture_log
from tests.support.checkpoints import fold

PAGE = (Path(__file__).parents[2] / "docs/events.md").read_text()


def section(title):
    return re.search(rf"^#+ {title}\n(.*?)^#", PAGE, re.MULTILINE | re.DOTALL)[1]


def rows(text):
    return [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("| `")]


def names_in(text):
    return set(re.findall(r"`([\w-]+)`", text))


def documented_fields():
    elsewhere = {
        "(#requests)": names_in(" ".join(row[0] for row in rows(section("Requests")))),
        "(#excursions)": names_in(section("Excursions").split("|")[0]),
    }
    documented = {}
    for kinds, _, fields in rows(section("The ledger")):
        linked = next((names for link, names in elsewhere.items() if link in fields), None)
        for kind in names_in(kinds):
            documented[kind] = linked or names_in(re.sub(r"\(.*?\)", "", fields))
    return documented


def test_the_manual_lists_each_kind_with_its_fields():
    defined = {name: set(kind.__struct_fields__) - set(COMMON_FIELDS) for name, kind in KINDS.items()}
    assert documented_fields() == defined


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_has_words_and_survives_its_row(name):
    required = {
        field.name: field.type("7") for field in msgspec.structs.fields(KINDS[name]) if field.required
    }
    event = KINDS[name](**required, id=1, file="a.kv", tokens=9)
    assert list(event.to_json())[: len(COMMON_FIELDS)] == list(COMMON_FIELDS)
    assert event.kind == name and event.describe()
    assert event_from_row(event_row(event)) == event


@pytest.mark.parametrize("name", CAPTURES)
def test_the_events_of_a_real_log_survive_json(name):
    events = fold(capture_log(name).decode())[1]
    assert [decode_event(json.loads(json.dumps(event.to_json()))) for event in events] == events


@pytest.mark.parametrize(
    ("kind", "fields"),
    [("from-the-future", {"message": "hello", "more": [1]}), ("request", {"prompt_tokens": "many"})],
)
def test_an_unknown_or_damaged_event_keeps_its_json(kind, fields):
    stored = {"id": 3, "time": 1.5, "kind": kind, "file": None, "tokens": 9, "size": None, **fields}
    event = decode_event(stored)
    assert isinstance(event, UnreadableEvent) and not event.removes_file
    assert (event.kind, event.to_json()) == (kind, stored)
    assert event.describe().startswith("9 tokens, ")


@pytest.mark.parametrize("detail", ["{", "[]", "null", b"\xff", 7])
def test_a_damaged_row_is_still_an_event(detail):
    row = {"id": 3, "time": "noon", "kind": "alert", "file": None, "tokens": "x", "size": 5, "detail": detail}
    event = event_from_row(row)
    assert (event.id, event.time, event.kind, event.tokens, event.size) == (3, 0, "alert", None, 5)
    assert "cannot read" in event.describe()
