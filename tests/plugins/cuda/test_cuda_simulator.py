"""The simulator itself: each of its checks can fail."""

import ctypes
import mmap
from types import SimpleNamespace

import numpy as np
import pytest

from support.cuda_sim import Driver, Machine, Runtime
from support.cuda_sim.machine import ViolationError
from support.cuda_sim.memory import host_permissions
from support.processes import background_python

pytestmark = pytest.mark.cupy


@pytest.fixture
def names():
    machine = Machine(0)
    cuda = Runtime(machine)
    cuda.setDevice(0)
    return SimpleNamespace(
        machine=machine,
        cuda=cuda,
        driver=Driver(machine),
        stream=cuda.streamCreateWithFlags(1),
        event=cuda.eventCreateWithFlags(2),
        gpu=cuda.malloc(100),
        pinned=cuda.hostAlloc(100, 3),
        pageable=np.zeros(100, "u1"),
    )


VIOLATIONS = {
    "cuda.memsetAsync(gpu + 1, 0, 100, stream)": "past its allocation",
    "cuda.free(gpu); cuda.free(gpu)": "not the base of live device",
    "cuda.free(pinned)": "not the base of live device",
    "cuda.memsetAsync(gpu, 0, 1, stream); cuda.free(gpu)": "freed under queued work",
    "cuda.memcpyAsync(gpu, pageable.ctypes.data, 1, 4, stream)": "pageable",
    "cuda.memcpyAsync(pinned, pinned + 50, 1, 4, stream)": "host to host",
    "cuda.memcpyAsync(gpu, gpu + 1, 2, 4, stream)": "overlap",
    "cuda.memsetAsync(gpu, 0, 1, 0)": "not a live Stream",
    "cuda.setDevice(1); cuda.eventRecord(event, stream)": "GPU 0 is used while 1 is current",
    "driver.ctxSetCurrent(0); cuda.malloc(1)": "no current context",
    "cuda.streamCreateWithFlags(0)": "block on others",
    "cuda.streamDestroy(stream); cuda.streamDestroy(stream)": "not a live Stream",
    "cuda.streamWaitEvent(stream, event)": "never recorded",
    "cuda.deviceSynchronize()": "Ctrl-C",
    "cuda.ipcGetMemHandle(gpu + 1)": "not the base",
    "cuda.ipcGetMemHandle(cuda.malloc(3 << 20))": "neighbours",
    "cuda.ipcOpenMemHandle(bytes(64))": "damaged",
    "cuda.ipcGetEventHandle(event)": "not an interprocess event",
    "cuda.streamBeginCapture(1)": "legacy stream",
    "cuda.streamBeginCapture(stream); cuda.eventRecord(event, stream)": "during a capture",
    "cuda.streamEndCapture(stream)": "not being captured",
    "cuda.streamBeginCapture(stream); cuda.memsetAsync(gpu, 0, 1, stream); cuda.free(gpu);"
    "cuda.graphLaunch(cuda.graphInstantiate(cuda.streamEndCapture(stream)), stream)": "freed",
    "cuda.streamSynchronize(stream)": "streamSynchronize is not modelled",
}


@pytest.mark.parametrize("program", VIOLATIONS)
def test_a_broken_rule_is_raised_and_logged(names, program):
    with pytest.raises(ViolationError, match=VIOLATIONS[program]):
        exec(program, vars(names))
    assert len(names.machine.violations) == 1


ERRORS = {
    "cuda.malloc(1 << 40)": 2,
    "cuda.eventCreateWithFlags(4)": 1,
    "cuda.ipcOpenMemHandle(cuda.ipcGetMemHandle(cuda.malloc(2 << 20)))": 201,
    "cuda.hostRegister(pinned, 10, 3)": 712,
    "cuda.streamBeginCapture(stream, 0); cuda.malloc(1)": 900,
    "machine.poison(0); cuda.free(gpu)": 700,
}


@pytest.mark.parametrize("program", ERRORS)
def test_a_documented_error_has_its_status(names, program):
    with pytest.raises(names.cuda.CUDARuntimeError) as caught:
        exec(program, vars(names))
    assert caught.value.status == ERRORS[program]


def test_registered_memory_must_be_writable_or_flagged_and_stay_mapped(names):
    mapping = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE, mmap.PROT_READ)
    address = np.frombuffer(mapping, "u1").ctypes.data
    with pytest.raises(names.cuda.CUDARuntimeError):
        names.cuda.hostRegister(address, 1 << 30, 3)
    names.cuda.hostRegister(address, 1 << 30, 11)
    mapping.close()
    with pytest.raises(ViolationError, match="unmapped while registered"):
        names.cuda.hostUnregister(address)


def test_work_runs_only_once_it_is_waited_for(names):
    cuda, first = names.cuda, ctypes.c_uint8.from_address(names.pinned)
    cuda.memsetAsync(names.pinned, 7, 1, names.stream)
    cuda.eventRecord(names.event, names.stream)
    assert (cuda.eventQuery(names.event), first.value) == (600, 0xA5)
    assert (cuda.eventQuery(names.event), first.value) == (0, 7)
    assert len(names.machine.leaks()) == 4


def test_an_exported_event_must_outlive_its_importers(names):
    cuda = names.cuda
    event = cuda.eventCreateWithFlags(6)
    with background_python(f"""
        from support.cuda_sim import Machine, Runtime
        (cuda := Runtime(Machine(0))).setDevice(0)
        print(cuda.ipcOpenEventHandle({cuda.ipcGetEventHandle(event)!r}), flush=True)
        input()
    """) as importer:
        assert importer.stdout.readline()
        with pytest.raises(ViolationError, match="before its importer"):
            cuda.eventDestroy(event)


def test_the_host_cannot_reach_a_gpus_memory(names):
    assert host_permissions(names.gpu, 100) == ["---s"]
