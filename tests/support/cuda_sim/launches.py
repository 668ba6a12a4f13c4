"""Running a launch, with the kernel's own CUDA C."""

import contextlib
import ctypes
import struct

from support.cuda_sim import host
from support.cuda_sim.machine import ILLEGAL_ADDRESS, StatusError, Work

_VIOLATIONS = {
    -1: "a kernel divides an integer by zero",
    -2: "a kernel uses warps, textures, PTX or something else that is not modelled",
}
#: A smaller number is no address.
_LOWEST_ADDRESS = 1 << 20


def prepare(machine, function, grid, block, shared_bytes, values):
    kernel, memory = function.on_host, machine.memory
    pointers = [int.from_bytes(values[position][:8], "little") for position in kernel.pointers]
    # Any word of a struct may be an address.
    words = (word for each in values for word in struct.unpack_from(f"<{len(each) // 8}Q", each))
    regions = {memory.find(word)[0] for word in words if word >= _LOWEST_ADDRESS} - {None}
    tensors, machine.thread.tensors = machine.thread.tensors, None

    def action():
        for address in pointers:
            region, offset = memory.find(address)
            if region is None or address != region.address + offset:
                raise StatusError(ILLEGAL_ADDRESS)  # which the host's own memory would not be
        parameters = (ctypes.c_char_p * len(values))(*values)
        windows = memory.windows_for(function.gpu)
        launch = struct.pack(
            "12Q",
            *(kernel.address, ctypes.addressof(parameters), ctypes.addressof(windows)),
            *(len(windows) // 3, shared_bytes, machine.random.random() < 0.5, *grid, *block),
        )
        if host.IS_SANITIZED:
            with _fenced(regions, tensors):
                status = host.runner()(launch)
        else:
            status = host.runner()(launch)
        if status in _VIOLATIONS:
            machine.require(False, _VIOLATIONS[status])
        if status:
            raise StatusError(status)

    return Work(action, uses=(function.module, *regions))


def noting_tensors(machine, values_for):
    """Wrap `Kernel.values_for`. Tensors share allocations, and CUDA is not told where they end."""

    def note(kernel, bindings, scalars):
        if not any(each.dtype == "u8" and each.shape[1:] == (2,) for each in bindings):  # a table
            machine.thread.tensors = [(b.memory.address + b.offset, b.nbytes) for b in bindings]
        return values_for(kernel, bindings, scalars)

    return note


@contextlib.contextmanager
def _fenced(regions, tensors):
    """Have AddressSanitizer report an access outside the tensors, or else the allocations."""
    process = ctypes.CDLL(None)
    windows = [each.window for each in regions if each.window is not None]
    pages = [(each.start, each.nbytes) for each in windows]

    def mark(how, ranges):
        for start, nbytes in ranges:
            process[f"__asan_{how}_memory_region"](ctypes.c_size_t(start), ctypes.c_size_t(nbytes))

    mark("poison", pages)
    mark("unpoison", tensors or [(each.address, each.data.nbytes) for each in regions])
    try:
        yield
    finally:
        mark("unpoison", pages)
