import json
import random
from itertools import count

import msgspec
import pytest

from ds4ctl.proxy.answer import Answer
from ds4ctl.proxy.conversations import Conversations
from ds4ctl.proxy.digests import digest_request
from ds4ctl.proxy.journal import Change, Entry
from ds4ctl.proxy.reading import read

PATHS = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]
_ids = count()


def stream_of(path, text, call):
    """The events of a reply that thinks, speaks and may call a tool."""
    halves = text[:2], text[2:]
    if path == PATHS[0]:
        deltas = [{"reasoning_content": "hm"}, *({"content": half} for half in halves)]
        deltas += [{"tool_calls": [{"id": call, "function": {}}]}, {"tool_calls": [{"function": {}}]}] * bool(
            call
        )
        events = [{"choices": [{"delta": delta}]} for delta in deltas]
    elif path == PATHS[1]:
        events = [{"type": "content_block_start", "content_block": {"type": "thinking", "thinking": ""}}]
        events += [{"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "hm"}}]
        events += [{"type": "content_block_delta", "delta": {"text": half}} for half in halves]
        events += [{"type": "content_block_start", "content_block": {"type": "tool_use", "id": call}}] * bool(
            call
        )
    else:
        events = [{"type": "response.output_item.done", "item": item} for item in items_of(path, text, call)]
    return b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in events)


def items_of(path, text, call, thinks=True):
    """That reply as a client sends it back."""
    if path == PATHS[0]:
        calls = [{"id": call, "type": "function", "function": {"name": "ls"}}] if call else None
        return [
            {"role": "assistant", "content": text, "reasoning_content": "hm" * thinks, "tool_calls": calls}
        ]
    if path == PATHS[1]:
        blocks = [{"type": "thinking", "thinking": "hm"}] * thinks + [{"type": "text", "text": text}]
        return [{"role": "assistant", "content": blocks + [{"type": "tool_use", "id": call}] * bool(call)}]
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    thought = {"type": "reasoning", "summary": [{"text": "hm"}]}
    return [thought] * thinks + [said] + [{"type": "function_call", "call_id": call}] * bool(call)


class Agent:
    def __init__(self, known, path, system="You are an agent.", client="agent/1"):
        self.known, self.path, self.system, self.client = known, path, system, client
        self.items, self.tools, self.session = [], ["ls"], 0

    def ask(self, question=None):
        self.items += [{"role": "user", "content": question}] if question else []
        items = [{"role": "system", "content": self.system}, *self.items]
        body = json.dumps({"messages": items, "input": items, "tools": self.tools}).encode()
        digest = digest_request(read(self.path, body))
        self.seen = self.known.identify(f"r{next(_ids)}", self.client, digest, self.session)
        return self.seen

    def hear(self, text="OK", call=None, *, keeps=None, thinks=True):
        (answer := Answer()).read_stream(stream_of(self.path, text, call))
        self.seen.is_open, self.seen.reply = False, answer.digest
        self.items += items_of(self.path, keeps or text, call, thinks)

    def turn(self, question, *reply, **how):
        seen = self.ask(question)
        self.hear(*reply, **how)
        return seen

    def twin(self):
        twin = Agent(self.known, self.path, self.system, self.client)
        twin.items = list(self.items)
        return twin


@pytest.fixture(params=PATHS)
def agent(request):
    return Agent(Conversations(), request.param)


def test_each_kind_of_change_is_told_apart_within_one_conversation(agent):
    turns = [agent.turn("one", "First reply.", "call-1"), agent.turn("two", "Cut off here", keeps="Cut")]
    turns += [agent.turn("three", thinks=False), agent.turn("four")]
    agent.system += " It is noon."
    turns.append(agent.turn("five"))
    agent.tools = ["ls", "cat"]
    turns.append(agent.turn("six"))
    agent.items[0] = {"role": "user", "content": "edited"}
    turns += [agent.ask("seven"), agent.ask()]
    changes = [Change.APPENDED, Change.REPLY, Change.REPLY, Change.SYSTEM, Change.TOOLS, Change.HISTORY]
    assert [turn.change for turn in turns] == [None, *changes, Change.REPEATED]
    assert {turn.conversation for turn in turns} == {turns[0].request_id}
    assert [turn.follows for turn in turns[1:]] == [turn.request_id for turn in turns[:-1]]


@pytest.mark.parametrize("replies", [("Mine", "Yours"), ("OK", "OK")])
def test_two_agents_with_the_same_opening_stay_apart(agent, replies):
    agents = agent, agent.twin()
    for each, reply in zip(agents, replies, strict=True):
        each.turn("Fix the tests.", reply)
    seen = [{each.turn(f"{n} of {id(each)}").conversation for n in range(3)} for each in agents]
    assert len(seen[0]) == len(seen[1]) == 1 and seen[0] != seen[1]


def test_a_retry_of_a_failed_opening_is_the_same_conversation(agent):
    first = agent.ask("Fix the tests.")
    first.is_open, first.has_failed = False, True
    assert (agent.ask().conversation, agent.seen.change) == (first.conversation, Change.REPEATED)


def test_a_fork_that_runs_beside_its_parent_is_a_conversation_of_its_own(agent):
    own = agent.turn("one").conversation
    fork = agent.twin()
    agent.ask("two")
    forked = fork.turn("a task").conversation
    agent.hear()
    assert forked != own
    assert (agent.turn("three").conversation, fork.turn("more").conversation) == (own, forked)


def test_a_fork_that_adds_to_its_parents_question_parts_from_it(agent):
    own = agent.turn("one", "First reply.").conversation
    agent.ask("two")
    fork = agent.twin()
    agent.hear("The parent's reply.")
    fork.turn("and a task", "The fork's reply.")
    rounds = [(agent.turn(f"more {n}"), fork.turn(f"other {n}")) for n in range(4)]
    ((first, second),) = {(parent.conversation, child.conversation) for parent, child in rounds}
    assert first == own != second
    assert {seen.change for pair in rounds[2:] for seen in pair} == {Change.APPENDED}


def test_a_new_proxy_goes_on_from_the_journal(agent):
    seen = agent.turn("one")
    digests = msgspec.json.encode(seen).decode()
    agent.known = Conversations(Entry(request_id=d, path="", arrived=0, digests=d) for d in ("junk", digests))
    assert (agent.ask("two").conversation, agent.seen.change) == (seen.conversation, Change.APPENDED)


@pytest.mark.parametrize("seed", range(12))
def test_mixed_agents_with_rewrites_and_sub_agents_each_keep_one_conversation(seed):
    chance, known, agents, found = random.Random(seed), Conversations(), [], {}
    for number in range(150):
        if len(agents) < 3 or chance.random() < 0.05:
            agents.append(Agent(known, PATHS[seed % 3], chance.choice(("main", "sub-agent"))))
        agent = chance.choice(agents)
        users = [place for place, item in enumerate(agent.items) if item.get("role") == "user"]
        match chance.randrange(10) if len(users) > 2 else None:
            case 0:
                agent.items[chance.choice(users)] = {"role": "user", "content": f"pruned {number}"}
            case 1:
                agent.items[: users[-1]] = [{"role": "user", "content": f"summary {number}"}]
            case 2:
                del agent.items[users[-1] :]
        reply = f"Reply {number}", chance.choice((None, f"call-{number}"))
        seen = agent.turn(f"question {number}" if users else "The same opening.", *reply)
        found.setdefault(agent, set()).add(seen.conversation)
    assert all(len(conversations) == 1 for conversations in found.values())
    assert len(set.union(*found.values())) == len(found)


def test_twins_that_hear_the_same_are_told_apart_by_their_sessions():
    known = Conversations()
    twins = [Agent(known, PATHS[0]) for _ in range(2)]
    twins[0].session, twins[1].session = 1, 2
    first = [twin.turn("Hello.").conversation for twin in twins]
    assert [twin.turn("Go on.").conversation for twin in twins] == first
    assert len(set(first)) == 2


@pytest.mark.parametrize("body", [b"", b"[]", b'{"messages": 1}', b'{"messages": []}', b"[" * 100_000])
def test_a_body_without_messages_has_no_conversation(body):
    assert digest_request(read(PATHS[0], body)) is None
