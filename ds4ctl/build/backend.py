"""Which GPU backend this machine has, and which make target builds it at a given commit."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from ds4ctl.errors import Failed
from ds4ctl.host.gpu import amd_architecture
from ds4ctl.host.system import attempt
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
        product = attempt((root / "sys/class/dmi/id/product_name").read_text) or ""
        return "cuda-spark" if _SPARK.search(names + product) else "cuda"
    return "rocm" if amd_architecture(root) else None


def architecture_variables(
    backend: str, job: Job, environ: Mapping[str, str], root: Path = Path("/")
) -> dict[str, str]:
    """Left to itself, ds4's Makefile builds ROCm for a Strix Halo, and CUDA without Blackwell's kernels."""
    if backend == "cuda":
        # Unlike cards are left to the Makefile, whose `native` builds for each of them.
        capabilities = set(_ask_nvidia(job, environ, "compute_cap").split())
        if len(capabilities) == 1 and (found := re.fullmatch(r"(\d+)\.(\d)", capabilities.pop())):
            return {"CUDA_ARCH": f"sm_{found[1]}{found[2]}"}
    elif backend == "rocm":
        # With this variable, the runtime takes the GPU for another.
        if found := re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", environ.get("HSA_OVERRIDE_GFX_VERSION", "")):
            return {"ROCM_ARCH": f"gfx{int(found[1])}{int(found[2]):x}{int(found[3]):x}"}
        if architecture := amd_architecture(root):
            return {"ROCM_ARCH": architecture}
    return {}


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
