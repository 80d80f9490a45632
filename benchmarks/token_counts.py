"""The CPU time to count a 400 KB request by message, and to match it against 200 checkpoints.

python benchmarks/token_counts.py [MODEL.gguf]

Both figures include parsing and rendering the request. The default vocabulary is DeepSeek V4's.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from targets import report

sys.path.insert(0, str(Path(__file__).parent.parent))

from ds4ctl.prompt.counter import count_by_part
from ds4ctl.prompt.matching import Checkpoint, prefixes
from ds4ctl.prompt.render import Part, known_text, render
from ds4ctl.prompt.request import read_request
from ds4ctl.prompt.template import Template
from ds4ctl.prompt.tokenizer import Tokenizer
from ds4ctl.prompt.vocabulary import read_vocabulary
from tests.prompt.vocabularies import write_gguf

TURNS, RESULT_BYTES, RUNS = 48, 8000, 20
SOURCE = "".join(path.read_text() for path in sorted(Path(__file__).parent.parent.glob("ds4ctl/**/*.py")))


def agent_request() -> bytes:
    """An agent reads a different stretch of this project's source at each turn."""
    chance, messages = random.Random(0), [{"role": "user", "content": "Review this project."}]
    for turn in range(TURNS):
        start = chance.randrange(len(SOURCE) - RESULT_BYTES)
        function = {"name": "read", "arguments": json.dumps({"offset": start})}
        messages.append({"role": "assistant", "tool_calls": [{"id": f"call_{turn}", "function": function}]})
        messages.append({"role": "tool", "content": SOURCE[start : start + RESULT_BYTES]})
    return json.dumps({"messages": messages}).encode()


def median_time(body: bytes, work: Callable[[list[Part]], object]) -> str:
    samples = []
    for _ in range(RUNS):
        start = time.process_time()
        work(render(read_request(body), Template()))
        samples.append(time.process_time() - start)
    return f"{statistics.median(samples) * 1000:.1f} ms"


def main() -> None:
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        model = Path(sys.argv[1]) if sys.argv[1:] else write_gguf(Path(folder) / "v4.gguf")
        tokenizer = Tokenizer(read_vocabulary(model))
    body = agent_request()
    checkpoints = [Checkpoint(f"{number:040x}.kv", number * 2000, 1000) for number in range(1, 201)]
    size = f"{len(body) // 1000} KB"
    report(f"counting {size}", median_time(body, lambda parts: count_by_part(parts, tokenizer)))
    report(f"matching {size}", median_time(body, lambda parts: prefixes(known_text(parts), checkpoints)))


if __name__ == "__main__":
    main()
