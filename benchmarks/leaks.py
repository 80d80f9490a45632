"""Leak probes on a real daemon. docs/performance.md gives the method.

python benchmarks/leaks.py [PART ...]            # about 6 minutes
python benchmarks/leaks.py --long                # thousands of each; about 50 minutes
python benchmarks/leaks.py connections --leak    # with a planted leak, so it has to fail
"""

import argparse
import sys
import tempfile
from contextlib import closing
from functools import wraps
from pathlib import Path

from targets import run_parts

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support import leaks
from tests.support.node import Node

# The usual count, and the long one. The month has to pass the ledger's and the log's retention.
COUNTS = {
    leaks.month: (330_000, 1_000_000),
    leaks.requests: (3000, 30_000),
    leaks.restarts: (500, 3000),
    leaks.updates: (48, 2000),
    leaks.connections: (18_000, 180_000),
}
LEAKY_COUNT = 180


def on_a_new_node(probe):
    @wraps(probe)
    def part(options):
        with tempfile.TemporaryDirectory() as folder, closing(Node(Path(folder))) as node:
            if options.leak:
                leaks.plant_leak(node)
            yield from probe(node, LEAKY_COUNT if options.leak else COUNTS[probe][options.long])

    return part


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--long", action="store_true")
    parser.add_argument("--leak", action="store_true")
    run_parts(__doc__, map(on_a_new_node, COUNTS), parser)
