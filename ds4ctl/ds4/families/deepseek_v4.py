"""DeepSeek V4 Flash and Pro."""

from ds4ctl.ds4.family import Family, Markers, Variant
from ds4ctl.ds4.payload import payload_parts
from ds4ctl.units import KIB

FAMILY = Family(
    name="deepseek-v4",
    title="DeepSeek V4",
    variants=(
        Variant(
            model_id=0,
            title="DeepSeek V4 Flash",
            architecture="deepseek4",
            api_name="deepseek-v4-flash",
            layers=43,
            checkpoint_bytes=lambda tokens: sum(payload_parts(tokens, 0).values()),
        ),
        Variant(
            model_id=1,
            title="DeepSeek V4 Pro",
            architecture="deepseek4",
            api_name="deepseek-v4-pro",
            layers=61,
            checkpoint_bytes=lambda tokens: sum(payload_parts(tokens, 1).values()),
            prefill_chunk=8192,
        ),
    ),
    markers=Markers(
        start="<｜begin▁of▁sentence｜>".encode(),
        system=b"",
        user="<｜User｜>".encode(),
        assistant="<｜Assistant｜>".encode(),
        result_start=b"<tool_result>",
        result_end=b"</tool_result>",
        tools_end=rb"(?=\n\n)",
        effort=rb"Reasoning Effort:.*?(?:\n\n|\Z)",
    ),
    prefill_chunk=4096,
    # These give the plan that a CUDA server prints for Flash. The window is 4,352 rows in each of 43 layers.
    context_bytes_per_token=13_760,
    window_bytes=4352 * 43 * 2 * KIB,
    buffer_bytes_per_token=2,
    thinking_by_name={"deepseek-chat": False, "deepseek-reasoner": True},
    is_rendered=True,
    has_checked_counts=True,
    special_tokens=(
        "<｜begin▁of▁sentence｜>",
        "<｜end▁of▁sentence｜>",
        "<｜User｜>",
        "<｜Assistant｜>",
        "<think>",
        "</think>",
        "｜DSML｜",
    ),
)
