import random
import zlib

import pytest

from ds4ctl.cache.eviction.lineage import BLOCK, Lineage, LineageNode


class Bytes:
    def __init__(self, data, opening=None):
        self.data, self.length = data, len(data)
        self.blocks = [self.digest(end) for end in range(0, len(data) + 1, BLOCK)]
        self.whole = self.digest(len(data))
        self.opening = opening and self.digest(opening)

    def digest(self, length):
        return zlib.crc32(self.data[:length]) << 32 | length


def checkpoint(name, data, active_at=0, opening=None):
    return LineageNode(
        str(name), Bytes(data, opening), len(data) // 4, 1000, "evict", 0, active_at, active_at
    )


def lineage_of(*nodes):
    lineage = Lineage()
    for node in nodes:
        lineage.add(node)
    return lineage


@pytest.mark.parametrize("seed", range(20))
def test_parents_are_the_longest_true_prefixes_in_any_order(seed):
    rng, texts, lineage = random.Random(seed), [b""], Lineage()
    for _ in range(25):
        step = rng.choice([1, 100, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK])
        texts.append(rng.choice(texts) + rng.choice([b"a", b"b"]) * step)
    for _ in range(150):
        if lineage.nodes and rng.random() < 0.35:
            lineage.remove(rng.choice(list(lineage.nodes)))
        else:
            # Names repeat, and so do texts under other names.
            lineage.add(checkpoint(rng.randrange(40), rng.choice(texts[1:])))
        held = {node.text.data for node in lineage.nodes.values()}
        for node in lineage.nodes.values():
            prefixes = [data for data in held if data != node.text.data and node.text.data.startswith(data)]
            assert (node.parent and node.parent.text.data) == max(prefixes, key=len, default=None)
            assert (node.parent.children if node.parent else lineage.roots)[node.name] is node
            assert not node.parent or lineage.nodes[node.parent.name] is node.parent
        assert len(lineage.roots) + sum(len(n.children) for n in lineage.nodes.values()) == len(lineage.nodes)


SYSTEM = b"s" * 15 * BLOCK


def test_a_rewritten_end_is_dead_unless_it_is_live():
    trunk, opening = SYSTEM + b"q" * 5 * BLOCK, len(SYSTEM) + 10
    old, new = checkpoint("old", trunk + b"x", 1, opening), checkpoint("new", trunk + b"yy", 2, opening)
    assert lineage_of(old, new).dead_branches() == {old}
    assert old not in lineage_of(old, new).dead_branches([old])


def test_a_shared_system_prompt_does_not_make_one_conversation():
    nodes = [checkpoint(n, SYSTEM + bytes([n]) * 200, n, len(SYSTEM) + 10) for n in range(5)]
    lineage = lineage_of(*nodes, checkpoint("anchor", SYSTEM))
    assert lineage.dead_branches() == set()
    assert list(lineage.roots) == ["anchor"]
