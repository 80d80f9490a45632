import pytest

from ds4ctl.ds4 import families
from ds4ctl.ds4.families import all_families, family_of_architecture
from ds4ctl.ds4.model_file import inspect_model
from ds4ctl.prompt.divergence.compare import compare
from ds4ctl.units import GIB, MIB
from tests.support.checkpoints import NOW, write_checkpoint
from tests.support.command import ds4ctl
from tests.support.sparse_models import QWEN_TABLE, write_sparse_model

FIFTH = """
from ds4ctl.ds4.family import Family, Markers, Variant
markers = Markers(b"<s>", b"[SYS]", b"[ASK]", b"[SAY]", b"[OUT]", b"[/OUT]", b"DONE", b"Effort: [0-9]+")
FAMILY = Family("fifth", "Fifth", (Variant(9, "Fifth", "fifth", "fifth-1"),), markers, 512,
    tensors_on_disk=("table",))
"""


@pytest.fixture
def fifth_family(tmp_path, monkeypatch):
    (tmp_path / "fifth.py").write_text(FIFTH)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    all_families.cache_clear()
    yield
    all_families.cache_clear()


def test_a_fifth_family_is_one_file(fifth_family, tmp_path):
    model = inspect_model(write_sparse_model(tmp_path / "m.gguf", "fifth", ("a", GIB), ("table", GIB)))
    assert (model.model_ids, model.resident // GIB) == ((9,), 1)
    assert compare(b"<s>[ASK]Hi[SAY]Yes", b"<s>[ASK]Hi[SAY]No").cause == "edited-reply"


def test_ids_and_architectures_name_one_family():
    ids = [model_id for family in all_families() for model_id in family.model_ids]
    assert ids == sorted(set(ids))
    for family in all_families():
        assert all(family_of_architecture(variant.architecture) is family for variant in family.variants)


@pytest.mark.parametrize(
    ("model_id", "tokens", "mib"), [(4, 100_000, 621), (5, 10_000, 414), (5, 100_000, 3118)]
)
def test_checkpoint_sizes(model_id, tokens, mib):
    [variant] = (each for family in all_families() for each in family.variants if each.model_id == model_id)
    assert round(variant.checkpoint_bytes(tokens) / MIB) == mib


@pytest.mark.parametrize(
    ("architecture", "tables", "resident"),
    [
        ("qwen4exp", [QWEN_TABLE], 4),
        ("deepseek41", [("blk.1.engram_embd.weight", 9 * GIB), ("blk.14.engram_embd.weight", GIB)], 4),
        ("deepseek4", [QWEN_TABLE], 99),
        ("unheard-of", [QWEN_TABLE], 99),
    ],
)
def test_tables_that_stay_on_disk_are_not_resident(tmp_path, architecture, tables, resident):
    path = write_sparse_model(tmp_path / "m.gguf", architecture, ("token_embd.weight", 4 * GIB), *tables)
    model = inspect_model(path)
    assert (model.resident // GIB, model.size) == (resident, path.stat().st_size)


@pytest.mark.parametrize(
    ("name", "architecture", "kind"),
    [
        ("m.gguf", "qwen4exp", "model"),
        ("m.gguf", "unheard-of", "model"),
        ("m-00001-of-00011.gguf", "glm-dsa", "model"),
        ("m-00002-of-00011.gguf", "glm-dsa", "later shard"),
        ("m.gguf", "clip", "encoder"),
        ("m.gguf", "glm5-next-vision", "encoder"),
        ("m.gguf", "deepseek41-dspark", "draft file"),
        ("m.gguf", "deepseek4_mtp_support", "draft file"),
        ("m.gguf", "qwen4-exp-ple", "side table"),
    ],
)
def test_what_a_gguf_is(tmp_path, name, architecture, kind):
    assert inspect_model(write_sparse_model(tmp_path / name, architecture)).kind == kind


@pytest.mark.slow
def test_a_dead_branch_is_found_in_every_familys_markers(tmp_path):
    document = " ".join(f"line {number}" for number in range(4000))
    for family in all_families():
        start, user, assistant = (
            getattr(family.markers, name).decode() for name in ("start", "user", "assistant")
        )
        for created, ending in ((NOW, "Try A."), (NOW + 300, "Try B.")):
            text = f"{start}{family.name}{user}{document}{assistant}Done.{user}{ending}{assistant}Yes."
            write_checkpoint(tmp_path, text, created=created)
    result = ds4ctl("cache", "prune", "--dead", "--dry-run", "--dir", tmp_path)
    assert f"Would delete {len(all_families())} files" in result.stdout
