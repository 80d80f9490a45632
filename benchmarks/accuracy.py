"""How often the cause named for a slow turn is right, with the proxy on and from the log alone.

Seeded days of coding agents run against the simulated server. A third of the days are healthy, and the rest
have one to three faults of the client or the cache. The traffic knows what each request lost, and why.

python benchmarks/accuracy.py                    # about 2 minutes of CPU
python benchmarks/accuracy.py --first-seed 0     # other days, for work on a rule

Tuning a rule on the default seeds would spoil them as a measure.
"""

import argparse
import sys
from pathlib import Path

from targets import run_parts

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.accuracy.score import Score, events_of, with_records
from tests.support.accuracy.traffic import play


def causes(options):
    proxied, bare = Score(), Score()
    for seed in range(options.first_seed, options.first_seed + options.days):
        day = play(seed)
        events = events_of(day.lines)
        proxied.add(day, with_records(events, day))
        bare.add(day, events)
    yield "Traffic", f"{options.days} days from seed {options.first_seed}, {bare.requests:,} requests"
    for cause, count in proxied.named.most_common():
        right = proxied.named_rightly[cause]
        yield f"With the proxy, {cause} is right in 98%", f"{right:,} of {count:,}", right >= 0.98 * count
    for cause, count in proxied.costly.most_common():
        found = f"{proxied.costly_named_rightly[cause]:,} of {count:,}"
        yield f"With the proxy, losses to {cause} that get a right cause", found
    for cause, count in bare.named.most_common():
        yield f"From the log, {cause} is right", f"{bare.named_rightly[cause]:,} of {count:,}"
    yield from _totals("With the proxy", proxied, 0.98, 0.98, 0)
    # A new conversation that is by chance just longer than the last looks exactly like a rewrite in a log.
    yield from _totals("From the log", bare, 0.95, 0.9, 0.01)


def _totals(how, score, least_right, least_explained, most_alarms):
    right = f"{score.right_causes:.1%} of {score.named.total():,}"
    yield f"{how}, {least_right:.0%} of named causes are right", right, score.right_causes >= least_right
    explained = score.explained
    yield (
        f"{how}, {least_explained:.0%} of lost time is explained",
        f"{explained:.1%}",
        explained >= least_explained,
    )
    yield f"{how}, findings that are right", f"{score.right_findings} of {score.findings}"
    alarms = score.healthy_days_with_findings
    target = f"{how}, at most {most_alarms:.0%} of healthy days have a finding"
    yield target, f"{alarms} of {score.healthy_days}", alarms <= most_alarms * score.healthy_days


def day_count(text):
    if int(text) < 3:
        raise argparse.ArgumentTypeError("it takes 3 days to have each kind of day")
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--first-seed", type=int, default=950_000)
    parser.add_argument("--days", type=day_count, default=300)
    run_parts(__doc__, [causes], parser)
