"""What a launch gives a kernel, and putting what it gives by name or as vectors in order."""

import functools
import inspect
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from hal._annotations import parameters_of
from hal.engine.memory import Engine
from hal.engine.staging import staged_bytes
from hal.engine.storage import Storage, View
from hal.kernels.constants import nearest
from hal.kernels.fitting import wrong_count
from hal.kernels.launching import views_of
from hal.kernels.scalars import FORMATS, packer
from hal.plugin import Buffer, Interface, Scalar

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
#: All that a launch may call one parameter by. The first is its own name.
_Names = Sequence[object]


class Parameter(NamedTuple):
    """One of `Kernel.parameters`."""

    name: str
    #: The argument of `Stream.launch` that gives it. A Python function does not say.
    given_as: Literal["reads", "writes", "scalars"] | None
    #: None if it takes more than one dtype, or if that is not known.
    dtype: np.dtype[Any] | None = None
    #: The shape of a scalar parameter. None for a tensor.
    shape: tuple[int, ...] | None = None


class Signature:
    """`function` is the Python form, if that is what runs.

    With `declared`, the parameters are given in the order of those names, and uniform blocks only
    as scalars. Otherwise a block is a tensor in `reads`, unless the launch leaves it out.
    """

    def __init__(
        self, interface: Interface | None, function: Any, declared: Sequence[str] | None
    ) -> None:
        self._interface, self._function = interface, function
        self._has_hidden_blocks = declared is not None
        place = {name: index for index, name in enumerate(declared or ())}
        buffers = interface.buffers if interface else ()
        #: Those that are read, and then the rest.
        self.buffers = sorted(buffers, key=lambda each: (each.writable, place.get(each.name, 0)))
        self._read = [each for each in self.buffers if not each.writable]
        self._blocks = [each for each in self._read if each.members]
        #: The members that the backend is given, under None, and each block's, by its binding.
        groups: dict[int | None, Sequence[Scalar]] = {None: _members_of(interface)}
        groups |= {block.binding: block.members for block in self._blocks}
        self._members = sorted(
            ((key, member) for key, members in groups.items() for member in members),
            key=lambda pair: place.get(pair[1].name, 0),
        )
        self._packers = {block.binding: packer(block.members) for block in self._blocks}
        offsets = [offset for _, member in self._members for offset in member.offsets]
        #: True if a launch needs `arrange` even when it gives its tensors in order and plain
        #: numbers.
        self.is_elaborate = bool(self._blocks) or offsets != sorted(offsets)

    def parameters(self) -> tuple[Parameter, ...]:
        if self._interface is None:
            return tuple(Parameter(each.name, None) for each in self._positional)
        tensors = [
            Parameter(each.name, "writes" if each.writable else "reads", each.dtype)
            for each in self.buffers
            if not each.members
        ]
        return *tensors, *(Parameter(m.name, "scalars", m.dtype, m.shape) for _, m in self._members)

    def names_of(self, position: int) -> _Names:
        """Those of a launch's tensor, counting `reads` and then `writes`."""
        if self._interface is not None:
            return _buffer_names(self.buffers[position]) if position < len(self.buffers) else ()
        return [each.name for each in self._positional[position : position + 1]]

    def check_names(self, names: Iterable[object]) -> None:
        """Check the names in `order=`. A kernel whose parameters have no names accepts any."""
        count = len(self.buffers) if self._interface else len(self._positional)
        known = [name for position in range(count) for name in self.names_of(position)]
        for name in names if known else ():
            if name is not None and name not in known:
                raise ValueError(f"order names {name!r}, which is no buffer.{nearest(name, known)}")

    def arrange(
        self, engine: Engine, reads: Any, writes: Any, scalars: Any
    ) -> tuple[list[View | None], int, tuple[Any, ...]]:
        """Return the tensors, how many of them are read, and the scalars, as the backend's launch.

        None stands for a uniform block whose members a Python function takes as scalars.
        """
        if not isinstance(scalars, Mapping | list | tuple):
            raise TypeError(f"scalars must be a list of numbers or a dict, not {scalars!r}.")
        if self._interface is None:
            return self._arrange_unchecked(reads, writes, scalars)
        packed = self._blocks_left_out(reads)
        bound = [each for each in self._read if each.binding not in packed]
        written = self.buffers[len(self._read) :]
        read_views = _tensors("reads", reads, [*map(_buffer_names, bound)], written)
        written_views = _tensors("writes", writes, [*map(_buffer_names, written)], bound)
        if len(read_views) != len(bound) or len(written_views) != len(written):
            raise wrong_count(bound + written, len(read_views), len(written_views))
        members = [(key, each) for key, each in self._members if key is None or key in packed]
        values = _values([member for _, member in members], scalars)
        numbers: dict[int | None, dict[int, Any]] = {key: {} for key in (None, *packed)}
        for (key, member), value in zip(members, values):
            numbers[key].update(zip(member.offsets, value))
        in_order = {key: [found[at] for at in sorted(found)] for key, found in numbers.items()}
        rest = iter(read_views)
        views: list[View | None] = []
        for buffer in self._read:
            if buffer.binding not in packed:
                views.append(next(rest))
            elif self._function is not None:
                views.append(None)
            else:
                data = self._packers[buffer.binding].pack(*in_order[buffer.binding])
                views.append(_block(engine, buffer, data))
        if self._function is None:
            given = in_order[None]
        elif isinstance(scalars, Mapping):
            given = [
                np.array(value, member.dtype).reshape(member.shape) if member.shape else value[0]
                for (_, member), value in zip(members, values)
            ]
        else:
            given = list(map(_kept, scalars))
        return [*views, *written_views], len(views), tuple(given)

    def _blocks_left_out(self, reads: Any) -> set[int]:
        blocks = self._blocks
        if blocks and not self._has_hidden_blocks:
            if isinstance(reads, Mapping):
                blocks = [b for b in blocks if not any(name in reads for name in _buffer_names(b))]
            elif len(views_of("reads", reads)) == len(self._read):
                blocks = []
        return {block.binding for block in blocks}

    def _arrange_unchecked(
        self, reads: Any, writes: Any, scalars: Any
    ) -> tuple[list[View | None], int, tuple[Any, ...]]:
        rest = self._positional
        if not rest and any(isinstance(each, Mapping) for each in (reads, writes, scalars)):
            raise TypeError("This kernel's parameters have no names. Give them in lists.")
        found: list[list[View]] = []
        for role, given in (("reads", reads), ("writes", writes)):
            listed = list(given.values()) if isinstance(given, Mapping) else given
            count = len(views_of(role, listed))
            found.append(_tensors(role, given, [[each.name] for each in rest[:count]], []))
            rest = rest[count:]
        if isinstance(scalars, Mapping):
            given = _matched("scalars", scalars, [[each.name] for each in rest], [])
            absent = [each for index, each in enumerate(rest) if index not in given]
            _check_complete("scalars", [each.name for each in absent if each.default is each.empty])
            values = [_kept(given[n]) if n in given else p.default for n, p in enumerate(rest)]
        elif self._function is None:
            values = [number for each in scalars for number in _flat(each)]
        else:
            values = list(map(_kept, scalars))
        return [*found[0], *found[1]], len(found[0]), tuple(values)

    @functools.cached_property
    def _positional(self) -> list[inspect.Parameter]:
        try:
            parameters = parameters_of(self._function)
        except (TypeError, ValueError):  # there is no function, or it is a built-in one
            return []
        return [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _members_of(interface: Interface | None) -> Sequence[Scalar]:
    if interface is None or interface.members:
        return interface.members if interface else ()
    # A backend's own interface may have only a Struct and names.
    codes = {letter: code for code, letter in FORMATS.items()} | {"l": "i8", "L": "u8"}
    letters = re.findall(r"(\d*)([?a-wA-Z])", interface.scalars.format)
    dtypes = [codes.get(letter, "f8") for count, letter in letters for _ in range(int(count or 1))]
    return [
        Scalar(name=name.rpartition(" ")[2], dtype=np.dtype(dtype), offsets=(index,))
        for index, (name, dtype) in enumerate(zip(interface.scalar_names, dtypes))
    ]


def _buffer_names(buffer: Buffer) -> _Names:
    """A number stands for a binding in set 0, and a pair for a set and a binding."""
    place = tuple(map(int, re.findall(r"\d+", buffer.origin or str(buffer.binding))))
    places = (place[0], (0, *place)) if len(place) == 1 else (place,)
    return buffer.name, *buffer.aliases, *places


def _matched(
    role: str, given: Mapping[Any, Any], slots: Sequence[_Names], others: Sequence[Buffer]
) -> dict[int, Any]:
    """Each value by the index of its slot. `others` are buffers that belong to the other role."""
    found: dict[int, Any] = {}
    for key, value in given.items():
        fitting = [index for index, names in enumerate(slots) if key == names[0]]
        fitting = fitting or [index for index, names in enumerate(slots) if key in names]
        if not fitting and any(key in _buffer_names(each) for each in others):
            raise ValueError(
                f"{key!r} belongs in {'writes' if role == 'reads' else 'reads'}=. A buffer counts "
                "as written unless it is declared `readonly` or `const`."
            )
        if not fitting:
            near = nearest(key, [name for names in slots for name in names])
            known = [names[0] for names in slots]
            raise ValueError(f"The kernel has no {key!r} among its {role}, {known}.{near}")
        if len(fitting) > 1:
            raise ValueError(f"{key!r} could be any of {[slots[n][0] for n in fitting]}. Name one.")
        if fitting[0] in found:
            raise ValueError(f"{role}= gives {slots[fitting[0]][0]!r} twice, by different names.")
        found[fitting[0]] = value
    return found


def _check_complete(role: str, missing: list[Any]) -> None:
    if missing:
        raise ValueError(f"{role}= lacks {', '.join(map(repr, missing))}.")


def _tensors(role: str, given: Any, slots: Sequence[_Names], others: list[Buffer]) -> list[View]:
    if not isinstance(given, Mapping):
        return views_of(role, given)
    found: dict[int, View] = {}
    for index, tensor in sorted(_matched(role, given, slots, others).items()):
        if index in found:
            raise ValueError(
                f"{slots[index][0]!r} takes the sizes of the bounded tensor before it."
            )
        found.update(enumerate(views_of(f"{role}[{slots[index][0]!r}]", tensor), index))
    _check_complete(role, [names[0] for index, names in enumerate(slots) if index not in found])
    return list(found.values())


def _values(members: list[Scalar], scalars: Any) -> list[list[Any]]:
    """Each member's numbers, in C order."""
    if isinstance(scalars, Mapping):
        slots = [_suffixes(member.name) for member in members]
        given = _matched("scalars", _dotted(scalars, ""), slots, [])
        _check_complete("scalars", [m.name for n, m in enumerate(members) if n not in given])
        return [_numbers(member, given[index]) for index, member in enumerate(members)]
    rest, values = list(scalars)[::-1], []
    for member in members:
        count = len(member.offsets)
        if rest and not isinstance(rest[-1], _NUMBERS):
            values.append(_numbers(member, rest.pop()))
        elif len(rest) >= count:
            values.append(_numbers(member, [rest.pop() for _ in range(count)], is_flat=True))
    if rest or len(values) < len(members):
        known = ", ".join(map(_described, members))
        raise ValueError(f"The kernel's scalars are ({known}), which {scalars} do not fit.")
    return values


def _numbers(member: Scalar, value: Any, is_flat: bool = False) -> list[Any]:
    numbers = _flat(value)
    shape = () if isinstance(value, _NUMBERS) else np.array(value, object).shape
    try:
        if not is_flat and shape != member.shape:
            raise TypeError(f"its shape is {shape}")
        struct.pack(f"={len(member.offsets)}{FORMATS[member.dtype.str[1:]]}", *numbers)
    except (struct.error, OverflowError, TypeError) as error:
        raise ValueError(
            f"The kernel's scalar is {_described(member)}, which {value!r} does not fit: {error}."
        ) from None
    return numbers


def _described(member: Scalar) -> str:
    return f"{member.dtype} {member.name}{''.join(f'[{size}]' for size in member.shape)}"


def _flat(value: Any) -> list[Any]:
    if isinstance(value, _NUMBERS):
        return [bool(value) if isinstance(value, np.bool_) else value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return list(value.ravel().tolist())
    if isinstance(value, list | tuple):
        return [number for each in value for number in _flat(each)]
    raise TypeError(f"A scalar is an int, a float or a bool, or an array of them, not {value!r}.")


def _kept(value: Any) -> Any:
    """For a Python function, which runs later."""
    numbers = _flat(value)
    return numbers[0] if isinstance(value, _NUMBERS) else np.array(value)


def _suffixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[first:]) for first in range(len(parts))]


def _dotted(given: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    """A dict stands for a struct, and a list of dicts for an array of them."""
    found: dict[str, Any] = {}
    for key, value in given.items():
        if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
            found |= _dotted({f"{key}[{n}]": each for n, each in enumerate(value)}, prefix)
        elif isinstance(value, Mapping):
            found |= _dotted(value, f"{prefix}{key}.")
        else:
            found[f"{prefix}{key}"] = value
    return found


def _block(engine: Engine, buffer: Buffer, data: bytes) -> View:
    data = data.ljust(buffer.min_bytes + -buffer.min_bytes % 16, b"\0")
    storage = Storage(engine, "host", staged_bytes(engine, data).block)
    return View(storage, 0, np.dtype(f"V{len(data)}"), (1,))
