"""Memory from outside the device, through the hooks themselves."""

import os
import subprocess
import sys

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.plugin import Descriptor, Export
from hal.plugin.discovery import host_hooks

BORROWER = """
import sys, hal
from hal.plugin import Descriptor, Export
from hal.testing.suite.test_exchange import run
backend, token, number = sys.argv[1:]
with hal.open(backend) as device:
    hooks = hal._facade.inner_of(device).hooks
    descriptor = Descriptor(int(number)) if number else None
    memory = hooks.hal_import(Export(bytes.fromhex(token), descriptor))
    run(hooks, hooks.hal_copy, memory, memory, [(0, 4096, 1000)])
    hooks.hal_free(memory)
"""


WAITER = """
import sys, hal
from hal.plugin import Export
from hal.testing.suite.test_exchange import run
backend, token, event = sys.argv[1:]
with hal.open(backend) as device:
    hooks = hal._facade.inner_of(device).hooks
    memory = hooks.hal_import(Export(bytes.fromhex(token)))

    def wait_and_copy(stream):
        hooks.hal_wait(stream, hooks.hal_import_event(bytes.fromhex(event)))
        hooks.hal_copy(stream, memory, memory, [(0, 4096, 4096)])

    run(hooks, wait_and_copy)
    hooks.hal_free(memory)
"""


def run(hooks, command, *arguments):
    stream = hooks.hal_stream()
    command(stream, *arguments)
    assert hooks.hal_sync(hooks.hal_record(stream), 60)
    hooks.hal_drop(stream)


def contents(hooks, memory, nbytes):
    spare = hooks.hal_alloc(nbytes, "host", False)
    run(hooks, hooks.hal_copy, memory, spare, [(0, 0, nbytes)])
    if not spare.coherent:
        hooks.hal_invalidate(spare, 0, nbytes)
    found = spare.view.copy()
    hooks.hal_free(spare)
    return found


@pytest.mark.export
@pytest.mark.parametrize("kind", ["device", "host", "storage"])
def test_another_process_reads_and_writes_exported_memory(device, backend, kind):
    hooks = inner_of(device).hooks
    memory = hooks.hal_alloc(8192, kind, True)
    run(hooks, hooks.hal_fill, memory, 0, 4096, 0x07070707)
    run(hooks, hooks.hal_fill, memory, 4096, 4096, 0)
    token, descriptor = hooks.hal_export(memory)
    numbers = [] if descriptor is None else [descriptor.fileno()]
    command = [sys.executable, "-c", BORROWER, backend, token.hex(), "".join(map(str, numbers))]
    result = subprocess.run(command, pass_fds=numbers, capture_output=True, text=True, timeout=100)
    found = contents(hooks, memory, 8192)
    hooks.hal_free(memory)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(token) <= 128
    assert found.tolist() == [7] * 5096 + [0] * 3096


@pytest.mark.export
def test_a_damaged_export_is_refused_and_leaks_no_descriptor(device):
    hooks = inner_of(device).hooks
    memory = hooks.hal_alloc(4096, "device", True)
    token, descriptor = hooks.hal_export(memory)
    with Descriptor(os.open(os.devnull, os.O_RDONLY)) as number:
        before = os.listdir("/proc/self/fd")
        for export in (
            Export(b"", descriptor),
            Export(token[:-1], descriptor),
            Export(bytes(len(token)), descriptor),
            Export(b"\xff" * len(token), Descriptor(os.dup(number))),
        ):
            with pytest.raises(hal.CorruptDataError):
                hooks.hal_import(export)
        del export
        assert os.listdir("/proc/self/fd") == before
    hooks.hal_free(memory)


@pytest.mark.export
@pytest.mark.events
def test_another_process_waits_for_an_exported_event(device, backend):
    hooks = inner_of(device).hooks
    memory, stream = hooks.hal_alloc(8192, "device", True), hooks.hal_stream()
    token = hooks.hal_export(memory).token
    hooks.hal_fill(stream, memory, 0, 4096, 0x09090909)
    event, event_token = hooks.hal_export_event(stream)
    command = [sys.executable, "-c", WAITER, backend, token.hex(), event_token.hex()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert hooks.hal_sync(event, 60)
    found = contents(hooks, memory, 8192)
    for damaged in (b"", event_token[:-1], event_token[::-1], token):
        with pytest.raises(hal.CorruptDataError):
            hooks.hal_import_event(damaged)
    hooks.hal_drop(stream)
    hooks.hal_free(memory)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(event_token) <= 128
    assert set(found) == {9}


@pytest.mark.register
def test_shared_host_memory_is_read_in_place(device):
    hooks, host = inner_of(device).hooks, host_hooks()
    shared = host.hal_alloc(10_000, "host", True)
    memory = hooks.hal_register(shared.view)
    if memory is None:
        host.hal_free(shared)
        pytest.skip(f"{device.info.id} declines to register shared memory")
    shared.view[...] = expected = np.arange(10_000).astype("u1")  # later, so a copy would miss it
    found = contents(hooks, memory, 10_000)
    hooks.hal_free(memory)
    host.hal_free(shared)
    assert found.tolist() == expected.tolist()
