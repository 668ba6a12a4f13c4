"""Python kernels."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hal.plugin import Binding


class Function:
    def __init__(self, function: Callable[..., object]) -> None:
        self.func = function
        self._is_doubted = True

    def pack(self, bindings: Sequence[Binding], scalars: Sequence[Any]) -> tuple[Any, ...]:
        arrays = []
        for memory, offset, _, dtype, shape, strides, written in bindings:
            arrays.append(array := np.ndarray(shape, dtype, memory.view, offset, strides))
            if not written:
                array.flags.writeable = False
        return *arrays, *scalars

    def run(self, size: Any, arguments: tuple[Any, ...], bindings: Sequence[Binding]) -> None:
        if type(size) is Binding and not np.ndarray(3, np.uint32, size[0].view, size[1]).all():
            return
        result = self.func(*arguments)
        if result is not None and self._is_doubted:
            self._is_doubted = False
            self._check(result, [each for each, at in zip(arguments, bindings) if at.written])

    def _check(self, result: Any, written: list[Any]) -> None:
        results = result if isinstance(result, tuple | list) else [result]
        arrays = [each for each in results if isinstance(each, np.ndarray | np.generic)]
        is_kept = (
            np.may_share_memory(a, w) or np.array_equal(a, w) for a in arrays for w in written
        )
        if arrays and written and not any(is_kept):
            name = getattr(getattr(self.func, "func", self.func), "__name__", "A kernel")
            warnings.warn(
                f"{name} returned a result, which a launch ignores. A Python kernel writes into "
                "the arrays that it is given: out[...] = result.",
                stacklevel=1,
            )
