"""Copying items between strides and dtypes, with the shader in items.comp."""

import functools
import math
import struct
from importlib import resources

from hal.plugin import Buffer, Interface, Items, reach_of
from plughal_vulkan.batch import Batch
from plughal_vulkan.device import Device
from plughal_vulkan.kernels import Kernel, Layouts

_BOOL, _SIGNED, _UNSIGNED, _FLOAT = range(4)
#: Each dtype's kind, and the bits of its fraction, as the shader takes them.
_TYPES = {
    "bool": (_BOOL, 0),
    **{f"int{bits}": (_SIGNED, 0) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (_UNSIGNED, 0) for bits in (8, 16, 32, 64)},
    "bfloat16": (_FLOAT, 7),
    "float16": (_FLOAT, 10),
    "float32": (_FLOAT, 23),
    "float64": (_FLOAT, 52),
}
_NEEDS = {"storageBuffer8BitAccess", "storageBuffer16BitAccess"}
_AXES = 6
#: Every device allows so many invocations in a workgroup, and so many workgroups along an axis.
_INVOCATIONS, _GROUPS = 128, 65535
_TILE_WIDTH, _ROWS = 16, 8
_WORD = 0xFFFFFFFF


def item_types(device: Device) -> frozenset[str]:
    return frozenset(_TYPES if device.features.enabled >= _NEEDS else ())


class ItemCopier:
    """It has a pipeline for each pair of dtypes, rank and shape of workgroup that has been met."""

    def __init__(self, device: Device, layouts: Layouts) -> None:
        self._device, self._layouts = device, layouts
        self._alignment = device.adapter.limits.minStorageBufferOffsetAlignment
        self._kernels: dict[tuple[int, ...], Kernel] = {}

    def _kernel_for(self, source: Items, target: Items) -> Kernel:
        shape, rank = target.shape, len(target.shape)
        width = _INVOCATIONS
        if rank > 1 and (shape[-1] < width or abs(source.strides[-2]) < abs(source.strides[-1])):
            width = _TILE_WIDTH if shape[-1] > 4 else 4
        types = [(side.dtype.itemsize, *_TYPES[side.dtype.name]) for side in (source, target)]
        constants = width, _INVOCATIONS // width, rank, _ROWS, *types[0], *types[1]
        if (kernel := self._kernels.get(constants)) is None:
            interface = Interface(
                entry="main",
                buffers=tuple(
                    Buffer(binding=n, name="items", writable=bool(n), dtype=None, stride=1)
                    for n in range(2)
                ),
                scalars=struct.Struct(f"={2 + 3 * _AXES}I"),
                scalar_names=(),
                workgroup=(constants[0], constants[1], 1),
            )
            kernel = Kernel(self._device, _code(), interface, self._layouts, constants)
            self._kernels[constants] = kernel
        return kernel

    def copy(self, batch: Batch, source: Items, target: Items) -> None:
        kernel = self._kernel_for(source, target)
        bindings, firsts, strides = [], [], []
        padding = (1,) * (_AXES - len(target.shape))
        for side in (source, target):
            start, stop = reach_of(*side[1:])
            size = side.dtype.itemsize
            start -= start % self._alignment
            bindings.append((side.memory, start, stop - start))
            firsts.append((side.offset - start) // size)
            strides.append([step // size & _WORD for step in (*side.strides[::-1], *padding)])
        sizes = (*target.shape[::-1], *padding)
        width, height, _ = kernel.workgroup
        across, down = (width * _ROWS, 1) if len(target.shape) == 1 else (width, height * _ROWS)
        tiles = -(-sizes[0] // across) * -(-sizes[1] // down) * math.prod(sizes[2:])
        rows = -(-tiles // _GROUPS)
        scalars = [*firsts, *(step for pair in zip(*strides) for step in pair), *sizes]
        batch.launch(kernel, (-(-tiles // rows) * width, rows * height, 1), bindings, scalars)

    def close(self) -> None:
        while self._kernels:
            self._kernels.popitem()[1].destroy()


@functools.cache
def _code() -> bytes:
    return resources.files("plughal_vulkan").joinpath("items.spv").read_bytes()
