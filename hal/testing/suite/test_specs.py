"""Allocating from specs: kinds, layouts, bounded shapes and index tables."""

import itertools
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hal
from hal import Bounded, TensorSpec
from hal.testing.comparing import assert_same
from hal.testing.watching import hook_calls

CUBE = np.arange(24, dtype="u4").reshape(2, 3, 4)
MIB = 1 << 20


def test_a_tree_of_specs_is_allocated_by_kind_and_freed_as_a_whole(device):
    spec = TensorSpec((2, 3), "f4")
    others = {"host": TensorSpec(5, ">i2", "host"), "storage": TensorSpec(MIB, "u1", "storage")}
    tree = device.allocate({"twins": [spec, spec], "none": TensorSpec(0, "u1"), "n": 1, **others})
    assert [
        (t.kind, t.dtype, t.shape) for t in (tree["host"], tree["storage"], *tree["twins"])
    ] == [
        ("host", np.int16, (5,)),
        ("storage", np.uint8, (MIB,)),
        *[("device", np.float32, (2, 3))] * 2,
    ]
    for value, tensor in enumerate(tree["twins"]):
        tensor.fill(value)
    assert [set(array.flat) for array in device.get(tree["twins"])] == [{0}, {1}]
    device.free(tree)
    assert (tree["n"], tree["none"].freed, device.pool.in_use) == (1, True, 0)


def test_a_tree_that_does_not_fit_allocates_nothing(device):
    device.pool.limit = 3 * MIB
    with pytest.raises(hal.OutOfMemoryError) as caught:
        device.allocate([TensorSpec(4, "u1"), *[TensorSpec(MIB, "u1")] * 4])
    assert (caught.value.__traceback__ is not None, device.pool.in_use) == (True, 0)


BAD_USES = {
    "TensorSpec((2, -1), 'f4')": (ValueError, "negative"),
    "TensorSpec((2, None), 'f4')": (TypeError, "Bounded"),
    "TensorSpec(2, 'f4', 'gpu')": (ValueError, "kind"),
    "TensorSpec((2, 3), 'f4', order=(0, 0))": (ValueError, "order"),
    "TensorSpec((2, 3), 'f4', order='K')": (ValueError, "order"),
    "Bounded(2**31)": (ValueError, "int32"),
    "d.allocate({'a': CUBE})": (TypeError, r"specs\['a'\] must be a TensorSpec"),
    "d.put([TensorSpec(1, 'f4')])": (TypeError, r"tree\[0\] is a TensorSpec"),
    "d.get([TensorSpec(1, 'f4')])": (TypeError, r"tree\[0\] is a TensorSpec"),
    "fortran.reshape(-1)": (ValueError, "cannot be reshaped"),
    "bounded[0]": (ValueError, "padded"),
    "bounded.write(np.ones((4, 2), 'u4'))": (ValueError, r"\(Bounded\(3\), 2\).*\(4, 2\)"),
    "bounded.write(np.ones((1, 1), 'u4'))": (ValueError, r"\(Bounded\(3\), 2\).*\(1, 1\)"),
    "bounded.numpy(np.ones((3, 2), 'u4'))": (ValueError, r"must be uint32 \(0, 2\)"),
    "np.from_dlpack(bounded)": (BufferError, "padded"),
    "d.empty(3, 'u1').view('u2')": (ValueError, "whole number"),
    "d.transfers.index_table([CUBE])": (TypeError, r"tree\[0\] must be a Tensor"),
}


@pytest.mark.parametrize("expression", BAD_USES)
def test_a_bad_use_is_refused(device, expression):
    error, message = BAD_USES[expression]
    fortran = device.allocate(TensorSpec((2, 3), "u4", order="F"))
    bounded = device.allocate(TensorSpec((Bounded(3), 2), "u4", "host"))
    with pytest.raises(error, match=message):
        eval(expression, {**globals(), "d": device, "fortran": fortran, "bounded": bounded})


def test_the_manager_completes_a_host_spec_and_gives_its_size(device):
    manager, host = device.transfers, TensorSpec((2, 3), ">f8")
    spec = manager.device_spec(host)
    assert (host.order, sorted(spec.order), spec.dtype) == (None, [0, 1], np.float64)
    assert (manager.nbytes(host), device.allocate(host).spec) == (48, spec)
    assert manager.device_spec(TensorSpec.of(CUBE.T)) == TensorSpec((4, 3, 2), "u4", order="F")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_an_array_keeps_any_order_if_asked(device, order):
    stored = np.ascontiguousarray(CUBE.transpose(order))
    array = stored.transpose(np.argsort(order))
    kept = device.put(array, keep_order=True)
    assert (kept.shape, kept.spec.order) == (CUBE.shape, order)
    assert device.transfers.get_bytes(kept) == stored.tobytes()
    assert_same(kept.numpy(), CUBE)
    assert kept.numpy().strides == array.strides
    plain = device.empty(CUBE.shape, "u4", "storage")
    plain.copy_from(kept)
    kept.fill(0)
    assert not kept.numpy().any()
    kept.copy_from(plain)
    assert_same(device.put(kept).numpy(out=np.empty_like(CUBE)), CUBE)
    kept.write(CUBE.astype("u1") + 1)
    assert_same(device.get([kept]), [CUBE + 1])


def test_a_channels_last_batch_can_be_indexed(device):
    images = np.arange(120, dtype="f4").reshape(2, 4, 5, 3).transpose(0, 3, 1, 2)
    tensor = device.put(images, keep_order=True)
    assert_same(device.get([tensor[1], tensor[1:]]), [images[1], images[1:]])
    assert tensor[0].spec.order == (1, 2, 0)


@pytest.mark.dlpack
def test_dlpack_gives_the_order_as_strides(device):
    tensor = device.allocate(TensorSpec(CUBE.shape, "u4", "host", order=(2, 0, 1)))
    tensor.write(CUBE)
    assert_array_equal(np.from_dlpack(tensor), CUBE)


@pytest.mark.kernels
def test_a_kernel_finds_a_tensor_in_its_order(device, kernels):
    matrix, out = (
        device.put(np.asfortranarray(CUBE[1]), keep_order=True),
        device.empty((3, 4), "u4"),
    )
    device.stream().launch(kernels["transpose"], (3, 4), reads=matrix, writes=out, scalars=[3, 4])
    assert_same(out.numpy(), CUBE[1])


def test_a_view_is_the_same_bytes_as_another_dtype(device):
    tensor = device.put(CUBE)
    tensor.view("u1")[0][0][:4] = 255
    assert (tensor.view("u8").shape, tensor.view("i4").numpy().flat[0]) == ((2, 3, 2), -1)


@pytest.mark.parametrize("order", ["C", "F", (1, 2, 0)])
def test_a_bounded_tensor_holds_any_extent_up_to_its_bounds(device, order):
    spec = TensorSpec((Bounded(2), 3, Bounded(4)), "u4", order=order)
    tensor, twin = device.allocate([spec, spec])
    assert (tensor.shape, tensor.numpy().shape) == ((2, 3, 4), (0, 3, 0))
    assert tensor.nbytes == device.transfers.nbytes(spec) >= CUBE.nbytes + 12
    for part in (CUBE, CUBE[:1], CUBE[:, :, :3], CUBE[1:, :, :1], CUBE[:0]):
        tensor.write(part)
        twin.copy_from(tensor)
        assert_same(device.get([tensor, twin]), [part, part])
        assert_same(device.get_async(twin, np.empty_like(part)).result(60), part)
        assert device.transfers.get_bytes(tensor)[-12:] == np.array(part.shape, "i4").tobytes()


@pytest.mark.kernels
def test_a_kernel_decides_the_sizes_which_are_fetched_together(device, kernels):
    stream, values = device.stream(), [np.arange(count, dtype="u4") for count in (0, 1, 9, 20)]
    outs = device.allocate([TensorSpec(Bounded(10), "u4")] * 4)
    for source, out in zip(device.put(values), outs):
        stream.launch(kernels["keep_odd"], 1, reads=source, writes=out, scalars=[0])
    tree = {"outs": outs, "fixed": device.zeros((2, 5), "u1")}
    with hook_calls("copy") as copies:
        shapes = device.transfers.read_dynamic_shapes(tree)
    assert shapes == {"outs": [(0,), (0,), (4,), (10,)], "fixed": (2, 5)}
    assert len(copies) <= 1
    assert_same(device.get(outs), [each[1::2] for each in values])
    with hal.publish(name := f"conformance-{os.getpid()}", outs):
        assert_same(hal.attach(name), [each[1::2] for each in values])


@pytest.mark.kernels
@pytest.mark.parametrize("excess", [-3, 9])
def test_a_size_that_is_negative_or_over_its_bound_is_an_error(device, kernels, excess):
    tree = {"kept": device.allocate(TensorSpec(Bounded(10), "u4"))}
    source = device.put(np.arange(4, dtype="u4"))
    device.stream().launch(
        kernels["keep_odd"], 1, reads=source, writes=tree["kept"], scalars=[excess]
    )
    message = rf"tree\['kept'\] has the sizes \({2 + excess},\).*Bounded\(10\)"
    for read in (device.get, device.transfers.read_dynamic_shapes):
        with pytest.raises(hal.CorruptDataError, match=message):
            read(tree)
    assert isinstance(device.get_async(tree).exception(60), hal.CorruptDataError)


def test_a_bounded_tensor_that_is_allocated_in_a_capture_is_empty_at_once(device):
    with device.stream().capture():
        tensor = device.allocate(TensorSpec((Bounded(3), 2), "u1"))
    assert tensor.numpy().shape == (0, 2)


def layers():
    sizes = [(3, 40_000), (0, 1), (70, 33, 5)]
    return tuple(tuple(np.arange(size, dtype="u4") for size in layer) for layer in sizes)


@pytest.mark.addresses
def test_a_table_has_a_row_for_each_child(device):
    tensor, manager = device.zeros(10, "u4"), device.transfers
    tree = {"whole": tensor, "inner": (tensor[2:5], tensor), "name": "text", "none": []}
    whole, inner, name, none = manager.index_table(tree).numpy().tolist()
    assert (whole[1], inner[1], name, none) == (40, 32, [0, 0], [0, 0])
    flat = manager.index_table(tree, nested=False).numpy()
    assert (flat.dtype, flat.tolist()) == (np.uint64, [whole, [whole[0] + 8, 12]])


@pytest.mark.kernels
@pytest.mark.addresses
@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("blocking", [True, False])
def test_one_launch_updates_every_leaf_of_a_tree(device, kernels, nested, blocking):
    stream, other, manager = device.stream(), device.stream(), device.transfers
    tree = device.put(layers())
    if blocking:
        table = manager.index_table(tree, nested=nested)
    else:
        table = manager.index_table_async(tree, nested=nested).result(60)
    tree[0][1].fill(1, stream=other)
    with hook_calls("launch") as launches:
        stream.launch(kernels["step_all"], (32, len(table)), writes=table, scalars=[7, nested])
    tree[2][0].fill(2, stream=other)
    expected = [[leaf * 3 + 7 for leaf in layer] for layer in layers()]
    expected[0][1][...], expected[2][0][...] = 10, 2
    assert_same(device.get(tree), tuple(map(tuple, expected)))
    assert len(launches) == 1


@pytest.mark.kernels
@pytest.mark.addresses
def test_a_table_keeps_its_leaves_alive(device, kernels):
    leaf = device.zeros(MIB, "u1")
    table = device.transfers.index_table([leaf])
    leaf.free()
    successor, stream = device.zeros(MIB, "u1"), device.stream()
    stream.launch(kernels["step_all"], (32, 1), writes=table, scalars=[7, 0])
    table.free()
    stream.synchronize()
    assert not successor.numpy().any()
    assert device.pool.in_use == MIB
