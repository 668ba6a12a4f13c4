"""Reading a kernel's buffers, push constants and workgroup size from its SPIR-V."""

import dataclasses
import functools
import operator
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from hal.kernels.spirv import Module, Op, RefusalError, Words, malformed, text_of
from hal.plugin import Buffer, Interface

# Numbers from the SPIR-V specification.
_COMPUTE, _LOCAL_SIZE, _LOCAL_SIZE_ID, _WORKGROUP_SIZE = 5, 17, 38, 25
_UNIFORM_CONSTANT, _UNIFORM, _WORKGROUP, _PUSH_CONSTANT, _STORAGE_BUFFER = 0, 2, 4, 9, 12
_BUFFER_BLOCK, _ROW_MAJOR, _ARRAY_STRIDE, _MATRIX_STRIDE = 3, 4, 6, 7
_BUILT_IN, _NON_WRITABLE = 11, 24
_BINDING, _DESCRIPTOR_SET, _OFFSET = 33, 34, 35
#: OpSpecConstantOp's operations by opcode, as they are on the numbers that sizes are: 0 or more.
_ARITHMETIC: dict[int, Any] = {
    126: operator.neg,
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    **dict.fromkeys((134, 135), operator.floordiv),
    **dict.fromkeys((137, 138, 139), operator.mod),
    169: lambda condition, this, that: this if condition else that,
    170: operator.eq,
    171: operator.ne,
    **dict.fromkeys((172, 173), operator.gt),
    **dict.fromkeys((174, 175), operator.ge),
    **dict.fromkeys((176, 177), operator.lt),
    **dict.fromkeys((178, 179), operator.le),
    **dict.fromkeys((194, 195), operator.rshift),
    196: lambda number, places: number << places % 32,
    197: operator.or_,
    198: operator.xor,
    199: operator.and_,
}

_FORMATS = {"i1": "b", "i2": "h", "i4": "i", "i8": "q", "f2": "e", "f4": "f", "f8": "d"}
_FORMATS |= {"u1": "B", "u2": "H", "u4": "I", "u8": "Q"}
_MAX_PUSH_BYTES = 4096


@functools.lru_cache(maxsize=256)
def reflect(code: bytes, entry: str | None) -> Interface:
    """Raises ValueError if the module is malformed, or is not a kernel that a launch can feed."""
    try:
        return _Reader(Module(code)).interface(entry)
    except RefusalError:
        raise
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError, struct.error):
        raise malformed("an instruction is cut short, or refers to the wrong thing") from None


class _Reader:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._definitions = module.definitions
        declared = module.declared
        #: Keyed by id, member or None, and decoration.
        self._decorations: dict[tuple[int, int | None, int], Words] = {
            **{(o[0], None, o[1]): o[2:] for o in declared[Op.DECORATE]},
            **{(o[0], o[1], o[2]): o[3:] for o in declared[Op.MEMBER_DECORATE]},
        }
        self._names: dict[tuple[int, int | None], str] = {
            **{(o[0], None): text_of(o[1:])[0] for o in declared[Op.NAME]},
            **{(o[0], o[1]): text_of(o[2:])[0] for o in declared[Op.MEMBER_NAME]},
        }
        # Types share their parts, so without these a small module could take for ever.
        self._measure = functools.cache(self._measure_once)
        self._value = functools.cache(self._value_once)

    def interface(self, entry: str | None) -> Interface:
        declared = self._module.declared
        name, function, listed = self._entry_point(entry)
        capabilities = frozenset(operands[0] for operands in declared[Op.CAPABILITY])
        if self._definitions[function][0] != Op.FUNCTION or not capabilities:
            raise malformed("its entry point is not a function, or it declares no capability")
        buffers: dict[int, Buffer] = {}
        scalars: list[tuple[int, str, str]] = []
        shared_bytes = 0
        for pointer, variable, storage, *_ in declared[Op.VARIABLE]:
            if listed is not None and variable not in listed:
                continue
            pointee = self._definitions[pointer][1][2]
            if storage == _WORKGROUP:
                shared_bytes += self._measure(pointee)[0]
            elif storage == _PUSH_CONSTANT:
                scalars += self._scalars(pointee, 0, "")
            elif storage in (_UNIFORM_CONSTANT, _UNIFORM, _STORAGE_BUFFER):
                buffer = self._buffer(variable, pointee, storage)
                buffers[buffer.binding] = _merged(buffer, buffers.get(buffer.binding))
        return Interface(
            entry=name,
            buffers=tuple(buffers[binding] for binding in sorted(buffers)),
            scalars=_packer(sorted(scalars)),
            scalar_names=tuple(f"{np.dtype(code)} {label}" for _, code, label in sorted(scalars)),
            workgroup=self._workgroup(function),
            shared_bytes=shared_bytes,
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
            raise RefusalError(
                f"The SPIR-V has the entry points {list(found)}. Pick one with entry=."
            )
        listed = set(text_of(found[entry][2:])[1])
        # Only from version 1.4 does an entry point list its buffers.
        is_selective = len(points) > 1 and self._module.version >= (1, 4)
        return entry, found[entry][1], listed if is_selective else None

    def _workgroup(self, function: int) -> tuple[int, int, int]:
        declared = self._module.declared
        sizes: Words = ()
        for target, mode, *operands in declared[Op.EXECUTION_MODE] + declared[Op.EXECUTION_MODE_ID]:
            if target == function and mode in (_LOCAL_SIZE, _LOCAL_SIZE_ID):
                sizes = tuple(operands if mode == _LOCAL_SIZE else map(self._value, operands))
        for (target, _, decoration), operands_ in self._decorations.items():
            if decoration == _BUILT_IN and operands_ == (_WORKGROUP_SIZE,):
                sizes = tuple(map(self._value, self._definitions[target][1][2:]))
        if len(sizes) != 3 or min(sizes) < 1:
            raise malformed("it has no workgroup size")
        return sizes[0], sizes[1], sizes[2]

    def _buffer(self, variable: int, block: int, storage: int) -> Buffer:
        decorations = self._decorations
        op, (_, *members) = self._definitions[block]
        name = self._names.get((variable, None)) or self._names.get((block, 0)) or f"%{variable}"
        is_storage = storage == _STORAGE_BUFFER or (block, None, _BUFFER_BLOCK) in decorations
        if op != Op.TYPE_STRUCT or not is_storage:
            raise RefusalError(
                f"The kernel's {name!r} is a uniform block, an image or an array of buffers, which "
                "a launch cannot bind. Use plain storage buffers, and push constants for scalars."
            )
        if group := decorations[variable, None, _DESCRIPTOR_SET][0]:
            raise RefusalError(f"The kernel's {name!r} is in descriptor set {group}. Use set 0.")
        is_read_only = (variable, None, _NON_WRITABLE) in decorations or all(
            (block, index, _NON_WRITABLE) in decorations for index in range(len(members))
        )
        min_bytes, codes = self._measure(block)
        (stride,) = decorations.get((members[-1], None, _ARRAY_STRIDE), (min_bytes,))
        last_op, last = self._definitions[members[-1]]
        is_open_ended = last_op == Op.TYPE_RUNTIME_ARRAY
        if not stride:
            raise malformed(f"the buffer {name!r} has no size")
        return Buffer(
            binding=decorations[variable, None, _BINDING][0],
            name=name,
            writable=not is_read_only,
            min_bytes=min_bytes,
            dtype=np.dtype(next(iter(codes))) if len(codes) == 1 else None,
            stride=stride,
            is_open_ended=is_open_ended,
            is_padded=is_open_ended and self._measure(last[1])[0] < stride,
        )

    def _scalars(self, kind: int, offset: int, label: str) -> list[tuple[int, str, str]]:
        """The numbers in a type: each one's offset, NumPy code and name."""
        op = self._definitions[kind][0]
        if (code := self._number_code(kind)) is not None:
            return [(offset, code, label)]
        if op not in (Op.TYPE_STRUCT, Op.TYPE_VECTOR, Op.TYPE_ARRAY):
            raise RefusalError(f"The push constant {label!r} is not made of numbers and vectors.")
        found = []
        for part, at, name in self._parts(kind):
            found += self._scalars(part, offset + at, (label + name).lstrip("."))
            if offset + at > _MAX_PUSH_BYTES or len(found) > _MAX_PUSH_BYTES or not found:
                raise RefusalError("The kernel's push constants are too large. Use a buffer.")
        return found

    def _parts(self, kind: int) -> Iterator[tuple[int, int, str]]:
        op, (_, *operands) = self._definitions[kind]
        if op == Op.TYPE_STRUCT:
            for index, member in enumerate(operands):
                name = self._names.get((kind, index), index)
                yield member, self._decorations[kind, index, _OFFSET][0], f".{name}"
        else:
            count, step = self._repeats(kind)
            for index in range(count):
                yield operands[0], index * step, f"[{index}]"

    def _repeats(self, kind: int) -> tuple[int, int]:
        """The number of elements in a vector, matrix or array, and the distance between them."""
        op, operands = self._definitions[kind]
        (step,) = self._decorations.get((kind, None, _ARRAY_STRIDE), self._measure(operands[1])[:1])
        if op == Op.TYPE_RUNTIME_ARRAY:
            return 0, step
        return self._value(operands[2]) if op == Op.TYPE_ARRAY else operands[2], step

    def _measure_once(self, kind: int) -> tuple[int, frozenset[str]]:
        """A type's size, without its open-ended array, and the NumPy codes of its numbers."""
        op, (_, *operands) = self._definitions[kind]
        if (code := self._number_code(kind)) is not None:
            return int(code[1:]), frozenset([code])
        if op == Op.TYPE_STRUCT:
            size, codes = 0, frozenset[str]()
            for index, member in enumerate(operands):
                member_size, member_codes = self._measure(member)
                if self._definitions[member][0] == Op.TYPE_MATRIX:
                    member_size = self._matrix_size(kind, index, member) or member_size
                (offset,) = self._decorations.get((kind, index, _OFFSET), (size,))
                size, codes = max(size, offset + member_size), codes | member_codes
            return size, codes
        if op not in (Op.TYPE_VECTOR, Op.TYPE_MATRIX, Op.TYPE_ARRAY, Op.TYPE_RUNTIME_ARRAY):
            raise malformed(f"id {kind} is not a type that memory can hold")
        (count, step), (size, codes) = self._repeats(kind), self._measure(operands[0])
        return (count - 1) * step + size if count else 0, codes

    def _matrix_size(self, owner: int, index: int, matrix: int) -> int:
        """A matrix's size where the struct that holds it spaces out its columns, or else 0."""
        (step,) = self._decorations.get((owner, index, _MATRIX_STRIDE), (0,))
        _, column, columns = self._definitions[matrix][1]
        rows, item = self._repeats(column)
        if (owner, index, _ROW_MAJOR) in self._decorations:
            rows, columns = columns, rows
        return step and (columns - 1) * step + rows * item

    def _number_code(self, kind: int) -> str | None:
        op, operands = self._definitions[kind]
        if op in (Op.TYPE_BOOL, Op.TYPE_POINTER):
            return "u4" if op == Op.TYPE_BOOL else "u8"
        if op not in (Op.TYPE_INT, Op.TYPE_FLOAT):
            return None
        code = f"{'f' if op == Op.TYPE_FLOAT else 'ui'[operands[2]]}{operands[1] / 8:g}"
        if code not in _FORMATS:
            raise malformed(f"it has a number type of {operands[1]} bits")
        return code

    def _value_once(self, constant: int) -> int:
        """An integer constant. A specialization constant has its default value."""
        op, operands = self._definitions[constant]
        if op in (Op.CONSTANT, Op.SPEC_CONSTANT):
            return operands[2]
        if op == Op.SPEC_CONSTANT_OP and operands[2] in _ARITHMETIC:
            result: int = _ARITHMETIC[operands[2]](*map(self._value, operands[3:]))
            return int(result) & 0xFFFFFFFF
        if op == Op.SPEC_CONSTANT_OP and operands[2] == 81:  # a component of a vector
            return self._value(self._definitions[operands[3]][1][2 + operands[4]])
        raise RefusalError("A size in the SPIR-V is not a plain constant. Make it one.")


def _merged(buffer: Buffer, alias: Buffer | None) -> Buffer:
    """One binding may be declared several times, with different types."""
    if alias is None:
        return buffer
    return dataclasses.replace(
        alias,
        writable=buffer.writable or alias.writable,
        min_bytes=max(buffer.min_bytes, alias.min_bytes),
        dtype=None,
        is_open_ended=False,
        is_padded=False,
    )


def _packer(scalars: list[tuple[int, str, Any]]) -> struct.Struct:
    layout, end = "=", 0
    for offset, code, _ in scalars:
        if offset < end:
            raise malformed("its push constants overlap")
        layout += f"{offset - end}x{_FORMATS[code]}"
        end = offset + int(code[1:])
    return struct.Struct(f"{layout}{-end % 4}x")
