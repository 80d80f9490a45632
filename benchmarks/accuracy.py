"""How often the named cause of a slow turn is right, on seeded days with the simulated server.

python -m benchmarks.accuracy [FIRST_SEED] [DAYS]
"""

import argparse

from tests.support.accuracy.score import Score
from tests.support.accuracy.traffic import play


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int, nargs="?", default=20_000)
    parser.add_argument("days", type=int, nargs="?", default=450)
    options, score = parser.parse_args(), Score()
    for seed in range(options.first_seed, options.first_seed + options.days):
        score.add(play(seed))
    print(f"{options.days} days, {score.requests:,} requests")
    print(f"Named causes that are right: {score.right_causes:.1%} of {score.named.total():,}")
    for cause, count in score.named.most_common():
        print(f"  {cause}: {score.named_rightly[cause]:,} of {count:,}")
    print(f"Findings that are right: {score.right_findings} of {score.findings}")
    print(f"Lost time explained: {score.explained:.1%}")
    print(f"Healthy days with a finding: {score.healthy_days_with_findings} of {score.healthy_days}")


if __name__ == "__main__":
    main()
