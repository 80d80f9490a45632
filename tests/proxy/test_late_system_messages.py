import json
import random
from pathlib import Path

import pytest

from ds4ctl.prompt.render import render
from ds4ctl.prompt.request import read_request
from ds4ctl.prompt.template import Template
from ds4ctl.proxy.late_system_messages import inline_late_system_messages
from ds4ctl.proxy.messages import Mode
from ds4ctl.proxy.reading import MOST_PUNCTUATION, read
from tests.support.proxy import CHAT, with_rig

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
RECORDED = Path(__file__).parents[1] / "data/client-requests"


def rewritten(path, body):
    if not (reading := read(path, body)):
        return body
    inline_late_system_messages(reading)
    return reading.encode()


def rendered(body):
    return b"".join(part.text or b"" for part in render(read_request(body), Template()))


def calls_and_results(path, ids):
    if path == RESPONSES:
        return (
            [{"type": "function_call", "call_id": i, "name": "run", "arguments": "{}"} for i in ids],
            [{"type": "function_call_output", "call_id": i, "output": i} for i in ids],
        )
    if path == MESSAGES:
        uses = [{"type": "tool_use", "id": i, "name": "run", "input": {}} for i in ids]
        results = [{"type": "tool_result", "tool_use_id": i, "content": i} for i in ids]
        return [{"role": "assistant", "content": uses}], [{"role": "user", "content": results}]
    calls = [{"id": i, "type": "function", "function": {"name": "run", "arguments": "{}"}} for i in ids]
    results = [{"role": "tool", "tool_call_id": i, "content": i} for i in ids]
    return [{"role": "assistant", "content": "", "tool_calls": calls}], results


def body_of(path, items):
    """Without tools, ds4 drops the reasoning of earlier turns, whatever the proxy does."""
    tools = [{"type": "function", "name": "run"}]
    return json.dumps({"input" if path == RESPONSES else "messages": items, "tools": tools}).encode()


def test_a_recorded_change_of_mode_only_adds_to_the_prompt():
    first, second = (
        (RECORDED / f"messages-{name}.json").read_bytes() for name in ("1-first", "2-late-system")
    )
    assert not rendered(second).startswith(rendered(first))
    assert rewritten(MESSAGES, first) == first
    start, _, end = second.rpartition(b'"role":"system"')
    assert rewritten(MESSAGES, second) == start + b'"role":"user"' + end
    assert rendered(rewritten(MESSAGES, second)).startswith(rendered(first))


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize("seed", range(20))
def test_wherever_notices_land_each_request_extends_the_last_and_results_follow_their_calls(path, seed):
    chance = random.Random(seed)
    sent = [{"role": "system", "content": "rules"}, {"role": "user", "content": "hello"}]
    sent.append({"role": "developer", "content": "before the first reply"})
    expected, prompt = list(sent), b""
    for turn in range(6):
        body = rewritten(path, body_of(path, sent))
        assert body == body_of(path, expected) == rewritten(path, body)
        before, prompt = prompt, rendered(body)
        assert prompt.startswith(before)
        calls, results = calls_and_results(path, [f"{turn}.{n}" for n in range(chance.randint(1, 3))])
        items = calls + results
        if chance.random() < 0.3:
            items = [{"role": "assistant", "content": "done"}, {"role": "user", "content": "more"}]
        place = chance.randint(1, len(items))
        notice = {"content": f"notice {turn}", "role": chance.choice(["system", "developer"])}
        sent += [*items[:place], notice, *items[place:]]
        place = len(items) if items[-1] in results else place
        expected += [*items[:place], notice | {"role": "user"}, *items[place:]]


def test_every_other_byte_stays():
    body = (
        b' {"metadata":{"messages":[{"role":"assistant"},{"role":"system"}]},\r\n\t"t":1.50E+2,'
        b'"messages" : [ {"role":"assistant","content":"\\ud83d \xff \xe2\x82\xac \\/ \n"} ,\n'
        b'{"content":[{"role":"system","text":"\\"role\\":\\"system\\""}], "r\\u006fle" :  %s } ] }\n'
    )
    assert rewritten(CHAT, body % b'"\\u0073ystem"') == body % b'"user"'


LATE = b'{"messages":[{"role":"assistant"},{"role":"system"}]%s}'


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"messages":"text"}',
        b'{"messages":[1,null,{"role":[]},{"role":"system"}]}',
        b"\x1f\x8b\x08",
        (LATE % b"")[:-1],
        LATE % (b',"deep":' + b"[" * 100_000),
        LATE % (b',"many":[' + b"0," * MOST_PUNCTUATION + b"0]"),
    ],
    ids=range(8),
)
def test_a_body_that_cannot_be_read_is_left_to_the_server(body):
    assert rewritten(CHAT, body) == body


@with_rig
async def test_the_rewrite_is_by_default_for_two_agents_and_touches_only_the_three_apis(rig):
    await rig.start()
    body = LATE % b""
    assert await rig.ask(body) == (200, body)
    for name in ("claude-cli/2.1.358 (external, cli)", "codex_exec/0.177.3", "codex-tui/0.177.3"):
        assert await rig.ask(body, headers=f"User-Agent: {name}\r\n") == (
            200,
            body.replace(b"system", b"user"),
        )
    await rig.order(Mode.FORWARD, inline_for_agents=False)
    assert await rig.ask(body, headers="User-Agent: codex_exec/1\r\n") == (200, body)
    await rig.order(Mode.FORWARD, inline_late_system_messages=True)
    assert await rig.ask(body, "/v1/messages?beta=true") == (200, body.replace(b"system", b"user"))
    assert await rig.ask(body, "/v1/completions") == (200, body)
