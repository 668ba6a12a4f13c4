"""A SPIR-V module's types and constants: their sizes, their values, and where their numbers lie."""

import dataclasses
import functools
import operator
import struct
from typing import Any

import numpy as np

from hal.kernels.scalars import FORMATS
from hal.kernels.spirv import Decoration, Module, Op, RefusalError, malformed
from hal.plugin import Constant, Scalar


def _signed(operation: Any) -> Any:
    return lambda *words: operation(*(word - (word >> 31 << 32) for word in words))


#: OpSpecConstantOp's operations on words, by opcode.
_ARITHMETIC: dict[int, Any] = {
    **dict.fromkeys((113, 114), int),
    126: operator.neg,
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: operator.floordiv,
    135: _signed(lambda a, b: int(a / b)),
    137: operator.mod,
    138: _signed(lambda a, b: a - b * int(a / b)),
    139: _signed(operator.mod),
    **dict.fromkeys((164, 170), operator.eq),
    **dict.fromkeys((165, 171), operator.ne),
    **dict.fromkeys((166, 197), operator.or_),
    **dict.fromkeys((167, 199), operator.and_),
    168: operator.not_,
    169: lambda condition, this, that: this if condition else that,
    **{
        opcode + is_signed: _signed(operation) if is_signed else operation
        for opcode, operation in zip(
            (172, 174, 176, 178, 194),
            (operator.gt, operator.ge, operator.lt, operator.le, operator.rshift),
        )
        for is_signed in (0, 1)
    },
    196: lambda number, places: number << places % 32,
    198: operator.xor,
    200: operator.invert,
}
_TRUE, _FALSE = (
    (Op.CONSTANT_TRUE, Op.SPEC_CONSTANT_TRUE),
    (Op.CONSTANT_FALSE, Op.SPEC_CONSTANT_FALSE),
)
#: The source languages whose rows become SPIR-V's columns: HLSL and Slang.
_TRANSPOSING = (5, 11)


class Layouts:
    def __init__(self, module: Module) -> None:
        self._module, self._definitions = module, module.definitions
        self._decorations = module.decorations
        # Types share their parts, so without these a small module could take for ever.
        self.measure = functools.cache(self._measure_once)
        self.value = functools.cache(self._value_once)
        self.count = functools.cache(self._count_once)

    def constants(self) -> dict[int, Constant]:
        """The specialization constants, by their results."""
        found = {}
        for (target, _, decoration), operands in self._decorations.items():
            if decoration == Decoration.SPEC_ID:
                op, (kind, _, *words) = self._definitions[target]
                if op == Op.SPEC_CONSTANT:
                    dtype = np.dtype(self._number_code(kind))
                    data = struct.pack(f"<{len(words)}I", *words)
                    value = np.frombuffer(data, dtype, 1).item()
                elif op in (Op.SPEC_CONSTANT_TRUE, Op.SPEC_CONSTANT_FALSE):
                    dtype, value = np.dtype(bool), op in _TRUE
                else:
                    raise malformed(f"id {target} has a constant's id, and is not one")
                name = self._module.names.get((target, None)) or None
                found[target] = Constant(name=name, id=operands[0], dtype=dtype, value=value)
        return found

    def members(self, kind: int, at: int, name: str, owner: Any = None) -> list[Scalar]:
        """The scalars in a type. `owner` is the struct and the member that it is, or is in."""
        op, (_, *operands) = self._definitions[kind]
        if (code := self._number_code(kind)) is not None:
            return [Scalar(name=name, dtype=np.dtype(code), offsets=(at,))]
        if op == Op.TYPE_MATRIX:
            return [self._matrix(kind, at, name, owner)]
        found: list[Scalar] = []
        if op == Op.TYPE_STRUCT:
            for index, member in enumerate(operands):
                (offset,) = self._decorations[kind, index, Decoration.OFFSET]
                label = f"{name}.{self._module.names.get((kind, index), index)}".lstrip(".")
                found += self.members(member, at + offset, label, (kind, index))
            return found
        count, step = self._repeats(kind)
        for index in range(count):
            found += self.members(operands[0], at + index * step, f"{name}[{index}]", owner)
        if any(not each.name.endswith("]") for each in found):  # they are structs' members
            return found
        offsets = tuple(offset for each in found for offset in each.offsets)
        shape = count, *found[0].shape
        return [dataclasses.replace(found[0], name=name, shape=shape, offsets=offsets)]

    def _matrix(self, kind: int, at: int, name: str, owner: Any) -> Scalar:
        _, column, columns = self._definitions[kind][1]
        _, number, rows = self._definitions[column][1]
        dtype = np.dtype(self._number_code(number))
        down, (across,) = (
            dtype.itemsize,
            self._decorations[owner[0], owner[1], Decoration.MATRIX_STRIDE],
        )
        if (*owner, Decoration.ROW_MAJOR) in self._decorations:
            down, across = across, down
        offsets = at + np.add.outer(np.arange(rows) * down, np.arange(columns) * across)
        if any(source[0] in _TRANSPOSING for source in self._module.declared[Op.SOURCE]):
            offsets = offsets.T
        flat = tuple(offsets.ravel().tolist())
        return Scalar(name=name, dtype=dtype, shape=offsets.shape, offsets=flat)

    def _count_once(self, kind: int) -> int:
        """How many numbers a type has. What has none counts as one."""
        op, (_, *operands) = self._definitions[kind]
        if op == Op.TYPE_STRUCT:
            return max(sum(map(self.count, operands)), 1)
        if self._number_code(kind) is not None:
            return 1
        return max(self._repeats(kind)[0], 1) * self.count(operands[0])

    def _repeats(self, kind: int) -> tuple[int, int]:
        """The number of elements in a vector, matrix or array, and the distance between them."""
        op, operands = self._definitions[kind]
        packed = self.measure(operands[1])[:1]
        (step,) = self._decorations.get((kind, None, Decoration.ARRAY_STRIDE), packed)
        if op == Op.TYPE_RUNTIME_ARRAY:
            return 0, step
        return self.value(operands[2]) if op == Op.TYPE_ARRAY else operands[2], step

    def _measure_once(self, kind: int) -> tuple[int, frozenset[str]]:
        """A type's size, without its open-ended array, and the NumPy codes of its numbers."""
        op, (_, *operands) = self._definitions[kind]
        if (code := self._number_code(kind)) is not None:
            return int(code[1:]), frozenset([code])
        if op == Op.TYPE_STRUCT:
            size, codes = 0, frozenset[str]()
            for index, member in enumerate(operands):
                member_size, member_codes = self.measure(member)
                if self._definitions[member][0] == Op.TYPE_MATRIX:
                    member_size = self._matrix_size(kind, index, member) or member_size
                (offset,) = self._decorations.get((kind, index, Decoration.OFFSET), (size,))
                size, codes = max(size, offset + member_size), codes | member_codes
            return size, codes
        if op not in (Op.TYPE_VECTOR, Op.TYPE_MATRIX, Op.TYPE_ARRAY, Op.TYPE_RUNTIME_ARRAY):
            raise malformed(f"id {kind} is not a type that memory can hold")
        (count, step), (size, codes) = self._repeats(kind), self.measure(operands[0])
        return (count - 1) * step + size if count else 0, codes

    def _matrix_size(self, owner: int, index: int, matrix: int) -> int:
        """A matrix's size where the struct that holds it spaces out its columns, or else 0."""
        (step,) = self._decorations.get((owner, index, Decoration.MATRIX_STRIDE), (0,))
        _, column, columns = self._definitions[matrix][1]
        rows, item = self._repeats(column)
        if (owner, index, Decoration.ROW_MAJOR) in self._decorations:
            rows, columns = columns, rows
        return step and (columns - 1) * step + rows * item

    def _number_code(self, kind: int) -> str | None:
        op, operands = self._definitions[kind]
        if op in (Op.TYPE_BOOL, Op.TYPE_POINTER):
            return "u4" if op == Op.TYPE_BOOL else "u8"
        if op not in (Op.TYPE_INT, Op.TYPE_FLOAT):
            return None
        code = f"{'f' if op == Op.TYPE_FLOAT else 'ui'[operands[2]]}{operands[1] / 8:g}"
        if code not in FORMATS:
            raise malformed(f"it has a number type of {operands[1]} bits")
        return code

    def _value_once(self, constant: int) -> int:
        """An integer or boolean constant, as a word."""
        op, operands = self._definitions[constant]
        if op in (Op.CONSTANT, Op.SPEC_CONSTANT):
            return operands[2]
        if op in _TRUE + _FALSE:
            return int(op in _TRUE)
        if op == Op.SPEC_CONSTANT_OP and operands[2] in _ARITHMETIC:
            try:
                result: int = _ARITHMETIC[operands[2]](*map(self.value, operands[3:]))
            except ZeroDivisionError:
                raise RefusalError("With these constants, a size divides by zero.") from None
            return int(result) & 0xFFFFFFFF
        if op == Op.SPEC_CONSTANT_OP and operands[2] == 81:  # a component of a vector
            return self.value(self._definitions[operands[3]][1][2 + operands[4]])
        raise RefusalError("A size in the SPIR-V is not a plain constant. Make it one.")
