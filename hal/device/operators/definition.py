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


def content_of(operator: Operator) -> tuple[Any, Operator]:
    """Return a key that equals that of any operator with this content, and a copy to keep."""
    if not isinstance(operator, Operator):
        raise TypeError(f"An instance of a hal.Operator subclass is needed, not {operator!r}.")
    state = dict(vars(operator))
    for cls in type(operator).__mro__:
        for name, member in vars(cls).items():
            if type(member).__name__ == "member_descriptor" and hasattr(operator, name):
                state[name] = getattr(operator, name)
    flat = Flat(dict(sorted(state.items())), type(operator).__name__)
    flat.check_dtypes()
    digest = hashlib.sha256(encode_values(flat.values))
    specs: list[Hashable] = []
    for index in flat.leaf_indices():
        leaf = flat.arrays[index]
        if isinstance(leaf, Tensor):
            raise TypeError(
                f"{flat.path(index)} is a Tensor, whose values may change. An operator holds "
                "arrays: return them from weights(), or pass the tensor as an input."
            )
        specs.append(leaf if isinstance(leaf, TensorSpec) else (leaf.dtype, leaf.shape))
        for piece in () if isinstance(leaf, TensorSpec) else pieces(leaf, _HASHED_AT_ONCE):
            digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    kept = copy.copy(operator)
    for name, value in (
        Outline(flat.node, flat.ties, flat.torch).build(flat.arrays, flat.values).items()
    ):
        object.__setattr__(kept, name, value)
    return (type(operator), flat.node, tuple(specs), digest.digest()), kept
