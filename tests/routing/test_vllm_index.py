import json
import pickle
import random
from array import array
from pathlib import Path

import msgspec
import pytest

from ds4ctl.routing.vllm import rules, wire
from ds4ctl.routing.vllm.index import BlockIndex
from ds4ctl.routing.vllm.node import judge
from tests.support.soak import variants
from tests.support.vllm import payload, removed, stored

RULES = {"longest_prefix": "longest-prefix", "hybrid_model": "hybrid-model", "engine_reuse": "reusable"}
CASES = json.loads((Path(__file__).parents[1] / "data" / "scorer-cases.json").read_text())["cases"]
PROMPT = list(range(100, 133))


def apply(index, *events):
    for raw in wire.batch(payload(*events)).events:
        list(index.applying(wire.event(raw)))
    return index


def index_of(*events, **limits):
    return apply(BlockIndex(**limits), *events)


def score(index, tokens=PROMPT, rule="reusable", windows=None, model=None, salt=None):
    match = rules.Match(list(index.matching(tokens, model, salt)), index.block_size or 1, len(tokens))
    return judge(match, rules.groups_of(windows, index.groups), rule)


def reuse(index, tokens=PROMPT, **options):
    return score(index, tokens, **options).reusable_tokens


@pytest.mark.parametrize("case", [c for c in CASES if c["rule"] in RULES], ids=lambda case: case["name"])
def test_the_recorded_cases(case):
    assert case["tier_weights"] == rules.TIER_WEIGHTS
    size, tokens = case["block_size"], list(range(case["request_tokens"]))
    windows = case["windows"] and [window or 0 for window in case["windows"]]
    for name, runs in case["nodes"].items():
        # Everything is stored on each tier, and then evicted group by group, as on a real node.
        index = BlockIndex()
        for tier in {run["tier"] for run in runs}:
            for group, window in enumerate(windows or [0]):
                where = {"size": size, "group": group, "medium": tier.upper()}
                lost = set(range(case["request_blocks"]))
                for run in runs:
                    if run["tier"] == tier and group in run["groups"]:
                        lost -= set(range(run["blocks"][0], run["blocks"][1] + 1))
                whole = stored(tokens[: case["request_blocks"] * size], window=window, **where)
                apply(index, whole, removed(tokens, lost, **where))
        result = score(index, tokens, RULES[case["rule"]], windows)
        unit = 1 if case["rule"] == "engine_reuse" else size
        assert result.score / unit == pytest.approx(case["expect"][name], abs=1e-4), name


def brute_reuse(held, tokens, windows, size):
    def has(group, end):
        return any((tuple(tokens[:end]), group, tier) in held for tier in ("GPU", "CPU"))

    for length in reversed(range(0, len(tokens), size)):
        ends = list(range(length, 0, -size))
        needed = [ends[: -(-(window - 1) // size)] if window else ends for window in windows]
        if all(has(group, end) for group, wanted in enumerate(needed) for end in wanted):
            return length
    return 0


def brute_prefix(held, tokens, size):
    total = 0
    for end in range(size, len(tokens) + 1, size):
        tiers = {tier for prefix, _, tier in held if prefix == tuple(tokens[:end])}
        if not tiers:
            break
        total += 1 if "GPU" in tiers else 0.8
    return total


@pytest.mark.parametrize("seed", [*range(9), *variants(*range(9, 30))])
def test_the_index_agrees_with_brute_force(seed):
    rng, size = random.Random(seed), 2
    windows = rng.sample([0, 0, 1, 3, 4, 8], rng.randint(1, 3))
    prompts = [[7] * rng.randint(0, 6) + rng.choices([1, 2], k=rng.randint(4, 9)) for _ in range(4)]
    index, held, seen = BlockIndex(), set(), set()
    for _ in range(120):
        tokens, tier, roll = rng.choice(prompts), rng.choice(["GPU", "GPU", "CPU"]), rng.random()
        prefixes = [tuple(tokens[:end]) for end in range(size, len(tokens) + 1, size)]
        if roll < 0.55:
            first = rng.choice([0, *(n for n in range(1, len(prefixes)) if prefixes[n - 1] in seen)])
            blocks = range(first, len(prefixes))
            seen.update(prefixes[first:])
            dense = rng.randrange(len(windows))
            for group in rng.sample(range(len(windows)), len(windows)):
                only = blocks if group == dense else sorted(rng.sample(blocks, rng.randint(1, len(blocks))))
                where = {"size": size, "group": group, "medium": tier}
                apply(index, stored(tokens, first=first, only=only, window=windows[group], **where))
                held |= {(prefixes[n], group, tier) for n in only}
        elif roll < 0.98:
            blocks = rng.sample(range(len(prefixes)), 2)
            groups = rng.sample(range(len(windows)), rng.randint(0, len(windows)))
            named = groups[0] if len(groups) == 1 else groups or None
            apply(index, removed(tokens, blocks, size=size, group=named, medium=tier))
            held -= {(prefixes[n], group, tier) for n in blocks for group in groups or range(len(windows))}
        else:
            apply(index, {"type": "AllBlocksCleared"})
            held, seen = set(), set()
        assert len(index) == len({prefix for prefix, _, _ in held})
        assert index.group_blocks(0) == len({prefix for prefix, group, _ in held if group == 0})
        for prompt in prompts:
            expected = brute_reuse(held, prompt, windows, size)
            if windows != [1] and index.groups:
                assert reuse(index, prompt, windows=windows) == reuse(index, prompt) == expected
            assert score(index, prompt, "longest-prefix").score / size == pytest.approx(
                brute_prefix(held, prompt, size)
            )


def test_only_a_removal_that_leaves_another_group_is_partial():
    index = index_of(stored(PROMPT), stored(PROMPT, group=1, window=8))
    apply(index, removed(PROMPT, [7], group=1), removed(PROMPT, [7], group=1))
    assert (len(index), index.partial_evictions, reuse(index)) == (8, 1, 28)
    apply(index, removed(PROMPT, [7], group=0), removed(PROMPT, [6]))
    assert (len(index), index.partial_evictions, reuse(index)) == (6, 1, 24)


def test_the_full_group_need_not_be_the_first():
    index = index_of(stored(PROMPT, window=8, only=[6, 7]), stored(PROMPT, group=1))
    assert reuse(index) == 32
    assert score(index, rule="hybrid-model", windows=[8, 0]).score == 8 * index.block_size


def test_a_block_stored_twice_goes_with_one_removal_and_can_still_be_a_parent():
    index = index_of(stored(PROMPT[:8]), stored(PROMPT[:8]), removed(PROMPT, [1]), stored(PROMPT, first=2))
    assert reuse(index) == 4
    assert reuse(apply(index, stored(PROMPT[:8], first=1))) == 32


def test_an_unknown_parent_is_counted_and_skipped():
    index = index_of(stored(PROMPT, first=5))
    assert (len(index), index.unknown_parents, reuse(index, PROMPT[20:])) == (0, 3, 0)


def test_an_offloaded_block_is_placed_by_hash():
    offload = stored(PROMPT, medium="CPU", token_ids=[], block_size=0)
    index = index_of(stored(PROMPT), removed(PROMPT, range(8)), offload)
    assert (reuse(index), index.tier_blocks()) == (32, {"cpu": 8})
    assert score(index, rule="longest-prefix").score == pytest.approx(25.6)


@pytest.mark.parametrize(("full", "window", "expected"), [(8, 2, 24), (4, 8, 24), (4, 6, 24), (2, 4, 28)])
def test_groups_of_different_block_sizes_give_an_estimate(full, window, expected):
    tokens = PROMPT[:31]
    index = index_of(stored(tokens, size=window, group=1, window=8), stored(tokens, size=full))
    result = score(index, tokens)
    assert (result.reusable_tokens, result.estimate) == (expected, True)
    apply(index, removed(tokens, range(31 // window), size=window, group=1))
    assert reuse(index, tokens) == 0


def test_other_kinds_of_group():
    mamba = stored(PROMPT, group=1, only=[3], kv_cache_spec_kind="mamba")
    cross = stored(PROMPT, group=2, only=[0], kv_cache_spec_kind="cross_attention")
    result = score(index_of(stored(PROMPT), mamba, cross))
    assert (result.reusable_tokens, result.estimate) == (16, True)


def test_salts_and_adapters_keep_prompts_apart():
    salted = stored(PROMPT[:8], salt="s", extra_keys=[["s"], None])
    tuned = stored(PROMPT[:12], salt="l", lora_name="sql", extra_keys=[["sql", "s"], ["sql"], ["sql"]])
    index = index_of(salted, tuned, stored(PROMPT[:16], salt="old", lora_id=3))
    assert reuse(index, model="base") == reuse(index, salt="t") == reuse(index, model="sql") == 0
    assert (reuse(index, model="base", salt="s"), reuse(index, model="sql", salt="s")) == (8, 12)


def test_a_block_with_lookahead_depends_on_the_tokens_after_it():
    index = index_of(stored(PROMPT[:8], lookahead_token_ids=[[104], [108]]))
    assert (reuse(index), reuse(index, [*PROMPT[:8], 1])) == (8, 4)


def test_memory_is_bounded_and_prompts_in_use_stay():
    index = index_of(stored(PROMPT), max_blocks=40)
    sizes = []
    for number in range(300):
        apply(index, stored([1000 + number] * 16))
        assert reuse(index) == 32
        sizes.append(len(pickle.dumps(index)))
    assert (len(index), index.partial, index.forgotten) == (40, True, 1168)
    assert sizes[-1] < sizes[30] * 1.1


def test_no_token_is_kept():
    token = 0x12345678
    kept = pickle.dumps(index_of(stored([token] * 8, lookahead_token_ids=[[token], [token]])))
    assert array("I", [token]).tobytes() not in kept
    assert token.to_bytes(4, "big") not in kept


def test_short_and_long_arrays_are_read_by_position():
    short, long = ["BlockStored", [1], None, [5, 6], 2, None], ["BlockRemoved", [1], "GPU", [0, 2], "new"]
    first, second = map(wire.event, wire.batch(msgspec.msgpack.encode([1, [short, long]])).events)
    assert (first.token_ids, first.medium, second.group_idx) == ([5, 6], None, [0, 2])


def test_damaged_payloads_are_malformed_and_nothing_worse():
    rng, index, outcomes = random.Random(1), BlockIndex(), set()
    good = payload(stored(PROMPT[:8], extra_keys=[["s"], None]), ["BlockRemoved", [1], "GPU", 1])
    for _ in range(4000):
        damaged = bytearray(good)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            for raw in wire.batch(bytes(damaged)).events:
                if event := wire.event(raw):
                    list(index.applying(event))
            outcomes.add("read")
        except wire.Malformed:
            outcomes.add("malformed")
    assert outcomes == {"read", "malformed"}
