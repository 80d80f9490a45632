import os
import random

import pytest

from ds4ctl.ds4.log.reader import LONGEST_LINE, Tail, last_lines


def drain(tail):
    lines = tail.read()
    while not tail.at_end:
        lines += tail.read()
    return lines


@pytest.mark.parametrize("seed", range(5))
def test_each_line_comes_once_however_it_is_written(tmp_path, seed):
    chance, path = random.Random(seed), tmp_path / "log"
    lengths = chance.choices([0, 50, LONGEST_LINE, 600_000], [20, 20, 1, 1], k=100)
    lines = [f"{number}é" + "x" * length for number, length in enumerate(lengths)]
    data = "".join(line + chance.choice(["\n", "\r", "\r\n"]) for line in lines).encode()
    tail, found = Tail(path), []
    with open(path, "wb", buffering=0) as file:
        while file.tell() < len(data):
            file.write(data[file.tell() : file.tell() + chance.choice([1, 7, 100, 90_000])])
            found += drain(tail)
            tail.close()
            tail = Tail(path, tail.position)
    assert [line[:100] for line in found] == [line[:100] for line in lines]
    assert max(map(len, found)) <= LONGEST_LINE


def test_a_log_is_followed_through_truncation_deletion_and_replacement(tmp_path):
    path = tmp_path / "log"
    tail = Tail(path)
    assert drain(tail) == []
    path.write_text("one\n")
    assert drain(tail) == ["one"]
    path.write_text("cut and longer\n")
    assert drain(tail) == ["cut and longer"]
    with open(path, "ab", buffering=0) as writer:
        path.unlink()
        writer.write(b"deleted\n")
        assert drain(tail) == ["deleted"]
    path.write_text("new\nunfinished")
    assert drain(tail) == ["new"]
    assert tail.read(final=True) == ["unfinished"]
    tail.close()


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_only_a_regular_file_is_followed(tmp_path, make):
    make(tmp_path / "log")
    assert drain(Tail(tmp_path / "log")) == []


@pytest.mark.parametrize("count", [0, 3, 30_000, 99_999])
def test_last_lines(tmp_path, count):
    lines = list(map(str, range(50_000)))
    (tmp_path / "log").write_text("\n".join(lines))
    assert last_lines(tmp_path / "log", count) == lines[max(len(lines) - count, 0) :]
