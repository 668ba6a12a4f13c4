"""A model in several files, with a JSON index that says which has each array."""

import json
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from hal.contrib.files.safetensors import MOST_HEADER_BYTES, json_object
from hal.contrib.files.stored import Contents, damaged, open_regular, size_of
from hal.errors import CorruptDataError, NotFoundError


def names_in(index: Path) -> list[str]:
    """The names of its shards, from its own folder."""
    return list(dict.fromkeys(_read_index(index)[0].values()))


def read(index: Path, read_shard: Callable[[Path], Contents]) -> Contents:
    places, metadata = _read_index(index)
    arrays: dict[str, Any] = {}
    homes: dict[str, str] = {}
    for shard in dict.fromkeys(places.values()):
        found, notes = read_shard(_path_of(shard, index))
        if not isinstance(found, dict):
            raise damaged(str(index), f"its shard {shard} holds no dict of arrays")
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
        if (size := size_of(file)) > MOST_HEADER_BYTES:
            raise ValueError(
                f"{index} has {size:,} bytes, and the limit for an index is "
                f"{MOST_HEADER_BYTES:,}. Publish its shards apart."
            )
        text = file.read(size)
    document = json_object(text, str(index), json.detect_encoding(text))
    places, notes = document.get("weight_map"), document.get("metadata") or {}
    if not (isinstance(places, dict) and {str}.issuperset(map(type, places.values()))):
        raise CorruptDataError(
            f"{index} is not the index of a sharded model: it has no weight_map of file names. "
            "Name the *.index.json, or its folder."
        )
    if not isinstance(notes, dict):
        raise damaged(str(index), "its metadata is not an object")
    for shard in dict.fromkeys(places.values()):
        # Only the name is checked: in Hugging Face's cache, every file is a link out of its folder.
        name = PurePosixPath(shard)
        if name.is_absolute() or ".." in name.parts or not (name.parts and shard.isprintable()):
            raise damaged(str(index), f"its shard {shard!r} is not a file in its own folder")
    notes.pop("total_size", None)  # which the arrays themselves tell
    return places, {k: v if isinstance(v, str) else json.dumps(v) for k, v in notes.items()}


def _path_of(shard: str, index: Path) -> Path:
    if not (path := index.parent / shard).exists():
        raise NotFoundError(f"{index} needs the shard {shard!r}, which is missing. Download it.")
    return path
