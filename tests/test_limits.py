"""docs/limits.md states the limits that the code has. tests/fuzz/test_past_limits.py goes past them."""

import re
from pathlib import Path

from ds4ctl import files
from ds4ctl.cache.simulation import workload
from ds4ctl.cli import model
from ds4ctl.clients import remote_node
from ds4ctl.config import toml_file, value_types
from ds4ctl.daemon import control_server, listener, operations
from ds4ctl.daemon.supervision import probe
from ds4ctl.daemon.timings import Timings
from ds4ctl.ds4 import gguf, kv
from ds4ctl.ds4.log import reader
from ds4ctl.ledger import store
from ds4ctl.models import hub
from ds4ctl.pin import git, upstream
from ds4ctl.pin.patches import from_file, patch, saved_text
from ds4ctl.prompt import rawjson
from ds4ctl.proxy import conversations, history, journal, keys, reading, reasoning, recorder
from ds4ctl.proxy.limits import Limits
from ds4ctl.routing import envelope
from ds4ctl.routing.vllm import index, tokens, wire
from ds4ctl.units import KIB, MIB

PAGE = Path(__file__).parent.parent / "docs" / "limits.md"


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
    proxy = Limits()
    assert stated() == {
        "Config": [toml_file.MAX_BYTES, toml_file.MAX_DOTS_IN_LINE],
        "Log line": [reader.LONGEST_LINE],
        "Checkpoint text": [kv.LONGEST_TEXT],
        "Model header": [gguf.MAX_READ_BYTES, gguf.MAX_ENTRIES],
        "Model metadata": [gguf.MAX_ITEMS, gguf.MAX_NESTING],
        "Request body, exactly counted text, or pipe": [rawjson.MAX_BYTES],
        "Request JSON": [rawjson.MOST_PUNCTUATION, rawjson.MAX_ENTRIES],
        "Workload": [workload.LONGEST_REQUEST_LINE, workload.MOST_TOKENS],
        "vLLM frame": [wire.MAX_FRAME],
        "vLLM batch": [wire.MAX_ITEMS, wire.MAX_TOKENS],
        "vLLM node": [wire.MAX_GROUPS, index.MAX_TIERS, index.MAX_ADAPTERS],
        "vLLM index": [index.MAX_BLOCKS],
        "vLLM `/tokenize` reply": [tokens.MAX_REPLY],
        "The server's reply to a probe or a test completion": [probe.LONGEST_REPLY],
        "A node's answer to `launch --url`": [remote_node.LONGEST_ANSWER, remote_node.ANSWER_SECONDS],
        "Control request": [control_server.LONGEST_REQUEST, control_server._REQUEST_SECONDS],
        "Control clients that have sent no request": [control_server.MOST_SILENT_CLIENTS],
        "Control client that stops reading": [control_server._MOST_BUFFERED, operations._FEED_EVENTS],
        "HTTP headers that have not ended": [listener.LONGEST_HEAD],
        "HTTP body for `/health` and `/metrics`": [],
        "HTTP body from the gateway": [envelope.LONGEST_ENVELOPE],
        "HTTP clients": [listener.MOST_CLIENTS, listener.CLIENT_SECONDS],
        "`node.json`, `builds.json`, a build's metadata, a cache's record": [files.LARGEST_JSON_FILE],
        "Events that wait for a locked or full database": [store.MOST_UNSAVED],
        "Patch": [
            from_file.LARGEST_FILE,
            patch.MOST_FILES,
            patch.MOST_CONTENT_BYTES,
            value_types.MOST_PATCHES,
            saved_text.MOST_MAILS,
        ],
        "A name for `model pull`": [model._LONGEST_SOURCE, hub.MOST_PARTS],
        "A download that makes no progress": [hub.PATIENCE_SECONDS],
        "[Proxy](proxy.md): a request": [proxy.head_bytes, proxy.body_bytes],
        "Proxy: held and open requests": [proxy.requests, proxy.kept_bytes],
        "Proxy: a slow sender": [proxy.head_seconds, proxy.body_seconds, proxy.silent_seconds],
        "Proxy: clients with no whole request": [proxy.arriving],
        "Proxy: a client that stops reading": [proxy.silent_seconds],
        "Proxy: a body to read": [reading.MOST_MESSAGES, reading.MOST_PUNCTUATION],
        "Proxy: events for bad keys and requests past a limit": [recorder._REPEAT_SECONDS],
        "Proxy: telling conversations apart": [conversations.MOST_CONVERSATIONS],
        "Proxy: messages that it need not read again": [
            history.MOST_REMEMBERED_MESSAGES,
            history.MOST_HISTORIES,
        ],
        "Proxy: reasoning to put back": [reasoning.MOST_BYTES],
        "Proxy: the journal": [journal.FILE_BYTES],
        "Key file": [keys.LARGEST_KEY_FILE],
        "A new build, from its launch to its first token": [Timings().verify_timeout / 60],
        "git": [upstream.SILENCE_SECONDS, git._TIMEOUT_SECONDS],
    }
