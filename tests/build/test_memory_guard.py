import os
import sys

import psutil
import pytest

from ds4ctl.build.make import BuildFailed, Make
from ds4ctl.build.memory_guard import ShortOfMemory, affordable_jobs, available_memory, cgroup_headroom
from ds4ctl.job import Job
from ds4ctl.units import GIB, MIB
from tests.support.node import is_alive
from tests.support.repos import SERVER
from tests.support.waiting import until


def build(tree, recipe, available=lambda: 64 * GIB, beside_server=True):
    (tree / "server.sh").write_text(SERVER)
    (tree / "Makefile").write_text(f"cpu:\n\t{recipe}\n\tcp server.sh ds4-server\n\tchmod +x ds4-server\n")
    make = Make(Job(), os.environ, {}, beside_server=beside_server, jobs=8, available_memory=available)
    make.build(tree, "cpu", tree / "log", "it")


def test_it_yields_to_the_server(tmp_path):
    build(tmp_path, "ps -o nice= -p $$$$ > nice", lambda: 3 * GIB)
    assert int((tmp_path / "nice").read_text()) >= 19
    assert (tmp_path / "log").read_text().startswith("$ make -j2 cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the score")
def test_it_offers_itself_to_the_kernel(tmp_path):
    build(tmp_path, "cat /proc/self/oom_score_adj > score")
    assert (tmp_path / "score").read_text() == "1000\n"


def test_alone_it_takes_the_machine(tmp_path):
    build(tmp_path, "ps -o nice= -p $$$$ > nice", lambda: MIB, beside_server=False)
    assert int((tmp_path / "nice").read_text()) == os.nice(0)
    assert (tmp_path / "log").read_text().startswith("$ make -j8 cpu")


def test_it_does_not_begin_without_the_reserve(tmp_path):
    with pytest.raises(ShortOfMemory, match="ds4ctl stop"):
        build(tmp_path, "touch began", lambda: GIB - 1)
    assert not (tmp_path / "began").exists()


def test_a_silent_compiler_is_ended_when_memory_runs_short(tmp_path):
    pid = tmp_path / "pid"
    with pytest.raises(ShortOfMemory, match="only 200"):
        recipe = "echo $$$$ > new; mv new pid; exec sleep 600"
        build(tmp_path, recipe, lambda: 200 * MIB if pid.exists() else 4 * GIB)
    until(lambda: not is_alive(int(pid.read_text())), "the compiler to end")


def test_only_a_starved_compiler_is_not_the_sources_fault(tmp_path):
    with pytest.raises(ShortOfMemory):
        build(tmp_path, "@kill -9 $$$$")
    with pytest.raises(BuildFailed):
        build(tmp_path, "false")


def test_without_a_reading_it_builds_with_one_job(tmp_path):
    build(tmp_path, "true", lambda: None)
    assert (tmp_path / "log").read_text().startswith("$ make -j1 cpu")


@pytest.mark.parametrize(
    ("gib", "backend", "jobs"),
    [(1.5, "metal", 1), (5, "metal", 4), (5, "cuda", 1), (7, "rocm", 2), (99, "cuda", 8)],
)
def test_jobs_follow_memory(gib, backend, jobs):
    assert affordable_jobs(int(gib * GIB), backend, 8) == jobs


def test_limits_of_enclosing_groups_count_and_cached_files_do_not(tmp_path):
    files = {
        "cgroup": "4:memory:/old\n3:cpu:/slice\n0::/slice/unit\n",
        "slice/unit/memory.max": "max\n",
        "slice/memory.max": "1000\n",
        "slice/memory.current": "900\n",
        "slice/memory.stat": "anon 850\ninactive_file 30\nactive_file 20\n",
        "memory/old/memory.limit_in_bytes": "500\n",
        "memory/old/memory.usage_in_bytes": "490\n",
        "memory/old/memory.stat": "inactive_file 1\ntotal_inactive_file 7\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_headroom(tmp_path / "cgroup", tmp_path)) == [17, 150]
    assert list(cgroup_headroom(tmp_path / "none", tmp_path)) == []
    assert 0 < available_memory() <= psutil.virtual_memory().total
