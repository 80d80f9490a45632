"""Which GPU backend this machine has, and which make target builds it at a given commit."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.errors import Failed
from ds4ctl.job import Cancelled, Job

_PROBE_SECONDS = 10
_RULE = re.compile(r"^([^\s:=#][^:=#\n]*)::?(?![:=])", re.MULTILINE)
_SPARK = re.compile(r"\bGB10\b|DGX[ _]Spark", re.IGNORECASE)


@dataclass(frozen=True)
class Hardware:
    platform: str
    nvidia_gpus: tuple[str, ...] = ()
    product: str = ""
    has_amd_gpu: bool = False


def choose_backend(hardware: Hardware) -> str | None:
    """Never cpu, which is far too slow to fall back to unasked. A compiler alone is no sign of a GPU."""
    if hardware.platform == "darwin":
        return "metal"
    if hardware.nvidia_gpus:
        return "cuda-spark" if any(map(_SPARK.search, (*hardware.nvidia_gpus, hardware.product))) else "cuda"
    return "rocm" if hardware.has_amd_gpu else None


def detect_backend(job: Job | None = None, environ: Mapping[str, str] = os.environ) -> str | None:
    return choose_backend(read_hardware(job or Job(), environ))


def read_hardware(job: Job, environ: Mapping[str, str], root: Path = Path("/")) -> Hardware:
    if sys.platform == "darwin":
        return Hardware(sys.platform)
    listed = _ask(job, environ, "nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    nvidia = [line.strip() for line in listed.splitlines() if line.strip()] or re.findall(
        r"^Model:\s*(.+)", _read(root, "proc/driver/nvidia/gpus/*/information"), re.MULTILINE
    )
    # The processor is a node too, with version 0.
    nodes = _read(root, "sys/class/kfd/kfd/topology/nodes/*/properties")
    amd = re.search(r"^gfx_target_version [1-9]", nodes, re.MULTILINE) or (
        not nvidia and re.search(r"\bgfx[0-9a-f]{3,}", _ask(job, environ, "rocminfo"))
    )
    return Hardware(sys.platform, tuple(nvidia), _read(root, "sys/class/dmi/id/product_name"), bool(amd))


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


def _ask(job: Job, environ: Mapping[str, str], *command: str) -> str:
    try:
        finished = job.run(command, cwd=Path("/"), env=environ, timeout=_PROBE_SECONDS)
    except Cancelled:
        raise
    except Failed:
        return ""
    return "" if finished.code else finished.output.decode(errors="replace")


def _read(root: Path, pattern: str) -> str:
    texts = []
    for path in root.glob(pattern):
        with suppress(OSError):
            texts.append(path.read_text(errors="replace"))
    return "\n".join(texts)
