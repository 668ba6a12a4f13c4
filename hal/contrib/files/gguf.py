"""GGUF, llama.cpp's format. The gguf package reads its header."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from hal.contrib.files.stored import (
    Contents,
    Stored,
    damaged,
    library,
    path_of,
    positioned,
    size_of,
    truncated,
)
from hal.errors import CorruptDataError, NotFoundError
from hal.tree.dtypes import decode_dtype

MAGIC = b"GGUF"
_PART = re.compile(r"(.*)-[0-9]{5}-of-((?!0{5})[0-9]{5})(\.gguf)", re.I)


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model that was split, given one of them."""
    if (match := _PART.fullmatch(name)) is None:
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number + 1:05}-of-{count}{suffix}" for number in range(int(count))]


def read(file: IO[bytes], path: Path, open_part: Callable[[Path], IO[bytes]]) -> Contents:
    """Give a dict of arrays. A quantized one is a dict of its type's name and its bytes."""
    own = _read_part(file, str(path))
    if (count := own.metadata.get("split.count", "1")) in ("0", "1"):
        return own
    if str(len(names := parts_of(path.name))) != count:
        raise ValueError(
            f"{path} is one of {count} parts of a model, but its name does not lead to the rest. "
            "Give them their names back, which end as in -00001-of-00002.gguf."
        )
    tree: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for part in map(path.with_name, names):
        if not part.exists():
            raise NotFoundError(
                f"{path} needs the part {part.name}, which is missing. Download it."
            )
        arrays, notes = own if part == path else _read_part(open_part(part), str(part))
        if twice := tree.keys() & arrays.keys():
            raise damaged(str(part), f"an earlier part has {min(twice)!r} too")
        tree |= arrays
        metadata |= {key: text for key, text in notes.items() if not key.startswith("split.")}
    return Contents(tree, metadata)


def _read_part(file: IO[bytes], subject: str) -> Contents:
    gguf = library("gguf", "gguf", f"{subject} is a GGUF file")
    reader = _parse(gguf, file, subject)
    tree = {tensor.name: _leaf_of(tensor, reader, file, subject) for tensor in reader.tensors}
    fields = [field for field in reader.fields.values() if not field.name.startswith("GGUF.")]
    return Contents(tree, {field.name: _text_of(field) for field in fields})


def _parse(gguf: Any, file: IO[bytes], subject: str) -> Any:
    size = size_of(file)

    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        data: Any

        def _get(self, offset: int, dtype: Any, count: int = 1, *rest: Any, **more: Any) -> Any:
            # Left alone, it reads nothing past the end, as many times as a damaged count says.
            if (end := int(offset) + np.dtype(dtype).itemsize * int(count)) > size:
                raise truncated(subject, f"it needs at least {end:,} bytes, and it has {size:,}")
            self.data = np.asarray(self.data)  # a memmap is slow to slice, once for each token
            return super()._get(offset, dtype, count, *rest, **more)

    try:
        with np.errstate(over="raise"):
            return Reader(path_of(file))
    except (ArithmeticError, LookupError, RecursionError, ValueError) as error:
        raise CorruptDataError(
            f"{subject} is a GGUF file that the gguf package cannot read ({error}). If it is newer "
            "than that, upgrade gguf; or else download it again."
        ) from None


def _leaf_of(tensor: Any, reader: Any, file: IO[bytes], subject: str) -> Any:
    kind, dtype, shape = tensor.tensor_type.name, tensor.data.dtype, tensor.data.shape
    at_data = functools.partial(positioned, file, tensor.data_offset)
    if dtype != np.uint8:  # which is how it gives every type that NumPy lacks
        return Stored(subject, np.dtype(dtype.str), shape, at_data)
    if reader.byte_order != "I":
        raise ValueError(
            f"{subject} has {tensor.name!r} as {kind} in another machine's byte order. Convert it "
            "with gguf-convert-endian."
        )
    if kind == "BF16":
        shape = tuple(reversed(tensor.shape.tolist()))
        return Stored(subject, decode_dtype("ml_dtypes.bfloat16"), shape, at_data)
    return {kind: Stored(subject, np.dtype(np.uint8), shape, at_data)}


def _text_of(field: Any) -> str:
    """A string is itself, and any other value is JSON."""
    kinds, parts = [kind.name for kind in field.types], [field.parts[at] for at in field.data]
    if kinds[-1] == "STRING":  # a token need not be whole characters
        items = [part.tobytes().decode(errors="backslashreplace") for part in parts]
    else:
        items = [part.item() for part in parts]
    value = items if kinds[0] == "ARRAY" else items[0]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
