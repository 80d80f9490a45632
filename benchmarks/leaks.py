"""Leak probes on a real daemon. docs/performance.md gives the method.

python benchmarks/leaks.py [PART ...]    # about 2 minutes
python benchmarks/leaks.py --leak        # keeps one object for each client and request, so it has to fail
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

# The first third of each long probe fills the daemon's bounded buffers. Restarts and updates are too slow for
# that, so those two probes find only a leak of a hundred blocks or more a round.
COUNTS = {
    leaks.month: 60_000,
    leaks.requests: 4200,
    leaks.connections: 4500,
    leaks.restarts: 72,
    leaks.updates: 24,
}


def on_a_new_node(probe):
    @wraps(probe)
    def part(options):
        with tempfile.TemporaryDirectory() as folder, closing(Node(Path(folder))) as node:
            if options.leak:
                leaks.plant_leak(node, leaks.ONE_OBJECT)
            yield from probe(node, COUNTS[probe])

    return part


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--leak", action="store_true")
    run_parts(__doc__, map(on_a_new_node, COUNTS), parser)
