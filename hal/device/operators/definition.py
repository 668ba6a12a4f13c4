"""What a user writes to define an operator, and how its content becomes a key."""

import copy
import hashlib
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hal.device.spec import TensorSpec
from hal.device.tensor import Tensor
from hal.tree.copying import pieces
from hal.tree.flatten import Flat
from hal.tree.outline import Outline
from hal.tree.values import encode_values

if TYPE_CHECKING:
    from hal.device.device import Device
    from hal.device.stream import Stream

_HASHED_AT_ONCE = 1 << 20
_COPIED_BYTES = 64 << 10


class OperatorCall(NamedTuple):
    """What `Operator.run` works with."""

    #: Where its commands go, including those that are given no stream.
    stream: "Stream"
    #: What `Operator.weights` and `Operator.outputs` returned, as tensors.
    weights: Any
    out: Any
    #: What `Operator.kernels` returned.
    kernels: Any
    #: Scratch memory of the spec that `Operator.workspace` gave. Other operators overwrite it.
    workspace: Any


class Operator:
    """The base of a step of a model. A `StreamResource` builds it and caches it.

    Its class and its attributes, which must make a tree, are its content: two operators with equal
    content are the same one. So all that it depends on must be in its attributes.
    """

    def weights(self) -> Any:
        """A tree of arrays, which is put on the device once."""
        return None

    def kernels(self, device: "Device") -> Any:
        """Its kernels, in any form. Called once."""
        return None

    def outputs(self, *inputs: TensorSpec) -> Any:
        """A `TensorSpec`, or a tree of them, for its results."""
        raise NotImplementedError(f"{type(self).__name__} must define outputs().")

    def workspace(self, *inputs: TensorSpec) -> TensorSpec | None:
        """The scratch memory that it needs, if any."""
        return None

    def run(self, call: OperatorCall, *inputs: Tensor) -> None:
        """Queue the commands that fill `call.out`."""
        raise NotImplementedError(f"{type(self).__name__} must define run().")


class Content:
    """An operator's content. `key` equals that of any other operator with the same."""

    def __init__(self, operator: Operator) -> None:
        if not isinstance(operator, Operator):
            raise TypeError(f"An instance of a hal.Operator subclass is needed, not {operator!r}.")
        self._operator = operator
        state = object.__getstate__(operator)  # its __dict__, or that and its slots
        parts: Any = state if isinstance(state, tuple) else (state,)
        attributes = sorted(item for part in parts if part for item in part.items())
        self._flat = flat = Flat(dict(attributes), type(operator).__name__)
        digest = hashlib.sha256(encode_values(flat.values))
        specs = [self._describe(index, digest) for index in flat.leaf_indices()]
        self.key: Any = type(operator), flat.node, tuple(specs), digest.digest()

    def frozen(self) -> Operator:
        """A copy of the operator, which shares only its large arrays with it."""
        flat, kept = self._flat, copy.copy(self._operator)
        arrays = [
            leaf.copy() if type(leaf) is np.ndarray and leaf.nbytes < _COPIED_BYTES else leaf
            for leaf in flat.arrays
        ]
        attributes = Outline(flat.node, flat.ties, flat.torch).build(arrays, flat.values)
        for name, value in attributes.items():
            object.__setattr__(kept, name, value)
        return kept

    def _describe(self, index: int, digest: Any) -> Hashable:
        leaf = self._flat.arrays[index]
        if isinstance(leaf, TensorSpec):
            return leaf
        if isinstance(leaf, Tensor):
            raise TypeError(
                f"{self._flat.path(index)} is a Tensor, whose values may change. An operator holds "
                "arrays: return them from weights(), or pass the tensor as an input."
            )
        if leaf.dtype.hasobject:
            self._flat.check_dtypes()
        for piece in pieces(leaf, _HASHED_AT_ONCE):
            digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        return leaf.dtype, leaf.shape
