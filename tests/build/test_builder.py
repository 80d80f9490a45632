import os

import pytest

from ds4ctl.build import builder, progress
from ds4ctl.build.builder import Builder, Source
from ds4ctl.build.make import BuildFailed, Make
from ds4ctl.build.store import BuildStore
from ds4ctl.errors import Failed
from ds4ctl.job import Job
from tests.support.platforms import write_tool
from tests.support.repos import MAKEFILE, SERVER

COMMIT = "ab" * 20


@pytest.fixture
def store(tmp_path):
    return BuildStore(tmp_path / "builds")


def source(**files):
    def export(folder):
        for name, text in {"Makefile": MAKEFILE, "server.sh": SERVER, **files}.items():
            (folder / name).write_text(text)

    return Source(COMMIT, "subject", None, export)


def maker(store, backend="cpu", **variables):
    return Builder(store, backend, Make(Job(), os.environ, variables))


def test_identity_is_commit_backend_variables_and_edits(store):
    build = maker(store, FLAVOUR="a b").build(source())
    assert (build.dir / "built-with").read_text() == "cpu a b\n"
    assert maker(store, FLAVOUR="a b").find(COMMIT) == build
    assert maker(store, FLAVOUR="a b").find("cd" * 20) is None
    assert maker(store, FLAVOUR="a b").find(COMMIT, "edited") is None
    assert maker(store, "cuda", FLAVOUR="a b").find(COMMIT) is None
    assert maker(store).find(COMMIT) is None


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"Makefile": "cpu:\n\t@echo 'error: no such type'; false\n"}, "error: no such type"),
        ({"Makefile": "cpu:\n\t@true\n"}, "built no ds4-server"),
        ({"Makefile": "cpu:\n\t@true\n", "ds4-server": SERVER}, "built no ds4-server"),
        ({"server.sh": "#!/bin/sh\necho libcudart not found >&2; exit 127\n"}, "libcudart not found"),
        ({"server.sh": ""}, "printed nothing"),
    ],
)
def test_a_failure_leaves_only_its_log(store, tmp_path, files, said):
    with pytest.raises(BuildFailed, match=said) as failure:
        maker(store).build(source(**files))
    [log] = (tmp_path / "builds").iterdir()
    assert str(log) in failure.value.hint
    assert log.read_text().startswith("$ make")


def test_flags_in_the_environment_do_not_change_a_build(store, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O0")
    monkeypatch.setenv("MAKEFLAGS", "n")
    build = maker(store).build(source(Makefile=MAKEFILE.replace("FLAVOUR", "CFLAGS")))
    assert (build.dir / "built-with").read_text() == "cpu \n"


def test_without_a_gpu_auto_reuses_a_gpu_build_but_never_cpu(store, monkeypatch):
    monkeypatch.setattr(builder, "detect_backend", lambda *_: None)
    maker(store, "cpu").build(source())
    assert maker(store, "auto").find(COMMIT) is None
    with pytest.raises(Failed, match=r"build\.backend cpu"):
        maker(store, "auto").build(source())
    cuda = maker(store, "cuda").build(source())
    assert maker(store, "auto").find(COMMIT) == cuda


def test_a_damaged_build_is_made_again(store):
    maker(store).build(source()).binary.unlink()
    assert store.all() == []
    assert [maker(store).build(source())] == store.all()


def test_store_survives_a_move_and_removes_only_builds(store, tmp_path):
    build = maker(store).build(source())
    assert store.get(build.id) == build
    moved = BuildStore((tmp_path / "builds").rename(tmp_path / "moved"))
    moved.remove("..")
    assert moved.get(build.id).dir == tmp_path / "moved" / build.id
    moved.remove(build.id)
    assert list((tmp_path / "moved").iterdir()) == []


@pytest.mark.parametrize("beside_server", [True, False])
def test_a_quiet_build_says_when_it_is_giving_way(store, monkeypatch, beside_server):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    said = []
    maker = Make(Job(said.append), os.environ, {}, beside_server=beside_server, available_memory=lambda: None)
    Builder(store, "cpu", maker).build(source())
    quiet = [line for line in said if line.startswith("Still compiling")]
    assert {"gives way" in line for line in quiet} == {beside_server}


def test_progress_names_the_slow_file_and_the_share_that_is_done(store, tmp_path, monkeypatch):
    """The compiler of slow.o ends only once it has been named alone."""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    makefile = "cpu: slow.o quick.o\n\tsh cc -o ds4-server\n%.o:\n\tsh cc -o $@\n"
    compiler = f'while [ $2 = slow.o -a ! -e "{tmp_path}/go" ]; do sleep 0.02; done; install server.sh $2'

    def hear(line):
        if "compiling slow.o (1 of 3 files done, " in line.lower():
            (tmp_path / "go").touch()

    Builder(store, "cpu", Make(Job(hear), os.environ, {}, jobs=2)).build(
        source(Makefile=makefile, cc=compiler)
    )
    assert (tmp_path / "go").exists()


@pytest.mark.parametrize(("chosen", "built"), [({}, "sm_120"), ({"CUDA_ARCH": "sm_90"}, "sm_90")])
def test_cuda_is_built_for_the_card_unless_told_otherwise(store, tmp_path, monkeypatch, chosen, built):
    monkeypatch.setenv("PATH", f"{write_tool(tmp_path, 'nvidia-smi', 'echo 12.0')}:{os.environ['PATH']}")
    makefile = "cuda-generic:\ncuda:\n\techo $(CUDA_ARCH) >built-with; install server.sh ds4-server\n"
    build = maker(store, "cuda", **chosen).build(source(Makefile=makefile))
    assert (build.dir / "built-with").read_text() == f"{built}\n"
    assert maker(store, "cuda", **chosen).find(COMMIT) == build
