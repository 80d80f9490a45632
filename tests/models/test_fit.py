import pytest

from ds4ctl.api.host import Gpu
from ds4ctl.ds4.families import all_families
from ds4ctl.host.cards import Choice
from ds4ctl.host.model_memory import ModelMemory, with_metal, with_nvidia
from ds4ctl.models.catalog import MODELS
from ds4ctl.models.fit import Machine, family_named, fit_known, fit_model, recommend
from ds4ctl.units import GIB


def machine(backend, gibibytes):
    total = gibibytes * GIB
    return Machine(backend, with_metal(total, 0) if backend == "metal" else ModelMemory(total, total))


@pytest.mark.parametrize(
    ("backend", "gibibytes", "name"),
    [
        ("metal", 36, None),
        ("metal", 64, "qwen38-q2"),
        ("rocm", 64, None),
        ("metal", 96, "ds4f-q2"),
        ("cuda-spark", 119, "ds4f-q2-q4"),
        ("metal", 192, "ds4f-q2-q4"),
        ("metal", 256, "ds41f-q2"),
        ("cpu", 256, "ds4f-q4"),
        ("metal", 512, "ds41f-q4"),
    ],
)
def test_the_best_model_that_fits_and_runs_is_recommended(backend, gibibytes, name):
    assert recommend(machine(backend, gibibytes)) == MODELS.get(name)


@pytest.mark.parametrize(
    ("name", "backend", "gibibytes", "fits", "ctx", "args", "warning"),
    [
        ("qwen38-q2", "metal", 64, True, 8192, "--prefill-chunk 1024", ""),
        ("qwen38-q2", "metal", 128, True, 100_000, "", ""),
        ("qwen38-q2", "cpu", 128, True, 100_000, "", "does not run on the cpu"),
        ("qwen38-q4k", "metal", 64, False, 100_000, "", "does not fit"),
        ("qwen38-q4k", "cuda", 72, True, 50_000, "", ""),
        ("ds41f-q2", "metal", 128, False, 100_000, "--ssd-streaming", "does not fit"),
        ("ds4f-q2", "cpu", 64, False, 100_000, "", "does not fit"),
        ("ds4f-q2", "metal", 96, True, 100_000, "", "iogpu.wired_limit_mb"),
        ("glm53-q2", "metal", 128, True, 32_768, "", ""),
        ("glm53-q2", "cuda-spark", 119, True, 16_384, "", ""),
    ],
)
def test_what_a_model_needs_here(name, backend, gibibytes, fits, ctx, args, warning):
    fit = fit_known(MODELS[name], machine(backend, gibibytes))
    assert (fit.fits, fit.ctx, " ".join(fit.args)) == (fits, ctx, args)
    assert warning in "".join(fit.warnings) and bool(warning) == bool(fit.warnings)


def test_a_chosen_context_stands_and_the_unknown_gets_no_advice():
    chosen = fit_model(family_named("qwen"), 70 * GIB, machine("cuda", 72), ctx=200_000)
    assert (chosen.fits, chosen.ctx) == (False, 200_000)
    assert "smaller context" in chosen.warnings[0]
    assert fit_model(None, 500 * GIB, machine("cpu", 8)).fits is None
    assert fit_known(MODELS["ds4f-q2"], Machine("cuda", None)).fits is None


def test_the_catalog_names_real_families_and_their_resident_sizes():
    assert {model.family for model in MODELS.values()} <= {family.name for family in all_families()}
    resident = [
        round(MODELS[name].resident / GIB) for name in ("qwen38-q2", "qwen38-q4k", "ds41f-q2", "ds41f-q4")
    ]
    assert resident == [42, 70, 152, 294]


def box(ram, *cards):
    gpus = [
        Gpu("nvidia", memory_total_bytes=int(gib * GIB), unified=False, uuid=f"GPU-{gib}") for gib in cards
    ]
    return Machine("cuda", with_nvidia(ram * GIB, gpus, Choice({})))


@pytest.mark.parametrize(
    ("ram", "cards", "name", "placement", "args"),
    [
        # By public reports, ds4f-q2 has streamed on a 24 GB card, and has just fitted on one of 96 GB.
        (128, [24], "ds4f-q2", "streaming", "--ssd-streaming"),
        (128, [79.6], "qwen38-q2", "one-card", ""),
        (256, [95.6], "ds4f-q2", "one-card", ""),
        # ds4's README runs the 4-bit model on eight such cards, and says that two hold no Flash model.
        (1024, [45] * 8, "ds4f-q4", "several-cards", "--gpu-vram auto --gpu-devices 0,1,2,3,4,5,6,7"),
        (1024, [48] * 2, "ds4f-q2", "streaming", "--ssd-streaming"),
        (128, [140], "ds4f-q2-q4", "one-card", ""),
    ],
)
def test_a_gpu_box_is_recommended_what_can_run_on_its_cards(ram, cards, name, placement, args):
    best = recommend(box(ram, *cards))
    fit = fit_known(best, box(ram, *cards))
    assert (best.name, fit.placement, " ".join(fit.args), fit.ctx) == (name, placement, args, 100_000)
    assert not fit.env


def test_what_the_server_refuses_on_cards_is_never_advised():
    assert fit_known(MODELS["qwen38-q2"], box(1024, *[24] * 8)).placement is None
    assert fit_known(MODELS["ds41f-q2"], box(1024, *[48] * 8)).args == ("--ssd-streaming",)
    assert fit_known(MODELS["glm53-full-q2"], box(126, 79.6)).fits is False
    assert recommend(box(1024, 8)) is None


def test_among_unlike_cards_the_counted_one_is_named():
    assert fit_known(MODELS["ds4f-q2"], box(64, 24, 96)).env == {"CUDA_VISIBLE_DEVICES": "GPU-96"}


def test_a_smaller_model_is_preferred_to_a_context_that_clients_cannot_use():
    machine = box(128, 101.9)
    assert fit_known(MODELS["ds4f-q2-q4"], machine).ctx == 25_000 and recommend(machine).name == "ds4f-q2"


@pytest.mark.parametrize(("ctx", "planned"), [(100_000, 3.39 - 0.99), (8192, 1.51 - 0.99)])
def test_the_context_takes_what_a_real_cuda_server_planned(ctx, planned):
    assert family_named("deepseek-v4").context_bytes(ctx) / GIB == pytest.approx(planned, abs=0.02)
