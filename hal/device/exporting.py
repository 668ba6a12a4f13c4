"""Giving a tensor's memory to another library."""

from typing import TYPE_CHECKING, Any

from hal.device import dlpack
from hal.device.commands import wait_for_others
from hal.device.context import Context, Span
from hal.device.dlpack import ANY_STREAM, CPU, DEFAULT_STREAM, Described
from hal.device.shares import Share
from hal.device.staging import read_in_place, with_turn
from hal.tree.dtypes import is_extension

if TYPE_CHECKING:
    from hal.device.tensor import Tensor


class _Export:
    """While it lives, so does its block, even past `close`."""

    def __init__(self, context: Context, span: Span, stream: int) -> None:
        block, start, stop = span
        has_streams = "hal_outside" in context.hooks.present
        self._context = context
        self._share = Share(start, stop, (lambda: stream) if has_streams else None, block)
        context.shares.add(block, self._share)

    def __del__(self) -> None:
        context = self._context
        context.shares.drop(self._share)
        if context.closed or context.shares.lapsed:
            context.tidy()


def device_of(tensor: "Tensor") -> tuple[int, int]:
    tensor._check_live()
    span, device = tensor._span(), tensor._claim.context.limits.dlpack_device
    if tensor.sizes is not None:
        raise BufferError(f"DLPack cannot describe the bounded {tensor!r}. Use its .padded.")
    if tensor.device.isolated:
        raise BufferError(f"DLPack cannot describe {tensor!r}, which is isolated. Use .numpy().")
    if tensor.kind != "storage":
        if span is None:
            return CPU if tensor.kind == "host" else device or CPU
        if span[0].view is not None:
            return CPU
        if device is not None and span[0].memory.view is None:
            return device
    raise BufferError(
        f"DLPack cannot describe {tensor!r}, which no other library can use in place. "
        "Use a tensor of kind 'host', or copy this one."
    )


def capsule(
    tensor: "Tensor",
    stream: Any,
    max_version: tuple[int, int] | None,
    wanted: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    try:
        device = device_of(tensor)
    except BufferError:
        if tensor.kind == "storage" or not (copy or (wanted == CPU and copy is None)):
            raise
        device = CPU
        copy = True
    if wanted == CPU and device != CPU and copy is not False:
        device, copy = CPU, True
    if wanted not in (None, device):
        raise BufferError(
            f"{tensor!r} is on DLPack's device {device}, not {wanted}. Copy it there."
        )
    if device == CPU:
        if stream not in (None, ANY_STREAM):
            raise BufferError(f"{tensor!r} is exported as CPU memory, which has no stream.")
        if copy or not tensor.nbytes:
            made = dlpack.capsule_of(tensor.numpy(), max_version)
            return dlpack.mark_copied(made) if copy else made
        stream = DEFAULT_STREAM  # pinned memory may be read by a copy that is still queued
    else:
        if not (stream is None or (isinstance(stream, int) and stream >= ANY_STREAM)):
            raise ValueError(f"stream must be None, -1, or a stream's number, not {stream!r}.")
        if copy:
            tensor = tensor.device.put(tensor)
        stream = stream or DEFAULT_STREAM
    array, export = _share(tensor, stream)
    made = dlpack.capsule_for(array, device, export, max_version)
    return dlpack.mark_copied(made) if copy else made


def array_interface(tensor: "Tensor") -> dict[str, Any]:
    dtype = tensor.dtype
    try:
        if tensor.freed or device_of(tensor)[0] != dlpack.ARRAY_INTERFACE_TYPE:
            raise BufferError(f"{tensor!r} is not in memory that this interface describes.")
        if is_extension(dtype):
            raise BufferError(f"This interface cannot describe the dtype {dtype}. Use DLPack.")
    except BufferError as error:
        raise AttributeError(str(error)) from None
    # It has no deleter: a consumer keeps the object that it came from. Nor does it name a stream.
    array, tensor._export = _share(tensor, ANY_STREAM)
    return {
        "version": 3,
        "shape": array.shape,
        "typestr": dtype.str,
        "descr": dtype.descr,
        "strides": array.strides,
        "data": (array.address, False),
        "stream": None,
    }


def _share(tensor: "Tensor", stream: int) -> tuple[Described, _Export | None]:
    """Wait for all that is queued on the tensor, so that the consumer may use any stream."""
    context, (span, timeline) = tensor._claim.context, tensor._for_host("read", None)
    array = Described(0, tensor.dtype, tensor.shape, tensor._strides())
    if span is None:
        return array, None
    block = span[0]
    wait_for_others(context, timeline, (), (span,))
    with context.lock:
        context.check_open()
        export = _Export(context, span, stream)
    # The other library may write, so readers are waited for as well as writers.
    with_turn(context, timeline, span, True, lambda users: None)
    read_in_place(context, timeline, span, None)
    base = block.memory.address if block.view is None else block.view.ctypes.data
    assert base is not None
    return array._replace(address=base + block.offset + span[1]), export
