"""Reading a kernel's buffers, push constants and workgroup size from its SPIR-V."""

import contextlib
import dataclasses
import functools

import numpy as np

from hal.kernels import scalars
from hal.kernels.layouts import Layouts
from hal.kernels.spirv import (
    Decoration,
    Module,
    Op,
    RefusalError,
    Words,
    malformed,
    module_of,
    reading,
    text_of,
)
from hal.plugin import Buffer, Interface, Scalar

# Numbers from the SPIR-V specification.
_COMPUTE, _LOCAL_SIZE, _LOCAL_SIZE_ID, _WORKGROUP_SIZE = 5, 17, 38, 25
_UNIFORM_CONSTANT, _UNIFORM, _WORKGROUP, _PUSH_CONSTANT, _STORAGE_BUFFER = 0, 2, 4, 9, 12
_KINDS = {25: "an image", 26: "a sampler", 27: "a sampled image", 5341: "an acceleration structure"}

_MAX_PUSH_BYTES = 4096
#: A uniform block with more numbers than this can only be given as a tensor.
_MAX_BLOCK_NUMBERS = 16384


@functools.lru_cache(maxsize=256)
def reflect(code: bytes, entry: str | None) -> Interface:
    """Raises ValueError if the module is malformed, or is not a kernel that a launch can feed."""
    with reading():
        return _Reader(module_of(code)).interface(entry)


class _Reader:
    def __init__(self, module: Module) -> None:
        self._module, self._layouts = module, Layouts(module)
        self._definitions, self._decorations = module.definitions, module.decorations
        self._bindings = module.flat_bindings()

    def interface(self, entry: str | None) -> Interface:
        declared, layouts = self._module.declared, self._layouts
        name, function, listed = self._entry_point(entry)
        capabilities = frozenset(operands[0] for operands in declared[Op.CAPABILITY])
        if self._definitions[function][0] != Op.FUNCTION or not capabilities:
            raise malformed("its entry point is not a function, or it declares no capability")
        workgroup = self._workgroup(function)
        self._check_lengths()
        buffers: dict[int, Buffer] = {}
        members: list[Scalar] = []
        shared_bytes = 0
        for pointer, variable, storage, *_ in declared[Op.VARIABLE]:
            if listed is not None and variable not in listed:
                continue
            pointee = self._definitions[pointer][1][2]
            if storage == _WORKGROUP:
                shared_bytes += layouts.measure(pointee)[0]
            elif storage == _PUSH_CONSTANT:
                if max(layouts.measure(pointee)[0], layouts.count(pointee)) > _MAX_PUSH_BYTES:
                    raise RefusalError("The kernel's push constants are too large. Use a buffer.")
                members += layouts.members(pointee, 0, "")
            elif storage == _UNIFORM_CONSTANT and variable not in self._module.mentioned:
                continue
            elif storage in (_UNIFORM_CONSTANT, _UNIFORM, _STORAGE_BUFFER):
                buffer = self._buffer(variable, pointee, storage)
                buffers[buffer.binding] = _merged(buffer, buffers.get(buffer.binding))
        return Interface(
            entry=name,
            buffers=tuple(buffers[binding] for binding in sorted(buffers)),
            scalars=scalars.packer(members),
            scalar_names=scalars.names(members),
            members=tuple(sorted(members, key=lambda member: member.offsets)),
            workgroup=workgroup,
            shared_bytes=shared_bytes,
            constants=tuple(layouts.constants().values()),
            version=self._module.version,
            capabilities=capabilities,
            extensions=frozenset(text_of(operands)[0] for operands in declared[Op.EXTENSION]),
        )

    def _entry_point(self, entry: str | None) -> tuple[str, int, set[int] | None]:
        """Its name, its function, and the variables that are its own, or None for all."""
        points = self._module.declared[Op.ENTRY_POINT]
        found = {text_of(o[2:])[0]: o for o in points if o[0] == _COMPUTE}
        if not found:
            raise RefusalError("The SPIR-V has no compute entry point. Compile a compute shader.")
        if entry is None and len(found) == 1:
            (entry,) = found
        if entry not in found:
            raise EntryError(
                f"The SPIR-V has the entry points {list(found)}. Pick one with entry=."
            )
        listed = set(text_of(found[entry][2:])[1])
        # Only from version 1.4 does an entry point list its buffers.
        is_selective = len(points) > 1 and self._module.version >= (1, 4)
        return entry, found[entry][1], listed if is_selective else None

    def _workgroup(self, function: int) -> tuple[int, int, int]:
        declared, value = self._module.declared, self._layouts.value
        sizes: Words = ()
        for target, mode, *operands in declared[Op.EXECUTION_MODE] + declared[Op.EXECUTION_MODE_ID]:
            if target == function and mode in (_LOCAL_SIZE, _LOCAL_SIZE_ID):
                sizes = tuple(operands if mode == _LOCAL_SIZE else map(value, operands))
        for (target, _, decoration), operands_ in self._decorations.items():
            if decoration == Decoration.BUILT_IN and operands_ == (_WORKGROUP_SIZE,):
                sizes = tuple(map(value, self._definitions[target][1][2:]))
        if len(sizes) != 3:
            raise malformed("it has no workgroup size")
        if min(sizes) < 1:
            raise RefusalError(f"The kernel's workgroup is {sizes}. Set its size with constants=.")
        return sizes[0], sizes[1], sizes[2]

    def _check_lengths(self) -> None:
        """A driver trusts that constants leave every array an element."""
        for _, _, length in self._module.declared[Op.TYPE_ARRAY]:
            word = 1
            with contextlib.suppress(RefusalError):  # such as a cooperative matrix's length
                word = self._layouts.value(length)
            if not 0 < word < 1 << 31:
                raise RefusalError(
                    f"With these constants, an array of the kernel's has a length of "
                    f"{word - (word >> 31 << 32)}. Set others with constants=."
                )

    def _buffer(self, variable: int, block: int, storage: int) -> Buffer:
        decorations, names, measure = self._decorations, self._module.names, self._layouts.measure
        op, (_, *members) = self._definitions[block]
        instance = names.get((variable, None), "")
        known = [instance, names.get((block, 0)), names.get((block, None))]
        name, *aliases = dict.fromkeys([*filter(None, known)] or [f"%{variable}"])
        group, binding = place = self._module.place_of(variable)
        origin = f"set {group}, binding {binding}" if group else f"binding {binding}"
        if op != Op.TYPE_STRUCT:
            inner = self._definitions[members[0]][0] if op not in _KINDS else op
            kind = _KINDS.get(inner, "a buffer")
            kind = kind if op in _KINDS else f"an array of {kind.partition(' ')[2]}s"
            raise RefusalError(
                f"The kernel's {name!r}, at {origin}, is {kind}, which a launch cannot bind. "
                "Use storage buffers and uniform blocks, one to a binding."
            )
        is_uniform = (
            storage == _UNIFORM and (block, None, Decoration.BUFFER_BLOCK) not in decorations
        )
        is_read_only = (variable, None, Decoration.NON_WRITABLE) in decorations or all(
            (block, index, Decoration.NON_WRITABLE) in decorations for index in range(len(members))
        )
        min_bytes, codes = measure(block)
        (stride,) = decorations.get((members[-1], None, Decoration.ARRAY_STRIDE), (min_bytes,))
        last_op, last = self._definitions[members[-1]]
        is_open_ended = last_op == Op.TYPE_RUNTIME_ARRAY
        if not stride:
            raise malformed(f"the buffer {name!r} has no size")
        has_members = is_uniform and self._layouts.count(block) <= _MAX_BLOCK_NUMBERS
        return Buffer(
            binding=self._bindings[place],
            name=name,
            writable=not (is_read_only or is_uniform),
            min_bytes=min_bytes,
            dtype=np.dtype(next(iter(codes))) if len(codes) == 1 else None,
            stride=stride,
            is_open_ended=is_open_ended,
            is_padded=is_open_ended and measure(last[1])[0] < stride,
            aliases=tuple(aliases),
            origin=origin,
            is_uniform=is_uniform,
            members=tuple(self._layouts.members(block, 0, instance)) if has_members else (),
        )


class EntryError(RefusalError):
    """The module has no entry point of the name that was asked for, or has several."""


def _merged(buffer: Buffer, alias: Buffer | None) -> Buffer:
    """One binding may be declared several times, with different types."""
    if alias is None:
        return buffer
    if buffer.is_uniform != alias.is_uniform:
        raise RefusalError(f"The kernel has a buffer and a uniform block at {buffer.origin}.")
    return dataclasses.replace(
        alias,
        writable=buffer.writable or alias.writable,
        min_bytes=max(buffer.min_bytes, alias.min_bytes),
        dtype=None,
        is_open_ended=False,
        is_padded=False,
        aliases=(*alias.aliases, buffer.name, *buffer.aliases),
    )
