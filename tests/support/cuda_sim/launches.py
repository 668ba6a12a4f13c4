"""Running a launch through its kernel's Python twin."""

import operator
import re
import struct
from typing import NamedTuple

import numpy as np

from support.cuda_sim.machine import ILLEGAL_ADDRESS, StatusError, Work

_MISALIGNED_ADDRESS = 716
_TWINS = {}


def twin(parameters):
    """Register a function as the twin of the kernel with its name and parameter sizes.

    `parameters` is like "const f4*, u4[], i4": a pointer, a hal::span, a scalar. The function gets
    a `Launch`, and then an array or a number for each. A pointer's array runs on to the end of its
    allocation.
    """

    def register(function):
        types = [each.strip() for each in parameters.split(",")]
        sizes = (16 if "[]" in t else 8 if "*" in t else np.dtype(t).itemsize for t in types)
        _TWINS[function.__name__, *sizes] = function, types
        return function

    return register


class Launch(NamedTuple):
    machine: object
    gpu: int
    grid: tuple
    block: tuple
    shared_bytes: int

    @property
    def threads(self):
        """How many there are along each axis. A twin does no work for the ones that are missing."""
        return tuple(map(operator.mul, self.grid, self.block))

    def array(self, address, dtype, length=None):
        """What a kernel finds at an address. Like a real one, it may poison the context."""
        dtype, (region, offset) = np.dtype(dtype), self.machine.memory.find(address)
        if region is None or address != region.address + offset:
            raise StatusError(ILLEGAL_ADDRESS)
        is_remote = region.is_on_gpu and region.gpu != self.gpu
        room = (region.data.nbytes - offset) // dtype.itemsize
        if (is_remote and (self.gpu, region.gpu) not in self.machine.peers) or (length or 0) > room:
            raise StatusError(ILLEGAL_ADDRESS)
        if address % dtype.itemsize:
            raise StatusError(_MISALIGNED_ADDRESS)
        array = np.ndarray(room if length is None else length, dtype, region.data, offset)
        array.flags.writeable = region.is_writable
        return array


def prepare(machine, function, grid, block, shared_bytes, values):
    mangled = re.match(r"_Z(\d+)(.*)", function.symbol)
    name = mangled[2][: int(mangled[1])] if mangled else function.symbol
    key = name, *map(len, values)
    machine.require(key in _TWINS, f"no twin has the name and parameter sizes {key}")
    run, parameters = _TWINS[key]
    launch = Launch(machine, function.gpu, grid, block, shared_bytes)

    def argument(parameter, value):
        if not parameter.endswith(("*", "[]")):
            return np.frombuffer(value, parameter)[0].item()
        address, *length = struct.unpack(f"<{len(value) // 8}Q", value)
        array = launch.array(address, parameter.removeprefix("const ").rstrip("*[]"), *length)
        if parameter.startswith("const "):
            array.flags.writeable = False
        return array

    def action():
        try:
            run(launch, *map(argument, parameters, values))
        except IndexError:
            raise StatusError(ILLEGAL_ADDRESS) from None

    addresses = (
        int.from_bytes(v[:8], "little") for p, v in zip(parameters, values) if p[-1] in "*]"
    )
    regions = (machine.memory.find(address)[0] for address in addresses)
    return Work(action, uses=(function.module, *filter(None, regions)))
