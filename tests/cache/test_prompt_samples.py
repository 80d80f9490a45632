import json
import random
from types import SimpleNamespace

import pytest

from ds4ctl.cache.eviction.prompt_samples import match_text, prompt_samples
from ds4ctl.cache.eviction.queue import Match, place_in_queue

TEMPLATES = ("<｜User｜>{}<｜end▁of▁sentence｜>", "<|im_start|>user\n{}<|im_end|>\n", "### Turn\n{}\n")
BOILERPLATE = " Whenever you read a file, consider whether it is safe to run."


def texts_of(rng, count):
    words = ["def", "größe", "文件", '"quoted"', "\n", *(f"name{n}" for n in range(500))]
    return [" ".join(rng.choices(words, k=rng.randint(60, 900))).strip() + BOILERPLATE for _ in range(count)]


def body_of(api, system, turns):
    blocks = [[{"type": "text", "text": text}] for text in turns]
    bodies = {
        "chat": {"messages": [{"role": "user", "content": text} for text in (system, *turns)]},
        "messages": {"messages": [{"content": block} for block in blocks], "system": system},
        "responses": {"input": [{"output": text} for text in turns], "instructions": system},
    }
    return json.dumps({"tools": [{"name": "read", "description": "Reads."}], **bodies[api]}).encode()


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
@pytest.mark.parametrize("seed", range(10))
def test_a_prompt_matches_its_own_checkpoints_only(api, seed):
    rng = random.Random(seed)
    template, (system, *turns) = rng.choice(TEMPLATES), texts_of(rng, 21)
    samples = prompt_samples(body_of(api, system, turns))

    def render(texts):
        return ("tool schemas " * 4000 + "".join(map(template.format, [system, *texts]))).encode()

    whole = render(turns)
    assert match_text(samples, render(turns[:18]), True) is Match.WHOLE
    assert match_text(samples, whole[: rng.randint(len(render([])), len(whole))], False) is Match.WHOLE
    assert match_text(samples, render([*turns[:17], "Another reply. " * 20]), True) is Match.ALL_BUT_THE_END
    assert match_text(samples, render(texts_of(rng, 18)), True) is Match.NONE


@pytest.mark.parametrize(
    "body", [b"", b"[1", b"null", b'{"messages": 3}', b"\xff", b"[" * 100_000], ids=range(6)
)
def test_a_body_that_is_no_request_matches_nothing(body):
    assert match_text(prompt_samples(body), b"text", False) is Match.NONE


def test_of_checkpoints_that_all_end_with_a_tool_call_the_last_two_are_awaited():
    chain = [SimpleNamespace(children={})]
    for _ in range(3):
        chain.insert(0, SimpleNamespace(children={"next": chain[0]}))
    request = SimpleNamespace(match=lambda _: Match.ALL_BUT_THE_END)
    assert [place_in_queue([request], node) for node in chain] == [None, None, 0, 0]


def test_short_messages_after_a_checkpoints_end_do_not_spoil_its_match():
    system, *later = texts_of(random.Random(0), 9)
    samples = prompt_samples(body_of("chat", system, [turn for text in later for turn in (text, "ok")]))
    assert match_text(samples, f"{system} <call>look, look, look</call>".encode(), True) is Match.WHOLE
