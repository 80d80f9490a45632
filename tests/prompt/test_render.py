import json
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from ds4ctl.errors import BadInput
from ds4ctl.prompt.checkpoint_texts import read_template, read_text
from ds4ctl.prompt.counter import count_by_part
from ds4ctl.prompt.matching import Rules, best_hit, prefixes
from ds4ctl.prompt.rawjson import MAX_BYTES
from ds4ctl.prompt.render import known_text, render
from ds4ctl.prompt.request import read_request
from ds4ctl.prompt.template import BEGIN, MAX_EFFORT_CTX, USER, Template, from_prompts, from_source
from tests.prompt.bodies import random_body
from tests.prompt.replays import checkpoints_in, request_for
from tests.support.captures import restore_cache
from tests.support.checkpoints import write_checkpoint

# Bodies from `random_body`, with the prompt tokens that ds4-server 8d57664 reported with the V4 vocabulary.
CASES = list(map(json.loads, (Path(__file__).parent / "request-cases.jsonl").read_bytes().splitlines()))
TEMPLATE = Template(
    "## Tools\n\nUse ｜DSML｜.\n\n### Available Tool Schemas\n\n",
    "\n\nThat is all.",
    "Reasoning Effort: lots.\n\n",
)


def text_of(body, template=TEMPLATE, ctx=None, **options):
    return known_text(render(read_request(body, **options), template, ctx))


def test_counts_equal_the_servers(tmp_path, tokenizer):
    cache = restore_cache("may-mixed", tmp_path)
    template = replace(
        read_template(cache, checkpoints_in(cache)), mends_surrogates=False, has_late_rules=False
    )
    for case in CASES:
        request = read_request(case["body"].encode())
        assert count_by_part(render(request, template), tokenizer).tokens == case["prompt_tokens"], case
        guessed = count_by_part(
            render(request, Template(mends_surrogates=False, has_late_rules=False)), tokenizer
        )
        assert abs(guessed.tokens - case["prompt_tokens"]) <= guessed.margin
        assert bool(guessed.margin) == bool(request.tools)


@pytest.mark.parametrize("era", ["original", "guard", "may", "august"])
def test_a_replayed_request_hits_the_servers_own_file(tmp_path, era):
    cache = restore_cache(f"{era}-mixed", tmp_path)
    checkpoints = checkpoints_in(cache)
    template, texts = read_template(cache, checkpoints), []
    for checkpoint in checkpoints:
        texts.append(text := read_text(cache, checkpoint.name).decode())
        rendered = text_of(request_for(text, template), template)
        # One build went on from a tool call in its memory with no end marker, which no request renders to.
        assert (checkpoint in prefixes(rendered, checkpoints)) == (f"tool_calls>{USER}" not in text)
    assert any("<tool_result>" in text for text in texts)


def test_a_hit_is_the_longest_that_the_server_would_load(tmp_path):
    short, long = (write_checkpoint(tmp_path, text, tokens=len(text)).name for text in ("a" * 600, "a" * 900))
    write_checkpoint(tmp_path, "a" * 899 + "b")
    write_checkpoint(tmp_path, "a" * 1001)
    text, files = b"a" * 1000, checkpoints_in(tmp_path)
    assert best_hit(text, files, Rules()).name == long
    assert best_hit(text[:899], files, Rules(ctx=4096)).name == short
    for rules in (Rules(ctx=4095), Rules(min_tokens=901), Rules(model_ids=(1,))):
        assert best_hit(text, files, rules) is None


@pytest.mark.parametrize(
    "tool",
    [
        b'{"function" : %s}',
        b'{"type":"function","function":%s}',
        b'{"type": "function", "function": %s, "strict": true}',
        b'{"type": "function", "function": {}, "function": %s}',
    ],
)
def test_tools_keep_the_clients_bytes(tool):
    schema = b'{ "name":"r\\u00e9ad",\n"n": 1.50 }'
    request = read_request(b'{"messages": [], "tools": [%s]}' % tool % schema)
    assert request.tools == [("réad", schema.decode())]
    assert schema in known_text(render(request, TEMPLATE))


def test_invalid_bytes_and_lone_surrogates():
    assert b"caf\xe9" in text_of(b'{"messages": [{"content": "caf\xe9"}]}')
    body = b'{"messages": [{"content": "\\ud83d \\udc80"}]}'
    assert b"\xef\xbf\xbd \xed\xb2\x80" in text_of(body)
    assert b"\xed\xa0\xbd \xed\xb2\x80" in text_of(body, Template(mends_surrogates=False))


def test_maximum_effort_needs_a_large_context():
    body = b'{"reasoning_effort": "max", "messages": [{"content": "x"}]}'
    assert text_of(body, ctx=MAX_EFFORT_CTX).startswith((BEGIN + TEMPLATE.effort + USER).encode())
    assert text_of(body, ctx=MAX_EFFORT_CTX - 1).startswith((BEGIN + USER).encode())


def test_damaged_bodies_are_read_or_refused():
    chance, refused = random.Random(1), 0
    for _ in range(1500):
        body = bytearray(random_body(chance, chance.choice(["openai", "anthropic"])))
        at = chance.randrange(len(body))
        body[at : at + chance.randrange(30)] = chance.choice(
            [b"", b"7", b"[]", b"{}", b'"', b"null", b"\xff"]
        )
        try:
            assert text_of(bytes(body)).startswith(BEGIN.encode())
        except BadInput:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: b" " * (MAX_BYTES + 1), "over 64 MiB"),
        (lambda: b'{"messages": [' + b"[" * 500_000, "nested too deeply"),
        (lambda: b'{"messages": [], "x": [' + b"0," * 2_000_000 + b"0]}", "2,000,000 commas"),
        (lambda: b'{"messages": [' + b"{}," * 100_001 + b"{}]}", "100,000 entries"),
        (lambda: b'{"messages": [\n{"role": oops}]}', "line 2, column 10"),
        (lambda: b'{"messages": [3]}', r"messages\[0\]"),
        (lambda: b'{"messages": [], "reasoning_effort": "huge"}', "reasoning effort"),
        (lambda: b'{"input": "main.js", "output": "out.js"}', "`messages` list"),
        (lambda: b" \n", "is empty"),
        (lambda: b'```json\n{"messages": []}\n```', "code fence"),
        (lambda: b'// saved on Monday\n{"messages": []}', "a comment"),
    ],
)
def test_refusals(make, why):
    with pytest.raises(BadInput, match=why):
        read_request(make())


def test_brackets_in_strings_are_not_structure():
    content = '[{,\\"' * 400_000
    assert content.encode() in text_of(json.dumps({"messages": [{"content": content}]}).encode())


@pytest.mark.parametrize("is_early", [False, True])
def test_a_template_is_learned_from_a_prompt(is_early):
    template = replace(
        TEMPLATE,
        tools_first=not is_early,
        escapes_results=is_early,
        mends_surrogates=not is_early,
        has_late_rules=not is_early,
    )
    messages = [{"role": "system", "content": "## Tools\n\nare fine."}, {"content": "x"}]
    body = json.dumps(
        {"reasoning_effort": "max", "tools": [{"a": 1}, {"b": 2}], "messages": messages}, indent=1
    )
    prompt = text_of(body.encode(), template, MAX_EFFORT_CTX)
    assert from_prompts([(prompt, MAX_EFFORT_CTX)]) == template
    assert from_prompts([(prompt[: prompt.index(b"is all")], MAX_EFFORT_CTX)]).closing is None


def test_a_template_is_read_from_source(tmp_path):
    assert from_source(tmp_path) == Template()
    (tmp_path / "ds4_server.c").write_text(
        "static void append_tools_prompt_text(buf *b, const char *s) {\n"
        '    put(b, "## Tools\\n\\n"\n  "Say \\"hi\\".\\n");\n    put(b, s);\n    put(b, "\\n\\nEnd.");\n}\n'
    )
    (tmp_path / "ds4.c").write_text('char DS4_REASONING_EFFORT_MAX_PREFIX[] =\n "Try; " "hard.\\n";\n')
    found = from_source(tmp_path)
    assert (found.preamble, found.closing, found.effort) == (
        '## Tools\n\nSay "hi".\n',
        "\n\nEnd.",
        "Try; hard.\n",
    )


def test_rendering_and_matching_need_no_tokenizer():
    modules = "ds4ctl.prompt.render, ds4ctl.prompt.checkpoint_texts"
    code = f"import sys, {modules}; sys.exit('tiktoken' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("other", [b'"x": 1', b'"input": {"k": ["decoy"]}'])
@pytest.mark.parametrize("comma", [b",", b" "])
def test_nested_arguments_keep_the_clients_spelling(other, comma):
    spellings = [b'["\\u00e9",1.50]', '["é",1.50]'.encode(), b'{"a b":"\\/","a b":null}']
    calls = [
        b'{"role": "assistant", "content": [{"type": "tool_use", "input": {%s, "k": %s}}]}'
        % (other, spelling.replace(b",", b" ,\n"))
        for spelling in spellings
    ]
    text = text_of(b'{"messages": [%s]}' % comma.join(calls))
    assert re.findall(b'name="k" string="false">([^<]*)<', text) == spellings
