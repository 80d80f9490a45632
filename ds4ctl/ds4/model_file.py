"""What a GGUF file is to ds4: a model of some family, or one of the files that lie beside models."""

import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from ds4ctl.ds4.families import family_of_architecture
from ds4ctl.ds4.family import Family, Variant
from ds4ctl.ds4.gguf import first_offset, read_metadata
from ds4ctl.errors import BadInput

_ARCHITECTURE = "general.architecture"
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_ENCODER = re.compile(r"clip|.*[-_]vision")
_DRAFT = re.compile(r".*[-_](dspark|mtp_support)")
_SIDE_TABLE = re.compile(r".*[-_]ple")


class Kind(StrEnum):
    MODEL = "model"
    ENCODER = "encoder"
    DRAFT = "draft file"
    SIDE_TABLE = "side table"
    LATER_SHARD = "later shard"


@dataclass(frozen=True)
class ModelFile:
    kind: Kind
    architecture: str
    family: Family | None
    variant: Variant | None
    layers: int | None
    size: int
    """Bytes on disk, of all its shards together."""
    resident: int
    """The bytes that the server keeps in memory. For an unknown family this is `size`, an upper bound."""

    @property
    def is_model(self) -> bool:
        return self.kind == Kind.MODEL

    @property
    def model_ids(self) -> tuple[int, ...] | None:
        """What its checkpoints may have in their headers. None if the family is unknown."""
        if self.variant:
            return (self.variant.model_id,)
        return self.family.model_ids if self.family else None


def inspect_model(path: Path) -> ModelFile:
    """Reads only the header. Raises BadInput if that cannot be read."""
    architecture = str(read_metadata(path, [_ARCHITECTURE]).get(_ARCHITECTURE, ""))
    counts = read_metadata(path, [f"{architecture}.block_count", f"{architecture}.num_hidden_layers"])
    layers = next((count for count in counts.values() if isinstance(count, int) and count > 0), None)
    family = family_of_architecture(architecture)
    variant = family.variant_for(architecture, layers) if family else None
    path = path.resolve()
    size = resident = 0
    is_resident = True
    try:
        for shard in shards_of(path):
            shard_size = shard.stat().st_size
            size += shard_size
            if is_resident:
                end = first_offset(shard, family.tensors_on_disk) if family else None
                resident += shard_size if end is None else min(end, shard_size)
                is_resident = end is None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Name the model's .gguf file.") from None
    return ModelFile(_kind(path, architecture), architecture, family, variant, layers, size, resident)


def _kind(path: Path, architecture: str) -> Kind:
    if (shard := _SHARD.fullmatch(path.name)) and int(shard[2]) > 1:
        return Kind.LATER_SHARD
    for kind, pattern in ((Kind.ENCODER, _ENCODER), (Kind.DRAFT, _DRAFT), (Kind.SIDE_TABLE, _SIDE_TABLE)):
        if pattern.fullmatch(architecture):
            return kind
    return Kind.MODEL


def has_all_shards(path: Path) -> bool:
    named = _SHARD.fullmatch(path.name)
    return not named or len(shards_of(path)) >= int(named[3])


def shards_of(path: Path) -> list[Path]:
    if not (named := _SHARD.fullmatch(path.name)):
        return [path]
    return sorted(
        other
        for other in path.parent.iterdir()
        if (shard := _SHARD.fullmatch(other.name)) and (shard[1], shard[3]) == (named[1], named[3])
    )
