"""The known models and the local ones, side by side."""

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from ds4ctl.config.installs import Install, find_installs
from ds4ctl.ds4.gguf import check_model
from ds4ctl.ds4.model_file import inspect_model
from ds4ctl.errors import BadInput
from ds4ctl.models.catalog import COMPANIONS, MODELS
from ds4ctl.models.fit import Machine, Placement, fit_known, fit_model


class ModelEntry(Struct, frozen=True):
    name: str
    family: str | None
    size_bytes: int | None
    resident_bytes: int | None
    fits: bool | None
    placement: Placement | None
    path: str | None


def find_models(*nearby: Path) -> list[Install]:
    """The installs whose file can be served."""
    return [install for install in find_installs(*nearby) if _is_model(install.model)]


def _is_model(path: Path) -> bool:
    """A file whose header cannot be read may still be downloading, so only its name speaks against it."""
    if any(source.endswith(f"/{path.name}") for source in COMPANIONS.values()):
        return False
    if "-mtp-" in path.name.lower() or "-dspark-support" in path.name.lower():
        return False
    try:
        return inspect_model(path).is_model
    except BadInput:
        return True


def list_models(files: Iterable[Path], machine: Machine) -> list[ModelEntry]:
    """A local copy of a known model takes that model's row."""
    names = {model.file_name: name for name, model in MODELS.items()}
    entries = {}
    for name, model in MODELS.items():
        fit = fit_known(model, machine)
        entries[name] = ModelEntry(
            name, model.family, model.size, model.resident, fit.fits, fit.placement, None
        )
    for path in dict.fromkeys(Path(os.path.realpath(file)) for file in files):
        known_name = names.get(path.name)
        if entry := _local_entry(known_name or path.name, path, machine):
            entries[known_name if known_name and not entries[known_name].path else str(path)] = entry
    return list(entries.values())


def _local_entry(name: str, path: Path, machine: Machine) -> ModelEntry | None:
    try:
        file = inspect_model(path)
    except BadInput:
        return None
    if not _is_model(path) or check_model(path):
        return None
    family = file.family.name if file.family else None
    fit = fit_model(file.family, file.resident, machine)
    return ModelEntry(name, family, file.size, file.resident, fit.fits, fit.placement, str(path))
