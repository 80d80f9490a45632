import random

import pytest

from ds4ctl.prompt import tokenizer as module

ALPHABETS = {
    "prose": ["the ", "cache", " server", ".\n", "  ", "\t", "!x", "é", "中文", "2026", "<think>"],
    "digits": list("0123456789"),
    "one word": list("abcdefgh"),
    "one letter": ["a"],
    "spaces": [" "],
    "no ASCII": list("中文の字é😀"),
    "invalid": ["a", " ", "\udce4", "\udcb8", "\udcff", "1"],
}


@pytest.mark.parametrize("alphabet", ALPHABETS.values(), ids=ALPHABETS)
def test_a_long_text_is_merged_in_windows_and_gives_the_same_tokens(tokenizer, monkeypatch, alphabet):
    text = "".join(random.Random(0).choices(alphabet, k=16_000)).encode(errors="surrogateescape")
    monkeypatch.setattr(module, "WINDOW_BYTES", len(text))
    whole, sizes = tokenizer.encode(text), tokenizer.sizes(text)
    monkeypatch.setattr(module, "WINDOW_BYTES", 5000)
    merged, encode = [], tokenizer._encode_stretch
    monkeypatch.setattr(tokenizer, "_encode_stretch", lambda part: merged.append(len(part)) or encode(part))
    assert (tokenizer.encode(text), tokenizer.sizes(text)) == (whole, sizes)
    assert tokenizer.count(text) == len(whole)
    assert max(merged) <= 5000
