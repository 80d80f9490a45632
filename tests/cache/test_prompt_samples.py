import json
import random

import pytest

from ds4ctl.cache.eviction.prompt_samples import match_text, prompt_samples
from ds4ctl.cache.eviction.queue import Match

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
