"""A model in several safetensors files, with a JSON index that says which has each array."""

import json
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from hal.contrib.files.safetensors import MOST_HEADER_BYTES, json_object
from hal.contrib.files.stored import Contents, Stored, damaged, open_regular
from hal.errors import CorruptDataError, NotFoundError

_ONE_OF_SEVERAL = re.compile(r"-[0-9]+-of-(?!0*1\.)[0-9]+\.safetensors$")


def model_in(folder: Path) -> Path:
    """The folder's one index or, if it has none, its one safetensors file."""
    # A repository may have the index of a pickled copy of the model too.
    indexes = [each for each in folder.glob("*.index.json") if ".bin." not in each.name]
    found = sorted(
        list(folder.glob("*.safetensors.index.json")) or indexes or folder.glob("*.safetensors")
    )
    if not found:
        raise NotFoundError(f"{folder} has no *.index.json and no *.safetensors. Name a file.")
    if _ONE_OF_SEVERAL.search(found[0].name):
        raise NotFoundError(f"{folder} has shards, but not their *.index.json. Download that too.")
    if len(found) > 1:
        names = ", ".join(each.name for each in found)
        raise ValueError(f"{folder} has more than one model: {names}. Name one of them.")
    return found[0]


def read(index: Path, read_shard: Callable[[Path], Contents]) -> Contents:
    places, metadata = _read_index(index)
    arrays: dict[str, Stored] = {}
    homes: dict[str, str] = {}
    for shard in dict.fromkeys(places.values()):
        found, notes = read_shard(_path_of(shard, index))
        assert isinstance(found, dict)
        for name in found:
            if homes.setdefault(name, shard) != shard:
                raise damaged(str(index), f"{name!r} is in both {homes[name]} and {shard}")
        arrays |= found
        for key, value in notes.items():
            if metadata.setdefault(key, value) != value:
                metadata[f"{shard}/{key}"] = value
    for name, shard in places.items():
        if homes.get(name) != shard:
            raise damaged(str(index), f"it puts {name!r} in {shard}, which lacks that")
    return Contents({name: arrays[name] for name in (*places, *arrays)}, metadata)


def _read_index(index: Path) -> tuple[dict[str, str], dict[str, str]]:
    with open_regular(index) as file:
        document = json_object(file.read(MOST_HEADER_BYTES), str(index))
    places, notes = document.get("weight_map"), document.get("metadata") or {}
    if not (isinstance(places, dict) and {str}.issuperset(map(type, places.values()))):
        raise CorruptDataError(
            f"{index} is not the index of a sharded model: it has no weight_map of file names. "
            "Name the *.safetensors.index.json, or its folder."
        )
    if not isinstance(notes, dict):
        raise damaged(str(index), "its metadata is not an object")
    notes.pop("total_size", None)  # which the arrays themselves tell
    return places, {k: v if isinstance(v, str) else json.dumps(v) for k, v in notes.items()}


def _path_of(shard: str, index: Path) -> Path:
    # Only the name is checked: in Hugging Face's cache, every file is a link out of its folder.
    name = PurePosixPath(shard)
    if name.is_absolute() or ".." in name.parts or not (name.parts and shard.isprintable()):
        raise damaged(str(index), f"its shard {shard!r} is not a file in its own folder")
    if not (path := index.parent / name).exists():
        raise NotFoundError(f"{index} needs the shard {shard!r}, which is missing. Download it.")
    return path
