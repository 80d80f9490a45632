"""vLLM nodes: their KV events, an index of their blocks, and how much of a request each could reuse.

Importing this package does not need the `vllm` extra. Starting a node does.
"""

from ds4ctl.routing.vllm.node import Score, VllmNode

__all__ = ["Score", "VllmNode"]
