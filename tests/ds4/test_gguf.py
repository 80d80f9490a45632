import os
import random
import struct

import pytest

from ds4ctl.ds4.gguf import MAX_NESTING, check_model, read_metadata, tensors_digest, weights_digest
from ds4ctl.errors import BadInput
from ds4ctl.units import GIB, MIB

F32, Q8_0, IQ2_XXS = 0, 8, 16


def string(text):
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def array(kind, count, items=b""):
    return struct.pack("<IIQ", 9, kind, count) + items


def strings(items):
    return array(8, len(items), b"".join(map(string, items)))


def header(metadata=None, tensors=(), version=3, alignment=32):
    metadata = metadata or {}
    data = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(metadata))
    data += b"".join(string(key) + value for key, value in metadata.items())
    for shape, kind, offset in tensors:
        data += string("t") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
    return data + bytes(-len(data) % alignment)


METADATA = {
    "name": struct.pack("<I", 8) + string("blank"),
    "layers": struct.pack("<II", 4, 43),
    "ratios": array(5, 2, struct.pack("<2i", -1, 4)),
    "tokens": strings(["a", "", "Ġé", "\udcff"]),
    "nested": array(9, 1, strings(["x"])[4:]),
}
WHOLE = header(METADATA, [((4, 2), F32, 0), ((64,), Q8_0, 32)]) + bytes(32 + 68)


@pytest.fixture
def model(tmp_path):
    def write(data, size=None, name="m.gguf"):
        (tmp_path / name).write_bytes(data)
        os.truncate(tmp_path / name, size or len(data))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "data",
    [
        WHOLE,
        WHOLE + b"trailing",
        header(version=2),
        header(tensors=[((8,), F32, 0), ((8,), F32, 0)]) + bytes(32),
        header(tensors=[((2**40,), 999, 2**40), ((0,), F32, 2**40)]),
        header({"general.alignment": struct.pack("<II", 4, 0)}, [((1,), F32, 0)]) + bytes(4),
        header(METADATA, alignment=1),
    ],
    ids=["whole", "trailing", "v2", "overlap", "unknown-type", "zero-alignment", "vocabulary-only"],
)
def test_what_the_server_takes_is_whole(model, data):
    assert check_model(model(data)) is None


def test_every_cut_is_noticed(model):
    for length in range(4, len(WHOLE)):
        assert "is truncated" in check_model(model(WHOLE[:length])), length
    assert "lacks 1 byte " in check_model(model(WHOLE[:-1]))


def test_a_download_under_way_says_how_much_is_missing(model):
    start = header(tensors=[((256, GIB), IQ2_XXS, 0)])
    assert "lacks 60.0 GiB of its 66.0 GiB" in check_model(model(start, 6 * GIB))


def test_alignment_moves_the_tensors(model):
    start = header({"general.alignment": struct.pack("<II", 4, 4096)}, [((1,), F32, 0)])
    assert check_model(model(start, 4100)) is None
    assert "truncated" in check_model(model(start, 4099))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"<!DOCTYPE html>", "not a GGUF"),
        (header(version=1), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors or metadata keys"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, GIB), "64 MiB"),
        (header({"a": array(8, 2**28)}), "items"),
        (header({"a": array(8, 1, struct.pack("<Q", 2**64 - 1))}), "truncated"),
        (header({"a": array(10, 2**64 - 1)}), "truncated"),
        (header({"a": array(9, 1, array(9, 1)[4:] * 5000)}), f"{MAX_NESTING} deep"),
        (header({"a": struct.pack("<I", 13)}), "unknown type 13"),
        (header(tensors=[((1,) * 9, F32, 0)]), "9 dimensions"),
        (header(tensors=[((2**63,) * 8, F32, 0)]), "larger than any file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_false_claims_are_refused_even_in_a_large_file(model, data, words):
    assert words in check_model(model(data, 4 * GIB))


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "link").symlink_to("gone")
    cases = {"fifo": "not a regular file", ".": "a folder", "none": "does not exist", "link": "link to gone"}
    for name, words in cases.items():
        assert words in check_model(tmp_path / name)
        with pytest.raises(BadInput, match=words):
            weights_digest(tmp_path / name)


def test_metadata_has_only_the_keys_asked_for(model):
    path = model(WHOLE)
    assert read_metadata(path, ["layers", "absent"]) == {"layers": 43}
    assert read_metadata(path, METADATA) == {
        "name": "blank",
        "layers": 43,
        "ratios": [-1, 4],
        "tokens": ["a", "", "Ġé", "\udcff"],
        "nested": [["x"]],
    }


def test_a_vocabulary_of_real_size(model):
    tokens = [f"Ġ{number:x}" * (number % 4) for number in range(129_279)] + ["x" * MIB]
    path = model(header({"tokens": strings(tokens), "last": strings(["end"])}))
    assert check_model(path) is None
    assert read_metadata(path, ["tokens"]) == {"tokens": tokens}
    assert read_metadata(path, ["last"]) == {"last": ["end"]}


def test_damaged_files_get_a_sentence_and_never_a_crash(model):
    chance = random.Random(1)
    verdicts = set()
    for _ in range(1500):
        data = bytearray(WHOLE)
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice([0, 1, 8, 9, 127, 255])
        path = model(data)
        verdicts.add(whole := check_model(path) is None)
        try:
            read_metadata(path, METADATA)
        except BadInput:
            assert not whole
    assert verdicts == {True, False}


def test_the_digest_never_changes(model):
    """It names cache directories: a new value would orphan every user's cache."""
    small = "a847fd7532a1616ede31a11def32fce51a8c00bc2716e1bc267ccaf0534c2029"
    large = "45f17395a2f194f551472a70774b3536e21b2a067558b01b8e2bd7ee8520d6c9"
    assert weights_digest(model(b"not a model")) == small
    assert weights_digest(model(bytes(range(251)) * 40_000)) == large


def test_the_digest_follows_the_weights_and_not_the_file(model):
    size = 80 * GIB
    digest = weights_digest(model(WHOLE, size))
    copy = model(WHOLE, size, "copy.gguf")
    os.utime(copy, (1, 1))
    assert weights_digest(copy) == digest
    assert weights_digest(model(WHOLE, size + 1)) != digest
    for offset in (30, MIB, size - 1):
        with open(model(WHOLE, size), "r+b") as file:
            file.seek(offset)
            file.write(b"\x55")
        assert weights_digest(file.name) != digest


def test_a_change_to_any_one_tensor_is_seen_in_a_few_reads(model, monkeypatch):
    sizes = [27 * GIB, 32, 27 * GIB, 16 * 1024, 27 * GIB]
    starts = [sum(sizes[:n]) for n in range(len(sizes))]
    head = header(METADATA, [((size // 4,), F32, start) for size, start in zip(sizes, starts, strict=True)])
    total, lengths, pread = len(head) + sum(sizes), [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, n, at: lengths.append(n) or pread(file, n, at))
    seen = [tensors_digest([model(head, total)])]
    assert sum(lengths) < 64 * 1024
    for start, size in zip(starts, sizes, strict=True):
        for offset in (start, start + size // 2, start + size - 1):
            with open(model(head, total), "r+b") as file:
                os.pwrite(file.fileno(), b"\1", len(head) + offset)
            seen.append(tensors_digest([file.name]))
    assert len(set(seen)) == 16
    # Caches are recorded under this value, so a new one would orphan them.
    assert seen[0][:16] == "5d88637edd5d1b20"
