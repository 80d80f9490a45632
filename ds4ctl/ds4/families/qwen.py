"""Qwen3.8 Flash Next. These facts were read from ds4's source, and not seen on a running server."""

from ds4ctl.ds4.family import Family, Markers, Variant, tag_pairs, thinking_names
from ds4ctl.units import KIB

FAMILY = Family(
    name="qwen",
    title="Qwen3.8",
    variants=(
        Variant(
            model_id=5,
            title="Qwen3.8 Flash Next",
            architecture="qwen4exp",
            api_name="qwen3.8-flash-next",
            checkpoint_bytes=lambda tokens: 119_031_900 + 31_508 * tokens,
        ),
    ),
    markers=Markers(
        start=b"",
        system=b"<|im_start|>system\n",
        user=b"<|im_start|>user\n",
        assistant=b"<|im_start|>assistant\n",
        turn_end=b"<|im_end|>\n",
        result_start=b"<tool_response>",
        result_end=b"</tool_response>",
        pads_reasoning=True,
        tools_end=rb"</IMPORTANT>",
        effort=rb"Reasoning effort is set to .*?(?:\n\n|(?=<\|)|\Z)",
    ),
    prefill_chunk=8192,
    has_user_token=False,
    context_limit=262_144,
    context_bytes_per_token=30 * KIB,
    tensors_on_disk=("per_layer_token_embd.weight",),
    streams_from_ssd=False,
    runs_on_several_cards=False,
    refused_backends=("cpu", "rocm"),
    refused_flags=("--dspark", "--mtp-model", "--power", "--ple", "--role"),
    splitter=(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
    special_tokens=(
        "<|im_start|>",
        "<|im_end|>",
        "<|endoftext|>",
        *tag_pairs("think", "tool_call", "tool_response"),
    ),
    thinking_by_name=thinking_names("qwen3.8-flash-next", "qwen/qwen3.8-flash-next"),
)
