"""What is made of NVML's readings. They are made up, in the form of an H100's."""

import json
import os
import sys
from pathlib import Path

import pytest

from ds4ctl.api.host import Gpu
from ds4ctl.build.store import packaged_build
from ds4ctl.config.settings import Config, ServerSettings
from ds4ctl.ds4.failures import explain_exit
from ds4ctl.home import Home
from ds4ctl.host.gpu import GpuReader
from ds4ctl.server.card_checks import card_holders, full_card, weights_off_card
from ds4ctl.server.launch import plan_launch
from ds4ctl.server.launch_warnings import memory_advice
from ds4ctl.units import GIB
from tests.support.sparse_models import write_sparse_model

NO_SUCH_PID = 2**22 + 1


def card(server=0, others=(), total=96, unified=False):
    processes = tuple((pid, gib * GIB) for pid, gib in others)
    used = server * GIB + sum(size for _, size in processes)
    return Gpu("nvidia", "H100", 0, used, total * GIB, unified, server * GIB or None, processes=processes)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def plan(*args, gpus=(), architecture="deepseek4", env=None):
        monkeypatch.setattr(GpuReader, "read", lambda *_: list(gpus))
        model = write_sparse_model(tmp_path / "m.gguf", architecture, ("weights", 81 * GIB))
        config = Config(ServerSettings(model, args=args, env=env or {}))
        return plan_launch(Home.find(), config, packaged_build(Path(sys.executable), "cuda"))

    return plan


@pytest.mark.parametrize(
    ("args", "gpus", "is_off"),
    [
        ((), [card(12)], True),
        ((), [card(), card(12)], True),
        ((), [card(90)], False),
        ((), [card()], False),
        ((), [card(12, unified=True)], False),
        ((), [card(12, unified=None)], False),
        (("--gpu-vram", "auto"), [card(45), card(45)], False),
        (("--ssd-streaming",), [card(12)], False),
        (("--role", "coordinator"), [card(45)], False),
    ],
)
def test_weights_are_off_the_gpu_only_if_one_card_holds_less_than_them(plan, args, gpus, is_off):
    evidence = weights_off_card(plan(*args), gpus)
    assert "holds 12.0 GiB on the H100" in evidence if is_off else evidence is None


def test_the_weights_of_an_unknown_family_may_be_meant_for_the_disk(plan):
    assert weights_off_card(plan(architecture="new"), [card(12)]) is None


@pytest.mark.parametrize(
    ("args", "env", "architecture", "advice"),
    [
        ((), {}, "deepseek4", "add `--gpu-vram auto`"),
        (("--gpu-vram", "auto"), {}, "deepseek4", None),
        (("--gpu-vram", "auto"), {"CUDA_VISIBLE_DEVICES": "1"}, "deepseek4", "add --ssd-streaming"),
        (("--gpu-vram", "30,30"), {}, "deepseek4", "the 2 cards'"),
        (("--gpu-vram", "auto"), {}, "deepseek41", "does not work across several cards"),
        (("--gpu-vram", "auto", "--ssd-streaming"), {}, "deepseek4", "does not work across several cards"),
        (("--ssd-streaming",), {}, "deepseek4", None),
    ],
)
def test_a_launch_is_judged_by_its_cards(plan, args, env, architecture, advice):
    found = memory_advice(plan(*args, gpus=[card(total=80)] * 2, env=env, architecture=architecture))
    assert advice in str(found) if advice else found is None


def test_a_full_card_names_who_holds_it(plan):
    launch = plan(gpus=[card(others=[(NO_SUCH_PID, 2), (os.getpid(), 70)]), card(others=[(1, 90)])])
    named = f"(pid {os.getpid()}, 70.0 GiB), a process (pid {NO_SUCH_PID}, 2.0 GiB)."
    assert named in card_holders(launch) and named in full_card(launch, None).hint


@pytest.mark.parametrize("holder", [os.getpid(), NO_SUCH_PID], ids=["own-pid", "pid-outside-a-container"])
def test_the_servers_own_memory_does_not_make_the_card_full(plan, holder):
    assert full_card(plan(gpus=[card(others=[(holder, 90)])]), os.getpid()) is None


def test_an_empty_card_blames_nobody(plan):
    assert card_holders(plan(gpus=[card()])) is None


def test_a_line_that_the_server_repeats_is_quoted_once():
    line = "ds4: CUDA tensor alloc failed: out of memory"
    assert explain_exit(1, ["ds4: CUDA preparing", *[line] * 50], False).log == ("ds4: CUDA preparing", line)


NVML = """
from ds4ctl.api.host import Gpu
from ds4ctl.host.gpu import GpuReader
GpuReader.read = lambda _, pid: [Gpu("nvidia", "H100", 0, 64, 80 * 2**30, False, pid and 64)]
"""


@pytest.mark.slow
def test_up_status_and_doctor_give_one_finding_at_once(node, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(NVML)
    node.env["PYTHONPATH"] = f"{tmp_path / 'site'}:{node.env.get('PYTHONPATH', '')}"
    assert "weights-off-gpu" in node.spawn("up").communicate()[1]
    for document in (node.status(), json.loads(node.spawn("doctor", "--json").communicate()[0])):
        [finding] = [each for each in document["findings"] if each["id"] == "weights-off-gpu"]
        assert finding["evidence"][0].startswith("NVML: ")
