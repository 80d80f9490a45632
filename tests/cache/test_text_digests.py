import random

import pytest

from ds4ctl.cache.eviction.lineage import BLOCK
from ds4ctl.cache.eviction.policy_input import PolicyInput
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4 import kv
from tests.support.captures import CAPTURES, restore_cache
from tests.support.checkpoints import write_checkpoint

ASSISTANT = "<｜Assistant｜>"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "kv").mkdir()
    return tmp_path / "kv"


def caught_up(folder, policy_input=None):
    policy_input = policy_input or PolicyInput(DirectoryIndex(folder), CacheTarget(folder))
    policy_input.index.rescan()
    assert policy_input.catch_up()
    return policy_input


def parents(policy_input):
    return {
        name: node.parent and node.parent.name for name, node in policy_input.policy.lineage.nodes.items()
    }


def brute_force(folder):
    index, whole = DirectoryIndex(folder), {}
    index.rescan()
    for file in filter(lambda file: file.valid, index.files.values()):
        with kv.opened(folder / file.name) as descriptor:
            whole[file.name] = b"".join(kv.text_blocks(descriptor, file.header))
    shortest_last = sorted(whole, key=lambda name: -len(whole[name]))
    return {
        name: next(
            (other for other in shortest_last if other != name and text.startswith(whole[other])), None
        )
        for name, text in whole.items()
    }


def test_the_lineage_of_real_texts_equals_brute_force(tmp_path):
    links = 0
    for name in CAPTURES:
        folder = restore_cache(name, tmp_path / name)
        found = parents(caught_up(folder))
        assert found == brute_force(folder), name
        links += sum(map(bool, found.values()))
    assert links > 20


@pytest.mark.parametrize("seed", range(5))
def test_files_come_and_go_in_any_order(folder, seed):
    chance, policy_input, known = random.Random(seed), caught_up(folder), [""]
    lengths = (1, 63, 64, 65, BLOCK - 1, BLOCK, BLOCK + 1)
    for _ in range(8):
        for _ in range(chance.choice((1, 5, 80))):
            start = chance.choice(known)
            start = start[: chance.choice((len(start), chance.randint(0, len(start)), 64, BLOCK))]
            known.append(start + chance.choice("ab") * chance.choice(lengths))
            write_checkpoint(folder, known[-1])
        for path in sorted(folder.iterdir()):
            if chance.random() < 0.2:
                path.unlink()
        assert parents(caught_up(folder, policy_input)) == brute_force(folder)


@pytest.mark.parametrize("before", range(BLOCK - 20, BLOCK + 2, 3))
def test_an_opening_is_found_across_blocks(folder, before):
    start = "s" * before
    bodies = (start, start + ASSISTANT, f"{start}{ASSISTANT}x{ASSISTANT}", f"{start}?{ASSISTANT}")
    names = [write_checkpoint(folder, body).name for body in bodies]
    nodes = caught_up(folder).policy.lineage.nodes
    anchor, first, later, other = (nodes[name].text.opening for name in names)
    assert anchor is None and None not in (first, other)
    assert first == later != other
