import pytest

from ds4ctl.api.host import Gpu
from ds4ctl.host import model_memory as module
from ds4ctl.host.cards import Choice
from ds4ctl.host.model_memory import ModelMemory, model_memory, with_amd, with_metal, with_nvidia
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
        (82, with_amd(125 * GIB, [halo(62)], "gfx1151"), "amdgpu.gttsize=96000 ttm.pages_limit=24576000"),
        (82, with_amd(125 * GIB, [halo(124)], "gfx1151"), None),
        (123, with_amd(125 * GIB, [halo(62)], "gfx1151"), "smaller model"),
    ],
)
def test_raising_the_gpus_limit_is_advised_only_where_that_helps(needed, memory, remedy):
    advice = judge_memory(needed * GIB, memory)
    assert remedy in advice.hint if remedy else advice is None


def card(gib, vendor="nvidia"):
    return Gpu(vendor, memory_total_bytes=gib * GIB, unified=False, uuid=f"GPU-{gib}ab")


@pytest.mark.parametrize(
    ("environ", "devices", "vram", "sizes"),
    [
        ({}, None, None, [96]),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, None, None, [24]),
        ({"CUDA_VISIBLE_DEVICES": "2, 0"}, None, None, [48]),
        ({"CUDA_VISIBLE_DEVICES": "2,0"}, "1", None, [24]),
        ({"CUDA_VISIBLE_DEVICES": "2,-1,0"}, None, "auto", [48]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-24,GPU-48ab"}, None, "auto", [24, 48]),
        ({}, None, "auto", [96, 48, 24]),
        ({}, None, "40,40", [96, 48]),
        ({"CUDA_VISIBLE_DEVICES": ""}, None, None, None),
        ({"CUDA_VISIBLE_DEVICES": "MIG-1"}, None, None, None),
        ({}, "3", None, None),
        ({}, "0,x", None, None),
        ({}, None, "lots", None),
    ],
)
def test_only_the_cards_that_the_server_uses_count(environ, devices, vram, sizes):
    memory = with_nvidia(1024 * GIB, [card(24), card(96), card(48)], Choice(environ, devices, vram))
    assert (memory and [each.gpu.memory_total_bytes // GIB for each in memory.cards]) == sizes
    assert not memory or memory.usable < memory.total == sum(sizes) * GIB


def test_a_budget_counts_in_place_of_the_card_but_never_for_more():
    rooms = [with_nvidia(GIB, [card(80)], Choice({}, None, vram)).usable // GIB for vram in ("40", "400")]
    assert rooms == [35, 75]


def test_shared_memory_counts_once_and_an_unread_card_is_unknown():
    assert with_nvidia(120, [Gpu("nvidia", unified=True)], Choice({})) == ModelMemory(120, 120)
    assert with_amd(32 * GIB, [halo(112)], "gfx1151") == ModelMemory(112 * GIB, 112 * GIB)
    assert with_nvidia(64, [card(96), Gpu("nvidia")], Choice({}, None, "auto")) is None
    assert with_nvidia(64, [], Choice({})) is None


def test_a_strix_halo_wins_over_a_small_card_and_a_desktops_integrated_gpu_does_not():
    gpus = [card(16, "amd"), halo(62)]
    assert with_amd(125 * GIB, gpus, "gfx1151") == ModelMemory(62 * GIB, 125 * GIB, "Linux")
    assert with_amd(125 * GIB, gpus, "gfx1100").total == 16 * GIB


def test_only_the_backends_own_gpus_count(monkeypatch):
    monkeypatch.setattr(module, "total_memory", lambda: 125 * GIB)
    monkeypatch.setattr(module.GpuReader, "read", lambda *_: [card(96), halo(62)])
    usable = [model_memory(backend, Choice({})).usable // GIB for backend in ("rocm", "cuda", "cpu")]
    assert usable == [62, 86, 125]
