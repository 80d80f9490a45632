"""These stand-ins have the form of published readings. None was taken from hardware by this project."""

import random
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
from msgspec.structs import asdict

from ds4ctl.api.host import Gpu
from ds4ctl.cli.status import _gpu
from ds4ctl.host.gpu import GpuReader, parse_ioreg, read_amd, read_nvidia
from ds4ctl.units import GIB

IOREG = """+-o AGXAcceleratorG13X  <class AGXAcceleratorG13X, id 0x100000913, registered, matched, active>
    {
      "PerformanceStatistics" = {"In use system memory (driver)"=0,"Alloc system memory"=21343043584,\
"Tiler Utilization %"=3,"Renderer Utilization %"=5,"Device Utilization %"=7,"In use system memory"=507330560}
      "model" = "Apple M1 Pro"
      "gpu-core-count" = 16
    }
"""
ANSWERS = {
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetHandleByIndex": "handle",
    "nvmlDeviceGetName": "NVIDIA RTX PRO 6000",
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(used=90 * GIB, total=96 * GIB),
    "nvmlDeviceGetUtilizationRates": SimpleNamespace(gpu=0),
    "nvmlDeviceGetTemperature": 61,
    "nvmlDeviceGetUUID": "GPU-1",
    "nvmlDeviceGetPowerUsage": 250_500,
    "nvmlDeviceGetComputeRunningProcesses": [
        SimpleNamespace(pid=42, usedGpuMemory=80 * GIB),
        SimpleNamespace(pid=43, usedGpuMemory=GIB),
        SimpleNamespace(pid=44, usedGpuMemory=None),
    ],
}
NOT_SUPPORTED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
HELD = ((42, 80 * GIB), (43, GIB))
CARD = Gpu("nvidia", "NVIDIA RTX PRO 6000", 0, 90 * GIB, 96 * GIB, False, 80 * GIB, 61, 250.5, "GPU-1", HELD)


@pytest.fixture
def nvidia(monkeypatch):
    """Replaces calls of the real binding, so that a misspelt one fails."""

    def answering(answer):
        def call(*_):
            if isinstance(answer, Exception):
                raise answer
            return answer

        return call

    def read(**changes):
        for name, answer in (ANSWERS | changes).items():
            monkeypatch.setattr(pynvml, name, answering(answer))
        return read_nvidia(pynvml, 42)

    return read


def test_an_nvidia_card(nvidia):
    assert nvidia() == [CARD]


def test_the_temperature_is_read_from_a_driver_that_has_dropped_the_old_call(nvidia):
    assert nvidia(nvmlDeviceGetTemperature=NOT_SUPPORTED, nvmlDeviceGetTemperatureV=61) == [CARD]


@pytest.mark.parametrize("call", list(ANSWERS)[2:])
def test_each_nvml_call_fails_alone(nvidia, call):
    (gpu,) = nvidia(**{call: NOT_SUPPORTED})
    changed = [value for name, value in asdict(gpu).items() if value != asdict(CARD)[name]]
    assert changed in ([None], [None, None], [None, ()])


@pytest.mark.parametrize("memory", [NOT_SUPPORTED, SimpleNamespace(used=113 * GIB, total=120 * GIB)])
def test_a_sparks_memory_comes_from_its_processes(nvidia, memory):
    (gpu,) = nvidia(nvmlDeviceGetName="NVIDIA GB10", nvmlDeviceGetMemoryInfo=memory)
    assert (gpu.unified, gpu.memory_used_bytes, gpu.memory_total_bytes) == (True, 81 * GIB, None)


@pytest.mark.skipif(sys.platform != "linux", reason="NVML is read only on Linux")
def test_nvml_is_loaded_only_beside_a_driver(tmp_path):
    script = (
        "import pathlib, sys; from ds4ctl.host.gpu import GpuReader; "
        "GpuReader(pathlib.Path(sys.argv[1])).read(None); print('pynvml' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]) == b"False\n"
    write(tmp_path, {"dev/nvidiactl": ""})
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]) == b"True\n"


def test_an_apple_gpu_shows_what_is_allocated():
    assert parse_ioreg(IOREG) == [Gpu("apple", "Apple M1 Pro", 7, 21343043584, unified=True)]
    assert parse_ioreg("") == []


def test_ioreg_cut_anywhere_gives_the_right_figure_or_none():
    chance = random.Random(1)
    for _ in range(300):
        for gpu in parse_ioreg(IOREG[chance.randrange(150) : chance.randrange(len(IOREG))]):
            assert gpu.memory_used_bytes in (None, 21343043584) and gpu.busy_percent in (None, 7)


def write(folder, files):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")


STRIX_HALO = {
    "vendor": "0x1002",
    "gpu_busy_percent": 99,
    "mem_info_vram_used": GIB // 4,
    "mem_info_vram_total": GIB // 2,
    "mem_info_gtt_used": 80 * GIB,
    "mem_info_gtt_total": 120 * GIB,
    "hwmon/hwmon4/temp1_input": 71500,
    "hwmon/hwmon4/power1_input": 98_000_000,
}


@pytest.mark.skipif(sys.platform != "linux", reason="sysfs is read only on Linux")
def test_an_amd_apu_is_found_once_among_other_cards(tmp_path):
    drm = tmp_path / "sys/class/drm"
    write(drm / "card0/device", {"vendor": "0x8086"})
    write(drm / "card1/device", STRIX_HALO)
    write(drm / "card1-DP-1/device", STRIX_HALO)
    expected = Gpu("amd", None, 99, 80.25 * GIB, 120.5 * GIB, True, None, 71.5, 98)
    assert GpuReader(tmp_path).read(None) == [expected]


def test_an_amd_card_counts_its_own_memory_and_survives_a_bad_file(tmp_path):
    write(tmp_path / "card0/device", STRIX_HALO | {"mem_info_vram_vendor": "samsung", "gpu_busy_percent": ""})
    (gpu,) = read_amd(tmp_path)
    assert (gpu.unified, gpu.memory_total_bytes, gpu.busy_percent) == (False, GIB // 2, None)


def test_status_shows_an_idle_gpu_as_idle_and_an_unread_one_as_unknown():
    assert _gpu(CARD) == "NVIDIA RTX PRO 6000: load 0%, memory 90.0 GiB of 96.0 GiB, 61 °C, 250 W"
    assert _gpu(Gpu("amd", unified=True)) == "amd: load n/a, memory n/a (unified)"
