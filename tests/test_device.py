"""Tensors and streams, on the real backend and on a simulated one that runs work late."""

import collections
import concurrent.futures
import gc
import random
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hal
from support.processes import forked, wait_until
from support.trees import Point, assert_same

GRID = np.arange(12, dtype=np.int32).reshape(3, 4)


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
    with hal.open("shm") as other:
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
    "t[::2]": (ValueError, "step"),
    "t[0, 1]": (TypeError, "one int or one slice"),
    "t.numpy(out=[])": (TypeError, "NumPy array"),
    "t.fill(1, stream=0)": (TypeError, "stream"),
    "t.fill(1, stream=hal.open('shm').stream())": (ValueError, "another open device"),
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


@pytest.mark.parametrize("seed", range(20))
def test_commands_on_several_streams_behave_as_if_in_program_order(device, seed):
    chance = random.Random(seed)
    streams = [None, device.stream(), device.stream()]
    arrays = [np.zeros(8, np.int64) for _ in range(4)]
    tensors = [device.zeros(8, np.int64, kind) for kind in ("device", "device", "host", "host")]
    for number in range(1, 150):
        i, j, stream = chance.randrange(4), chance.randrange(4), chance.choice(streams)
        to, start = (slice(at, at + 4) for at in chance.choices(range(5), k=2))
        match chance.choices(["fill", "write", "copy", "read", "renew"], [3, 2, 6, 1, 1])[0]:
            case "fill":
                arrays[i][to] = number
                tensors[i][to].fill(number, stream=stream)
            case "write":
                arrays[i][to] = -number
                tensors[i][to].write(arrays[i][to], stream=stream)
            case "copy":
                arrays[i][to] = arrays[j][start].copy()
                tensors[i][to].copy_from(tensors[j][start], stream=stream)
            case "read":
                assert_same(tensors[i].numpy(stream=stream), arrays[i])
            case "renew":
                tensors[i] = device.put(tensors[i], stream=stream)
    assert_same(device.get(tensors), arrays)


def test_threads_share_a_device(device):
    def work(number):
        for _ in range(30):
            copy = device.empty(100, np.int64)
            copy.copy_from(device.put(np.full(100, number)), stream=device.stream())
            assert set(copy.numpy()) == {number}

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_put_does_work_in_proportion_to_its_leaves(device):
    def function_calls(leaves):
        tree = {f"leaf {i}": np.ones(4 + i % 3) for i in range(leaves)}
        events = collections.Counter()
        sys.setprofile(lambda frame, event, argument: events.update([event]))
        try:
            device.put(tree)
        finally:
            sys.setprofile(None)
        return events["call"] + events["c_call"]

    assert function_calls(10_000) <= 10.5 * function_calls(1000)


def test_an_event_orders_unrelated_work(lazy):
    device, _ = lazy
    first, second, tensor = device.stream(), device.stream(), device.empty(4, "u1", kind="host")
    tensor.fill(5, stream=first)
    second.wait(first.record())
    memory = tensor._claim.block.memory.view
    assert set(memory) != {5}
    second.synchronize()
    assert set(memory) == {5}


def test_a_wait_can_time_out_and_be_repeated(lazy):
    device, backend = lazy
    stream = device.stream()
    tensor = device.zeros(4, "u1", stream=stream)
    backend.stalled = True
    with pytest.raises(TimeoutError, match="lazy:0"):
        stream.synchronize(timeout=0.01)
    backend.stalled = False
    stream.record().synchronize()
    assert not tensor.numpy().any()


def test_dropped_tensors_streams_and_devices_are_released(lazy):
    device, backend = lazy
    stream = device.stream()
    device.get(device.put([GRID, np.ones(100_000)], stream=stream))
    del stream
    device.stream().synchronize()
    assert (len(backend.memory), len(backend.streams)) == (0, 1)

    other = hal.open("lazy:1")
    other_backend = other._context.hooks.hal_alloc.__self__
    tensor = other.put(GRID)
    del other
    assert_same(tensor.numpy(), GRID)
    del tensor
    gc.collect()
    assert other_backend.closed


def test_a_full_device_waits_for_pending_frees_before_it_gives_up(lazy):
    device, backend = lazy
    backend.capacity = 1000
    device.zeros(800, "u1").free()
    kept = device.empty(800, "u1")
    with pytest.raises(hal.OutOfMemoryError):
        device.empty(800, "u1")
    kept.fill(1)


def test_a_structured_scalar_does_not_follow_its_source(device):
    records = np.ones(1, "i4,f4")
    tree = device.put([records[0]])
    records[0] = 0
    assert tree[0].tolist() == (1, 1.0)


def test_one_small_leaf_does_not_keep_a_whole_tree_alive(lazy):
    device, backend = lazy
    kept = device.put([np.ones(6000) for _ in range(200)])[100]
    device.get(device.zeros(1, "u1"))
    device.stream().synchronize()
    assert sum(memory.nbytes for memory in backend.memory) <= 1 << 20
    assert kept.numpy().sum() == 6000


def test_a_thread_that_waits_on_the_device_holds_up_no_other(lazy):
    device, backend = lazy
    tensor, backend.stalled = device.zeros(4, "u1"), True
    reader = threading.Thread(target=tensor.numpy)
    reader.start()
    wait_until(lambda: len(backend.memory) == 2)  # its staging buffer
    device.stream().synchronize(timeout=30)
    assert reader.is_alive()
    backend.stalled = False
    reader.join()


def test_closing_in_the_middle_of_a_command_as_a_signal_handler_might(lazy):
    device, backend = lazy

    class Handler:
        @hal.plugin.hookimpl
        def hal_fill(self):
            device.close()

    with hal.plugin.wrap(Handler()):
        tensor = device.zeros(4, "u1")
    assert tensor.freed
    device.close()
    assert backend.closed


def test_a_child_forked_during_another_threads_command_can_use_the_host_device():
    inside, release = threading.Event(), threading.Event()

    class Slow:
        @hal.plugin.hookimpl
        def hal_fill(self):
            inside.set()
            release.wait()

    with hal.open("shm") as device, hal.plugin.wrap(Slow()):
        tensor = device.put(GRID)
        thread = threading.Thread(target=device.zeros, args=(1, "u1"))
        thread.start()
        inside.wait()
        with forked(lambda: assert_same(tensor.numpy(), GRID)):
            release.set()
        thread.join()
