"""GLM 5.2 and 5.3. These facts were read from ds4's source, and not seen on a running server."""

from ds4ctl.ds4.family import Family, Markers, Variant, tag_pairs, thinking_names

FAMILY = Family(
    name="glm",
    title="GLM",
    variants=(
        # The full GLM 5.3 has the architecture of 5.2, and the server takes it for that model.
        Variant(
            model_id=2,
            title="GLM 5.2",
            architecture="glm-dsa",
            api_name="glm-5.2",
            # A token has 576 floats in each of 78 layers, 128 more in the 21 that index, and its id.
            checkpoint_bytes=lambda tokens: 620_196 + 190_468 * tokens,
        ),
        Variant(model_id=3, title="GLM 5.3 Flash", architecture="glm5-next", api_name="glm-5.3-flash"),
    ),
    markers=Markers(
        start=b"[gMASK]<sop>",
        system=b"<|system|>",
        user=b"<|user|>",
        assistant=b"<|assistant|>",
        result_start=b"<tool_response>",
        result_end=b"</tool_response>",
        result_turn=b"<|observation|>",
        tools_end=rb"(?=<\|system\|>)",
        effort=rb"Reasoning Effort:.*?(?:\n\n|(?=<\|)|\Z)",
    ),
    prefill_chunk=4096,
    refused_backends=("cpu",),
    refused_flags=("--prefill-chunk", "--mtp-model", "--power"),
    splitter=(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
    special_tokens=(
        *("[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
        *tag_pairs("think", "tool_call", "tool_response", "arg_key", "arg_value"),
    ),
    thinking_by_name=thinking_names("glm-5.2", "glm-5.3-flash", "zai/glm-5.2", "zai/glm-5.3-flash"),
)
