import random

import pytest

from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.cache.simulation.simulator import DEFAULT_MODEL, POLICIES, simulate
from ds4ctl.cache.simulation.transcript import Transcripts
from ds4ctl.cache.simulation.workload import WorkloadRequest
from ds4ctl.ds4.save_schedule import SaveSchedule
from ds4ctl.units import GIB, MIB
from tests.support.workloads import Rotation, invent_workload


def test_file_sizes_match_published_logs():
    assert [round(DEFAULT_MODEL.file_size(tokens) / MIB, 1) for tokens in (533, 20480, 91920)] == [
        29.9,
        291.8,
        1229.8,
    ]


def test_a_timeline_worked_by_hand():
    turns = [
        WorkloadRequest(0, "a", 1000, 22_000, 100, 0),  # Saves 1,000 and 20,480. No chunk ends at 10,240.
        WorkloadRequest(1, "a", 1000, 22_500, 100, 22_100),  # In memory.
        WorkloadRequest(2, "b", 1000, 10_200, 100, 0),  # Saves a's 22,600, 1,000, and 10,240 while decoding.
        WorkloadRequest(3, "a", 1000, 23_000, 100, 22_600),  # Saves b's 10,300, and loads 22,600.
        WorkloadRequest(4, "a", 1000, 23_000, 100, 22_000),  # Saves 23,100, and falls back on 20,480.
    ]
    outcome = simulate(turns, "unlimited", Limits(0))
    saves = (1000, 20_480, 22_600, 1000, 10_240, 10_300, 23_100)
    assert outcome.prefilled_tokens == 22_000 + 400 + 10_200 + 400 + 2520
    assert outcome.new_tokens == 22_000 + 400 + 10_200 + 400 + 1000
    assert (outcome.stores, outcome.written_bytes) == (7, sum(map(DEFAULT_MODEL.file_size, saves)))
    assert (outcome.peak_bytes, outcome.disk_hits) == (outcome.written_bytes, 2)


@pytest.mark.parametrize(
    ("flags", "saves"),
    [
        ({}, [20_480, 40_960, 61_440]),
        ({"continued": 30_000}, [61_440]),
        ({"continued": 12_288, "cold_max": 70_000}, [5000, 12_288, 24_576, 36_864, 49_152, 61_440]),
        ({"continued": 12_288, "prefill_chunk": 8192}, [24_576, 49_152]),
        ({"continued": 0, "cold_max": 70_000, "cuts_at_user_turn": False}, [63_488]),
    ],
)
def test_a_prefill_saves_only_where_a_chunk_ends(flags, saves):
    assert [tokens for tokens, _ in SaveSchedule(**flags).saves(0, 65_000, 10, system=5000)] == saves


def test_a_shared_system_prompt_is_prefilled_once():
    turns = [WorkloadRequest(n, str(n), 15_000, 16_000, 10, 0, 15_000) for n in range(3)]
    outcome = simulate(turns, "lineage", Limits(8 * GIB))
    assert outcome.prefilled_tokens == outcome.new_tokens == 18_000


@pytest.mark.parametrize("seed", range(5))
def test_transcripts_agree_exactly_as_far_as_real_tokens_would(seed):
    rng, transcripts, latest, seen = random.Random(seed), Transcripts(), {}, []
    for number in range(30):
        name, prompt = rng.choice("abc"), rng.randint(5, 40)
        turn = WorkloadRequest(0, name, 0, prompt, rng.randint(0, 5), rng.randint(0, 45), 5)
        start = latest.get(name, [])[: min(turn.kept, prompt)]
        start = start if len(start) > 5 else ["shared"] * 5
        latest[name] = start + [number] * (prompt + turn.output - len(start))
        seen.append((latest[name], transcripts.after(turn)))
    for tokens, text in seen:
        for other_tokens, other in seen:
            same = [a == b for a, b in zip(tokens, other_tokens, strict=False)]
            assert text.common(other) == [*same, False].index(False)


@pytest.mark.parametrize("shared", [0, 15_000])
def test_policies_on_invented_traffic(shared):
    turns = invent_workload(7, 15, turns=20, apart=200, shared=shared)
    outcomes = {policy: simulate(turns, policy, Limits(4 * GIB)) for policy in POLICIES}
    prefilled = {policy: outcome.prefilled_tokens for policy, outcome in outcomes.items()}
    assert sorted(prefilled, key=prefilled.get)[:2] == ["unlimited", "lineage"]
    assert all(outcomes[policy].peak_bytes <= 4 * GIB for policy in ("upstream", "lru", "lineage"))
    assert outcomes["original"].peak_bytes > 4 * GIB
    assert outcomes["lineage"].evictions < outcomes["lineage"].deletions / 10


def test_new_conversations_in_a_full_cache_go_from_no_hits_to_all():
    turns = [WorkloadRequest(n, f"mature-{n}", 0, 24_000, 50, 0) for n in range(12)]
    for step in range(4):
        kept = 2500 + 200 * step - 150 if step else 0
        turns += [
            WorkloadRequest(200 + step * 10 + n, str(n), 0, 2500 + 200 * step, 50, kept) for n in range(6)
        ]
    hits = {policy: simulate(turns, policy, Limits(4 * GIB)).disk_hits for policy in POLICIES}
    assert hits["original"] == 0
    assert hits["lineage"] == hits["guard"] == hits["unlimited"] == 18


@pytest.mark.parametrize(
    ("rotation", "budget"),
    [
        (Rotation(3, 80_000), 4),
        (Rotation(4, 72_000, order="shuffled", jitter=1), 4),
        (Rotation(5, 13_000, pause=0.1), 1),
        (Rotation(16, 80_000, rounds=5), 16),
        (Rotation(6, 40_000, burst=4, rewrites=1, system=5000), 3),
    ],
)
def test_conversations_that_take_turns_and_do_not_quite_fit(rotation, budget):
    ours, alone = (
        simulate(rotation.requests(), way, Limits(budget * GIB)) for way in ("lineage", "upstream")
    )
    assert ours.prefilled_tokens <= 1.1 * alone.prefilled_tokens


def test_the_overdraft_raises_the_ceiling():
    turns = [WorkloadRequest(n, str(n), 0, 5000, 50, 0) for n in range(30)]
    assert GIB < simulate(turns, "lineage", Limits(GIB, overdraft=GIB)).peak_bytes <= 2 * GIB
