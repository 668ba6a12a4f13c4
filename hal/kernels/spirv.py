"""Splitting a SPIR-V module into instructions, and checking that they hang together."""

import contextlib
import enum
import functools
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

Words: TypeAlias = tuple[int, ...]

_MAGIC = 0x07230203
_MAX_BOUND = 0x3FFFFF


class Op(enum.IntEnum):
    UNDEF = 1
    SOURCE = 3
    NAME = 5
    MEMBER_NAME = 6
    STRING = 7
    LINE = 8
    EXTENSION = 10
    EXT_INST_IMPORT = 11
    EXT_INST = 12
    MEMORY_MODEL = 14
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_MATRIX = 24
    TYPE_ARRAY = 28
    TYPE_RUNTIME_ARRAY = 29
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    CONSTANT_TRUE = 41
    CONSTANT_FALSE = 42
    CONSTANT = 43
    SPEC_CONSTANT_TRUE = 48
    SPEC_CONSTANT_FALSE = 49
    SPEC_CONSTANT = 50
    SPEC_CONSTANT_OP = 52
    FUNCTION = 54
    FUNCTION_PARAMETER = 55
    FUNCTION_END = 56
    FUNCTION_CALL = 57
    VARIABLE = 59
    LOAD = 61
    STORE = 62
    DECORATE = 71
    MEMBER_DECORATE = 72
    LABEL = 248
    BRANCH = 249
    BRANCH_CONDITIONAL = 250
    NO_LINE = 317
    EXECUTION_MODE_ID = 331


class Decoration(enum.IntEnum):
    SPEC_ID = 1
    BUFFER_BLOCK = 3
    ROW_MAJOR = 4
    ARRAY_STRIDE = 6
    MATRIX_STRIDE = 7
    BUILT_IN = 11
    NON_WRITABLE = 24
    BINDING = 33
    DESCRIPTOR_SET = 34
    OFFSET = 35


_TYPES = range(19, 39)
_TERMINATORS = range(249, 256)
#: Instructions whose first operand is the id that they define.
_UNTYPED = frozenset([Op.STRING, Op.EXT_INST_IMPORT, Op.LABEL, *_TYPES])
#: Instructions that are a type, a result and then ids: composites, access chains,
#: conversions, arithmetic, comparisons, bit operations and phi.
_ALL_IDS = frozenset(
    [Op.FUNCTION_CALL, 44, 51, 65, 66, 80, 83, *range(109, 123), *range(124, 206), 245]
)
#: For others that have a type and a result, which operands are ids.
_SOME_IDS = {Op.LOAD: (2,), Op.EXT_INST: (2,), Op.FUNCTION: (3,), 68: (2,), 81: (2,)}
_TYPED = _ALL_IDS.union(_SOME_IDS, range(41, 53), [Op.UNDEF, Op.FUNCTION_PARAMETER, Op.VARIABLE])
#: For those that have no result, the same.
_USES = {
    Op.STORE: (0, 1),
    Op.BRANCH: (0,),
    Op.BRANCH_CONDITIONAL: (0, 1, 2),
    246: (0, 1),
    247: (0,),
}


class RefusalError(ValueError):
    """A module that cannot be used, with the reason."""


def malformed(reason: str) -> RefusalError:
    return RefusalError(f"The SPIR-V is malformed: {reason}. Compile it again.")


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Whatever goes wrong while a module is read is the module's fault."""
    try:
        yield
    except RefusalError:
        raise
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError, struct.error):
        raise malformed("an instruction is cut short, or refers to the wrong thing") from None


def text_of(words: Sequence[int]) -> tuple[str, Sequence[int]]:
    """Return the string that `words` start with, and the words after it."""
    data, end, _ = struct.pack(f"<{len(words)}I", *words).partition(b"\0")
    if not end:
        raise malformed("a string has no end")
    return data.decode(errors="replace"), words[len(data) // 4 + 1 :]


@functools.lru_cache(maxsize=4)
def module_of(code: bytes) -> "Module":
    return Module(code)


class Module:
    """A module's instructions. An IndexError, here or in a reader, means that one is too short."""

    def __init__(self, code: bytes) -> None:
        if len(code) < 20 or len(code) % 4:
            raise malformed(f"{len(code)} bytes are not a header and whole words")
        self.words = words = struct.unpack(f"<{len(code) // 4}I", code)
        if words[0] != _MAGIC:
            raise malformed("it does not start with the magic number")
        self.version = words[1] >> 16, words[1] >> 8 & 0xFF
        self._bound = words[3]
        if self.version[0] != 1 or words[1] & 0xFF or self._bound > _MAX_BOUND or words[4]:
            raise malformed("its header is damaged")
        #: The operands of the instructions outside functions, by opcode.
        self.declared: defaultdict[int, list[Words]] = defaultdict(list)
        #: Each id's opcode and operands.
        self.definitions: dict[int, tuple[int, Words]] = {}
        #: Every operand inside a function.
        self.mentioned: set[int] = set()
        self._read()
        if len(self.declared[Op.MEMORY_MODEL]) != 1:
            raise malformed("it does not have one memory model")
        declared = self.declared
        #: Keyed by id, member or None, and decoration.
        self.decorations: dict[tuple[int, int | None, int], Words] = {
            **{(o[0], None, o[1]): o[2:] for o in declared[Op.DECORATE]},
            **{(o[0], o[1], o[2]): o[3:] for o in declared[Op.MEMBER_DECORATE]},
        }
        self.names: dict[tuple[int, int | None], str] = {
            **{(o[0], None): text_of(o[1:])[0] for o in declared[Op.NAME]},
            **{(o[0], o[1]): text_of(o[2:])[0] for o in declared[Op.MEMBER_NAME]},
        }

    def place_of(self, variable: int) -> tuple[int, int]:
        """Its descriptor set and its binding."""
        (group,) = self.decorations[variable, None, Decoration.DESCRIPTOR_SET]
        return group, self.decorations[variable, None, Decoration.BINDING][0]

    def flat_bindings(self) -> dict[tuple[int, int], int]:
        """The binding in set 0 that stands for each set and binding."""
        bound = (Decoration.BINDING, Decoration.DESCRIPTOR_SET)
        places = sorted({self.place_of(key[0]) for key in self.decorations if key[2] in bound})
        has_sets = any(group for group, _ in places)
        return {place: index if has_sets else place[1] for index, place in enumerate(places)}

    def _read(self) -> None:
        place = "module"
        used: list[int] = []
        #: What instructions of other kinds may define. Their layouts are not known here.
        others: set[int] = set()
        for _, op, operands in instructions(self.words):
            if place == "module":
                self.declared[op].append(operands)
            else:
                self.mentioned.update(operands)
            place = _place_after(place, op)
            if op in _UNTYPED:
                self._define(operands[0], op, operands)
            elif op in _TYPED:
                if operands[0] not in others and self._op_of(operands[0]) not in _TYPES:
                    raise malformed(f"id {operands[0]} is used as a type, and is not one")
                self._define(operands[1], op, operands)
                picks = range(2, len(operands)) if op in _ALL_IDS else _SOME_IDS.get(op, ())
                used += [operands[index] for index in picks]
            elif op in _USES:
                used += [operands[index] for index in _USES[op]]
            elif op not in (Op.NAME, Op.MEMBER_NAME, Op.DECORATE, Op.MEMBER_DECORATE):
                others.update(operands[:2])
        if place != "module":
            raise malformed("it ends inside a function")
        if undefined := set(used) - others - self.definitions.keys():
            raise malformed(f"id {min(undefined)} is used and never defined")

    def _define(self, result: int, op: int, operands: Words) -> None:
        if result in self.definitions or not 0 < result < self._bound:
            raise malformed(f"id {result} is defined twice, or is out of bounds")
        self.definitions[result] = op, operands

    def _op_of(self, result: int) -> int:
        return self.definitions.get(result, (0, ()))[0]


def instructions(words: Words) -> Iterator[tuple[int, int, Words]]:
    """Where each starts, its opcode and its operands."""
    at = 5
    while at < len(words):
        count, op = divmod(words[at], 1 << 16)
        if not count or at + count > len(words):
            raise malformed(f"the instruction at word {at} has a wrong length")
        yield at, op, words[at + 1 : at + count]
        at += count


def _place_after(place: str, op: int) -> str:
    """Follow the nesting: a module holds functions, which hold blocks, which end in a branch."""
    if op in (Op.LINE, Op.NO_LINE):
        return place
    if op == Op.FUNCTION:
        needed, after = "module", "function"
    elif op == Op.FUNCTION_END:
        needed, after = "function", "module"
    elif op == Op.LABEL:
        needed, after = "function", "block"
    elif op in _TERMINATORS:
        needed, after = "block", "function"
    elif op == Op.FUNCTION_PARAMETER:
        needed = after = "function"
    else:
        needed = after = "block" if place == "function" and op != Op.EXT_INST else place
    if place != needed:
        raise malformed(f"an instruction with opcode {op} is out of place")
    return after
