import json
import random

import pytest

from ds4ctl.proxy import history
from ds4ctl.proxy.digests import digest_request
from ds4ctl.proxy.late_system_messages import inline_late_system_messages
from ds4ctl.proxy.reading import Reading, read
from ds4ctl.proxy.reasoning import put_back
from tests.proxy.test_conversations import PATHS, items_of


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(history, "_recent", [])


def learnt_from(path, body, is_inlined):
    reading = read(path, body)
    if is_inlined:
        inline_late_system_messages(reading)
    digest = digest_request(reading)
    for reply in digest.replies:
        put_back(reading, reply.first, b"because")
    return digest, reading.encode()


def turn(path, name):
    return [*items_of(path, f"r\u00e9ply {name}", f"call {name}"), {"role": "tool", "content": str(name)}]


def body_of(items, **fields):
    return json.dumps({**fields, "messages": items, "input": items}, ensure_ascii=False).encode()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("seed", range(5))
def test_a_turn_reads_the_same_whatever_was_read_before(path, seed, monkeypatch):
    chance = random.Random(seed)
    conversations, system = [[{"role": "user", "content": "Mend it."}]], "rules"
    for number in range(60):
        items = chance.choice(conversations)
        place = chance.randint(1, len(items))
        match chance.randrange(12):
            case 0:
                conversations.append(items[:place])
            case 1:
                del items[place:]
            case 2:
                items[place - 1] = {"role": "user", "content": f"edit {number % 10}"}
            case 3:
                items.insert(place, {"role": "system", "content": "Only make plans."})
            case 4:
                system += "."
            case _:
                items += turn(path, number)
        request = path, body_of(items, system=system), chance.random() < 0.8
        with monkeypatch.context() as forgetful:
            forgetful.setattr(history, "_recent", [])
            expected = learnt_from(*request)
        assert learnt_from(*request) == expected


def test_only_the_end_of_a_turn_is_parsed_although_the_cache_marker_has_moved(monkeypatch):
    path, parsed, value_of = PATHS[1], [], Reading.value_of
    items = [item for number in range(50) for item in turn(path, number)]
    marked = {**items[-1], "cache_control": {"type": "ephemeral"}}
    digest_request(read(path, body_of([*items[:-1], marked])))
    monkeypatch.setattr(Reading, "value_of", lambda *given: parsed.append(given) or value_of(*given))
    assert len(digest_request(read(path, body_of(items + turn(path, "new")))).replies) == 51
    assert len(parsed) <= 8


def test_what_is_remembered_is_bounded():
    sizes = [6] * 100 + [400] * 10 + [history.MOST_REMEMBERED_MESSAGES + 10]
    for number, size in enumerate(sizes):
        digest_request(read(PATHS[0], body_of([str(number)] * size)))
        assert 0 < len(history._recent) <= history.MOST_HISTORIES
        assert sum(len(each.messages) for each in history._recent) <= history.MOST_REMEMBERED_MESSAGES
    before = list(history._recent)
    digest_request(read(PATHS[0], body_of([{"content": ["block"] * 100}] * 6)))
    assert history._recent == before
