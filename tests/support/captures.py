"""What real server code wrote; see tests/data/README.md."""

import base64
import gzip
import json
from pathlib import Path

DATA = Path(__file__).parent.parent / "data"
CAPTURES = sorted(path.parent.name for path in DATA.glob("captures/*/server.log.gz"))
STARTUPS = sorted(DATA.glob("captures/*-startup"))
REPORTS = sorted(DATA.glob("reports/*.log"))


def _read(name, file):
    return gzip.decompress((DATA / "captures" / name / f"{file}.gz").read_bytes())


def capture_log(name):
    return _read(name, "server.log")


def capture_truth(name):
    return json.loads(_read(name, "expected.json"))


def restore_cache(name, directory):
    """Rebuild the capture's final cache directory, with holes for payloads."""
    directory.mkdir(parents=True, exist_ok=True)
    for row in map(json.loads, _read(name, "kv-heads.jsonl").splitlines()):
        trailer = base64.b64decode(row.get("trailer_b64", ""))
        with open(directory / row["name"], "wb") as file:
            file.write(base64.b64decode(row["head_b64"]))
            file.truncate(row["size"])
            file.seek(row["size"] - len(trailer))
            file.write(trailer)
    return directory
