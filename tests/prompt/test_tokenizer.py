import json
import random

import pytest

from ds4ctl.ds4.families.deepseek_v4 import FAMILY as V4
from ds4ctl.errors import BadInput
from ds4ctl.prompt.counter import count_parts, hazards
from ds4ctl.prompt.long_text import SAMPLE_BYTES, estimate, trim
from ds4ctl.prompt.template import USER
from ds4ctl.prompt.tokenizer import Tokenizer
from ds4ctl.prompt.vocabulary import read_vocabulary
from tests.prompt.vocabularies import v4_arrays, write_gguf
from tests.support.captures import DATA

CASES = json.loads((DATA / "token-cases.json").read_bytes())["cases"]
BITS = [
    "the",
    " cache",
    "  ",
    "\r\n",
    "\n",
    "12345",
    "->",
    "缓存",
    "の",
    "é",
    "𓀀",
    "\ufeff",
    "\x01",
    *V4.special_tokens,
]
PROSE = b"The cache filled up at 14:05, so the next turn took far longer than the one before it.\n"


def random_text(chance, most=200):
    return "".join(chance.choices(BITS, k=chance.randrange(most))).encode()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_ids_equal_the_servers(tokenizer, case):
    assert tokenizer.encode(case["text"].encode()) == case["ids"]


def test_an_invalid_byte_changes_nothing_before_it(tokenizer):
    chance = random.Random(1)
    for _ in range(200):
        text = random_text(chance) + b"\n7"
        assert tokenizer.encode(text + b"\xff") == tokenizer.encode(text) + tokenizer.encode(b"\xff")


def test_every_byte_is_in_one_token(tokenizer):
    text = random.Random(2).randbytes(50_000)
    assert sum(tokenizer.sizes(text)) == len(text)


def test_a_run_too_long_for_tiktoken_is_counted_and_warned_of(tokenizer):
    text = b"x" + b" " * 1_200_000
    assert sum(tokenizer.sizes(text)) == len(text)
    assert "starts at byte 1." in hazards(text)[0]
    assert hazards(PROSE * 1000) == []


def test_an_alias_is_its_marker(vocabulary, tokenizer):
    aliased = Tokenizer(vocabulary, [("<|user|>", USER)])
    assert aliased.encode(b"<|user|>") == [128803] != tokenizer.encode(b"<|user|>")


def test_other_families_are_refused(tmp_path):
    tokens, merges = v4_arrays()
    for options, why in [
        ({"family": "llama"}, "family is 'llama'"),
        ({"tokens": [token for token in tokens if "DSML" not in token]}, "lacks ｜DSML｜"),
        ({"tokens": list(V4.special_tokens)}, "not a byte-level BPE"),
        ({"merges": merges[1::-1]}, "do not rise"),
    ]:
        with pytest.raises(BadInput, match=why):
            read_vocabulary(write_gguf(tmp_path / "other.gguf", **options))


def test_parts_add_up_wherever_they_are_cut(tokenizer):
    chance = random.Random(3)
    for _ in range(300):
        text = random_text(chance)
        cuts = sorted(chance.choices(range(len(text) + 1), k=4))
        parts = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert sum(count_parts(parts, tokenizer)) == len(tokenizer.encode(text))
    assert count_parts([b"one two", b"", b" three", b"<think> four"], tokenizer) == [2, 0, 1, 2]


class Watched:
    """A text that repeats to any length, and notes how much of it is read."""

    def __init__(self, length):
        self.length, self.read = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, span):
        places = range(*span.indices(self.length))
        self.read += len(places)
        return bytes(PROSE[at % len(PROSE)] for at in places)


def test_an_estimate_reads_a_bounded_sample(tokenizer):
    text = Watched(len(PROSE) * 10**9)
    assert estimate(text, tokenizer) == pytest.approx(len(tokenizer.encode(PROSE)) * 10**9, rel=0.03)
    assert text.read < 1.1 * SAMPLE_BYTES


def test_an_estimate_sees_the_middle(tokenizer):
    text = PROSE * 500 + random.Random(4).randbytes(200_000).hex().encode() + PROSE * 500
    assert estimate(text, tokenizer) == pytest.approx(len(tokenizer.encode(text)), rel=0.03)


def test_a_trim_fits_and_keeps_whole_characters(tokenizer):
    chance = random.Random(5)
    for _ in range(400):
        text, limit = random_text(chance, 400), chance.choice([0, 1, 2, 5, 30, 100, 300])
        result = trim(text, limit, lambda: tokenizer)
        tokens = len(tokenizer.encode(result.text.decode().encode()))
        if len(tokenizer.encode(text)) <= limit:
            assert result.text == text
        else:
            assert limit - 10 <= tokens == result.tokens <= limit
        if result.omitted_bytes and limit >= 30:
            head, tail = result.text.split(b"\n[... %d bytes left out ...]\n" % result.omitted_bytes)
            assert (
                head
                and tail
                and (text[: len(head)], text[len(head) + result.omitted_bytes :]) == (head, tail)
            )


def test_a_trim_counts_only_when_it_must_and_reads_only_the_ends(tokenizer):
    assert trim(PROSE, len(PROSE), pytest.fail).text == PROSE
    assert trim("𓀀".encode() * 100, 100, lambda: tokenizer).omitted_bytes
    text = Watched(10**12)
    assert trim(text, 100, lambda: tokenizer).tokens <= 100
    assert text.read < 5000
