"""How the simulator runs CUDA C: it gives a GPU's results, and each of its checks can fail."""

import os
import subprocess
import sys

import numpy as np
import pytest

import hal
from support import cuda_kernels
from support.cuda_sim.machine import ViolationError
from support.cuda_sim.memory import host_permissions
from support.processes import TESTS
from support.variants import parameters

on_both = pytest.mark.parametrize("backend", parameters(["cuda-sim", "cuda"]), indirect=True)
simulated = pytest.mark.parametrize("backend", parameters(["cuda-sim"]), indirect=True)


@on_both
@pytest.mark.in_kernels
def test_threads_meet_at_barriers_and_share_memory_and_atomics(device):
    values = np.random.default_rng(0).integers(0, 1000, 5000, "i4")
    kernel, out = device.kernel(cuda=cuda_kernels.REDUCE), device.zeros(3, "i4")
    device.stream().launch(kernel, values.size, reads=device.put(values), writes=out)
    assert out.numpy().tolist() == [values.sum(), values.max(), values.size]


def misbehave(device, how, at):
    out = device.zeros(2, "u8")
    kernel = device.kernel(cuda=cuda_kernels.MISBEHAVE)
    scalars = cuda_kernels.MISBEHAVIOURS.index(how), at
    device.stream().launch(kernel, 2, writes=out, scalars=scalars, shared_bytes=8)
    return out.numpy().tolist()


@simulated
def test_a_missing_barrier_shows(device):
    assert len({tuple(misbehave(device, "race", turn)) == (turn, turn) for turn in range(20)}) == 2


@simulated
def test_a_gpus_memory_is_closed_to_the_host_again_after_a_launch(device):
    tensor = device.zeros(4, "u4")
    misbehave(device, "store", tensor.native)
    assert host_permissions(tensor.native, 16) == ["---s"]
    assert tensor.numpy().tolist() == [1, 0, 0, 0]


@simulated
@pytest.mark.parametrize("where", ["misaligned", "past the end", "freed", "another GPU's"])
def test_a_stray_access_has_a_gpus_status(machine, device, where):
    cuda = machine.runtime
    cuda.setDevice(int(where == "another GPU's"))
    address = cuda.malloc(512)
    if where == "freed":
        cuda.free(address)
    with pytest.raises(hal.DeviceLostError, match="716" if where == "misaligned" else "700"):
        misbehave(device, "store", address + {"misaligned": 2, "past the end": 512}.get(where, 0))
    if where == "another GPU's":
        cuda.free(address)


@simulated
def test_shared_memory_cannot_be_read_as_global_memory(device):
    with pytest.raises(hal.DeviceLostError, match="717"):
        misbehave(device, "ldg", 0)


@simulated
@pytest.mark.parametrize(("how", "rule"), [("divide", "by zero"), ("shuffle", "not modelled")])
def test_what_the_host_cannot_do_as_a_gpu_would_is_a_violation(machine, device, how, rule):
    with pytest.raises(ViolationError, match=rule):
        misbehave(device, how, 0)
    machine.violations.clear()
    machine.poison(0)  # so that the launch is not tried again


OVERRUN = """
import sys, hal
from plugins.cuda import test_cuda_kernels
with hal.open("cuda") as device:
    neighbours = [device.zeros(2, "u8") for _ in range(2)]
    for at in (1, 2):
        test_cuda_kernels.misbehave(device, sys.argv[1], at)
        print(at, flush=True)
"""


@pytest.mark.cupy
@pytest.mark.sanitized
@pytest.mark.parametrize("how", ["tensor", "shared", "dynamic"])
def test_the_sanitizer_reports_one_item_too_many(machine, how):
    options = f"{os.environ['ASAN_OPTIONS']}:log_path=stderr:symbolize=0"
    environment = os.environ | {"ASAN_OPTIONS": options}
    command = [sys.executable, "-c", OVERRUN, how]
    result = subprocess.run(command, cwd=TESTS, env=environment, capture_output=True, text=True)
    assert result.stdout == "1\n"
    assert "ERROR: AddressSanitizer" in result.stderr
    assert "WRITE of size" in result.stderr
