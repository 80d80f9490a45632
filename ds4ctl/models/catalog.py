"""The files that ds4's own download script offers, under its names for them.

The figures were read from that script and from ds4's model guide, and some are rounded. A download asks the
hub for the true size.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from ds4ctl.units import GIB

_GB = 10**9
_V4, _V41 = "antirez/deepseek-v4-gguf", "antirez/deepseek-v4.1-flash-gguf"
_QWEN, _GLM_FLASH = "antirez/qwen3.8-flash-next-gguf", "antirez/glm-5.3-flash-gguf"
_GLM_52 = "antirez/GLM-5.2-GGUF"
_Q2 = "IQ2XXS-w2Q2K-AProjQ8-SExpQ8-OutQ8"
_Q2_Q4 = "Layers37-42Q4KExperts-OtherExpertLayersIQ2XXSGateUp-Q2KDown-AProjQ8-SExpQ8-OutQ8"
_DENSE = "F16HC-F16Compressor-F16Indexer-Q8Attn-Q8Shared-Q8Out"
_FLASH, _VISION = f"{_V4}/DeepSeek-V4-Flash", f"{_V4}/DeepSeek-V4-Flash-Vision"


@dataclass(frozen=True)
class Tuning:
    ctx: int
    args: tuple[str, ...] = ()


@dataclass(frozen=True)
class KnownModel:
    name: str
    family: str
    source: str
    """REPO/FILE on the hub."""
    size: int | None
    kept_on_disk: int = 0
    """The bytes at the file's end that the server does not load."""
    parts: int = 1
    """How many pieces the hub keeps it in."""
    least_memory: int | None = None
    """The smallest machine that ds4's guide names for it."""
    tuning: Mapping[str, Tuning] = field(default_factory=dict)
    """What it needs on a machine that small, by backend. The key "auto" stands for any other backend."""

    @property
    def file_name(self) -> str:
        return PurePosixPath(self.source).name

    @property
    def resident(self) -> int | None:
        return self.size and self.size - self.kept_on_disk


_ENGRAM_TABLES = 202_758_032_400
_NGRAM_TABLE = round(95.37 * GIB)

# `init` recommends the first of these that fits. Newer weights and more bits come first.
RECOMMENDED = (
    KnownModel(
        "ds41f-q4",
        "deepseek-v4.1",
        f"{_V41}/DeepSeek-V4.1-Flash-Q4.gguf",
        518_596_067_328,
        _ENGRAM_TABLES,
        parts=2,
        least_memory=512 * GIB,
    ),
    KnownModel(
        "ds41f-q2",
        "deepseek-v4.1",
        f"{_V41}/DeepSeek-V4.1-Flash-1017-IQ2_XXS-Q2_K-imatrix.gguf",
        365_713_686_528,
        _ENGRAM_TABLES,
        least_memory=256 * GIB,
    ),
    KnownModel(
        "ds4f-q4",
        "deepseek-v4",
        f"{_FLASH}-Q4KExperts-{_DENSE}-chat-v2-imatrix-0731.gguf",
        164_633_502_592,
        least_memory=256 * GIB,
    ),
    KnownModel(
        "ds4f-q2-q4",
        "deepseek-v4",
        f"{_FLASH}-{_Q2_Q4}-chat-v2-imatrix-fixed-0731.gguf",
        97_591_747_456,
        least_memory=128 * GIB,
    ),
    KnownModel(
        "ds4f-q2",
        "deepseek-v4",
        f"{_FLASH}-{_Q2}-chat-v2-imatrix-0731.gguf",
        86_720_111_488,
        least_memory=96 * GIB,
    ),
    KnownModel(
        "qwen38-q2",
        "qwen",
        f"{_QWEN}/Qwen3.8-Flash-Next-Q2.gguf",
        147_207_127_040,
        _NGRAM_TABLE,
        least_memory=64 * GIB,
        tuning={"auto": Tuning(8192, ("--prefill-chunk", "1024"))},
    ),
)
_OTHERS = (
    KnownModel(
        "ds4f-mxfp4", "deepseek-v4", f"{_FLASH}-MXFP4Experts-{_DENSE}-chat-v2-mxfp4-0731.gguf", 156 * _GB
    ),
    KnownModel("ds4f-vision-q2", "deepseek-v4", f"{_VISION}-Exp-{_Q2}.gguf", 81 * GIB),
    KnownModel("ds4f-vision-q2-q4", "deepseek-v4", f"{_VISION}-Exp-{_Q2_Q4}.gguf", 91 * GIB),
    KnownModel("ds4f-vision-mxfp4", "deepseek-v4", f"{_VISION}-Exp-MXFP4Experts-{_DENSE}.gguf", 145 * GIB),
    KnownModel(
        "pro-q2-imatrix",
        "deepseek-v4",
        f"{_V4}/DeepSeek-V4-Pro-{_Q2}-Instruct-imatrix-0813.gguf",
        464_627_334_560,
    ),
    KnownModel("qwen38-q4k", "qwen", f"{_QWEN}/Qwen3.8-Flash-Next-Q4.gguf", 177_280_286_720, _NGRAM_TABLE),
    KnownModel(
        "glm53-q2",
        "glm",
        f"{_GLM_FLASH}/GLM-5.3-Flash-Q2.gguf",
        90 * GIB,
        least_memory=128 * GIB,
        tuning={
            "auto": Tuning(32_768),
            "cuda-spark": Tuning(16_384),
            "rocm": Tuning(32_768, ("--ssd-streaming",)),
        },
    ),
    KnownModel("glm53-q4", "glm", f"{_GLM_FLASH}/GLM-5.3-Flash-Q4_K.gguf", 178 * GIB),
    KnownModel(
        "glm53-full-q2",
        "glm",
        "antirez/glm-5.3-gguf/GLM-5.3-UD-IQ2_XXS_RoutedIQ2XXS_blk78Q2K.gguf",
        197 * GIB,
    ),
    KnownModel("glm-antirez-iq2xxs", "glm", f"{_GLM_52}/GLM-5.2-UD-IQ2_XXS_RoutedIQ2XXS_blk78Q2K.gguf", None),
    KnownModel("glm-antirez-q2", "glm", f"{_GLM_52}/GLM-5.2-UD-Q2_K_RoutedQ2K.gguf", 262 * _GB),
    KnownModel("glm-antirez-q4", "glm", f"{_GLM_52}/GLM-5.2-UD-Q4_K_RoutedQ4K.gguf", 434 * _GB),
    KnownModel(
        "glm-unsloth-q4",
        "glm",
        "unsloth/GLM-5.2-GGUF/UD-Q4_K_XL/GLM-5.2-UD-Q4_K_XL-00001-of-00011.gguf",
        None,
    ),
)
MODELS = {model.name: model for model in sorted((*RECOMMENDED, *_OTHERS), key=lambda model: model.name)}

STREAMED = MODELS["ds4f-q2"]
"""What is recommended for a card that holds none of them."""

# These can be pulled by name, but are not offered as models: encoders, draft files, and halves for a pair.
COMPANIONS = {
    "ds4f-dspark": f"{_FLASH}-DSpark-support-0731.gguf",
    "ds4f-vision-encoder": f"{_VISION}-Encoder.gguf",
    "ds4f-vision-dspark": f"{_VISION}-Exp-DSpark-support.gguf",
    "ds41f-vision": f"{_V41}/DeepSeek-V4.1-Flash-Vision.gguf",
    "qwen38-vision": "ggml-org/Qwen3.8-Flash-Next-GGUF/mmproj-Qwen3.8-Flash-Next-Q8_0.gguf",
    "glm53-vision": f"{_GLM_FLASH}/GLM-5.3-Flash-Vision-Encoder.gguf",
    "pro-q4-layers00-30": f"{_V4}/DeepSeek-V4-Pro-Q4K-Layers00-30.gguf",
    "pro-q4-layers31-output": f"{_V4}/DeepSeek-V4-Pro-Q4K-Layers-31-output.gguf",
}
SOURCES = {name: model.source for name, model in MODELS.items()} | COMPANIONS
SOURCES["qwen38-iq2"] = SOURCES["qwen38-q2"]
