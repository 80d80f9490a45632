import random

import pytest

from ds4ctl.api.events import GUESS
from ds4ctl.cache.eviction.conversation import ServedRequest
from ds4ctl.cache.eviction.lineage import LineageNode
from ds4ctl.cache.eviction.policy import Limits, Policy
from ds4ctl.cache.simulation.transcript import Excerpt, Transcripts
from ds4ctl.cache.simulation.workload import WorkloadRequest

NOW = 100_000


class Cache:
    """Files take one byte a token."""

    def __init__(self, budget, slots=1, shared=0, **limits):
        self.policy = Policy(Limits(budget, **limits))
        self.policy.restarted(slots)
        self._shared, self._transcripts, self._texts = shared, Transcripts(), {}

    def put(self, conversation, tokens, age, reason="evict", hits=0):
        if conversation not in self._texts:
            turn = WorkloadRequest(0, conversation, 0, self._shared + 100, 20_000, 0, self._shared)
            self._texts[conversation] = self._transcripts.after(turn)
        text, name = Excerpt(self._texts[conversation], tokens), f"{conversation}{tokens}"
        self.policy.add(LineageNode(name, text, tokens, tokens, reason, hits, *[NOW - age] * 2))
        return name

    @property
    def total(self):
        return sum(node.size for node in self.policy.lineage.nodes.values())

    def victims(self, now=NOW, spared=(), total=None):
        return {v.checkpoint.name: v.reason for v in self.policy.victims(total or self.total, now, spared)}

    def serve(self, conversation, tokens, reply=10, file=None):
        self.policy.served(ServedRequest(conversation, file, 1, tokens, reply))

    def live(self):
        ranking = self.policy.ranking(NOW)
        return {name for name, node in self.policy.lineage.nodes.items() if ranking.role(node) == "live"}


def test_the_longest_idle_goes_first_however_large():
    cache = Cache(10_000)
    cache.put("new", 2000, 100)
    cache.put("mid", 2000, 1000)
    assert cache.victims() == {}
    cache.put("old", 7000, 50_000)
    assert cache.victims() == {"old7000": "idle"}


@pytest.mark.parametrize(("reply", "victims"), [(50, {"a5000": "superseded"}), (900, {"a6000": "idle"})])
def test_an_ancestor_goes_before_its_tip_unless_the_last_reply_is_likely_to_be_rewritten(reply, victims):
    cache = Cache(10_000)
    cache.serve("a", 6000 - reply, reply, cache.put("a", 5000, 100, "continued"))
    cache.policy.left_memory(cache.put("a", 6000, 100), 6000)
    assert cache.victims() == victims


@pytest.mark.parametrize(("overdraft", "victim"), [(0, "a9000"), (5000, "prompt3000")])
def test_a_large_fresh_file_yields_to_a_system_prompt_in_use_unless_there_is_an_overdraft(overdraft, victim):
    cache = Cache(24_000, shared=3000, overdraft=overdraft)
    cache.put("prompt", 3000, 5, "cold", hits=1)
    cache.put("a", 9000, 30)
    cache.put("b", 9000, 5)
    assert list(cache.victims(total=21_001)) == [victim]


def test_a_small_fresh_file_yields_to_nothing():
    cache = Cache(100_000, shared=3000)
    cache.put("prompt", 3000, 0, "cold", hits=9)
    cache.put("prompt", 1000, 50, "cold")
    assert list(cache.victims(total=97_500)) == ["prompt3000"]


def test_queued_requests_keep_their_longest_checkpoint_and_the_last_in_the_queue_loses_first():
    cache = Cache(13_000)
    for name, age in (("a", 9000), ("b", 8000), ("c", 100)):
        cache.serve(name, 3990, file=cache.put(name, 4000, age))
    cache.put("a", 2000, 9000, "continued")
    cache.policy.set_open([], ["a", "b"])
    cache.serve("d", 4000)
    assert set(cache.victims()) == {"a2000", "c4000"}
    cache.serve("d", 6000)
    assert set(cache.victims()) == {"c4000", "b4000"}


def take_turns(cache, names, rounds):
    for name in names * rounds:
        cache.serve(name, 3990, file=cache.put(name, 4000, 0, hits=1))


def test_in_a_rotation_the_conversation_that_is_due_last_goes_first_even_after_a_long_pause():
    cache = Cache(19_000)
    take_turns(cache, "abcd", 2)
    cache.serve("a", 3990, file="a4000")
    cache.policy.left_memory("a4000", 4000)
    cache.serve("e", 3990)
    assert list(cache.victims()) == list(cache.victims(NOW + 7200)) == ["a4000"]


def test_spare_room_never_costs_a_conversation_that_is_expected():
    cache = Cache(20_000)
    take_turns(cache, "abcd", 2)
    cache.policy.set_burst(5000)
    assert cache.victims() == {}
    cache.put("old", 600, 50_000)
    assert cache.victims() == {"old600": "idle"}


def test_spare_room_is_no_cheaper_while_the_expected_conversation_has_no_file():
    cache = Cache(12_000)
    cache.put("a", 4000, 5, "cold")
    cache.put("b", 4000, 5, "cold")
    cache.serve("c", 3990, file="gone")
    assert cache.victims() == {}


def test_a_conversation_that_drops_out_of_a_rotation_goes_first():
    cache = Cache(19_000)
    take_turns(cache, "abcd", 2)
    take_turns(cache, "bcd", 5)
    cache.policy.left_memory("d4000", 4000)
    cache.serve("e", 3990)
    assert list(cache.victims()) == ["a4000"]


def test_a_small_file_stays_if_a_large_one_has_to_go_anyway():
    cache = Cache(15_000)
    for name, tokens in (("a", 1000), ("b", 8000), ("c", 3000)) * 2:
        cache.serve(name, tokens - 10, file=cache.put(name, tokens, 100, hits=1))
    cache.serve("d", 9000)
    cache.policy.set_open([], ["c", "b", "a"])
    assert list(cache.victims()) == ["b8000"]


def test_small_idle_files_go_in_batches():
    cache = Cache(1_024_000)
    for number in range(1024):
        cache.put(f"c{number}-", 1000, 1000 + number)
    assert len(cache.victims()) == 1 + 4


def test_a_system_prompt_that_is_stored_again_serves_the_conversations_that_lost_it():
    cache = Cache(100_000, shared=3000)
    lineage, prompt = cache.policy.lineage, cache.put("a", 3000, 0, "cold")
    cache.serve("a", 4990, file=cache.put("a", 5000, 0))
    for name in (prompt, "a5000"):
        lineage.remove(name)
        cache.policy.ranking(NOW)
    cache.put("a", 3000, 0, "cold")
    assert cache.live() == {prompt}


def test_a_request_with_no_name_yet_continues_the_conversation_whose_file_it_loaded():
    cache = Cache(15_000)
    take_turns(cache, "abc", 3)
    cache.policy.set_open([ServedRequest(f"{GUESS}1", "a4000", 4000, 4000, 0)])
    assert list(cache.victims()) == ["a4000"]


def test_there_is_room_to_save_two_slots_in_a_row():
    cache = Cache(100_000, slots=3)
    cache.put("a", 1000, 100)
    for tokens in (20_000, 9000, 15_000):
        cache.serve(str(tokens), tokens - 10)
    assert cache.policy.headroom() == (20_000, 35_000)


def test_fresh_files_use_the_overdraft_until_the_guard_lapses():
    cache = Cache(10_000, overdraft=5000)
    for name in "abc":
        cache.put(name, 4000, 10)
    assert cache.victims() == cache.victims(NOW + 49) == {}
    assert list(cache.victims(NOW + 50).values()) == ["idle"]


def test_the_guard_yields_where_the_server_would_evict():
    cache = Cache(10_000)
    for age, name in enumerate("abc"):
        cache.put(name, 4000, age)
    assert cache.victims() == {"c4000": "guard-yielded"}


def test_a_hit_or_a_longer_checkpoint_ends_the_guard():
    cache = Cache(1000, overdraft=50_000)
    cache.put("a", 2000, 1, "continued")
    cache.put("a", 3000, 1, "continued")
    cache.put("b", 2000, 1, hits=1)
    assert cache.victims().keys() == {"a2000", "b2000"}


def test_headroom_follows_the_live_conversation():
    cache = Cache(20_000)
    for number in range(8):
        cache.put(f"c{number}-", 2000, 100 + number)
    assert cache.victims() == {}
    cache.serve("a", 7000, 100)
    assert cache.victims().keys() == {"c7-2000", "c6-2000"}


def test_a_small_cache_is_not_emptied_for_headroom():
    cache = Cache(5000)
    cache.put("a", 4000, 1000)
    cache.serve("b", 4500, 100)
    assert cache.victims() == {}


def test_a_conversation_served_from_memory_keeps_its_old_file():
    cache = Cache(13_000)
    name = cache.put("live", 4000, 9000, hits=1)
    cache.put("b", 4000, 3000)
    cache.put("c", 4000, 2000)
    cache.serve("live", 4000, file=name)
    cache.serve("live", 4100, 100)
    assert cache.victims().keys() == {"b4000"}


def test_a_shared_system_prompt_outlasts_idle_conversations():
    cache = Cache(22_000, shared=5000)
    cache.put("a", 5000, 600, "cold", hits=3)
    for age, name in enumerate("abcd"):
        cache.put(name, 8000, 500 - age * 100)
    assert list(cache.victims()) == ["a8000", "b8000", "c8000"]


def test_each_slot_keeps_its_own_conversation():
    cache = Cache(100_000, slots=3)
    policy = cache.policy
    a, b = cache.put("a", 5000, 500), cache.put("b", 3000, 500)
    c = cache.put("c", 2000, 0, "cold")
    cache.serve("a", 5200, file=a)
    cache.serve("b", 5200, file=b)
    policy.set_open([ServedRequest("c", c, 0, 9000, 0)])
    assert cache.live() == {a, b, c}
    policy.left_memory(cache.put("a", 5210, 0), 5210)
    assert cache.live() == {b, c}
    policy.set_open([])
    policy.restarted()
    assert cache.live() == set()


def test_hidden_reasoning_can_give_a_prefix_more_tokens_than_its_extension():
    cache = Cache(6000)
    prefix, tip = cache.put("a", 2000, 100, "continued"), cache.put("a", 5000, 100)
    nodes = cache.policy.lineage.nodes
    nodes[prefix].tokens = 5250
    assert cache.policy.ranking(NOW).worth(nodes[tip]) > 0


@pytest.mark.parametrize("seed", range(200))
def test_promises_hold_for_any_cache(seed):
    rng = random.Random(seed)
    cache = Cache(rng.randint(2000, 80_000), shared=rng.choice([0, 3000]), overdraft=rng.choice([0, 9000]))
    policy, limits = cache.policy, cache.policy.limits
    for _ in range(rng.randint(1, 20)):
        age, reason = rng.choice([0, 30, 59, 60, 5000]), rng.choice(["cold", "continued", "evict"])
        cache.put(rng.choice("abcde"), rng.randint(600, 9000), age, reason, rng.choice([0, 0, 2]))
    cache.serve("live", rng.randint(1, 9000))
    nodes = policy.lineage.nodes
    spared = {name for name in nodes if rng.random() < 0.15}
    guarded = {
        name
        for name, node in nodes.items()
        if NOW - node.created_at < 60 and not node.hits and not (node.reason == "continued" and node.children)
    }
    victims = cache.victims(spared=spared)
    assert not spared & victims.keys()
    assert {name for name, reason in victims.items() if reason == "guard-yielded"} == guarded & victims.keys()
    needed, wanted = policy.headroom()
    assert needed <= wanted <= max(needed, limits.budget // 2)
    held = {name for name in guarded if limits.overdraft or nodes[name].size < limits.budget / 50}
    must_stay = sum(nodes[name].size for name in held | spared)
    for name in filter(held.__contains__, victims):
        assert must_stay + needed > limits.budget + limits.overdraft
        must_stay -= nodes[name].size
    left = nodes.keys() - victims.keys()
    size = sum(nodes[name].size for name in left)
    assert size <= limits.budget - wanted or left <= held | spared or len(left - spared) == 1
    assert size <= limits.budget + limits.overdraft or left <= spared
    assert not victims or size + nodes[list(victims)[-1]].size > limits.budget - wanted


@pytest.mark.parametrize("slots", [1, 2])
def test_the_save_at_shutdown_is_the_tip_while_the_next_server_loads(slots):
    cache = Cache(10**6, slots=slots, guard_seconds=0)
    cache.put("idle", 9000, 5000)
    for name, tokens in (("a", 16_000), ("b", 12_000))[:slots]:
        cache.serve(name, tokens + 200, 300, cache.put(name, tokens, 100, "cold"))
    saves = set()
    for name, tokens in (("a", 16_500), ("b", 12_500))[:slots]:
        saves.add(save := cache.put(name, tokens, 80, "shutdown"))
        cache.policy.left_memory(save, tokens)
    ranking = cache.policy.ranking(NOW)
    assert {ranking.role(cache.policy.lineage.nodes[name]) for name in saves} == {"tip"}
    assert min(cache.policy.lineage.nodes.values(), key=ranking.worth).name == "idle9000"
