"""DeepSeek V4.1 Flash. These facts were read from ds4's source, and not seen on a running server."""

from ds4ctl.ds4.families.deepseek_v4 import FAMILY as V4
from ds4ctl.ds4.family import Family, Variant
from ds4ctl.units import KIB

FAMILY = Family(
    name="deepseek-v4.1",
    title="DeepSeek V4.1",
    variants=(
        Variant(
            model_id=4,
            title="DeepSeek V4.1 Flash",
            architecture="deepseek41",
            api_name="deepseek-v4.1-flash",
            checkpoint_bytes=lambda tokens: 11_002_932 + 6_404 * tokens,
        ),
    ),
    markers=V4.markers._replace(system="<｜System｜>".encode(), moves_system_messages=False),
    # The server prefills this family in sweeps, and logs nothing until a sweep ends.
    prefill_chunk=32_768,
    context_limit=1_048_576,
    context_bytes_per_token=3 * KIB,
    tensors_on_disk=("blk.1.engram_embd.weight", "blk.14.engram_embd.weight"),
    runs_on_several_cards=False,
    refused_backends=("cpu",),
    refused_flags=("--mtp", "--power", "--dir-steering-file"),
    special_tokens=(*V4.special_tokens, "<｜System｜>"),
)
