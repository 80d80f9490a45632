"""A seeded mutation fuzzer. Round N of a target is the same everywhere, given the same SEED."""

import json
import random
import re
import signal
import tracemalloc

from ds4ctl.units import MIB
from tests.support.soak import SEED

MOST_CPU_SECONDS = 20
MOST_MEMORY = 48 * MIB

_NUMBERS = [b"0", b"-1", b"1e999", b"nan", b"inf", b".", b"1.2.3", b"9" * 18, b"9" * 19, b"9" * 400]
_NUMBERS += [b"9" * 5000, b"%d" % 2**31, b"%d" % 2**32, b"%d" % 2**63, "٣".encode(), "²".encode()]
_WORDS = [b"\0", b"\xff", b"\r", b"\n", b'"', b"\\", b"\\ud800", b"\\u0000", b"\x1b[2J", b"\xef\xbb\xbf"]
_WORDS += [b"~nobody/", b"../", b"[" * 3000, b'{"a":' * 3000, b"\x91" * 3000, b" " * 5000, b"=", b"[", b":"]
_VALUES = [None, True, 0, -1, 0.5, 2**31, 2**64, 10**400, float("nan"), float("inf"), "", "x", "\0", "\ud800"]
_VALUES += [[], {}, [None], [[]], [{}], {"x": None}, {"type": []}, "x" * 5000]


def mutate(chance, samples):
    data = chance.choice(samples)
    if chance.random() < 0.5 and (changed := _mutate_json(chance, data)):
        return changed
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 3, 8])):
        # Half of the changes go near the start, where headers are.
        at = chance.randint(0, min(len(data), chance.choice([100, len(data)])))
        end = at + chance.choice([1, 2, 8, 64])
        match chance.randrange(9):
            case 0:
                data[at : at + 1] = chance.randbytes(1)
            case 1:
                del data[at : chance.choice([end, end, None])]
            case 2:
                data[at:at] = data[at:end] * chance.choice([1, 2, 300])
            case 3:
                data[at:at] = chance.choice(_WORDS)
            case 4:
                other = chance.choice(samples)
                data[at:end] = other[chance.randint(0, len(other)) :][: chance.choice([8, 200])]
            case 5:
                width = chance.choice([1, 2, 4, 8])
                edge = chance.choice([0, 1, 2 ** (8 * width - 1) - 1, 2 ** (8 * width) - 1])
                data[at : at + width] = edge.to_bytes(width, chance.choice(["little", "big"]))
            case 6:
                lines = data.split(b"\n")
                lines.insert(chance.randrange(len(lines)), lines.pop(chance.randrange(len(lines))))
                data = bytearray(b"\n".join(lines))
            case _ if numbers := [number.span() for number in re.finditer(rb"\d+(?:\.\d+)?", data)]:
                data[slice(*chance.choice(numbers))] = chance.choice(_NUMBERS)
    return bytes(data)


def _mutate_json(chance, data):
    """Changed bytes seldom get past the syntax, so this drops or replaces one value of a valid document."""
    try:
        root = [json.loads(data)]
    except ValueError:
        return None
    places = [(root, 0)]
    for holder, key in places:
        if isinstance(inner := holder[key], dict | list):
            places += [(inner, key) for key in (inner if isinstance(inner, dict) else range(len(inner)))]
    holder, key = chance.choice(places)
    if holder is not root and chance.random() < 0.2:
        del holder[key]
    else:
        holder[key] = chance.choice(_VALUES)
    return json.dumps(root[0]).encode()


class Hang(BaseException):
    """Not an Exception, which the code under test might catch."""


def _hang(*_):
    raise Hang(f"over {MOST_CPU_SECONDS} s of processor time")


def fuzz(read, samples, rounds, keep_in, errors=()):
    """`read` may raise `errors` and nothing else. It must accept the samples, or the rounds prove little."""
    for sample in samples:
        read(sample)
    previous = signal.signal(signal.SIGPROF, _hang)
    tracemalloc.start()
    try:
        for number in range(rounds):
            data = mutate(random.Random(f"{SEED}/{number}"), samples)
            try:
                _try(read, data, errors)
            except BaseException as error:
                (keep_in / "input").write_bytes(data)
                error.add_note(f"SEED={SEED}, round {number}; the input is {keep_in / 'input'}")
                raise
    finally:
        tracemalloc.stop()
        signal.signal(signal.SIGPROF, previous)


def _try(read, data, errors):
    tracemalloc.reset_peak()
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    try:
        read(data)
    except errors:
        pass
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY
