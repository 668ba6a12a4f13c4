"""The values of `constants=`: finding what each is for, and checking its type."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from hal.plugin import Constant

Number: TypeAlias = bool | int | float
#: Each value, by its constant's name or id.
Given: TypeAlias = dict[str | int, Number]


def as_given(constants: Any) -> Given:
    """A list gives the ids from 0 up."""
    if isinstance(constants, list | tuple | np.ndarray):
        constants = dict(enumerate(constants))
    if not isinstance(constants, Mapping | None):
        raise TypeError(f"constants must be a dict by name or id, or a list, not {constants!r}.")
    found: Given = {}
    for key, value in (constants or {}).items():
        if not (isinstance(key, int | np.integer) or (isinstance(key, str) and key.isidentifier())):
            raise TypeError(f"A constant goes by its name or its id, not by {key!r}.")
        number = value.item() if isinstance(value, np.generic) else value
        if not isinstance(number, int | float):
            raise TypeError(
                f"The constant {key} must be an int, a float or a bool, not {value!r}. "
                "Give text as defines=."
            )
        found[key if isinstance(key, str) else int(key)] = number
    return found


def values_for(declared: Sequence[Constant], given: Given) -> list[Number | None]:
    """The value that each is given, if any. Those that have one id are one constant."""
    values: list[Number | None] = [None] * len(declared)
    for key, value in given.items():
        named = [each for each in declared if key in (each.name, each.id)]
        if not named:
            raise unknown(key, declared)
        ids = {each.id for each in named} - {None}
        for index, each in enumerate(declared):
            if each in named or each.id in ids:
                if values[index] not in (None, value):
                    raise ValueError(f"The constant {label(each)} is given two values.")
                values[index] = _checked(each, value)
    return values


def unknown(key: str | int, declared: Sequence[Constant]) -> ValueError:
    known = ", ".join(dict.fromkeys(map(label, declared))) or "none"
    near = nearest(key, [each.name for each in declared])
    return ValueError(f"The kernel has no constant {key!r}. It has {known}.{near}")


def label(constant: Constant) -> str:
    if constant.id is None:
        return str(constant.name)
    return f"id {constant.id}" if constant.name is None else f"{constant.name} (id {constant.id})"


def nearest(word: object, names: Iterable[object]) -> str:
    """Return a sentence, after a space, that suggests one of the names, or "" if none is close.

    It ignores case, and is stricter than `did_you_mean`, since a match alone can cause a warning.
    """
    import difflib

    known = {name.lower(): name for name in names if isinstance(name, str)}
    close = difflib.get_close_matches(str(word).lower(), known, 1, 0.7)
    return f" Did you mean {known[close[0]]!r}?" if close else ""


def literal(value: Number) -> str:
    """As C and Slang write it."""
    if isinstance(value, bool):
        return str(value).lower()
    if not math.isfinite(value):
        return "(0.0 / 0.0)" if math.isnan(value) else f"({math.copysign(1, value)} / 0.0)"
    text = float.__repr__(value) if isinstance(value, float) else int.__repr__(value)
    return f"({text})" if value < 0 else text


def _checked(constant: Constant, value: Number) -> Number:
    dtype = constant.dtype
    fits = {"b": isinstance(value, int) and value in (0, 1), "f": not isinstance(value, bool)}
    if not fits.get(dtype.kind, isinstance(value, int)):
        raise TypeError(f"The constant {label(constant)} is {dtype}, and cannot be {value!r}.")
    try:
        with np.errstate(over="raise"):
            number: Number = dtype.type(value).item()
    except (OverflowError, FloatingPointError):
        raise ValueError(
            f"The constant {label(constant)} is {dtype}, too small for {value}."
        ) from None
    return value if dtype.kind == "f" and isinstance(value, float) else number
