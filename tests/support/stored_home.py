"""A home as one release stores it, for later ones to open. As a script, it saves this release's.

python -m tests.support.stored_home NAME
"""

import base64
import json
import re
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from ds4ctl.build.store import BINARY
from ds4ctl.demo.repository import add_commit
from tests.support.node import Node
from tests.support.patches import open_pull
from tests.support.waiting import until

HOMES = Path(__file__).parent.parent / "data/homes"
_FOLDER = "@FOLDER@"
_TEXTS = (
    "config.toml",
    ".ds4ctl-home",
    "*.json",
    "builds/*/.ds4ctl-build.json",
    "cache/*/.ds4ctl-cache.json",
    "logs/server-*.log",
    "requests.jsonl",
)
_BINARIES = "patches/*.zip"


def shown(node):
    """What the commands say of a home whose daemon is running."""
    status, events = node.json("status"), node.json("events")
    return {
        "totals": status["totals"],
        "pin": status["pin"],
        "events": events,
        "builds": node.json("builds"),
        "patches": node.json("patch", "ls"),
        "preset": status["server"]["preset"],
    }


def as_far_as(then, now):
    """`now`, less the fields that have been added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: as_far_as(then[key], value) for key, value in now.items() if key in then}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [*map(as_far_as, then, now)]
    return now


def save(name):
    with tempfile.TemporaryDirectory() as folder, closing(Node(Path(folder))) as node:
        node.set("cache.budget", "128MiB")
        node.set("cache.guard_seconds", 0)
        node.set("proxy.enabled", True)
        node.set("presets.short.ctx", 50_000)
        node.up()
        for seed in (1, 2, 1, 3, 4):
            node.ask(1500, seed)
        add_commit(node.repo, "A second build")
        node.call("change", command="update", now=True)
        open_pull(node.repo, 1, {"README.md": "patched\n"})
        node.run("patch", "add", "pr/1")
        node.run("use", "short")
        node.run("doctor", "--dismiss", "context-full")
        node.call("stop")
        saved, state = {"shown": shown(node)}, node.home.state
        node.call("down")
        until(lambda: not node.processes())
        paths = (path for pattern in _TEXTS for path in sorted(state.glob(pattern)))
        saved["files"] = {str(path.relative_to(state)): path.read_text() for path in paths}
        saved["binaries"] = {
            str(path.relative_to(state)): base64.b64encode(path.read_bytes()).decode()
            for path in sorted(state.glob(_BINARIES))
        }
        with closing(sqlite3.connect(node.home.database)) as database:
            saved["database"] = list(database.iterdump())
    HOMES.mkdir(exist_ok=True)
    text = json.dumps(saved, indent=0).replace(folder, _FOLDER).replace(sys.executable, "/usr/bin/python3")
    (HOMES / f"{name}.json").write_text(text + "\n")


def restore(stored, node):
    """Returns what was shown of it then. Binaries and checkpoints are ds4's own, and were not saved."""
    saved = json.loads(stored.read_text().replace(_FOLDER, str(node.folder)))
    # The port that was free when the home was saved may be taken now.
    config = re.sub(r"port = \d+", f"port = {node.port}", saved["files"]["config.toml"])
    files = {name: text.encode() for name, text in (saved["files"] | {"config.toml": config}).items()}
    files |= {name: base64.b64decode(text) for name, text in saved.get("binaries", {}).items()}
    for name, data in files.items():
        (node.home.state / name).parent.mkdir(parents=True, exist_ok=True)
        (node.home.state / name).write_bytes(data)
    for build in node.home.builds.iterdir():
        (build / BINARY).touch(0o755)
    with closing(sqlite3.connect(node.home.database)) as database:
        database.executescript("\n".join(saved["database"]))
    return saved["shown"]


if __name__ == "__main__":
    save(*sys.argv[1:])
