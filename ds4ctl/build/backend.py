"""Which GPU backend this machine has, and which make target builds it at a given commit."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ds4ctl.errors import Failed
from ds4ctl.job import Cancelled, Job

_PROBE_SECONDS = 10
_RULE = re.compile(r"^([^\s:=#][^:=#\n]*)::?(?![:=])", re.MULTILINE)
_SPARK = re.compile(r"\bGB10\b|DGX[ _]Spark", re.IGNORECASE)


def detect_backend(
    job: Job | None = None, environ: Mapping[str, str] = os.environ, root: Path = Path("/")
) -> str | None:
    """Never cpu, which is far too slow to fall back to unasked. A compiler alone is no sign of a GPU."""
    if sys.platform == "darwin":
        return "metal"
    if names := _ask_nvidia(job or Job(), environ, "name"):
        product = _read(root, "sys/class/dmi/id/product_name")
        return "cuda-spark" if _SPARK.search(names + product) else "cuda"
    # The processor is a node too, with version 0.
    nodes = _read(root, "sys/class/kfd/kfd/topology/nodes/*/properties")
    return "rocm" if re.search(r"^gfx_target_version [1-9]", nodes, re.MULTILINE) else None


def make_target(makefile: str, backend: str, variables: Mapping[str, str]) -> str | None:
    """The target that upstream documents for this Makefile. None stands for bare `make`."""
    if backend == "metal":
        return None
    wanted = {
        "cpu": ["cpu"],
        "rocm": ["strix-halo", "rocm"],
        "cuda-spark": ["cuda-spark"],
        # cuda-generic would overrule the architecture, and cuda fails without one.
        "cuda": ["cuda" if variables.get("CUDA_ARCH") else "cuda-generic"],
    }[backend]
    targets = {name for rule in _RULE.findall(makefile.replace("\\\n", " ")) for name in rule.split()}
    if found := next((name for name in wanted if name in targets), None):
        return found
    # Before the named targets came, CUDA was the default on Linux.
    named = targets & {"cuda", "cuda-generic", "cuda-spark"}
    if backend.startswith("cuda") and not named and "nvcc" in makefile.lower():
        return None
    raise Failed(
        f"This source cannot be built for {backend}: its Makefile has no `{wanted[0]}` target.",
        "Pin a commit that has one, or change build.backend.",
    )


def _ask_nvidia(job: Job, environ: Mapping[str, str], fields: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        finished = job.run(command, cwd=Path("/"), env=environ, timeout=_PROBE_SECONDS)
    except Cancelled:
        raise
    except Failed:
        return ""
    return "" if finished.code else finished.output.decode(errors="replace").strip()


def _read(root: Path, pattern: str) -> str:
    texts = []
    for path in root.glob(pattern):
        with suppress(OSError):
            texts.append(path.read_text(errors="replace"))
    return "\n".join(texts)
