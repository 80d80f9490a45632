"""GPU readings that need no root: NVIDIA by NVML, Apple by ioreg, AMD by sysfs."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

from ds4ctl.api.host import Gpu
from ds4ctl.host.system import attempt, command_output

_IOREG = ("/usr/sbin/ioreg", "-r", "-d", "1", "-w", "0", "-c", "IOAccelerator")
_NVIDIA_SIGNS = ("proc/driver/nvidia/version", "dev/nvidiactl", "usr/lib/wsl/lib/libnvidia-ml.so.1")
_AMD_VENDOR = "0x1002"
STRIX_HALO = "gfx1151"


class GpuReader:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._nvml: Any = None

    def read(self, pid: int | None) -> list[Gpu]:
        if sys.platform == "darwin":
            return attempt(lambda: parse_ioreg(command_output(*_IOREG))) or []
        nvidia = attempt(lambda: self._read_nvidia(pid)) or []
        return nvidia + (attempt(lambda: read_amd(self._root / "sys/class/drm")) or [])

    def _read_nvidia(self, pid: int | None) -> list[Gpu]:
        if self._nvml is None:
            # The binding takes 6 MiB, which a machine without the driver need not pay.
            if not any((self._root / sign).exists() for sign in _NVIDIA_SIGNS):
                return []
            nvml = importlib.import_module("pynvml")
            nvml.nvmlInit()
            self._nvml = nvml
        return read_nvidia(self._nvml, pid)


def read_nvidia(nvml: Any, pid: int | None) -> list[Gpu]:
    return [_nvidia_device(nvml, index, pid) for index in range(nvml.nvmlDeviceGetCount())]


def _nvidia_device(nvml: Any, index: int, pid: int | None) -> Gpu:
    device = attempt(lambda: nvml.nvmlDeviceGetHandleByIndex(index))
    if device is None:
        return Gpu("nvidia")
    name = attempt(lambda: str(nvml.nvmlDeviceGetName(device)))
    # A Spark's GB10 either refuses the memory call or answers it with misleading figures.
    unified = "GB10" in name if name else None
    memory = None if unified else attempt(lambda: nvml.nvmlDeviceGetMemoryInfo(device))
    processes = attempt(lambda: nvml.nvmlDeviceGetComputeRunningProcesses(device)) or []
    held = {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}
    return Gpu(
        "nvidia",
        name,
        busy_percent=attempt(lambda: nvml.nvmlDeviceGetUtilizationRates(device).gpu),
        memory_used_bytes=memory.used if memory else (sum(held.values()) or None) if unified else None,
        memory_total_bytes=memory.total if memory else None,
        unified=unified,
        server_bytes=held.get(pid),
        temperature_celsius=_nvidia_temperature(nvml, device),
        power_watts=attempt(lambda: nvml.nvmlDeviceGetPowerUsage(device) / 1000),
        uuid=attempt(lambda: str(nvml.nvmlDeviceGetUUID(device))),
        processes=tuple(held.items()),
    )


def _nvidia_temperature(nvml: Any, device: object) -> int | None:
    """Older drivers lack the first call, and CUDA 14 drops the second."""
    celsius: int | None = attempt(lambda: nvml.nvmlDeviceGetTemperatureV(device, nvml.NVML_TEMPERATURE_GPU))
    if celsius is None:
        return attempt(lambda: nvml.nvmlDeviceGetTemperature(device, nvml.NVML_TEMPERATURE_GPU))
    return celsius


def parse_ioreg(text: str) -> list[Gpu]:
    gpus = []
    for entry in re.split(r"^\+-o ", text, flags=re.MULTILINE):
        model = re.search(r'^[\s|]*"model" = <?"([^"\n]*)"', entry, re.MULTILINE)
        line = re.search(r'"PerformanceStatistics" = \{(.*)', entry)
        if not (model or line):
            continue
        pairs = re.findall(r'"([^"]*)"=(\d{1,18})(?=[,}])', line[1] if line else "")
        figures = {key: int(value) for key, value in pairs}
        gpus.append(
            Gpu(
                "apple",
                model[1] if model else None,
                busy_percent=figures.get("Device Utilization %"),
                # "In use system memory" leaves out a model that is loaded but idle.
                memory_used_bytes=figures.get("Alloc system memory"),
                unified=True,
            )
        )
    return gpus


def read_amd(drm: Path) -> list[Gpu]:
    cards = sorted(card for card in drm.glob("card*") if card.name[4:].isdigit())
    return [_amd_device(card / "device") for card in cards if _text(card / "device/vendor") == _AMD_VENDOR]


def amd_architecture(root: Path = Path("/")) -> str | None:
    """Of the AMD GPU that ds4 is to run on: the Strix Halo if there is one, or else the largest."""
    found = {}
    for path in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        facts = dict(re.findall(r"^(\w+) (\d+)$", _text(path) or "", re.MULTILINE))
        # The processor is a node too, with version 0. The version 90010 stands for gfx90a.
        if version := int(facts.get("gfx_target_version", 0)):
            name = f"gfx{version // 10_000}{version // 100 % 100:x}{version % 100:x}"
            found[name] = int(facts.get("simd_count", 0))
    return STRIX_HALO if STRIX_HALO in found else max(found, key=found.__getitem__, default=None)


def _amd_device(device: Path) -> Gpu:
    def memory(pool: str) -> tuple[int | None, int | None]:
        return _number(device / f"mem_info_{pool}_used"), _number(device / f"mem_info_{pool}_total")

    def sensor(scale: int, *names: str) -> float | None:
        values = (_number(path) for name in names for path in sorted(device.glob(f"hwmon/*/{name}")))
        return next((value / scale for value in values if value is not None), None)

    # An APU's VRAM is only what the BIOS set aside, and its model lives in GTT. It names no VRAM vendor.
    unified = not (device / "mem_info_vram_vendor").exists()
    used, total = zip(memory("vram"), *([memory("gtt")] if unified else []), strict=True)
    return Gpu(
        "amd",
        _text(device / "product_name") or None,
        busy_percent=_number(device / "gpu_busy_percent"),
        memory_used_bytes=None if None in used else sum(used),
        memory_total_bytes=None if None in total else sum(total),
        unified=unified,
        temperature_celsius=sensor(1000, "temp1_input"),
        power_watts=sensor(1_000_000, "power1_average", "power1_input"),
    )


def _text(path: Path) -> str | None:
    return attempt(lambda: path.read_text().strip())


def _number(path: Path) -> int | None:
    return attempt(lambda: int(path.read_text()))
