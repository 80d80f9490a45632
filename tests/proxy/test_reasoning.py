import json

import pytest

from ds4ctl.prompt.render import render
from ds4ctl.prompt.request import read_request
from ds4ctl.prompt.template import Template
from ds4ctl.proxy import reasoning
from ds4ctl.proxy.journal import Change
from ds4ctl.proxy.messages import Mode
from tests.support.proxy import CHAT, STREAM_HEAD, plain_reply, with_rig

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
PATHS = [CHAT, MESSAGES, RESPONSES]
THOUGHT = ' First "look",\n\tthen € 😀 \\ act. '


def reply_items(path, text, call, thought):
    """A reply as a client sends it back."""
    if path == CHAT:
        calls = [{"id": call, "type": "function", "function": {"name": "ls", "arguments": "{}"}}]
        fields = {"reasoning_content": thought, "content": text, "tool_calls": call and calls}
        return [{"role": "assistant", **{name: value for name, value in fields.items() if value}}]
    if path == MESSAGES:
        blocks = [{"type": "thinking", "thinking": thought}] * bool(thought) + [
            {"type": "text", "text": text}
        ]
        blocks += [{"type": "tool_use", "id": call, "name": "ls", "input": {}}] * bool(call)
        return [{"role": "assistant", "content": blocks if len(blocks) > 1 else text}]
    items = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]}] * bool(thought)
    items += [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]
    return items + [{"type": "function_call", "call_id": call, "name": "ls", "arguments": "{}"}] * bool(call)


def result_item(path, call):
    if not call:
        return {"role": "user", "content": "Go on."}
    return {
        CHAT: {"role": "tool", "tool_call_id": call, "content": "done"},
        MESSAGES: {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": call, "content": "done"}],
        },
        RESPONSES: {"type": "function_call_output", "call_id": call, "output": "done"},
    }[path]


def on_the_wire(path, text, call, thought, streams, usage):
    items, halves = reply_items(path, text, call, thought), (thought[:3], thought[3:])
    if not streams:
        said = {CHAT: {"choices": [{"message": items[0]}]}, MESSAGES: items[0], RESPONSES: {"output": items}}
        return plain_reply(json.dumps({**said[path], "usage": usage}).encode())
    visible = reply_items(path, text, call, "")[0]
    if path == CHAT:
        deltas = [*({"reasoning_content": half} for half in halves), visible]
        events = [{"choices": [{"delta": delta}]} for delta in deltas]
    elif path == MESSAGES:
        deltas = [*({"type": "thinking_delta", "thinking": half} for half in halves), visible]
        events = [{"type": "content_block_delta", "delta": delta} for delta in deltas]
    else:
        events = [{"type": "response.reasoning_summary_text.delta", "delta": half} for half in halves]
        events += [{"type": "response.output_item.done", "item": item} for item in items]
    return (
        STREAM_HEAD + b"".join(b"data: %s\n\n" % json.dumps(e).encode() for e in events) + b"data: [DONE]\n\n"
    )


def prompt_of(body):
    return b"".join(part.text or b"" for part in render(read_request(body), Template()))


class Agent:
    """It drops the reasoning. `whole` is the history of an agent that would not."""

    def __init__(self, rig, path=CHAT, streams=True, name="agent/1", system="Rules."):
        rig.server.is_scripted = True
        self.rig, self.path, self.streams, self.name = rig, path, streams, name
        self.items = [{"role": "system", "content": system}, {"role": "user", "content": "Hello."}]
        self.whole, self.tools = list(self.items), [{"type": "function", "name": "ls"}]

    def body(self, items):
        return json.dumps(
            {"input" if self.path == RESPONSES else "messages": items, "tools": self.tools}
        ).encode()

    async def ask(self):
        number = len(self.rig.server.requests)
        self.client = await self.rig.send(
            self.body(self.items), self.path, headers=f"User-Agent: {self.name}\r\n"
        )
        return await self.rig.server.request(number)

    async def turn(self, text="OK", call=None, thought=THOUGHT, usage=None):
        """Returns whether the server got the history as it came, and whether it got the whole one."""
        asked = await self.ask()
        got = asked.body == self.body(self.items), prompt_of(asked.body) == prompt_of(self.body(self.whole))
        asked.send(on_the_wire(self.path, text, call, thought, self.streams, usage))
        asked.close()
        await self.client.rest()
        self.items += [*reply_items(self.path, text, call, ""), result_item(self.path, call)]
        self.whole += [*reply_items(self.path, text, call, thought), result_item(self.path, call)]
        return got


AS_IT_CAME, RESTORED = (True, False), (False, True)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("streams", [True, False])
@with_rig
async def test_each_turn_gets_all_its_reasoning_back_and_counts_as_appended(rig, path, streams):
    await rig.start()
    agent = Agent(rig, path, streams)
    await agent.turn("", "call-0")
    for number, thought in enumerate([THOUGHT + "1", "", "\n", THOUGHT], 1):
        call = f"call-{number}" if number % 2 or path == RESPONSES else None
        assert await agent.turn(f"Step {number}", call, thought) == RESTORED
    await rig.record(4)
    assert [entry.change for entry in rig.records] == [None] + [Change.APPENDED] * 4
    assert len({entry.conversation for entry in rig.records}) == 1
    assert "look" not in (rig.folder / "journal").read_text() + repr(rig.messages)


@pytest.mark.parametrize(
    "edit",
    [
        lambda agent: agent.items[2].update(content="Edited"),
        lambda agent: agent.items[2]["tool_calls"][0].update(id="another"),
        lambda agent: agent.items[2].update(reasoning_content="My own"),
        lambda agent: agent.items.__setitem__(1, {"role": "user", "content": "A summary."}),
        lambda agent: agent.items.__setitem__(0, {"role": "system", "content": "Other rules."}),
        lambda agent: agent.tools.clear(),
        lambda agent: setattr(agent, "name", "another/1"),
    ],
)
@with_rig
async def test_an_edit_a_compaction_or_another_client_gets_nothing(rig, edit):
    await rig.start()
    await (agent := Agent(rig)).turn(call="call-0")
    edit(agent)
    assert (await agent.ask()).body == agent.body(agent.items)


@with_rig
async def test_reasoning_that_a_client_has_sent_and_then_takes_out_stays_out(rig):
    await rig.start()
    await (agent := Agent(rig)).turn(call="call-0")
    dropped, agent.items = agent.items, list(agent.whole)
    await agent.turn(call="call-1", thought="")
    agent.items[: len(dropped)] = dropped
    assert await agent.turn() == AS_IT_CAME


@pytest.mark.parametrize("thoughts", [("mine", "yours", "theirs"), ("", "yours"), ("mine", "")])
@with_rig
async def test_twins_that_cannot_be_told_apart_get_none_of_each_others_reasoning(rig, thoughts):
    await rig.start()
    twins = [Agent(rig) for _ in thoughts]
    for twin, thought in zip(twins, thoughts, strict=True):
        await twin.turn(thought=thought)
    assert [(await twin.turn(thought=""))[0] for twin in twins] == [True] * len(twins)


@with_rig
async def test_a_final_answer_on_responses_is_left_to_the_server_and_the_setting_turns_all_off(rig):
    await rig.start()
    await (agent := Agent(rig, RESPONSES)).turn()
    assert await agent.turn(call="call-0") == AS_IT_CAME
    assert (await rig.record(1)).change is Change.APPENDED
    await rig.order(Mode.FORWARD, restore_reasoning=False)
    assert [await agent.turn(call="call-1"), await agent.turn()] == [AS_IT_CAME] * 2


@pytest.mark.parametrize(("tokens", "expected"), [(700, RESTORED), (880, AS_IT_CAME)])
@with_rig
async def test_a_request_goes_as_it_came_if_no_room_would_be_left_for_a_reply(rig, tokens, expected):
    await rig.start(ctx=1000)
    await (agent := Agent(rig, streams=False)).turn(call="call-0", usage={"prompt_tokens": tokens})
    assert await agent.turn() == expected
    assert (await rig.record(1)).change is (Change.APPENDED if expected == RESTORED else Change.REPLY)


@with_rig
async def test_a_restored_request_that_the_server_finds_too_long_is_sent_again_as_it_came(rig):
    await rig.start()
    await (agent := Agent(rig)).turn(call="call-0")
    full = json.dumps({"error": {"n_prompt_tokens": 5000, "n_ctx": 4096}}).encode()
    (await agent.ask()).send(plain_reply(full, 400))
    (again := await rig.server.request(2)).send(plain_reply(b"{}"))
    assert (again.body, await agent.client.reply()) == (agent.body(agent.items), (200, b"{}"))
    record = await rig.record(1)
    assert (len(record.sent), record.error, record.change) == (1, None, Change.REPLY)
    assert await agent.turn() == AS_IT_CAME


@with_rig
async def test_the_conversation_that_has_been_idle_longest_is_forgotten_first(rig, monkeypatch):
    monkeypatch.setattr(reasoning, "MOST_BYTES", 25_000)
    await rig.start()
    first, second, third = (Agent(rig, system=name) for name in "abc")
    await first.turn(thought="1" * 10_000)
    await second.turn(thought="2" * 10_000)
    await first.turn(thought="")
    await third.turn(thought="3" * 10_000)
    assert [await agent.turn() for agent in (first, second, third)] == [RESTORED, AS_IT_CAME, RESTORED]
