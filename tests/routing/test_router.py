import hashlib
import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from ds4ctl.prompt.matching import Checkpoint
from ds4ctl.prompt.template import ASSISTANT, BEGIN, END, THOUGHT, USER, Template
from ds4ctl.routing import affinity
from ds4ctl.routing.affinity import NodeState
from ds4ctl.routing.node_report import NodeReport, call_digest
from ds4ctl.routing.request import RoutedRequest
from ds4ctl.routing.router import Router, choose
from ds4ctl.routing.vllm import Score

SYSTEM = "Be brief. " * 5000
TOOLS = [{"type": "function", "function": {"name": "read"}}]


def talk(*turns, **fields):
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(turns)]
    return {
        "model": "deepseek-chat",
        "messages": [{"role": "system", "content": SYSTEM}, *messages],
        **fields,
    }


def saved(*turns, before=""):
    """The file that the server would write after these turns."""
    said = (f"{ASSISTANT}{THOUGHT}{text}{END}" if at % 2 else USER + text for at, text in enumerate(turns))
    text = (BEGIN + before + SYSTEM + "".join(said)).encode()
    return Checkpoint(hashlib.sha1(text).hexdigest() + ".kv", len(text), len(text) // 4)


class Fleet:
    def __init__(self, names="abc"):
        self.router, self.now = Router(), 1000.0
        for name in names:
            self.router.nodes[name] = NodeState()
            self.router.nodes[name].on_report(NodeReport(pid=1, ctx=100_000))

    def tell(self, name, **changes):
        state = self.router.nodes[name]
        state.on_report(replace(state.report, **changes))

    def begin(self, name, *new_files):
        """The node begins a request, having saved these."""
        report = self.router.nodes[name].report
        self.tell(name, started=report.started + 1, checkpoints=(*report.checkpoints, *new_files))

    def rank(self, request, **options):
        request = (
            request if isinstance(request, RoutedRequest) else RoutedRequest(json.dumps(request).encode())
        )
        return self.router.rank(request, self.now, **options)

    def send(self, request, to=None, begins=True):
        request = (
            request if isinstance(request, RoutedRequest) else RoutedRequest(json.dumps(request).encode())
        )
        name = to or choose(self.rank(request)).name
        self.router.on_routed(request, name, self.now)
        self.now += 0.01
        if begins:
            self.begin(name)
        return name


@pytest.fixture
def fleet():
    return Fleet()


def test_the_longest_checkpoint_wins_whatever_the_load(fleet):
    short, long = saved("q", "r" * 900), saved("q", "r" * 900, "q2", "s" * 900)
    fleet.tell("a", checkpoints=(short, saved("other", "x" * 9000)))
    fleet.tell("c", checkpoints=(short, long), open=3)
    ranks = fleet.rank(talk("q", "r" * 900, "q2", "s" * 900, "q3"))
    assert [(r.name, r.reusable_tokens) for r in ranks] == [("c", long.tokens), ("a", short.tokens), ("b", 0)]
    assert not ranks[0].estimate


def test_memory_is_ahead_of_another_nodes_disk(fleet):
    fleet.tell("a", checkpoints=(saved("q", "r"),))
    fleet.send(talk("q", "r", "long" * 5000), to="b")
    best = fleet.rank(talk("q", "r", "long" * 5000, "s", "next"))[0]
    assert (best.name, best.estimate) == ("b", True)
    assert best.reusable_tokens == pytest.approx(saved("q", "r", "long" * 5000).tokens, rel=0.01)


@pytest.mark.parametrize(
    "turns", [("q", "r", "q2", "rewritten", "q3"), ("q", "r", "q2"), ("q", "edited", "q2", "s", "q3")]
)
def test_a_rewritten_or_repeated_conversation_stays(fleet, turns):
    fleet.tell("a", checkpoints=(saved(),))
    fleet.send(talk("q", "r", "q2"), to="b")
    fleet.tell("b", open=1)
    assert fleet.send(talk(*turns)) == "b"


def test_a_shared_system_prompt_breaks_only_a_tie(fleet):
    fleet.tell("b", checkpoints=(saved(),))
    assert fleet.rank(talk("first"))[0].reusable_tokens == saved().tokens
    assert [fleet.send(talk(f"question {n}")) for n in range(3)] == ["b", "a", "c"]
    spread = Counter(fleet.send(talk(f"more {n}")) for n in range(9))
    assert min(spread[name] for name in "abc") >= 1


def test_a_burst_of_equal_requests_spreads_before_any_node_reports(fleet):
    assert Counter(fleet.send(talk("hi"), begins=False) for _ in range(9)) == dict.fromkeys("abc", 3)


def test_cold_requests_go_by_load_and_health(fleet):
    fleet.tell("a", open=1)
    fleet.tell("b", unfit="draining")
    assert [rank.name for rank in fleet.rank(talk("q"))] == ["c", "a", "b"]
    assert [rank.name for rank in fleet.rank(talk("q"), connections={"a": 1, "c": 4})] == ["a", "c"]


def test_an_unreachable_node_ranks_last_and_is_the_last_resort(fleet):
    fleet.tell("a", checkpoints=(saved("q", "r"),), unknown="unreachable")
    fleet.tell("b", checkpoints=(saved("q", "r"),), unfit="hung")
    request = talk("q", "r", "q2")
    assert [rank.name for rank in fleet.rank(request)] == ["c", "b", "a"]
    fleet.tell("c", unfit="stopped")
    assert choose(fleet.rank(request)).name == "a"
    fleet.tell("a", unknown=None, unfit="starting")
    assert choose(fleet.rank(request)) is None


def test_a_context_that_is_too_small_ranks_after_a_cold_node(fleet):
    fleet.tell("a", checkpoints=(saved("q", "r"),), ctx=20_000)
    ranks = fleet.rank(talk("q", "r", "long" * 10_000))
    assert ranks[-1].name == "a"
    assert "will not fit" in ranks[-1].to_api().explanation


@pytest.mark.parametrize("loss", ["restart", "someone else's request"])
def test_what_a_node_lost_is_forgotten(fleet, loss):
    fleet.send(talk("q"), to="a")
    assert fleet.rank(talk("q", "r", "q2"))[0].name == "a"
    fleet.tell("a", pid=2) if loss == "restart" else fleet.begin("a")
    last = fleet.rank(talk("q", "r", "q2"))[-1]
    assert (last.name, last.reusable_tokens) == ("a", 0)


def test_a_conversation_with_an_unknown_preamble_stays_while_its_node_may_have_saved_it(fleet):
    fleet.send(talk("q", tools=TOOLS), to="a")
    fleet.send(talk("another" * 2000), to="a", begins=False)
    fleet.begin("a", saved("q", "r", before="the server's own words"))
    request = talk("q", "r", "q2", tools=TOOLS)
    best = fleet.rank(request)[0]
    assert (best.name, best.estimate) == ("a", True)
    fleet.tell("a", checkpoints=())
    assert fleet.rank(request)[-1].name == "a"


def test_each_node_is_matched_in_its_own_builds_words(fleet):
    for name in "bc":
        file = saved("q", "r", before=f'<{name}>{{"name": "read"}}</>\n\n')
        fleet.tell(name, template=Template(f"<{name}>", "</>"), checkpoints=(file,))
    ranks = fleet.rank(talk("q", "r", "q2", tools=TOOLS))
    assert {rank.name for rank in ranks if rank.reusable_tokens} == {"b", "c"}


@pytest.mark.parametrize(
    ("path", "request_"),
    [
        ("/v1/messages", {"messages": [{"content": [{"type": "tool_result", "tool_use_id": "call_7"}]}]}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "call_id": "call_7", "output": "ok"}]}),
    ],
)
def test_a_bare_tool_result_goes_to_the_node_that_made_the_call(fleet, path, request_):
    request = RoutedRequest(json.dumps(request_).encode(), path)
    fleet.send(talk("q"), to="c")
    assert fleet.rank(request)[0].name == "c"
    fleet.tell("a", calls=(call_digest(b"call_6"),))
    fleet.tell("b", calls=(call_digest(b"call_7"),), open=5)
    assert fleet.rank(request)[0].name == "b"


def test_a_responses_conversation_stays(fleet):
    items = [{"role": "user", "content": "q"}]
    fleet.send(RoutedRequest(json.dumps({"input": items}).encode(), "/v1/responses"), to="b")
    items += [{"type": "function_call", "call_id": "c"}, {"type": "function_call_output", "call_id": "c"}]
    assert fleet.rank({"input": items})[0].name == "b"


@pytest.mark.parametrize("first", ["q", "long" * 50_000], ids=["in a later turn", "in the first turn"])
def test_a_cut_off_body_is_routed_by_its_start(fleet, first):
    def cut(*turns, at):
        body = json.dumps(talk(*turns)).encode()
        return RoutedRequest(body[:at], "/v1/chat/completions", len(body))

    fleet.send(cut(first, "r", "x" * 200_000, at=150_000), to="b")
    assert fleet.rank(cut(first, "r", "x" * 200_000, "s", "next", at=149_990))[0].name == "b"


def test_a_body_that_is_cut_off_anywhere_is_known_by_its_whole_messages():
    turns = talk("q 缓存", "r", "q2", "r2", "q3")
    body = json.dumps(turns | {"stream": True}, ensure_ascii=False).encode()
    whole, lengths = RoutedRequest(body).digests, set()
    for end in range(body.index(b'"r"'), len(body)):
        digests = RoutedRequest(body[:end], "/v1/chat/completions", len(body)).digests
        assert digests == whole[: len(digests)]
        lengths.add(len(digests))
    assert lengths == {1, 2, 3, 4, 5}


def test_a_cut_off_body_matches_checkpoints(fleet):
    fleet.tell("c", checkpoints=(saved("q", "r"),))
    body = json.dumps(talk("q", "r", "x" * 9000)).encode()
    best = fleet.rank(RoutedRequest(body[:-4000], "/v1/chat/completions", len(body)))[0]
    assert (best.name, best.reusable_tokens) == ("c", saved("q", "r").tokens)


def test_vllm_nodes_rank_among_the_others(fleet):
    fleet.tell("a", checkpoints=(saved("q", "r"),))
    scores = {"b": Score(20_000, 20_000, 21_000, "full"), "c": Score(0, 0, None, "no event stream")}
    assert [rank.name for rank in fleet.rank(talk("q", "r", "q2"), scores=scores)] == ["b", "a", "c"]


def test_memory_is_bounded(fleet, monkeypatch):
    monkeypatch.setattr(affinity, "MOST_REQUESTS", 10)
    for number in range(100):
        fleet.send({"messages": [{"content": str(number)}]}, begins=False)
    assert len(fleet.router.affinity._requests) == 10


def test_any_bytes_get_a_node(fleet):
    picks = random.Random(7)
    call = {"id": "c", "function": {"name": "read", "arguments": '{"a": [1]}'}}
    turns = [{"content": "é\ud800"}, {"role": "assistant", "tool_calls": [call]}, {"tool_call_id": "c"}]
    whole = json.dumps({"input": [{"type": [1]}, 2], "messages": turns, "tools": TOOLS}).encode()
    for _ in range(1500):
        body = bytearray(whole[: picks.choice([len(whole), picks.randrange(len(whole))])])
        for _ in range(picks.randrange(3) if body else 0):
            body[picks.randrange(len(body))] = picks.choice(b'"{}[],:\\0\xff')
        path = picks.choice([None, "/v1/chat/completions", "/v1/messages", "/v1/responses", "/x"])
        assert fleet.send(RoutedRequest(bytes(body), path, picks.choice([None, len(whole)]))) in "abc"


def test_a_silent_node_is_not_said_to_be_cold(fleet):
    fleet.tell("a", unknown="unreachable")
    reasons = {rank.name: rank.reasons for rank in fleet.rank(talk("q"))}
    assert (reasons["a"], reasons["b"]) == (["unreachable"], ["nothing cached"])


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"messages": []}, "/v1/chat/completions"),
        ({"messages": [], "system": "Be brief."}, "/v1/messages"),
        ({"input": "x"}, "/v1/responses"),
        ({"prompt": "x"}, "/v1/completions"),
    ],
)
def test_a_dry_run_takes_the_path_that_the_body_is_for(fields, path):
    assert RoutedRequest(json.dumps(fields).encode()).path == path
