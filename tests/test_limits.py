"""docs/limits.md states the limits that the code has."""

import inspect
import re
from pathlib import Path

from ds4ctl import shapes
from ds4ctl.cache import recorder
from ds4ctl.cache.simulation import workload
from ds4ctl.config import document
from ds4ctl.daemon import control, operations
from ds4ctl.daemon.monitoring import web
from ds4ctl.ds4 import gguf, kv, lines
from ds4ctl.fleet.routing import gateway
from ds4ctl.fleet.vllm import index, tokens, wire
from ds4ctl.pin import git, upstream
from ds4ctl.prompt import rawjson
from ds4ctl.units import KIB, MIB

PAGE = Path(__file__).parent.parent / "docs" / "limits.md"


def default(function, parameter):
    return inspect.signature(function).parameters[parameter].default


def stated():
    """The numbers in each row's second column."""
    table = PAGE.read_text().partition("\n## ")[0]
    units = {"": 1, "KiB": KIB, "MiB": MIB}
    return {
        name: [
            int(n.replace(",", "")) * units[unit] for n, unit in re.findall(r"(\d[\d,]*) ?([KM]iB)?", limit)
        ]
        for name, limit in re.findall(r"^\| (.+?) \| (.+?) \|", table, re.MULTILINE)[1:]
    }


def test_the_table_matches_the_constants():
    assert stated() == {
        "Config": [document.MAX_BYTES, document.MAX_NESTING],
        "Log line": [lines.LONGEST_LINE],
        "Checkpoint text": [kv.LONGEST_TEXT],
        "Model header": [gguf.MAX_READ_BYTES, gguf.MAX_ENTRIES],
        "Model metadata": [gguf.MAX_ITEMS, gguf.MAX_NESTING],
        "Request body, exactly counted text, or pipe": [rawjson.MAX_BYTES],
        "Request JSON": [rawjson.MAX_VALUES, rawjson.MAX_NESTING, rawjson.MAX_ENTRIES],
        "Workload": [lines.LONGEST_LINE, workload.MOST_TOKENS],
        "vLLM frame": [wire.MAX_FRAME],
        "vLLM batch": [wire.MAX_ITEMS, wire.MAX_TOKENS],
        "vLLM node": [wire.MAX_GROUPS, index.MAX_TIERS, index.MAX_ADAPTERS],
        "vLLM index": [index.MAX_BLOCKS],
        "vLLM `/tokenize` reply": [tokens.MAX_REPLY],
        "Control request": [control.LONGEST_REQUEST, control._REQUEST_SECONDS],
        "Control clients that have sent no request": [control.MOST_SILENT_CLIENTS],
        "Control client that stops reading": [control._MOST_BUFFERED, operations._FEED_EVENTS],
        "HTTP headers": [web._LONGEST_HEAD],
        "HTTP body for `/health` and `/metrics`": [],
        "HTTP body from the gateway": [gateway.BUFFER_BYTES + 64 * KIB],
        "HTTP clients": [web.MOST_CLIENTS, default(web.WebServer, "patience")],
        "`node.json`, `builds.json`, a build's metadata": [shapes.LARGEST_FILE],
        "Events that wait for a locked or full database": [recorder._MOST_UNSAVED],
        "git": [upstream.SILENCE_SECONDS, git._TIMEOUT_SECONDS],
    }
