"""What is kept up to date change by change equals what is worked out afresh."""

import random
from dataclasses import asdict

import msgspec
import pytest

from ds4ctl.cache.eviction.policy_input import PolicyInput
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.listing import count_files
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ledger.writer import KEPT_ASIDE, set_aside
from tests.support.checkpoints import write_checkpoint
from tests.support.soak import variants


def lineage_of(policy_input):
    policy_input.catch_up()
    nodes = policy_input.policy.lineage.nodes.values()
    return {(n.name, n.parent and n.parent.name, n.size) for n in nodes}, sorted(policy_input.unusable)


@pytest.mark.parametrize("seed", variants(0, 1, 2))
def test_totals_and_lineage_follow_any_changes(tmp_path, seed):
    chance, cache = random.Random(seed), tmp_path / "kv"
    cache.mkdir()
    target = CacheTarget(cache, 2**30, min_tokens=500)
    indexer = Indexer(None, list, target)
    policy_input = PolicyInput(indexer.index, target)
    for changes in chance.choices((1, 3, 120, 400), (5, 5, 1, 1), k=30):
        for _ in range(changes):
            text = f"{chance.randrange(60)} " + "turn " * chance.randrange(8)
            size = chance.randrange(1000, 9000)
            path = write_checkpoint(cache, text, chance.choice((100, 1000, 1000)), size)
            if chance.random() < 0.3:
                path.unlink()
            elif chance.random() < 0.1:
                path.write_bytes(b"KVC")
            indexer.index.refresh([path.name])
        fresh = DirectoryIndex(cache)
        fresh.rescan()
        counts = asdict(count_files(fresh.files.values(), target.traits))
        assert counts.items() <= msgspec.to_builtins(indexer.cache_summary()).items()
        assert lineage_of(policy_input) == lineage_of(PolicyInput(fresh, target))


def test_only_the_newest_and_the_largest_damaged_databases_stay(tmp_path):
    for day, size in enumerate((9000, 10, 20, 5000, 30), 1):
        (tmp_path / f"index.db.damaged-2026010{day}-000000").write_bytes(bytes(size))
    (mine := tmp_path / "index.db.damaged-my-copy-1").touch()
    (tmp_path / "index.db").write_bytes(b"?")
    set_aside(tmp_path / "index.db")
    sizes = sorted(path.stat().st_size for path in tmp_path.glob("index.db.damaged-2*"))
    assert sizes == [1, 5000, 9000] and len(sizes) == KEPT_ASIDE and mine.exists()
