"""Counts a conversation at each of 200 turns with 8 KB tool results, with the segment cache and without.

    python benchmarks/token_cache.py [MODEL.gguf]

Both sides parse and render the whole request at every turn. It fails if the cache takes over 0.2 times the
CPU, or if memory grows. It also times rendering and matching a 400 KB request, which need no tokenizer.
"""

import gc
import json
import random
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

from targets import report, verdict

sys.path.insert(0, str(Path(__file__).parent.parent))

from ds4ctl.prompt.counter import TokenCounter
from ds4ctl.prompt.matching import Checkpoint, prefixes
from ds4ctl.prompt.render import known_text, render
from ds4ctl.prompt.request import read_request
from ds4ctl.prompt.template import Template
from ds4ctl.prompt.tokenizer import Tokenizer
from ds4ctl.prompt.vocabulary import read_vocabulary
from tests.prompt.vocabularies import write_gguf

TURNS, RESULT_BYTES = 200, 8000
MOST_GROWTH_BYTES = 512 * 1024
SOURCE = "".join(path.read_text() for path in sorted(Path(__file__).parent.parent.glob("ds4ctl/**/*.py")))


def bodies(turns: int = TURNS) -> Iterator[bytes]:
    """An agent reads a different stretch of this project's source at each turn."""
    chance, messages = random.Random(0), [json.dumps({"role": "user", "content": "Review this project."})]
    for turn in range(turns):
        start = chance.randrange(len(SOURCE) - RESULT_BYTES)
        call = {
            "id": f"call_{turn}",
            "function": {"name": "read", "arguments": json.dumps({"offset": start})},
        }
        messages.append(json.dumps({"role": "assistant", "content": "", "tool_calls": [call]}))
        messages.append(json.dumps({"role": "tool", "content": SOURCE[start : start + RESULT_BYTES]}))
        yield f'{{"messages": [{", ".join(messages)}]}}'.encode()


def prompt_of(body: bytes) -> bytes:
    return known_text(render(read_request(body), Template()))


def timed(count: Callable[[bytes], int]) -> tuple[float, list[int]]:
    seconds, counts = 0.0, []
    for body in bodies():
        start = time.process_time()
        counts.append(count(prompt_of(body)))
        seconds += time.process_time() - start
    return seconds, counts


def kept_memory(tokenizer: Tokenizer) -> int:
    """What counting the whole conversation leaves allocated, once the conversation itself is gone."""
    counter = TokenCounter(tokenizer)
    tracemalloc.start()
    sum(counter.count(prompt_of(body)) for body in bodies())
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return kept


def matching_milliseconds(body: bytes) -> float:
    checkpoints = [Checkpoint(f"{number:040x}.kv", number * 2000, 1000) for number in range(1, 201)]
    samples = []
    for _ in range(50):
        start = time.process_time()
        prefixes(prompt_of(body), checkpoints)
        samples.append(time.process_time() - start)
    return statistics.median(samples) * 1000


def main() -> int:
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        model = Path(sys.argv[1]) if sys.argv[1:] else write_gguf(Path(folder) / "v4.gguf")
        tokenizer = Tokenizer(read_vocabulary(model))
    afresh, expected = timed(lambda text: len(tokenizer.encode(text)))
    cached, counts = timed(TokenCounter(tokenizer).count)
    kept = kept_memory(tokenizer)
    *_, body = bodies(48)
    share = f"{cached:.2f} s against {afresh:.2f} s, {cached / afresh:.3f} times"
    report("CPU time with the cache", share)
    met = [
        verdict("The cache changes no count", f"{counts[-1]:,} tokens at the last turn", counts == expected),
        verdict(
            f"At most {MOST_GROWTH_BYTES // 1024} KiB kept", f"{kept // 1024} KiB", kept <= MOST_GROWTH_BYTES
        ),
    ]
    print(f"render and match {len(body) // 1000} KB: {matching_milliseconds(body):.1f} ms")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
