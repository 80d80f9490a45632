"""How every benchmark prints a target or a figure. As a script, it runs the benchmarks and sums them up.

python benchmarks/targets.py [NAME ...]    # what `make bench` runs; all of them by default
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

MET, MISSED, FIGURE = "met     ", "MISSED  ", "figure  "
HELPERS = ("targets", "make_workloads")
FOLDER = Path(__file__).resolve().parent


def verdict(target, figure, is_met):
    print(f"{MET if is_met else MISSED}{target}: {figure}", flush=True)
    return is_met


def report(measure, figure):
    """A figure that is published, and has no target."""
    print(f"{FIGURE}{measure}: {figure}", flush=True)


def load():
    return f"load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"


def run_parts(description, parts, parser=None):
    """Each part takes the options, and yields arguments for `verdict` or `report`. A miss exits 1."""
    parser = parser or argparse.ArgumentParser()
    parser.description, parser.formatter_class = description, argparse.RawTextHelpFormatter
    by_name = {part.__name__: part for part in parts}
    parser.add_argument("parts", nargs="*", default=list(by_name), help=f"some of: {' '.join(by_name)}")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(by_name):
        parser.error(f"no such part: {', '.join(unknown)}")
    # The daemons have sessions of their own, so only a clean exit ends them.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    met = []
    for name in options.parts:
        began = time.monotonic()
        for result in by_name[name](options):
            if len(result) == 2:
                report(*result)
            else:
                met.append(verdict(*result))
        print(f"        ({name} took {time.monotonic() - began:.0f} s; {load()})", flush=True)
    sys.exit(not all(met))


def run(script):
    """Its part of the summary, and whether it passed."""
    print(f"\n== {script.stem} ({load()})", flush=True)
    began, lines = time.monotonic(), []
    command = [sys.executable, "-u", script]
    with subprocess.Popen(command, cwd=FOLDER.parent, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            print(line, end="", flush=True)
            lines.append(line.rstrip())
    met, missed = (sum(line.startswith(mark) for line in lines) for mark in (MET, MISSED))
    head = f"{script.stem}: {met} met, {missed} missed, {time.monotonic() - began:.0f} s"
    notes = [f"  {line}" for line in lines if line.startswith((MISSED, "Skipped"))]
    ending = f"; FAILED with exit code {child.returncode}" if child.returncode else ""
    return "\n".join([head + ending, *notes]), not child.returncode


def main():
    scripts = {path.stem: path for path in sorted(FOLDER.glob("*.py")) if path.stem not in HELPERS}
    names = sys.argv[1:] or scripts
    if not set(names) <= set(scripts):
        sys.exit(f"{__doc__}\nThe names are: {' '.join(scripts)}")
    summaries, passed = zip(*(run(scripts[name]) for name in names), strict=True)
    print("\n== Summary", *summaries, sep="\n")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
