import os
import sys

import pytest

from ds4ctl.build.backend import architecture_variables, detect_backend, make_target
from ds4ctl.errors import Failed
from ds4ctl.job import Job
from tests.support.platforms import write_tool

METAL_ONLY = "all: ds4-server\n"
CUDA_BY_DEFAULT = "NVCC ?= nvcc\nall: ds4-server\ncpu: a.o\ncuda-regression:\n"
NAMED = CUDA_BY_DEFAULT + ".PHONY: rocm\nrocm := 1\ncuda-spark:\ncuda-generic:\ncuda:\n\techo rocm: no\n"
linux_only = pytest.mark.skipif(sys.platform == "darwin", reason="a Mac is always metal")


@linux_only
@pytest.mark.parametrize(
    ("name", "text", "backend"),
    [
        ("bin/nvcc", "#!/bin/sh\n", None),
        ("bin/nvidia-smi", "#!/bin/sh\necho NVIDIA GB10\n", "cuda-spark"),
        ("bin/nvidia-smi", "#!/bin/sh\necho NVIDIA-SMI has failed; exit 9\n", None),
        ("bin/nvidia-smi", "#!/bin/sh\necho NVIDIA H100\n", "cuda"),
        ("sys/class/kfd/kfd/topology/nodes/1/properties", "gfx_target_version 110501\n", "rocm"),
        ("sys/class/kfd/kfd/topology/nodes/0/properties", "gfx_target_version 0\n", None),
    ],
)
def test_reads_what_the_drivers_show(tmp_path, name, text, backend):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(text)
    os.chmod(tmp_path / name, 0o755)
    assert detect_backend(Job(), {"PATH": str(tmp_path / "bin")}, tmp_path) == backend


@pytest.mark.parametrize(
    ("makefile", "backend", "variables", "target"),
    [
        (METAL_ONLY, "metal", {}, None),
        (CUDA_BY_DEFAULT, "cuda", {}, None),
        (CUDA_BY_DEFAULT, "cuda-spark", {}, None),
        (NAMED, "cpu", {}, "cpu"),
        (NAMED, "cuda", {}, "cuda-generic"),
        (NAMED, "cuda", {"CUDA_ARCH": "sm_90"}, "cuda"),
        (NAMED, "cuda-spark", {}, "cuda-spark"),
        (NAMED + "rocm:\n", "rocm", {}, "rocm"),
        (NAMED + "strix-halo:\nrocm: strix-halo\n", "rocm", {}, "strix-halo"),
    ],
)
def test_target_follows_the_makefile(makefile, backend, variables, target):
    assert make_target(makefile, backend, variables) == target


@pytest.mark.parametrize(
    ("makefile", "backend"), [(METAL_ONLY, "cpu"), (METAL_ONLY, "cuda"), (NAMED, "rocm")]
)
def test_a_missing_target_is_named(makefile, backend):
    with pytest.raises(Failed, match=f"cannot be built for {backend}"):
        make_target(makefile, backend, {})


@pytest.mark.parametrize(
    ("answer", "variables"),
    [("8.9\\n8.9", {"CUDA_ARCH": "sm_89"}), ("8.9\\n12.0", {}), ("[N/A]", {})],
)
def test_only_like_cards_name_the_cuda_architecture(tmp_path, answer, variables):
    tools = write_tool(tmp_path, "nvidia-smi", f"printf '{answer}\\n'")
    assert architecture_variables("cuda", Job(), {"PATH": str(tools)}) == variables


@pytest.mark.parametrize(
    ("nodes", "environ", "name"),
    [
        ([(0, 0), (100306, 4), (110000, 192)], {}, "gfx1100"),
        ([(110000, 192), (110501, 80)], {}, "gfx1151"),
        ([(90010, 416)], {}, "gfx90a"),
        ([(110003, 24)], {"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}, "gfx1100"),
    ],
)
def test_rocm_is_built_for_the_gpu_that_is_there(tmp_path, nodes, environ, name):
    for number, (version, units) in enumerate(nodes):
        (node := tmp_path / f"sys/class/kfd/kfd/topology/nodes/{number}").mkdir(parents=True)
        (node / "properties").write_text(f"simd_count {units}\ngfx_target_version {version}\n")
    assert architecture_variables("rocm", Job(), environ, tmp_path) == {"ROCM_ARCH": name}
