"""ds4 from September 2026 on. The right answers were read from its source, which has not been run."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ds4ctl.prompt.divergence.compare import compare
from ds4ctl.prompt.matching import Rules
from ds4ctl.prompt.render import known_text, render
from ds4ctl.prompt.request import read_request
from ds4ctl.prompt.template import from_source
from ds4ctl.prompt.tokenizer import Tokenizer
from ds4ctl.prompt.vocabulary import read_vocabulary
from ds4ctl.queries.prompt_report import check_report, count_report
from ds4ctl.routing.affinity import NodeState
from ds4ctl.routing.node_report import NodeReport, encode_report, read_report
from ds4ctl.routing.request import RoutedRequest
from ds4ctl.routing.router import Router
from tests.prompt.replays import checkpoints_in
from tests.prompt.vocabularies import write_small_gguf
from tests.support.captures import DATA
from tests.support.checkpoints import write_checkpoint

LATE = from_source(DATA / "late/template")
EARLIER = replace(LATE, has_late_rules=False)
RULES = "Be brief. " * 30


def body(name):
    return (DATA / f"late/requests/{name}.json").read_bytes()


def text_of(name, template):
    return known_text(render(read_request(body(name)), template)).decode()


def server(tokenizer, cache=None):
    return SimpleNamespace(
        tokenizer=tokenizer, template=LATE, ctx=4096, rules=Rules(), cache=cache, prefill_speed=None
    )


def test_the_preamble_is_read_beside_that_of_v41():
    assert (LATE.preamble, LATE.closing, LATE.effort, LATE.has_late_rules) == (
        "## Tools\n\nOlder words.\n\n### Available Tool Schemas\n\n",
        "\n\nClosing words.",
        "Reasoning Effort: made-up words.\n\n",
        True,
    )


@pytest.mark.parametrize(
    ("name", "late", "earlier"),
    [
        ("blank-reasoning", "<think></think>", "<think> </think>"),
        ("template-kwargs", "x<｜Assistant｜></think>", "<think>plan</think>"),
        ("template-kwargs", "result><｜Assistant｜></think>", "result><｜Assistant｜><think>"),
        ("escaped-result", "a &amp;lt;/tool_result> b", "a &lt;/tool_result> b"),
    ],
)
def test_rules_that_depend_on_the_build(name, late, earlier, tokenizer):
    assert late in text_of(name, LATE) and earlier in text_of(name, EARLIER)
    assert count_report(body(name), server(tokenizer), sampled=False).estimate


def test_a_numeric_effort_is_accepted_and_an_image_is_not_counted(tokenizer):
    numeric, image = (
        count_report(body(name), server(tokenizer), False) for name in ("numeric-effort", "image")
    )
    assert (numeric.tokens, numeric.estimate) == (5, False)
    assert image.estimate and "1 image are not counted" in image.notes[0]


@pytest.mark.parametrize("architecture", ["deepseek41", "qwen4exp", "glm-dsa"])
def test_counts_for_other_families_are_labelled(architecture, tmp_path):
    model = write_small_gguf(tmp_path / "m.gguf", family=architecture)
    target = server(Tokenizer(read_vocabulary(model)), cache=(tmp_path, []))
    text, check = count_report(b"one two", target, False), check_report(body("tools"), target, False)
    assert (text.tokens, text.estimate, check.estimate) == (2, True, True)
    assert (check.fits, check.cached_tokens) == (True, None)


def ranked(request, **nodes):
    router = Router()
    for name, report in nodes.items():
        router.nodes[name] = NodeState()
        router.nodes[name].on_report(read_report(json.dumps(encode_report(report)).encode()))
    return router.rank(RoutedRequest(request), 0)


def test_routing_finds_a_late_builds_checkpoint_or_says_that_it_cannot_tell(tmp_path):
    write_checkpoint(tmp_path, text_of("tools", LATE), tokens=339)
    node = NodeReport(checkpoints=tuple(checkpoints_in(tmp_path)), template=LATE)
    assert ranked(body("tools"), a=node)[0].reusable_tokens == 339
    for blind in (NodeReport(checkpoints=node.checkpoints), replace(node, is_rendered=False)):
        [rank] = ranked(body("tools"), a=blind)
        assert rank.estimate and "cannot be matched" in rank.reasons[0]
    # A conversation that is under way goes where it may be cached, rather than where it cannot be.
    first, second = ranked(body("escaped-result"), cold=NodeReport(), other=replace(node, is_rendered=False))
    assert (first.name, second.reasons) == ("other", ["nothing cached"])


def qwen(system=RULES, reply="Hello.", reasoning="", result="ok", effort="", tools=("ls", "cat")):
    schemas = "".join(f'\n{{"name": "{name}"}}' for name in tools)
    block = f"# Tools\n\n<tools>{schemas}\n</tools>\n\nCall.\n\n<IMPORTANT>\nObey.\n</IMPORTANT>\n\n"
    turns = [
        f"system\n{effort and f'Reasoning effort is set to {effort}. '}\n\n{block}{system}",
        "user\nHi",
        f"assistant\n<think>\n{reasoning}\n</think>\n\n{reply}",
        f"user\n<tool_response>\n{result}\n</tool_response>",
    ]
    return "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)


def v41(effort=75, system=RULES):
    return f"<｜begin▁of▁sentence｜><｜System｜>Reasoning Effort: {effort} (words)\n\n{system}<｜User｜>Hi"


@pytest.mark.parametrize(
    ("a", "b", "cause", "part"),
    [
        (qwen(), qwen(reply="Good day."), "edited-reply", "reply"),
        (qwen(), qwen(reasoning="Hm."), "dropped-reasoning", "reasoning"),
        (qwen(), qwen(result="no"), "changed-tool-result", "tool-result"),
        (qwen(), qwen(tools=("cat", "ls")), "reordered-tools", "tools"),
        (qwen(effort="low"), qwen(effort="xhigh"), "changed-thinking", "system"),
        (qwen(f"Now: 09:15:00. {RULES}"), qwen(f"Now: 09:16:30. {RULES}"), "timestamp", "system"),
        (v41(), v41(effort=100), "changed-thinking", "system"),
        (v41(), v41(system=f"{RULES}\n\nBe kind."), "edited-system", "system"),
        (v41(), qwen(), "another-conversation", "system"),
    ],
    ids=range(9),
)
def test_divergence_in_each_familys_markers(a, b, cause, part):
    found = compare(a.encode(), b.encode())
    assert (found.cause, found.part) == (cause, part)
