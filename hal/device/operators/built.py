"""Operators that have been built for a stream."""

from collections.abc import Sequence
from operator import is_not
from typing import TYPE_CHECKING, Any

from hal.device.arranged import ArrangedTensor
from hal.device.capture import Capture
from hal.device.checks import device_dtype
from hal.device.operators.definition import Operator, OperatorCall
from hal.device.spec import TensorSpec
from hal.device.tensor import Tensor
from hal.tree.arrays import as_numpy
from hal.tree.flatten import Flat
from hal.tree.nodes import matching_leaves

if TYPE_CHECKING:
    from hal.device.operators.resource import StreamResource
    from hal.device.stream import Stream


class Prepared:
    """An operator with its weights and kernels, which its builds for every shape share."""

    def __init__(self, operator: Operator, weights: Any, kernels: Any) -> None:
        self.operator = operator
        self.weights = weights
        self.kernels = kernels
        self.claims = [tensor._claim for tensor in Flat(weights, "weights").arrays]

    def outputs(self, specs: Sequence[TensorSpec]) -> Any:
        outputs = self.operator.outputs(*specs)
        if type(outputs) is not TensorSpec:
            flat = Flat(outputs, "outputs()")
            if any(value is not None for value in flat.values):
                raise self._wrong("outputs", "a TensorSpec, or a tree of them", outputs)
        return outputs

    def workspace(self, specs: Sequence[TensorSpec]) -> TensorSpec | None:
        spec = self.operator.workspace(*specs)
        if spec is not None and not isinstance(spec, TensorSpec):
            raise self._wrong("workspace", "a TensorSpec or None", spec)
        return spec

    def run(self, call: OperatorCall, inputs: Sequence[Tensor]) -> None:
        run: Any = self.operator.run
        if (result := run(call, *inputs)) is not None and result is not call.out:
            raise self._wrong("run", "nothing: it fills call.out", result)

    def _wrong(self, method: str, wanted: str, found: Any) -> TypeError:
        name = type(self.operator).__name__
        return TypeError(f"{name}.{method}() returned {found!r}, but must return {wanted}.")


class _Built:
    def __init__(self, resource: "StreamResource", prepared: Prepared) -> None:
        self._resource = resource
        self._prepared = prepared
        #: Of the tensors that it cannot work without.
        self._claims = list(prepared.claims)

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
        self, resource: "StreamResource", prepared: Prepared, specs: tuple[TensorSpec, ...]
    ) -> None:
        super().__init__(resource, prepared)
        self._output_specs, self._scratch = prepared.outputs(specs), prepared.workspace(specs)
        self._inputs: tuple[Tensor, ...] = resource.allocate(specs, "inputs")
        self._outputs = resource.allocate(self._output_specs, "outputs")
        self._claims += [t._claim for t in Flat((self._inputs, self._outputs), "outputs").arrays]
        #: True also if an operator that it calls does.
        self._uses_workspace = self._scratch is not None
        self._capture: Capture | None = None

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._inputs

    @property
    def outputs(self) -> Any:
        return self._outputs

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Queue it on arrays or tensors. Return new tensors, or `out`, which may be `outputs`."""
        resource, own, outputs = self._resource, self._inputs, self._outputs
        with resource._turn():
            stream = resource._stream_for_call(self._uses_workspace)
            if len(inputs) != len(own):
                raise TypeError(f"{self!r} was built for {len(own)} inputs, not {len(inputs)}.")
            if out is not outputs:
                out = _outputs_for(stream, self._output_specs, outputs, out)
            if any(map(is_not, inputs, own)):
                self._take(inputs, stream)
            (self._capture or self._record()).replay(stream)
            if out is outputs:
                return out
            if isinstance(out, Tensor):
                out.copy_from(outputs, stream=stream)
                return out
            return stream._device.put(outputs, out, stream=stream)

    def _take(self, inputs: tuple[Any, ...], stream: "Stream") -> None:
        claims, pairs = [tensor._claim for tensor in self._inputs], []
        for index, (given, mine) in enumerate(zip(inputs, self._inputs)):
            if given is mine:
                continue
            leaf = given if isinstance(given, Tensor) else _as_array(index, given)
            if isinstance(leaf, Tensor):
                if leaf._arrangement != mine._arrangement:
                    leaf = leaf.device.get(leaf._kept("device"))
                elif leaf._claim in claims:  # one of its own, which is about to be overwritten
                    leaf = stream._device.put(leaf, stream=stream)
            if device_dtype(leaf.dtype) != mine.dtype or not mine._fits(leaf.shape):
                raise ValueError(
                    f"Input {index} is {leaf.dtype} {leaf.shape}, but {self!r} was built for "
                    f"{mine.dtype} {mine.spec.shape}. Build it for that, or build it dynamic."
                )
            pairs.append((mine, leaf))
        for mine, leaf in pairs:
            mine.write(leaf, stream=stream)

    def _record(self) -> Capture:
        # On a stream of its own, so that no other thread's commands are caught in it.
        resource = self._resource
        workspace, stream = resource._workspace_for(self._scratch), resource._device.stream()
        stream._resource = resource
        with stream.capture() as capture:
            _empty_bounded(self._outputs, stream)
            resource._run(self, stream, self._inputs, self._outputs, workspace)
        self._capture = capture
        return capture


class DynamicOperator(_Built):
    """An operator whose outputs and workspace are worked out for each call."""

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Queue it on arrays or tensors. Return new tensors, or `out`."""
        resource, prepared = self._resource, self._prepared
        with resource._turn():
            stream = resource._stream_for_call(False)
            device = stream._device
            tensors = [
                each if isinstance(each, Tensor) else device.put(_as_array(i, each), stream=stream)
                for i, each in enumerate(inputs)
            ]
            specs = [tensor.spec for tensor in tensors]
            scratch = prepared.workspace(specs)
            resource._stream_for_call(scratch is not None)
            results = _outputs_for(stream, prepared.outputs(specs), None, out)
            if out is not None or stream._timeline.captured is not None:
                _empty_bounded(results, stream)
            resource._run(self, stream, tensors, results, resource._workspace_for(scratch))
            return results


def _outputs_for(stream: "Stream", specs: Any, like: Any, out: Any) -> Any:
    """Return new tensors of these specs, which `like` has if it is given, or check `out`."""
    device = stream._device
    if type(like) is Tensor:  # the common case, without the cost of a tree
        if out is None:
            return Tensor._allocate(device, like._dtype, like._shape, like.kind)
        is_same = type(out) is Tensor and (out._shape, out._dtype) == (like._shape, like._dtype)
        if is_same and out._span_on(device._context):
            return out
    if out is None:
        return device.allocate(specs, stream=stream)
    wanted, given = Flat(specs, "outputs()"), Flat(out, "out")
    leaves = given.leaf_indices()
    for spec, at in zip(wanted.arrays, matching_leaves(wanted.node, given.node, "out")):
        index = leaves[at]
        tensor, spec = given.arrays[index], device.transfers.device_spec(spec)
        found = tensor.spec if isinstance(tensor, Tensor) else None
        if found != TensorSpec(
            spec.shape, spec.dtype, found.kind if found else "device", spec.order
        ):
            raise ValueError(f"{given.path(index)} must be a tensor of {spec}, but is {tensor!r}.")
        tensor._span_on(device._context)
    return out


def _empty_bounded(tree: Any, stream: "Stream") -> None:
    """A kernel may count on bounded sizes that start at 0, as those of new tensors do."""
    for tensor in Flat(tree, "out").arrays:
        if isinstance(tensor, ArrangedTensor):
            tensor._empty(stream._timeline)


def _as_array(index: int, given: Any) -> Any:
    if (array := as_numpy(given, {})) is None:
        raise TypeError(f"Input {index} must be an array or a Tensor, not {type(given).__name__}.")
    return array
