"""A client that drops reasoning, on a whole node. tests/proxy/test_reasoning.py has the variants."""

import json
import re
from urllib.request import Request, urlopen

import pytest

from tests.proxy.test_reasoning import PATHS, RESPONSES, reply_items, result_item
from tests.support.proxied import reload_with
from tests.support.soak import variants
from tests.support.waiting import until


def play(node, path, streams):
    """Returns the events of two turns."""
    before, items = len(node.events("request")), [{"role": "user", "content": "THINK 200 CALL ls {}"}]
    for _ in range(2):
        body = {
            "input" if path == RESPONSES else "messages": items,
            "tools": [{"name": "ls"}],
            "stream": streams,
        }
        with urlopen(Request(node.url + path, json.dumps(body).encode()), timeout=60) as reply:
            call = re.search(r'"(sim-\w+)"', reply.read().decode())[1]
        items += [*reply_items(path, "", call, ""), result_item(path, call)]
    return until(lambda: len(events := node.events("request")[before:]) == 2 and events, "both requests")


@pytest.mark.parametrize(("path", "streams"), variants(*((p, s) for p in PATHS for s in (True, False))))
def test_the_cache_holds_unless_restoring_is_turned_off(node, path, streams):
    node.up()
    first, second = play(node, path, streams)
    assert second["cached_tokens"] == first["prompt_tokens"] + first["output_tokens"] > 200
    assert (second["conversation"], second["change"]) == (first["conversation"], "appended")
    reload_with(node, proxy__restore_reasoning="false")
    first, second = play(node, path, streams)
    assert (second["cached_tokens"], second["change"]) == (0, "reply")
