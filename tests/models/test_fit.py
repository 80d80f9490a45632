import pytest

from ds4ctl.ds4.families import all_families
from ds4ctl.host.model_memory import ModelMemory, with_metal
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
