"""Bodies shaped like coding clients', with the answers of ds4 84cc882's parser, renderer and tokenizer."""

import hashlib
import json
from dataclasses import replace

import pytest

from ds4ctl.errors import BadInput
from ds4ctl.prompt.checkpoint_texts import read_template
from ds4ctl.prompt.divergence.compare import compare
from ds4ctl.prompt.forecast import forecast
from ds4ctl.prompt.matching import Rules
from ds4ctl.prompt.render import known_text, render
from ds4ctl.prompt.request import read_request
from ds4ctl.routing.node_report import NodeReport
from ds4ctl.routing.request import RoutedRequest
from tests.prompt.replays import checkpoints_in
from tests.support.captures import DATA, restore_cache
from tests.support.checkpoints import write_checkpoint

FOLDER = DATA / "client-requests"
EXPECTED = json.loads((FOLDER / "expected.json").read_bytes())


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    cache = restore_cache("august-mixed", tmp_path_factory.mktemp("august"))
    return replace(read_template(cache, checkpoints_in(cache)), has_late_rules=False)


def rendered(body, template, **options):
    return known_text(render(read_request(body, **options), template))


@pytest.mark.parametrize("name", EXPECTED["bodies"])
def test_a_body_renders_as_in_the_server(name, template, tokenizer, tmp_path):
    right, body = EXPECTED["bodies"][name], (FOLDER / name).read_bytes()
    text = rendered(body, template)
    assert (hashlib.sha1(text).hexdigest(), len(tokenizer.encode(text))) == (right["sha1"], right["tokens"])
    write_checkpoint(tmp_path, text.decode())
    node = NodeReport(checkpoints=tuple(checkpoints_in(tmp_path)), template=template)
    for request in (RoutedRequest(body), RoutedRequest(body, right["path"])):
        assert (request.path, list(request.matches({"a": node}))) == (right["path"], ["a"])


@pytest.mark.parametrize("pair", EXPECTED["pairs"], ids=lambda pair: pair["b"])
def test_why_the_next_request_misses(pair, template, tmp_path):
    stored, text = (rendered((FOLDER / pair[side]).read_bytes(), template) for side in "ab")
    write_checkpoint(tmp_path, stored.decode())
    request = read_request((FOLDER / pair["b"]).read_bytes())
    hit, nearest = forecast(request, render(request, template), tmp_path, checkpoints_in(tmp_path), Rules())
    from_texts = compare(stored, text)
    assert from_texts.common_bytes == pair["common_bytes"]
    if pair["right"].startswith("A is a prefix"):
        assert (hit.text_bytes, from_texts.relation) == (len(stored), "a-is-prefix")
    else:
        assert nearest.divergence.cause == pair["right"]
        # From texts alone, a paragraph at the end of a chat's system prompt looks like one more message.
        assert from_texts.cause == pair["right"] or pair["b"].startswith("chat")


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"input": [{"type": "item_reference"}]}, "unknown type"),
        ({"input": [{"role": "user", "status": "in_progress"}]}, "not `completed`"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "neither text nor an image"),
        ({"input": "x", "previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": "x", "tool_choice": "required"}, "tool_choice"),
    ],
)
def test_responses_that_the_server_refuses(fields, why):
    with pytest.raises(BadInput, match=why):
        read_request(json.dumps({"model": "m", **fields}).encode())


def test_a_damaged_responses_body(template):
    fields = json.loads((FOLDER / "responses-2-tool-result.json").read_bytes())
    body = json.dumps({"tools": fields["tools"], "input": fields["input"]}).encode()
    for at in (at for at in range(len(body)) if body[at : at + 2] == b": "):
        for value in (b"7", b"[7]", b"{}", b"null"):
            request = RoutedRequest(body[: at + 2] + value + b', "x": ' + body[at + 2 :], "/v1/responses")
            assert request.matches({"a": NodeReport(template=template)}) == {}
