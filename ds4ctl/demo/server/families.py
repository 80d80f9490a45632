"""The families of models that the late era runs. Earlier eras take every model for DeepSeek V4."""

from typing import NamedTuple

from . import log
from .options import Options

PREAMBLE = "## Tools\n\nThe simulated model may call these with ｜DSML｜.\n\n### Available Tool Schemas\n\n"
CLOSING = "\n\nUse only these tools."


class Family(NamedTuple):
    """The defaults are DeepSeek V4's."""

    title: str = "V4"
    model_id: int = 0
    api_names: tuple[str, ...] = ("deepseek-v4-flash", "deepseek-v4-pro")
    start: str = "<｜begin▁of▁sentence｜>"
    system: str = ""
    user: str = "<｜User｜>"
    assistant: str = "<｜Assistant｜>"
    no_thinking: str = "</think>"
    turn_end: str = ""
    reply_end: str = "<｜end▁of▁sentence｜>"
    result_tag: str = "tool_result"
    has_preamble: bool = False
    payload: tuple[int, int] | None = None
    """The bytes of any checkpoint, and those for each token. None means V4's formula."""
    prefill_chunk: int | None = None
    has_user_token: bool = True
    refuses: tuple[str, ...] = ()
    """Flags, and the names of backends."""


_LATE_V4 = Family(has_preamble=True, refuses=("--mtp",))
_GLM = _LATE_V4._replace(
    title="GLM",
    model_id=2,
    api_names=("glm-5.2",),
    start="[gMASK]<sop>",
    system="<|system|>",
    user="<|user|>",
    assistant="<|assistant|>",
    no_thinking="<think></think>",
    reply_end="",
    result_tag="tool_response",
    refuses=("cpu", "--prefill-chunk", "--mtp-model", "--power"),
)
_BY_ARCHITECTURE = {
    "deepseek4": _LATE_V4,
    "glm-dsa": _GLM,
    "glm5-next": _GLM._replace(model_id=3, api_names=("glm-5.3-flash",)),
    "deepseek41": _LATE_V4._replace(
        title="V4.1",
        model_id=4,
        api_names=("deepseek-v4.1-flash",),
        system="<｜System｜>",
        payload=(11_002_932, 6_404),
        prefill_chunk=32_768,
        refuses=("cpu", "--mtp", "--power"),
    ),
    "qwen4exp": _LATE_V4._replace(
        title="Qwen3.8",
        model_id=5,
        api_names=("qwen3.8-flash-next",),
        start="",
        system="<|im_start|>system\n",
        user="<|im_start|>user\n",
        assistant="<|im_start|>assistant\n",
        no_thinking="<think>\n\n</think>\n\n",
        turn_end="<|im_end|>\n",
        reply_end="<|im_end|>\n",
        result_tag="tool_response",
        payload=(119_031_900, 31_508),
        prefill_chunk=8192,
        has_user_token=False,
        refuses=("cpu", "rocm", "--ssd-streaming", "--dspark", "--mtp-model", "--power"),
    ),
}

loaded = Family()
"""A process has one model, so its family is global, as in ds4."""


def load(architecture: str, options: Options, backend: str) -> None:
    global loaded
    if architecture not in _BY_ARCHITECTURE:
        log.fatal(1, f"unsupported model architecture {architecture}")
    loaded = _BY_ARCHITECTURE[architecture]
    if backend in loaded.refuses:
        log.fatal(1, f"{loaded.title} requires Metal or single-GPU CUDA")
    for flag in options.given:
        if flag in loaded.refuses:
            log.fatal(1, f"{flag} is not supported for {loaded.title}")
    if "--dspark" in options.given and "--mtp-model" not in options.given:
        log.fatal(1, "--dspark requires --mtp-model FILE")
