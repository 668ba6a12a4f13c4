"""Sharing a tensor's memory through DLPack."""

import gc

import numpy as np
import pytest

import hal
from hal.interop import dlpack
from hal.testing.comparing import assert_same
from hal.testing.exports import from_dlpack


@pytest.mark.dlpack
@pytest.mark.parametrize("count", [6, 3 << 20])
def test_an_export_shares_memory_and_sees_every_command_at_once(device, count):
    stream, tensor = device.stream(), device.empty(count, "u2", "host")
    tensor.fill(1, stream=stream)
    array = from_dlpack(tensor[1:])
    assert (array.shape, array.dtype, set(array)) == ((count - 1,), np.uint16, {1})
    tensor.fill(2, stream=stream)
    assert array[-1] == 2
    copy = device.empty(count, "u2")
    array[...] = 3
    copy.copy_from(tensor, stream=stream)
    array[...] = 4
    assert copy[-1].numpy() == 3
    array[...] = np.arange(count - 1).astype("u2")
    expected = array[::-1].copy()
    tensor[1:].write(array[::-1])
    assert_same(array, expected)


@pytest.mark.dlpack
def test_an_export_outlives_free_and_close(device):
    tensor = device.empty(1000, "i4", "host")
    tensor.fill(7)
    array = from_dlpack(tensor)[10:]
    tensor.free()
    assert not device.zeros(1000, "i4", "host").numpy().any()
    device.close()
    gc.collect()
    array += 1
    assert set(array) == {8}


@pytest.mark.dlpack
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_empty_and_0d_tensors_are_exported(device, shape):
    assert_same(from_dlpack(device.zeros(shape, "f4", "host")), np.zeros(shape, "f4"))


def test_memory_that_dlpack_cannot_describe_is_refused_but_can_be_copied(device):
    with pytest.raises(BufferError, match="storage"):
        from_dlpack(device.zeros(4, "f4", "storage"))
    with pytest.raises(BufferError):
        from_dlpack(device.zeros(4, "S3", "host"))
    tensor = device.zeros(4, "f4")
    from_dlpack(tensor, copy=True, device="cpu")[...] = 1
    assert not tensor.numpy().any()


@pytest.mark.dlpack
def test_a_capsule_says_whether_it_is_a_copy(device):
    def flags(kind, **options):
        capsule = device.zeros(4, "f4", kind).__dlpack__(max_version=(1, 0), **options)
        return dlpack.contents_of(capsule)[1]

    assert (flags("host"), flags("host", copy=True)) == (0, 2)
    assert (flags("device", copy=True), flags("device", copy=True, dl_device=(1, 0))) == (2, 2)


@pytest.mark.borrow
@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "c16", "bfloat16", "float8_e5m2"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_an_import_shares_the_memory_of_an_export(device, backend, dtype, shape):
    with hal.open(backend) as other:
        source = other.zeros((2, *shape), dtype)
        tensor = device.from_dlpack(source[1])
        assert (tensor.shape, tensor.dtype) == (shape, source.dtype)
        tensor.fill(1, stream=device.stream())
        assert_same(
            source.numpy(), np.stack([np.zeros(shape), np.ones(shape)]).astype(source.dtype)
        )
        source.fill(0, stream=other.stream())
    assert not tensor.numpy().any()
    assert device.pool.in_use == 0


@pytest.mark.borrow
def test_an_import_keeps_the_order_of_its_axes(device):
    expected = np.arange(24, dtype="f4").reshape(2, 3, 4).transpose(2, 0, 1)
    tensor = device.from_dlpack(device.put(expected, keep_order=True))
    assert tensor.spec.order == (1, 2, 0)
    assert_same(tensor.numpy(), expected)


@pytest.mark.dlpack
def test_put_swaps_tensors_through_their_exports(device):
    a, b = device.zeros(4, "u1", "host"), device.empty(4, "u1", "host")
    b.fill(1)
    device.put([from_dlpack(b), from_dlpack(a)], out=[a, b])
    assert (set(a.numpy()), set(b.numpy())) == ({1}, {0})
