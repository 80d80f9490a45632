"""How often the cause named for a slow turn is right. docs/troubleshooting.md gives the method.

python benchmarks/accuracy.py                    # about 2 minutes of CPU
python benchmarks/accuracy.py --first-seed 0     # other days, for work on a rule

Tuning a rule on the default seeds would spoil them as a measure.
"""

import argparse
import sys
from pathlib import Path

from targets import run_parts

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.accuracy.score import Score, events_of
from tests.support.accuracy.traffic import play


def causes(options):
    score = Score()
    for seed in range(options.first_seed, options.first_seed + options.days):
        day = play(seed)
        score.add(day, events_of(day.lines))
    yield "Traffic", f"{options.days} days from seed {options.first_seed}, {score.requests:,} requests"
    for cause, count in score.named.most_common():
        yield f"Right when it names {cause}", f"{score.named_rightly[cause]:,} of {count:,}"
    yield "Findings that are right", f"{score.right_findings} of {score.findings}"
    right = f"{score.right_causes:.1%} of {score.named.total():,}"
    yield "At least 95% of named causes are right", right, score.right_causes >= 0.95
    yield "At least 90% of the lost time is explained", f"{score.explained:.1%}", score.explained >= 0.9
    alarms = score.healthy_days_with_findings
    yield "No healthy day has a finding", f"{alarms} of {score.healthy_days} had one", not alarms


def day_count(text):
    if int(text) < 3:
        raise argparse.ArgumentTypeError("it takes 3 days to have each kind of day")
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--first-seed", type=int, default=730_000)
    parser.add_argument("--days", type=day_count, default=450)
    run_parts(__doc__, [causes], parser)
