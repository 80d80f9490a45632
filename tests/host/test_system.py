import subprocess
import sys

import psutil

from ds4ctl.host import system
from ds4ctl.units import MIB
from tests.support.waiting import until

MAPS_THEN_ALLOCATES = """
import mmap, sys
file = open(sys.argv[1], "rb")
print(flush=True); input()
model = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
sum(model[at] for at in range(0, len(model), 4096))
print(flush=True); input()
leak = b"x" * len(model)
print(flush=True); input()
"""


def test_a_mapped_model_is_resident_but_not_private(tmp_path):
    model = tmp_path / "model"
    model.write_bytes(b"w" * 64 * MIB)
    command, readings = [sys.executable, "-c", MAPS_THEN_ALLOCATES, model], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        for _ in range(3):
            child.stdout.readline()
            readings.append(system.UsageReader().read(child.pid))
            child.stdin.write(b"\n")
    start, mapped, leaked = readings
    assert mapped.resident_bytes - start.resident_bytes > 60 * MIB
    assert mapped.private_bytes - start.private_bytes < 4 * MIB
    assert leaked.private_bytes - mapped.private_bytes > 60 * MIB
    assert system.UsageReader().read(child.pid) == system.UsageReader().read(None) == system.Usage()


def test_memory_that_was_swapped_out_is_still_private():
    status = b"Name:\tRssAnon: 9 kB\nRssAnon:\t 1024 kB\nRssFile:\t 900000 kB\nVmSwap:\t 2048 kB\n"
    assert system.private_in_status(status) == 3 * MIB
    assert system.private_in_status(b"State:\tZ (zombie)\n") is None


def test_cpu_use_is_unknown_until_there_are_two_readings():
    reader = system.MachineReader()
    assert reader.read().cpu_percent is None
    until(lambda: reader.read().cpu_percent is not None)
    assert 0 <= reader.read().cpu_percent <= 100


def test_each_figure_fails_alone(monkeypatch):
    monkeypatch.setattr(psutil, "swap_memory", lambda: open("/no/such/file"))  # noqa: SIM115
    machine = system.MachineReader().read()
    assert machine.swap_used_bytes is None
    assert 0 < machine.memory_available_bytes <= machine.memory_total_bytes


def test_a_directory_yet_to_be_made_has_its_parents_disk(tmp_path):
    assert system.read_disk(tmp_path / "a/b").total_bytes == psutil.disk_usage(str(tmp_path)).total
