"""Rewriting a SPIR-V module, so that a backend needs neither constants nor descriptor sets."""

import struct

import numpy as np

from hal.kernels.constants import Given, values_for
from hal.kernels.layouts import Layouts
from hal.kernels.spirv import Decoration, Op, instructions, module_of, reading

#: The last source language that every version of the tools knows. Slang came later.
_LAST_LANGUAGE = 6


def specialized(code: bytes, given: Given) -> bytes:
    """With the given values as its specialization constants' defaults."""
    if not given:
        return code
    with reading():
        module = module_of(code)
        declared = Layouts(module).constants()
    values = dict(zip(declared, values_for(list(declared.values()), given)))
    words = list(module.words)
    for at, op, operands in instructions(module.words):
        is_constant = op in (Op.SPEC_CONSTANT, Op.SPEC_CONSTANT_TRUE, Op.SPEC_CONSTANT_FALSE)
        if not is_constant or (value := values.get(operands[1])) is None:
            continue
        if op == Op.SPEC_CONSTANT:
            number = np.array(value, declared[operands[1]].dtype)
            # A narrow integer fills its word with its sign, and a narrow float with zeros.
            data = number.astype("i8") if number.dtype.kind == "i" else number
            count = len(operands) - 2
            words[at + 3 : at + 3 + count] = np.frombuffer(data.tobytes() + bytes(8), "<u4", count)
        else:
            words[at] += (Op.SPEC_CONSTANT_TRUE if value else Op.SPEC_CONSTANT_FALSE) - op
    return struct.pack(f"<{len(words)}I", *words)


def portable(code: bytes) -> bytes:
    """With all of its bindings in set 0, as its interface has them, and a known source language."""
    module = module_of(code)
    words, bindings = list(module.words), module.flat_bindings()
    for at, op, operands in instructions(module.words):
        if op == Op.FUNCTION:
            break
        if op == Op.SOURCE and operands and operands[0] > _LAST_LANGUAGE:
            words[at + 1] = 0
        elif op == Op.DECORATE and operands[1] == Decoration.DESCRIPTOR_SET:
            words[at + 3] = 0
        elif op == Op.DECORATE and operands[1] == Decoration.BINDING:
            words[at + 3] = bindings[module.place_of(operands[0])]
    return struct.pack(f"<{len(words)}I", *words)
