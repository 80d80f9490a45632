"""The model families. Every module here defines one `FAMILY`, and is found by being here.

A model of no known family is still built, served, indexed and governed. Each look-up answers None for it.
"""

import importlib
import pkgutil
from functools import cache

from ds4ctl.ds4.family import Family


@cache
def all_families() -> tuple[Family, ...]:
    """In the order of their model ids, which is the order in which ds4 gained them."""
    modules = (
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    )
    return tuple(sorted((module.FAMILY for module in modules), key=lambda family: family.model_ids))


def family_of_architecture(architecture: str) -> Family | None:
    for family in all_families():
        if any(variant.architecture == architecture for variant in family.variants):
            return family
    return None


def assistant_markers() -> tuple[bytes, ...]:
    """How a reply opens, in every family."""
    return tuple(dict.fromkeys(family.markers.assistant for family in all_families()))
