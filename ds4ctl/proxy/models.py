"""Presets as models: which one a request names, and the list that offers them."""

import json
from collections.abc import Mapping
from contextlib import suppress

from ds4ctl.proxy.message_kinds import parse_body


def preset_named_in(body: bytearray, presets: Mapping[str, int]) -> str | None:
    """Only an exact name counts. Any other gets what is loaded."""
    if presets:
        with suppress(ValueError, TypeError, LookupError, RecursionError):
            name = parse_body(body)["model"]
            return name if name in presets else None
    return None


def with_presets(model_list: bytes, presets: Mapping[str, int]) -> bytes:
    """Each preset is listed after the server's own models, in their shape and with its own context."""
    if not presets:
        return model_list
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        document = json.loads(model_list)
        like = document["data"][0]
        models = [model for model in document["data"] if model["id"] not in presets]
        for name, ctx in presets.items():
            limits = {**like.get("top_provider", {}), "context_length": ctx, "max_completion_tokens": ctx}
            models.append({**like, "id": name, "name": name, "context_length": ctx, "top_provider": limits})
        return json.dumps({**document, "data": models}).encode()
    return model_list
