"""Tensors: making, reading, writing, copying, filling and freeing them."""

import collections
import concurrent.futures

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hal
from hal.plugin.discovery import host_hooks
from hal.testing.comparing import assert_same

Point = collections.namedtuple("Point", "x y")
KINDS = ("device", "host", "storage")
GRID = np.arange(12, dtype=np.int32).reshape(3, 4)


def open_host():
    return hal.open(host_hooks().hal_devices()[0].id)


def read(tensor):
    """Read a tensor of any kind."""
    return tensor.device.put(tensor).numpy()


def test_put_gives_tensors_that_describe_themselves(device):
    tree = device.put({"grid": GRID, "name": "text"})
    tensor = tree["grid"]
    assert isinstance(tensor, hal.Tensor)
    assert (tensor.shape, tensor.dtype, tensor.nbytes) == ((3, 4), np.int32, 48)
    assert (tensor.kind, tensor.device, tensor.freed) == ("device", device, False)
    assert tree["name"] == "text"
    assert f"int32 (3, 4), device memory of {device.info.id}" in repr(tensor)


@pytest.mark.parametrize("count", [10, 1 << 20])
def test_source_may_change_as_soon_as_put_or_write_returns(device, count):
    source = np.arange(count)
    put, written = device.put(source), device.empty(count, source.dtype)
    written.write(source)
    source[:] = 0
    assert_same(device.get([put, written]), [np.arange(count)] * 2)


def test_what_is_read_is_the_callers_own(device):
    tensor = device.put(GRID)
    copies = [tensor.numpy(), np.asarray(tensor), device.get(tensor)]
    copies[0][...] = 0
    assert_same(tensor.numpy(), GRID)
    tensor.fill(9)
    device.close()
    assert_same(copies[1:], [GRID, GRID])


def test_put_copies_a_tensor_and_get_copies_an_array(device):
    original = device.put(GRID)
    copy = device.put([original])[0]
    original.fill(0)
    got = device.get([copy, GRID])
    assert_same(got, [GRID, GRID])
    assert not np.shares_memory(got[1], GRID)


def test_get_fills_the_callers_arrays(device):
    tree = device.put(Point({"a": GRID, "tied": GRID}, GRID + 1))
    out = Point({"a": np.zeros((4, 3), "i4").T, "tied": np.zeros_like(GRID)}, np.zeros_like(GRID))
    assert device.get(tree, out=out) is out
    assert_same(out, Point({"a": GRID, "tied": GRID}, GRID + 1))
    assert tree.y.numpy(out=out.x["a"]) is out.x["a"]
    assert_same(out.x["a"], GRID + 1)


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (
            np.zeros((4, 3), "i4"),
            ValueError,
            r"out\[1\] must be int32 \(3, 4\), but is int32 \(4, 3",
        ),
        (np.zeros((3, 4), "i8"), ValueError, r"out\[1\] must be int32 .* but is int64"),
        (np.broadcast_to(np.int32(0), (3, 4)), ValueError, r"out\[1\] is read-only"),
        ([np.zeros((3, 4), "i4")], ValueError, r"out\[1\] is a list of 1 where an array is needed"),
        ("the first again", ValueError, "cannot hold both"),
    ],
)
def test_a_wrong_out_is_refused_before_anything_is_written(device, second, error, message):
    first = np.zeros_like(GRID)
    with pytest.raises(error, match=message):
        device.get(
            device.put([GRID, GRID + 1]), out=[first, first if type(second) is str else second]
        )
    assert not first.any()


@pytest.mark.parametrize("size", [1, 3, 7])
def test_a_few_bytes_at_an_odd_offset_leave_their_neighbours_alone(device, size):
    expected = np.arange(64, dtype=np.uint8)
    tensor = device.put(expected)
    tensor[5 : 5 + size] = expected[5 : 5 + size] = np.full(size, 200, np.uint8)
    tensor[21 : 21 + size] = expected[21 : 21 + size] = 201
    tensor[41 : 41 + size] = tensor[1 : 1 + size]
    expected[41 : 41 + size] = expected[1 : 1 + size]
    assert_same(tensor.numpy(), expected)
    assert_same(tensor[3 : 3 + size].numpy(), expected[3 : 3 + size])


def test_slices_and_reshapes_share_memory(device):
    tensor = device.put(GRID)
    tensor.reshape((-1, 2))[-1][0] = -5
    tensor[0] = np.int8(7)
    assert tensor.numpy().tolist() == [[7, 7, 7, 7], [4, 5, 6, 7], [8, 9, -5, 11]]
    assert (len(tensor), tensor[5:].shape, tensor[1][2].numpy().shape) == (3, (0, 4), ())


@pytest.mark.parametrize(("to", "start"), [(0, 3), (3, 0), (2, 2)])
def test_a_copy_may_overlap_itself(device, to, start):
    expected = np.arange(20)
    tensor = device.put(expected)
    tensor[to : to + 10].copy_from(tensor[start : start + 10])
    expected[to : to + 10] = expected[start : start + 10].copy()
    assert_same(tensor.numpy(), expected)


def test_tensors_copy_between_backends(device):
    with open_host() as other:
        there, back = other.empty((3, 4), "i4"), device.empty((3, 4), "i4", kind="host")
        there.copy_from(device.put(GRID))
        back.copy_from(there)
    assert_same(back.numpy(), GRID)


def test_storage_is_reached_only_by_device_copies(device):
    storage, visible = device.zeros((3, 4), "i4", kind="storage"), device.put(GRID)
    storage[1:].copy_from(visible[1:])
    visible.copy_from(storage)
    assert_array_equal(visible.numpy(), GRID * [[0], [1], [1]])
    for attempt in (storage.numpy, lambda: storage.write(GRID), lambda: device.get([storage])):
        with pytest.raises(ValueError, match="'storage', for the device alone"):
            attempt()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("?", True),
        ("u1", 255),
        ("bfloat16", 1.5),
        ("c16", 1j),
        ("S5", b"abc"),
        ("f4", np.nan),
        ("bfloat16", -np.inf),
        ("M8[ns]", "2020-01-02"),
        ("u1,f4", (1, 0.1)),
    ],
)
def test_fill_works_for_items_of_any_size(device, dtype, value):
    tensor = device.empty((2, 3), dtype)
    tensor.fill(value)
    assert_same(tensor.numpy(), np.full((2, 3), np.array(value, tensor.dtype)))


def test_a_write_may_widen(device):
    tensor = device.empty((3, 4), "f8")
    tensor.write(GRID.astype(">i2"))
    assert_same(tensor.numpy(), GRID.astype("f8"))


BAD_USES = {
    "d.empty((2, -1), 'f4')": (ValueError, "negative"),
    "d.empty((2.0,), 'f4')": (TypeError, "shape"),
    "d.empty(2, object)": (TypeError, "dtype object"),
    "d.empty(2, 'f4', kind='gpu')": (ValueError, "kind"),
    "t.write(GRID[0])": (ValueError, r"\(4,\).*\(3, 4\)"),
    "t.write(GRID.astype('i8'))": (TypeError, "lose data"),
    "t.write(GRID.tolist())": (TypeError, "must be an array"),
    "t.write(np.ma.masked_array(GRID))": (TypeError, "MaskedArray"),
    "d.empty(1, 'f8').write(np.array([2**53 + 1]))": (TypeError, "lose data"),
    "d.empty(1, 'i4,f4').write(np.zeros(1, [('f1', 'i4'), ('f0', 'f4')]))": (TypeError, "lose"),
    "d.empty(1, 'float8_e4m3fn').write(np.array([17], 'i1'))": (TypeError, "lose data"),
    "d.empty(1, 'M8[ns]').write(np.array(['9999-12-31'], 'M8[D]'))": (TypeError, "lose data"),
    "d.empty(1, 'M8[ns]').fill(np.datetime64('9999-12-31'))": (ValueError, "does not fit"),
    "d.empty(1, 'M8[D]').fill('2020-01-01T12:30')": (ValueError, "does not fit"),
    "d.empty(1, 'float8_e4m3fn').fill(1000)": (ValueError, "does not fit"),
    "d.empty(1, 'float8_e4m3fn').fill(-np.inf)": (ValueError, "does not fit"),
    "d.empty(1, 'bfloat16').fill(1e39)": (ValueError, "does not fit"),
    "d.empty(1, 'V3').fill(b'abcdef')": (ValueError, "does not fit"),
    "d.empty(1, 'u1,f4').fill((1.5, 1))": (ValueError, "does not fit"),
    "d.empty(1, None)": (TypeError, "definite size"),
    "d.empty(1, str)": (TypeError, "definite size"),
    "t.numpy(out=np.ma.masked_all((3, 4), 'i4'))": (TypeError, "plain NumPy array"),
    "bool(t)": (TypeError, "numpy"),
    "3 in t": (TypeError, "numpy"),
    "hal.publish('x', [d.empty(1, 'f4', 'storage')])": (ValueError, r"tree\[0\] is of kind"),
    "t.copy_from(GRID)": (TypeError, "takes a Tensor"),
    "t.copy_from(t.reshape((4, 3)))": (ValueError, "must be the same"),
    "t.fill(1.5)": (ValueError, "does not fit"),
    "t.fill(2**31)": (ValueError, "does not fit"),
    "t.fill([1])": (TypeError, "one value"),
    "d.empty(1, 'f2').fill(1e9)": (ValueError, "does not fit"),
    "t.reshape(5)": (ValueError, "cannot take"),
    "t.reshape((-2, -6))": (ValueError, "cannot take"),
    "t[3]": (IndexError, "out of range"),
    "t[0.5]": (TypeError, "ints, slices"),
    "t.numpy(out=[])": (TypeError, "NumPy array"),
    "t.fill(1, stream=0)": (TypeError, "stream"),
    "t.fill(1, stream=open_host().stream())": (ValueError, "another open device"),
    "d.stream().wait(None)": (TypeError, "event"),
}


@pytest.mark.parametrize("expression", BAD_USES)
def test_a_bad_use_is_refused_and_changes_nothing(device, expression):
    error, message = BAD_USES[expression]
    tensor = device.put(GRID)
    with pytest.raises(error, match=message):
        eval(expression, {**globals(), "d": device, "t": tensor})
    assert_same(tensor.numpy(), GRID)


def test_use_after_free_or_close_is_an_error(device):
    freed, neighbour = device.put([GRID, GRID + 1])
    row, stream = freed[0], device.stream()
    freed.free()
    freed.free()
    assert (row.freed, neighbour.freed) == (True, False)
    for attempt in (row.numpy, lambda: freed.fill(0), lambda: neighbour.copy_from(freed)):
        with pytest.raises(hal.ClosedError, match="freed"):
            attempt()
    with pytest.raises(hal.ClosedError, match=r"tree\[1\]"):
        device.get([neighbour, freed])
    assert_same(neighbour.numpy(), GRID + 1)
    device.close()
    device.close()
    assert neighbour.freed
    for attempt in (neighbour.numpy, device.stream, stream.synchronize, lambda: device.put(GRID)):
        with pytest.raises(hal.ClosedError, match="closed"):
            attempt()
    neighbour.free()


def test_a_reader_on_another_stream_sees_a_freed_tensors_old_values(device):
    source, target = device.put(np.arange(1 << 16)), device.empty(1 << 16, np.int64)
    target.copy_from(source, stream=device.stream())
    source.free()
    successor = device.empty(1 << 16, np.int64)
    successor.fill(-1)
    assert set(successor.numpy()) == {-1}
    assert_same(target.numpy(), np.arange(1 << 16))


def test_threads_share_a_device(device):
    def work(number):
        for _ in range(30):
            copy = device.empty(100, np.int64)
            copy.copy_from(device.put(np.full(100, number)), stream=device.stream())
            assert set(copy.numpy()) == {number}

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (5, 7)])
def test_tensors_of_every_kind_and_shape_are_zeroed_filled_and_copied(device, kind, shape):
    dirty = device.empty(shape, "i2", kind)
    dirty.fill(-1)
    assert_same(read(dirty), np.full(shape, -1, "i2"))
    dirty.free()
    tensor = device.zeros(shape, "i2", kind)
    assert (tensor.kind, tensor.shape) == (kind, shape)
    assert_same(read(tensor), np.zeros(shape, "i2"))
    tensor.copy_from(device.put(np.full(shape, 9, "i2")))
    assert_same(read(tensor), np.full(shape, 9, "i2"))


@pytest.mark.parametrize("dtype", ["u1", "u2", "S3", "u4", "u8", "S20000"])
def test_a_fill_of_any_range_leaves_its_neighbours_alone(device, dtype):
    size = np.dtype(dtype).itemsize
    expected = np.zeros(5 if size > 100 else 400_000, dtype)
    tensor = device.put(expected)
    ranges = [(start, start + count) for start in range(5) for count in (*range(1, 10), 399_000)]
    for number, (start, stop) in enumerate(ranges):
        value = np.frombuffer(bytes((number + at) % 255 + 1 for at in range(size)), dtype)[0]
        tensor[start:stop] = expected[start:stop] = value
        assert_same(tensor.numpy(), expected)


@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_large_strided_array_goes_there_and_back_at_an_odd_offset(device, kind):
    source = np.random.default_rng(0).integers(0, 256, (3001, 4099), np.uint8)[::-1].T
    tensor = device.zeros(source.size + 2, "u1", kind)
    tensor[1:-1].reshape(source.shape).write(source)
    assert_same(tensor.numpy(), np.concatenate([[0], source.ravel(), [0]]).astype("u1"))
    out = np.empty(source.shape, "u1", order="F")
    assert_array_equal(tensor[1:-1].reshape(source.shape).numpy(out), source)


@pytest.mark.parametrize("count", [5, 3_000_001])
def test_storage_is_copied_between_devices_too(device, backend, count):
    expected = np.arange(count)
    with hal.open(backend) as twin, open_host() as host:
        tensor = device.put(expected)
        for other in (twin, host, device):
            tensor, source = other.empty(count + 1, expected.dtype, "storage")[1:], tensor
            tensor.copy_from(source)
    assert_same(read(tensor), expected)
