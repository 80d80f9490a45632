"""Sparse GGUF files of any architecture and size."""

import struct

from ds4ctl.units import GIB

_BF16 = 30
QWEN_TABLE = ("per_layer_token_embd.weight", int(95.37 * GIB))


def write_sparse_model(path, architecture, *tensors):
    """Each tensor is a name and a size in bytes."""

    def spelled(text):
        return struct.pack("<Q", len(text)) + text.encode()

    header = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), 1)
    header += spelled("general.architecture") + struct.pack("<I", 8) + spelled(architecture)
    end = 0
    for name, size in tensors:
        header += spelled(name) + struct.pack("<IQIQ", 1, size // 32 * 16, _BF16, end)
        end += size // 32 * 32
    with open(path, "wb") as file:
        file.write(header)
        file.truncate(len(header) + -len(header) % 32 + end)
    return path
