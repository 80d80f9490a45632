"""A local git repository that builds the simulated server the way ds4's builds the real one."""

import json
import os
import random
import shlex
import struct
import subprocess
import sys
from importlib import resources
from pathlib import Path

from ds4ctl.demo.server.eras import ERAS, Era
from ds4ctl.demo.server.families import CLOSING, PREAMBLE
from ds4ctl.demo.server.faults import WORDS

_MAKEFILE = """\
# The simulated server, under the names of ds4's targets. No compiler is needed.
BACKEND = $(if $(filter Darwin,$(shell uname -s)),metal,cuda)

.PHONY: all help cpu cuda cuda-generic cuda-spark strix-halo rocm clean

all: help

help:
\t@echo "Choose a target: cpu, cuda-generic, cuda-spark, cuda CUDA_ARCH=sm_N, strix-halo"

ds4-server: simulation.json ds4_kvstore.c $(wildcard sim/*.py)
\t{link}

cpu:
\t$(MAKE) -B ds4-server BACKEND=cpu

cuda-generic cuda-spark:
\t$(MAKE) -B ds4-server BACKEND=cuda

cuda:
\t@test -n "$(CUDA_ARCH)" || (echo "error: set CUDA_ARCH, such as sm_120" >&2; exit 2)
\t$(MAKE) -B ds4-server BACKEND=cuda

strix-halo:
\t$(MAKE) -B ds4-server BACKEND=rocm

rocm: strix-halo

clean:
\trm -f ds4-server *.o
"""
_BROKEN_LINK = '@echo "ds4_kvstore.c:1:1: error: this commit does not compile (simulated)" >&2; exit 1'
_GITIGNORE = "/ds4\n/ds4-server\n/ds4flash.gguf\n/gguf/\n/misc/\n/core\n*.o\n*.pyc\n__pycache__/\n.DS_Store\n"
_README = "# Simulated ds4\n\nMade by ds4ctl for its demo and tests. It runs no model.\n"


def create_repository(path: Path, era: str = "upstream") -> str:
    """Make the repository, with one commit on `main`, and return that commit."""
    files = {".gitignore": _GITIGNORE, "README.md": _README} | _variant(era, "", broken_build=False)
    for source in resources.files("ds4ctl.demo.server").iterdir():
        if source.name.endswith(".py"):
            files[f"sim/{source.name}"] = source.read_text(encoding="utf-8")
    (path / "sim").mkdir(parents=True)
    _git(path, "init", "--quiet", "--template=", "--object-format=sha1", "--initial-branch=main")
    return _commit(path, "Add the simulated server", files)


def add_commit(
    path: Path, subject: str, *, era: str | None = None, fault: str | None = None, broken_build: bool = False
) -> str:
    """Commit on the current branch. The era carries over; a fault or a broken build lasts for one commit."""
    era = era or json.loads((path / "simulation.json").read_text())["era"]
    changes = path / "CHANGES"
    history = changes.read_text(encoding="utf-8") if changes.exists() else ""
    files = _variant(era, fault or "", broken_build) | {"CHANGES": f"{history}{subject}\n"}
    return _commit(path, subject, files)


def write_model(path: Path, seed: int = 0, architecture: str = "deepseek4") -> None:
    """Write a whole GGUF of a few kilobytes. Seeds differ only in the weights."""

    def string(text: str) -> bytes:
        return struct.pack("<Q", len(text)) + text.encode()

    uint32, text, float32, rows, columns = 4, 8, 0, 32, 32
    metadata = [
        string("general.architecture") + struct.pack("<I", text) + string(architecture),
        string("general.name") + struct.pack("<I", text) + string("Simulated model"),
        string(f"{architecture}.block_count") + struct.pack("<II", uint32, 43),
    ]
    head = struct.pack("<4sIQQ", b"GGUF", 3, 1, len(metadata)) + b"".join(metadata)
    head += string("token_embd.weight") + struct.pack("<IQQIQ", 2, columns, rows, float32, 0)
    generator = random.Random(seed)
    weights = b"".join(struct.pack("<f", generator.uniform(-1, 1)) for _ in range(rows * columns))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(head + bytes(-len(head) % 32) + weights)


def _variant(era: str, fault: str, broken_build: bool) -> dict[str, str]:
    """The files in which one commit differs from another."""
    if era not in ERAS:
        raise ValueError(f"unknown era {era!r}; choose from {', '.join(ERAS)}")
    if not WORDS.issuperset(fault.split()):
        raise ValueError(f"unknown fault {fault!r}; choose from {', '.join(sorted(WORDS))}")
    python = shlex.quote(sys.executable).replace("$", "$$")
    link = _BROKEN_LINK if broken_build else f"{python} -I -S sim/link.py $(BACKEND)"
    files = {
        "Makefile": _MAKEFILE.format(link=link),
        "simulation.json": json.dumps({"era": era, "fault": fault}) + "\n",
        "ds4_kvstore.c": _cache_source(ERAS[era]),
    }
    return files | {"ds4_server.c": _late_server_source()} if ERAS[era].is_late else files


def _late_server_source() -> str:
    preamble, closing = (json.dumps(text, ensure_ascii=False) for text in (PREAMBLE, CLOSING))
    return (
        "/* Not compiled. Like ds4's, it has one preamble for V4.1, with macros, and one for V4. */\n"
        "static void append_tools_prompt_text(buf *b, const char *schemas, bool v41) {\n"
        '    if (v41) buf_puts(b, "## Tools\\n\\n" V41_EXAMPLE "### Available Tool Schemas\\n\\n");\n'
        f"    else buf_puts(b, {preamble});\n"
        f"    buf_puts(b, schemas);\n    buf_puts(b, {closing});\n}}\n"
    )


def _cache_source(era: Era) -> str:
    lines = {
        "/* Not compiled. It holds the names by which ds4's source of this era is recognised. */": True,
        "/* Logs: kv cache evicted */": True,
        "/* Logs: kv cache hit ... consumed file= */": era.consumes_hits,
        "/* The pass after a store spares protected_sha. */": era.protects_new and not era.evicts_first,
        "#define KV_CACHE_ANCHOR_REASON_SCORE_FACTOR 2.0": era.evicts_first,
        "#define KV_CACHE_HIT_HALF_LIFE_SECONDS 21600": era.decays_hits,
        f"#define KV_EVICTION_FRESH_GUARD_SECONDS {era.guard_seconds}": era.guard_seconds,
        f"#define KV_CACHE_PAYLOAD_ABI {era.payload_abi}u": era.payload_abi,
    }
    return "".join(f"{line}\n" for line, applies in lines.items() if applies)


def _commit(path: Path, subject: str, files: dict[str, str]) -> str:
    for name, content in files.items():
        (path / name).write_text(content, encoding="utf-8")
    _git(path, "add", "--force", "--", *files)
    _git(path, "commit", "--quiet", f"--message={subject}")
    return _git(path, "rev-parse", "HEAD")


def _git(path: Path, *arguments: str) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    for role in ("AUTHOR", "COMMITTER"):
        env |= {f"GIT_{role}_NAME": "ds4ctl demo", f"GIT_{role}_EMAIL": "demo@ds4ctl.invalid"}
    command = ["git", "-c", f"core.attributesFile={os.devnull}", "-c", "maintenance.auto=false", *arguments]
    result = subprocess.run(command, cwd=path, env=env, capture_output=True, text=True, check=True)
    return result.stdout.strip()
