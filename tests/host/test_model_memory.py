import pytest

from ds4ctl.api.host import Gpu
from ds4ctl.host import model_memory as module
from ds4ctl.host.model_memory import ModelMemory, model_memory, with_gpus, with_metal
from ds4ctl.server.launch_warnings import judge_memory
from ds4ctl.units import GIB, MIB


def halo(gib):
    return Gpu("amd", memory_total_bytes=gib * GIB, unified=True)


@pytest.mark.parametrize(
    ("needed", "memory", "remedy"),
    [
        (82, with_metal(128 * GIB, 0), None),
        (82, with_metal(96 * GIB, 0), "sudo sysctl iogpu.wired_limit_mb=92000"),
        (82, with_metal(96 * GIB, 92000 * MIB), None),
        (110, with_metal(128 * GIB, 0), "sudo sysctl iogpu.wired_limit_mb=124000"),
        (93, with_metal(96 * GIB, 0), "smaller model"),
        (82, with_metal(64 * GIB, 0), "smaller model"),
        (82, with_gpus(125 * GIB, [halo(62)]), "amdgpu.gttsize=96000 ttm.pages_limit=24576000"),
        (82, with_gpus(125 * GIB, [halo(124)]), None),
        (123, with_gpus(125 * GIB, [halo(62)]), "smaller model"),
    ],
)
def test_raising_the_gpus_limit_is_advised_only_where_that_helps(needed, memory, remedy):
    advice = judge_memory(needed * GIB, memory)
    assert remedy in advice.hint if remedy else advice is None


def test_a_cards_own_memory_counts_and_shared_memory_counts_once():
    card = Gpu("nvidia", memory_total_bytes=96, unified=False)
    assert with_gpus(64, [card, card]) == ModelMemory(256, 256)
    assert with_gpus(120, [Gpu("nvidia", unified=True)]) == ModelMemory(120, 120)
    assert with_gpus(32 * GIB, [halo(112)]) == ModelMemory(112 * GIB, 112 * GIB)
    assert with_gpus(64, [card, Gpu("nvidia")]) is None
    assert with_gpus(64, []) is None


def test_only_the_backends_own_gpus_count(monkeypatch):
    card = Gpu("nvidia", memory_total_bytes=96 * GIB, unified=False)
    monkeypatch.setattr(module, "total_memory", lambda: 125 * GIB)
    monkeypatch.setattr(module.GpuReader, "read", lambda *_: [card, halo(62)])
    assert [model_memory(backend).usable // GIB for backend in ("rocm", "cuda", "cpu")] == [62, 221, 125]
