"""The interface that a backend gets for a Slang kernel."""

import dataclasses
import itertools
from collections.abc import Sequence

from hal.kernels import scalars
from hal.kernels.reflection import reflect
from hal.kernels.slang.parameters import Parameters, Resource
from hal.plugin import Buffer, Interface, Scalar


def for_source(parameters: Parameters) -> Interface:
    """For C++ or CUDA, to which all uniform data go as scalars, one after the other."""
    members, end = [], 0
    for each in parameters.all:
        if isinstance(each, Scalar):
            size = each.dtype.itemsize
            start = end + -end % size
            end = start + size * len(each.offsets)
            members.append(dataclasses.replace(each, offsets=tuple(range(start, end, size))))
    return Interface(
        entry=parameters.entry,
        buffers=tuple(_buffers(parameters)),
        scalars=scalars.packer(members),
        scalar_names=scalars.names(members),
        members=tuple(members),
        workgroup=parameters.workgroup,
    )


def for_spirv(parameters: Parameters, code: bytes) -> Interface:
    """What the compiler left out, as unused, gets a binding that the code does not have."""
    if len([block for block in parameters.blocks if block.is_pushed and block.scalars]) > 1:
        raise ValueError(
            "The kernel has two blocks of push constants, counting its entry point's uniform "
            "parameters, but SPIR-V allows one. Join them, or make one a plain ConstantBuffer."
        )
    reflected = reflect(code, None)
    compiled = {buffer.name: buffer.members for buffer in reflected.buffers}
    found = {buffer.name: buffer.binding for buffer in reflected.buffers}
    spare = itertools.count(max(found.values(), default=-1) + 1)
    variables = [each.variable for each in parameters.all if isinstance(each, Resource)]
    pairs = list(zip(variables, _buffers(parameters)))
    pushed: list[Scalar] = []
    for block in parameters.blocks:
        members = reflected.members if block.is_pushed else compiled.get(block.variable, ())
        _check_offsets(block.scalars, members)
        if block.is_pushed:
            pushed += block.scalars
        elif block.scalars:
            buffer = Buffer(
                binding=0,
                name=block.variable,
                writable=False,
                min_bytes=block.nbytes,
                dtype=None,
                stride=block.nbytes,
                is_open_ended=False,
                is_uniform=True,
                members=tuple(block.scalars),
            )
            pairs.append((block.variable, buffer))
    buffers = [
        dataclasses.replace(buffer, binding=found.pop(name) if name in found else next(spare))
        for name, buffer in pairs
    ]
    if found:
        raise ValueError(f"A launch cannot bind the kernel's {', '.join(found)}.")
    return dataclasses.replace(
        reflected,
        buffers=tuple(sorted(buffers, key=lambda buffer: buffer.binding)),
        scalars=scalars.packer(pushed),
        scalar_names=scalars.names(pushed),
        members=tuple(pushed),
    )


def _check_offsets(reported: Sequence[Scalar], compiled: Sequence[Scalar]) -> None:
    """The compiler's report and its code disagree where the source gives offsets of its own."""
    offsets = {offset for each in compiled for offset in each.offsets}
    for each in reported if offsets else ():
        if not offsets.issuperset(each.offsets):
            raise ValueError(
                f"The kernel's {each.name!r} is not where Slang's compiler reports it. Remove "
                "vk::offset and packoffset from its block: a launch needs neither."
            )


def _buffers(parameters: Parameters) -> list[Buffer]:
    buffers = [each.buffer for each in parameters.all if isinstance(each, Resource)]
    return [
        dataclasses.replace(buffer, binding=index, origin=f"position {index}")
        for index, buffer in enumerate(buffers)
    ]
