import os
import random
from pathlib import Path

import pytest

from ds4ctl.ds4 import kv
from ds4ctl.ds4.flags import ServerFlags
from ds4ctl.ds4.payload import byte_split, payload_parts, verify
from ds4ctl.ds4.source_features import Traits, read_traits
from tests.support.captures import CAPTURES, restore_cache
from tests.support.checkpoints import MIB, write_checkpoint


def inspect(path):
    return kv.inspect(str(path.parent), path.name, path.lstat())


@pytest.mark.parametrize("name", CAPTURES)
def test_real_files_verify_and_fit_the_payload_formula(tmp_path, name):
    files = [inspect(path) for path in restore_cache(name, tmp_path / "kv").glob("*.kv")]
    assert {verify(tmp_path / "kv", file) for file in files} == {None}
    assert all(byte_split(file.header) for file in files)


def test_payload_sizes_from_published_logs():
    sizes = [sum(payload_parts(tokens).values()) for tokens in (533, 20480, 91920)]
    assert sizes == [31_311_840, 305_882_508, 1_289_177_548]


@pytest.mark.parametrize(
    ("offset", "data", "problem"),
    [
        (0, b"ZIP", "foreign"),
        (3, b"\x09", "unknown-version"),
        (4, b"\x03", "bad-header"),
        (8, bytes(4), "bad-header"),
        (24, b"\xff" * 8, "bad-header"),
        (48, b"\xff" * 4, "truncated"),
        (52, b"X", "text-does-not-match-name"),
        (56, b"X", "bad-payload"),
    ],
)
def test_damage(tmp_path, offset, data, problem):
    path = write_checkpoint(tmp_path, "text")
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)
    assert verify(tmp_path, inspect(path)) == problem


@pytest.mark.parametrize("extra", [0, 24])
def test_both_fork_layouts(tmp_path, extra):
    path = write_checkpoint(tmp_path, "text", size=1000, version=2)
    data = path.read_bytes()
    path.write_bytes(data[:48] + b"\x07" * extra + data[48:])
    assert (inspect(path).problem, inspect(path).header.text_offset) == (None, 52 + extra)
    os.truncate(path, 500)
    assert inspect(path).problem == "truncated"


def test_a_mangled_file_is_valid_only_if_it_holds_what_it_claims(tmp_path):
    chance, path = random.Random(1), write_checkpoint(tmp_path, "text", size=200)
    whole, verdicts = path.read_bytes(), set()
    for _ in range(1000):
        data = bytearray(whole[: chance.choice([200, 200, chance.randrange(1, 200)])])
        data[chance.randrange(min(len(data), 60))] = chance.choice([0, 1, 2, 255])
        path.write_bytes(data)
        file = inspect(path)
        assert not file.valid or file.header.payload_offset + file.header.payload_bytes <= len(data)
        verdicts.add(verify(tmp_path, file))
    assert verdicts >= {None, "truncated", "foreign", "bad-header", "unknown-version"}


def test_traits_come_from_the_source_and_decide_what_counts(tmp_path):
    assert read_traits(tmp_path) == Traits()
    source = "HIT_HALF_LIFE_SECONDS KV_CACHE_ANCHOR_REASON_SCORE_FACTOR\n#define KV_CACHE_PAYLOAD_ABI 2u\n"
    (tmp_path / "ds4_kvstore.c").write_text(source)
    traits = read_traits(tmp_path)
    assert (traits.eviction, traits.payload_abi) == ("upstream", 2)
    old, new = (inspect(write_checkpoint(tmp_path, str(abi), abi=abi)) for abi in (0, 2))
    assert (traits.counts(old), traits.counts(new), Traits(payload_abi=0).counts(new)) == (False, True, True)


def test_the_last_flag_wins():
    args = "--port 1 --port 9 --host 0.0.0.0 --chdir /srv --kv-disk-dir kv --kv-disk-space-mb 5 -c"
    flags = ServerFlags.read(args.split(), Path("/"))
    assert (flags.url, flags.cache_dir, flags.budget) == ("http://127.0.0.1:9", Path("/srv/kv"), 5 * MIB)
    assert flags.ctx == 32768
