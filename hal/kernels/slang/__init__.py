"""Slang kernels, through the Slang project's own compiler."""

import dataclasses
import json
from typing import Any

from hal.kernels.constants import Given
from hal.kernels.slang import compiler, glue, interfaces
from hal.kernels.slang.compiler import TargetError
from hal.kernels.slang.constants import with_constants
from hal.kernels.slang.parameters import Parameters
from hal.plugin import Interface, KernelCache, Source

__all__ = ["TargetError", "build"]


def build(
    source: Source, target: str, entry: str | None, is_entry_shared: bool, given: Given
) -> tuple[Any, Interface, tuple[str, ...]]:
    """Return the code, its interface, and its parameters' names in the order of their declaration.

    With `is_entry_shared`, `entry` may be meant for another form of the kernel.
    """
    library = compiler.find_library()
    for name, _ in source.macros:
        if "(" in name:  # the compiler would ignore it
            raise ValueError(
                f"Slang's defines= cannot have parameters, as {name} does. "
                "Write that macro in the source, or in a file that it includes."
            )
    source, constants = with_constants(source, given)
    tool = KernelCache.identity_of(library), compiler.OPTIONS, compiler.REPORT_VERSION
    key = tool, target, entry, is_entry_shared

    def make() -> bytes:
        try:
            report, code = compiler.compile_source(source, target, entry, is_entry_shared)
        except ValueError as error:
            if macros := [name for name, _ in source.macros if name in given]:
                error.add_note(
                    f"constants= made macros of {macros}, since the file declares no "
                    "specialization constant or `extern static const` of such a name."
                )
            raise
        return json.dumps(report).encode() + b"\n" + code

    report, _, code = KernelCache("slang").get(key, make, source).partition(b"\n")
    parameters = Parameters(json.loads(report), target)
    if target == "spirv":
        result: Any = code
        interface = interfaces.for_spirv(parameters, code)
    else:
        interface = interfaces.for_source(parameters)
        result = glue.GLUE[target](code.decode(errors="replace"), parameters, interface)
    return result, dataclasses.replace(interface, constants=constants), parameters.names
