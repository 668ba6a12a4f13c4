"""An operator's content, as a cache key."""

import copy
import dataclasses
import enum
import hashlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from hal._native.terms import MAX_DEPTH
from hal.device.tensor import Tensor
from hal.engine.spec import TensorSpec
from hal.tree.arrays import Array, as_numpy
from hal.tree.copying import pieces
from hal.tree.dtypes import encode_dtype
from hal.tree.flatten import Flat

#: These are equal only if they mean the same. The key keeps a class alive, so its id is not reused.
_EXACT = (type(None), int, str, bytes, enum.Enum, type, np.dtype, TensorSpec)
_HASHED_AT_ONCE = 1 << 20


class Content:
    """`key` equals that of any other operator with the same class and attributes."""

    def __init__(self, operator: Any, base: type) -> None:
        if not isinstance(operator, base):
            raise TypeError(f"An instance of a hal.Operator subclass is needed, not {operator!r}.")
        self._operator, self._base = operator, base
        #: Each array that it holds, and that as a NumPy array.
        self._arrays: list[tuple[object, Array]] = []
        self.key = self._describe(operator, type(operator).__name__, 0)

    def frozen(self, weights: Any) -> Any:
        """A deep copy, but for arrays that are read-only or have gone to the device as weights."""
        on_host = (leaf for leaf in Flat(weights, "weights()").arrays if type(leaf) is np.ndarray)
        uploaded = {array.ctypes.data for array in on_host}
        shared = {
            id(item): item
            for item, array in self._arrays
            if array.ctypes.data in uploaded or not array.flags.writeable
        }
        return copy.deepcopy(self._operator, shared)

    def _describe(self, item: Any, path: str, depth: int) -> Hashable:
        cls = type(item)
        if isinstance(item, _EXACT):
            return cls, item
        if cls is float or cls is complex:
            return cls.__name__, repr(item)  # which tells -0.0 from 0.0, and is equal for NaN
        if isinstance(item, Tensor):
            raise TypeError(
                f"{path} is a Tensor, whose values may change. An operator holds arrays: return "
                "them from weights(), or pass the tensor as an input."
            )
        if depth == MAX_DEPTH:
            raise ValueError(
                f"{path[:60]}... nests more than {MAX_DEPTH} deep, or contains itself."
            )
        parts: list[tuple[str, Any]]
        if isinstance(item, Mapping):
            parts = [(f"[{key!r}]", value) for key, value in item.items()]
            parts.append((".keys()", list(item.keys())))
        elif isinstance(item, list | tuple):
            parts = [(f"[{index}]", value) for index, value in enumerate(item)]
        elif isinstance(item, self._base) or dataclasses.is_dataclass(item):
            state: Any = object.__getstate__(item)  # its __dict__, or that and its slots
            tables = filter(None, state if isinstance(state, tuple) else (state,))
            parts = sorted((f".{name}", value) for table in tables for name, value in table.items())
        else:
            return isinstance(item, np.generic), self._digest(item, path)
        return cls, *(
            (step, self._describe(value, path + step, depth + 1)) for step, value in parts
        )

    def _digest(self, item: Any, path: str) -> Hashable:
        try:
            array = np.asarray(item) if isinstance(item, np.generic) else as_numpy(item, {})
            if array is None:
                raise TypeError(
                    f"is a {type(item).__name__}, which has no content to compare. Use arrays, "
                    "plain values, dtypes, specs and operators, and containers of those."
                )
            encode_dtype(array.dtype)
        except TypeError as error:
            raise TypeError(f"{path} {error}") from None
        self._arrays.append((item, array))
        digest = hashlib.sha256()
        for piece in pieces(array, _HASHED_AT_ONCE):
            digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        return array.dtype, array.shape, digest.digest()
