"""PyTorch and JAX, sharing the host tensors of each backend that can export them."""

import gc

import numpy as np
import pytest

from hal.testing.comparing import assert_same
from support.variants import parameters

VARIANTS = parameters(["shm", "vulkan", "vulkan-staged", "cuda-sim", "cuda"])
pytestmark = pytest.mark.parametrize("backend", VARIANTS, indirect=True)


@pytest.fixture(params=[pytest.param(n, marks=getattr(pytest.mark, n)) for n in ("torch", "jax")])
def from_dlpack(request):
    """Both take host memory, which a GPU's "host" tensors are once they are asked for as that."""
    if request.param == "torch":
        torch = pytest.importorskip("torch")
        return lambda tensor: torch.from_dlpack(tensor, device="cpu")
    jax = pytest.importorskip("jax")
    return lambda tensor: jax.numpy.from_dlpack(tensor, device=jax.devices("cpu")[0])


def test_a_framework_sees_a_kernels_result_with_no_wait_and_no_copy(device, kernels, from_dlpack):
    tensor, stream = device.empty(4096, "u4", "host"), device.stream()
    tensor.fill(2)
    stream.launch(kernels["step"], 4096, writes=tensor, scalars=[1])
    shared = from_dlpack(tensor.view("i4"))
    assert_same(np.asarray(shared), np.full(4096, 7, "i4"))
    assert np.asarray(shared).ctypes.data == np.from_dlpack(tensor, device="cpu").ctypes.data


def test_a_frameworks_array_outlives_the_tensor_and_its_device(device, from_dlpack):
    tensor = device.empty(4096, "f4", "host")
    tensor.fill(7)
    shared = from_dlpack(tensor)
    tensor.free()
    assert not device.zeros(4096, "f4", "host").numpy().any()
    device.close()
    assert float((shared + 1).sum()) == 8 * 4096
    del shared
    gc.collect()  # at which JAX drops what it has borrowed


@pytest.mark.torch
def test_a_kernel_reads_what_torch_has_just_written(device, kernels):
    torch = pytest.importorskip("torch")
    tensor, stream = device.zeros(4096, "u4", "host"), device.stream()
    shared = torch.from_dlpack(tensor.view("i4"), device="cpu")
    for _ in range(3):
        shared += 1
        stream.launch(kernels["step"], 4096, writes=tensor, scalars=[0])
    assert set(shared.tolist()) == {((1 * 3 + 1) * 3 + 1) * 3}
