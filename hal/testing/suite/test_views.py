"""Views with strides, changes of order, and conversions. NumPy says what is right."""

import itertools

import numpy as np
import pytest

import hal
from hal.testing.comparing import assert_same

CUBE = np.arange(5 * 6 * 7).reshape(5, 6, 7)
VIEWS = [
    "t[:, 1:3]",
    "t[2, :, 3]",
    "t[1, 2, 3, ...]",
    "t[::2, ::-1, 1::3]",
    "t[..., None, -1]",
    "t[:, 4:2]",
    "t.T",
    "t.transpose(1, 0, 2)[1:, ::-2]",
    "t.T[2].T",
]
NUMBERS = ["?", "i1", "u1", "i2", "u4", "i8", "u8", "f2", "bfloat16", "f4", "f8", "c8"]


def view(text, whole):
    return eval(text, {"t": whole})


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16", "u1,u2"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_view_is_read_filled_and_assigned_as_in_numpy(device, dtype, order):
    array = CUBE.astype(dtype, order)
    tensor = device.allocate(hal.TensorSpec(array.shape, dtype, order=order))
    tensor.write(array)
    for number, text in enumerate(VIEWS):
        part, expected = view(text, tensor), view(text, array)
        assert (part.shape, part.ndim, part.size) == (expected.shape, expected.ndim, expected.size)
        assert_same(np.asarray(part.numpy(), order="C"), expected.copy())
        part.fill(value := np.array(number).astype(dtype)[()])
        expected[...] = value
        assert_same(np.asarray(tensor.numpy(), order="C"), array.copy())
        values = np.array(view(text, CUBE) + number).astype(dtype)
        part[...] = device.put(values) if number % 2 else values
        expected[...] = values
        assert_same(np.asarray(tensor.numpy(), order="C"), array.copy())


@pytest.mark.parametrize(
    ("target", "source"),
    [("t[:, ::2]", "t[:, 1::2]"), ("t[:, 1:]", "t[:, :-1]"), ("t", "t.T"), ("t", "t[::-1, ::-1]")],
)
def test_views_of_one_tensor_may_be_copied_to_each_other(device, target, source):
    array = np.arange(64, dtype="i2").reshape(8, 8)
    tensor = device.put(array)
    view(target, tensor).copy_from(view(source, tensor))
    view(target, array)[...] = view(source, array).copy()
    assert_same(tensor.numpy(), array)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((700, 530), (1, 0)),
        ((3, 150, 310), (1, 2, 0)),
        ((150, 310, 3), (2, 0, 1)),
        ((2, 3, 2, 3, 2, 3, 2, 3), (7, 0, 6, 1, 5, 2, 4, 3)),
    ],
)
def test_a_copy_takes_any_order(device, shape, axes):
    array = np.arange(np.prod(shape), dtype="u4").reshape(shape)
    tensor = device.put(array)
    assert_same(tensor.transpose(axes).copy("C").numpy(), array.transpose(axes).copy())
    arranged = tensor.copy(axes)
    assert arranged.spec.order == axes
    assert_same(arranged.copy("C").numpy(), array)


@pytest.mark.parametrize("source", NUMBERS)
def test_astype_converts_as_numpy_does(device, source):
    array = np.array([0, 1, 2.5, 3.5, 77.3, 127, 0.25, 100]).astype(source).reshape(2, 4)
    tensor = device.put(array)
    # A backend may compile for each pair, so each source meets a third of the targets.
    targets = ["?", "c16"] if source == "c8" else NUMBERS[NUMBERS.index(source) % 3 :: 3]
    for target in targets:
        assert_same(tensor.T.astype(target, "C").numpy(), array.T.astype(target, "C"))


@pytest.mark.parametrize(
    ("source", "target"),
    [("f8", "f2"), ("f8", "f4"), ("f4", "bfloat16"), ("f2", "f8"), ("i8", "f4"), ("i8", "i1")],
)
def test_astype_rounds_and_overflows_as_numpy_does(device, source, target):
    chance = np.random.default_rng(0)
    if source == "i8":
        array = chance.integers(-(2**63), 2**63, 5000) >> chance.integers(0, 63, 5000)
    else:
        spread = chance.normal(size=5000) * 2.0 ** chance.integers(-28, 18, 5000)
        array = np.append(spread, [np.inf, -np.inf, np.nan, -0.0, 2049, 2051, 257, 1e300])
    with np.errstate(all="ignore"):
        expected = (array := array.astype(source)).astype(target)
    found = device.put(array).astype(target).numpy()
    np.testing.assert_array_equal(found.astype("f8"), expected.astype("f8"))


def test_views_are_copied_and_filled_in_a_capture(device):
    stream, tensor = device.stream(), device.zeros((4, 4), "u4")
    out = device.empty((4, 2), "u4")
    with stream.capture() as capture:
        tensor[:, 0] = 7
        out.copy_from(tensor.T[:, ::2])
    for start in (0, 100):
        tensor.write(array := np.arange(start, start + 16, dtype="u4").reshape(4, 4))
        capture.replay()
        array[:, 0] = 7
        assert_same(out.numpy(), array.T[:, ::2].copy())


def test_interleaved_views_are_written_from_several_streams(device):
    tensor, streams = device.zeros((300, 3), "u1"), [device.stream() for _ in range(3)]
    for value, column in itertools.product(range(5), range(3)):
        tensor[:, column].fill(10 * value + column, stream=streams[(column + value) % 3])
    assert_same(tensor.numpy(), np.tile(np.array([40, 41, 42], "u1"), (300, 1)))


def test_a_tree_is_put_into_interleaved_views_but_not_into_overlapping_ones(device):
    tensor, columns = device.zeros((4, 2), "i4"), np.arange(8, dtype="i4").reshape(2, 4)
    device.put(list(columns), out=[tensor[:, 0], tensor[:, 1]])
    assert_same(device.get([tensor[:, 1], tensor.T]), [columns[1].copy(), columns])
    with pytest.raises(ValueError, match="overlap"):
        device.put([columns[0], columns[0, :2]], out=[tensor[:, 0], tensor[1]])


def test_small_conveniences(device):
    full = device.full((2, 3), 2.5, "f4")
    assert_same(full.numpy(), np.full((2, 3), 2.5, "f4"))
    assert device.full(2, True).dtype == bool
    assert full[0].transpose(*np.argsort([5])).shape == (3,)
    assert (full[1, 2].item(), type(device.full(1, 3).item())) == (2.5, int)
    like = device.empty_like(full.copy("F"), "i1")
    assert (like.shape, like.dtype, like.strides) == ((2, 3), np.int8, (1, 2))
    assert device.empty_like(np.zeros((4, 1), "u2")).spec.bounds == (4, 1)


def test_synchronize_waits_for_every_stream_and_raises_a_failure(device, hold):
    stream, seen = device.stream(), []
    release = hold(stream)
    stream.callback(lambda: seen.append(1))
    with pytest.raises(TimeoutError):
        device.synchronize(timeout=0.01)
    release()
    device.synchronize()
    assert seen == [1]
    stream.callback(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        device.synchronize()


REFUSED = {
    "t[0, 0, 0]": (IndexError, "for 3 axes"),
    "t[:, 4]": (IndexError, "along axis 1"),
    "t[[0, 1]]": (TypeError, "ints, slices"),
    "t[..., ...]": (IndexError, "one ellipsis"),
    "t[::0]": (ValueError, "zero"),
    "t.transpose(0)": (ValueError, "each of the tensor's 2 axes"),
    "t.T.reshape(12)": (ValueError, r"\.copy\("),
    "t.item()": (ValueError, "one item"),
    "t.view('c8').astype('f4')": (TypeError, "imaginary"),
    "t[:, 1].copy_from(t[0])": (ValueError, "must be the same"),
}


@pytest.mark.parametrize("text", REFUSED)
def test_what_a_view_cannot_be_is_refused(device, text):
    with pytest.raises(REFUSED[text][0], match=REFUSED[text][1]):
        view(text, device.zeros((3, 4), "f4"))
