"""Operators that have been built for a stream."""

from typing import TYPE_CHECKING, Any

from hal.device.capture import Capture
from hal.device.operators.definition import Operator
from hal.device.spec import TensorSpec
from hal.device.tensor import Tensor
from hal.tree.arrays import as_numpy

if TYPE_CHECKING:
    from hal.device.operators.resource import StreamResource


class Prepared:
    """An operator with its weights and kernels, which its builds for every shape share."""

    def __init__(self, operator: Operator, weights: Any, kernels: Any) -> None:
        self.operator = operator
        self.weights = weights
        self.kernels = kernels


class _Built:
    def __init__(self, resource: "StreamResource", prepared: Prepared) -> None:
        self._resource = resource
        self._prepared = prepared

    @property
    def weights(self) -> Any:
        """Its weights, as tensors."""
        return self._prepared.weights

    def __repr__(self) -> str:
        return f"<hal.{type(self).__name__} {type(self._prepared.operator).__name__}>"


class StaticOperator(_Built):
    """An operator for inputs of fixed specs, which is recorded once and then replayed.

    The recording works on its own `inputs` and `outputs`. A call copies other tensors in and out.
    """

    def __init__(
        self,
        resource: "StreamResource",
        prepared: Prepared,
        inputs: tuple[Tensor, ...],
        outputs: Any,
    ) -> None:
        super().__init__(resource, prepared)
        self._inputs, self._outputs = inputs, outputs
        self._scratch = prepared.operator.workspace(*(tensor.spec for tensor in inputs))
        self._capture: Capture | None = None

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._inputs

    @property
    def outputs(self) -> Any:
        return self._outputs

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Queue it on arrays or tensors. Return new tensors, or `out`, which may be `outputs`."""
        resource, own = self._resource, self._inputs
        with resource._lock:
            stream = resource._current_stream(self._scratch)
            if len(inputs) != len(own):
                raise TypeError(f"{self!r} was built for {len(own)} inputs, not {len(inputs)}.")
            for given, mine in zip(inputs, own):
                if given is not mine:
                    self._take(inputs, stream)
                    break
            (self._capture or self._record()).replay(stream)
            if out is self._outputs:
                return out
            outputs = self._outputs
            if out is None and type(outputs) is Tensor:  # what `put` would do, sooner
                out = Tensor._allocate(resource._device, outputs.dtype, outputs.shape, "device")
                out.copy_from(outputs, stream=stream)
                return out
            return resource._device.put(outputs, out, stream=stream)

    def _take(self, inputs: tuple[Any, ...], stream: Any) -> None:
        device, claims = self._resource._device, [tensor._claim for tensor in self._inputs]
        sources, targets = [], []
        for index, (given, mine) in enumerate(zip(inputs, self._inputs)):
            leaf = given if isinstance(given, Tensor) else _as_array(index, given)
            if leaf.dtype != mine.dtype or not (leaf.shape == mine.shape or mine._fits(leaf.shape)):
                raise ValueError(
                    f"Input {index} is {leaf.dtype} {leaf.shape}, but {self!r} was built for "
                    f"{mine.dtype} {mine.spec.shape}. Build it for that, or build it dynamic."
                )
            if given is not mine:
                # One of its own inputs, given in another's place, is about to be overwritten.
                is_own = isinstance(leaf, Tensor) and leaf._claim in claims
                sources.append(device.put(leaf, stream=stream) if is_own else leaf)
                targets.append(mine)
        for target, source in zip(targets, sources):
            target.write(source, stream=stream)

    def _record(self) -> Capture:
        # On a stream of its own, so that no other thread's commands are caught in it.
        resource = self._resource
        workspace, stream = resource._workspace_for(self._scratch), resource._device.stream()
        with stream.capture() as capture:
            resource._run(self._prepared, stream, self._inputs, self._outputs, workspace)
        self._capture = capture
        return capture


class DynamicOperator(_Built):
    """An operator whose outputs and workspace are worked out for each call."""

    def __call__(self, *inputs: Any) -> Any:
        """Queue it on arrays or tensors, and return new tensors."""
        resource, operator = self._resource, self._prepared.operator
        device = resource._device
        with resource._lock:
            stream = resource._current_stream(None)
            tensors = [
                given
                if isinstance(given, Tensor)
                else device.put(_as_array(i, given), stream=stream)
                for i, given in enumerate(inputs)
            ]
            specs: list[TensorSpec] = [tensor.spec for tensor in tensors]
            scratch = operator.workspace(*specs)
            resource._current_stream(scratch)
            out = device.allocate(operator.outputs(*specs), stream=stream)
            resource._run(self._prepared, stream, tensors, out, resource._workspace_for(scratch))
            return out


def _as_array(index: int, given: Any) -> Any:
    if (array := as_numpy(given, {})) is None:
        raise TypeError(f"Input {index} must be an array or a Tensor, not {type(given).__name__}.")
    return array
