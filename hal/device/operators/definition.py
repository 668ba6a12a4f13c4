"""What a user writes to define an operator."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hal.device.spec import TensorSpec
from hal.device.tensor import Tensor

if TYPE_CHECKING:
    from hal.device.device import Device
    from hal.device.operators.resource import StreamResource
    from hal.device.stream import Stream


@dataclass(slots=True)
class OperatorCall:
    """What `Operator.run` works with."""

    #: Where its commands go, including those that are given no stream.
    stream: "Stream"
    #: Where to build the operators that it calls.
    resource: "StreamResource"
    #: What `Operator.weights` returned, as tensors, and what `Operator.kernels` did.
    weights: Any
    kernels: Any
    #: The tensors to fill, in the tree that `Operator.outputs` returned.
    out: Any
    #: Scratch memory of the spec that `Operator.workspace` gave. Other operators overwrite it.
    workspace: Any


class Operator:
    """The base of a step of a model. A `StreamResource` builds it and caches it.

    Its class and its attributes are its content, and two operators with equal content are the same
    one. So all that it depends on must be in its attributes.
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

    def __repr__(self) -> str:
        return f"<hal.Operator {type(self).__name__}>"
