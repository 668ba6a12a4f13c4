"""Fixing a Slang source's constants, so that they can size arrays and workgroups on any target."""

import ast
import dataclasses
import re

import numpy as np

from hal.kernels.constants import Given, literal, unknown, values_for
from hal.plugin import Constant, Source
from hal.plugin.cache import files_of, is_mentioned

_COMMENT = r"//[^\n]* | /\*.*?\*/"
_DECLARATION = re.compile(
    rf"""{_COMMENT}
    | (?: (?: \[+ \s* vk(?:::|_) | \b layout \s* \( \s* ) constant_id \s* [(=] \s* (?P<id>\d+)
            \s* \) \s* \]*
        | \[+ \s* (?:vk::)?[Ss]pecialization_?[Cc]onstant \s* \]+
        | \b extern (?= \s+ (?: static \s+ const | const \s+ static ) \b ) )
      (?: \s | {_COMMENT} | static\b | const\b | (?P<access>public|internal|private)\b )*+
      (?P<type>\w+) \s+ (?P<name>\w+) \s* (?: = \s* (?P<default>[^;]+?) )?
      (?P<others> , \s* \w+ \s* = [^=;] [^;]* )? ;""",
    re.X | re.S,
)
_TYPES = {"int": "i4", "uint": "u4", "half": "f2", "float": "f4", "double": "f8", "bool": "?"}
_TYPES |= {f"{u}int{bits}_t": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}
_SUFFIXES = {"f8": "l", "i8": "ll", "u8": "ull", "u4": "u"}


def with_constants(source: Source, given: Given) -> tuple[Source, tuple[Constant, ...]]:
    """Make each specialization or link-time constant a static one. Any other name is a macro."""
    found = [each for each in _DECLARATION.finditer(source.text) if each["type"] in _TYPES]
    declared = list(map(_constant, found))
    known = {key for each in declared for key in (each.name, each.id)}
    macros = [(key, literal(value)) for key, value in given.items() if key not in known]
    for key, _ in macros:
        if isinstance(key, int) or not is_mentioned(key, source):
            raise unknown(key, declared)
        for path, content in (files_of(source) or {}).items():
            if any(key == m["name"] for m in _DECLARATION.finditer(content.decode("latin-1"))):
                raise ValueError(
                    f"The constant {key} is declared in {path}. Only those of the kernel's own "
                    "file can be set: move it there, or make it a macro."
                )
    values = values_for(declared, {key: value for key, value in given.items() if key in known})
    text = source.text
    for match, constant, value in reversed(list(zip(found, declared, values))):
        if value is None and match["default"] is None:
            raise ValueError(f"The constant {constant.name} has no default. Give it in constants=.")
        written = match["default"] if value is None else _typed(constant, value)
        access, others = match["access"] or "", match["others"] or ""
        static = f"{access} static const {match['type']} {constant.name} = {written}{others};"
        lines = "\n" * (match[0].count("\n") - static.count("\n"))  # so that errors keep theirs
        text = text[: match.start()] + static + lines + text[match.end() :]
    constants = tuple(
        each if value is None else dataclasses.replace(each, value=value)
        for each, value in zip(declared, values)
    )
    extra = tuple((str(key), value) for key, value in macros)
    return dataclasses.replace(source, text=text, macros=source.macros + extra), constants


def _constant(match: re.Match[str]) -> Constant:
    text = re.sub(r"(?<=[\d.])(f|h|l|u|ll|ull)$", "", (match["default"] or "").strip().lower())
    try:
        value = ast.literal_eval(text.title() if text.isalpha() else text)
    except (SyntaxError, ValueError):
        value = None
    number = None if match["id"] is None else int(match["id"])
    dtype = np.dtype(_TYPES[match["type"]])
    return Constant(name=match["name"], id=number, dtype=dtype, value=value)


def _typed(constant: Constant, value: bool | int | float) -> str:
    text, suffix = literal(value), _SUFFIXES.get(constant.dtype.str[1:], "")
    return text[:-1] + suffix + ")" if text.endswith(")") else text + suffix
