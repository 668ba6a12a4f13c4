"""Tensors in calls: lent as arguments, and copied on the device as results."""

import time

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.testing.comparing import assert_same

pytestmark = pytest.mark.export
#: A small tensor is always copied for a loan. A large one moves, and is then lent where it lies.
SIZES = [10, 1 << 18]


def lend_twice(borrower, tensor):
    for _ in range(2):
        borrower.call("keep", tensor)
    return tensor


def test_a_loan_follows_queued_work_and_the_borrowers_writes_come_back(device, borrower):
    for kind in ("device", "host"):
        for count in SIZES:
            tensor = device.empty(count + 2, "u4", kind)
            tensor.fill(99)
            for value in range(0, 8, 2):
                tensor[1:-1].fill(value, stream=device.stream())
                assert set(borrower.call("swap", tensor[1:-1], value + 1)) == {value}
                assert tensor.numpy().tolist() == [99, *[value + 1] * count, 99]


def test_a_view_with_strides_is_lent_and_what_is_between_its_items_is_kept(device, borrower):
    for rows in (4, 1 << 14):
        array = np.arange(rows * 8, dtype="u4").reshape(rows, 8)
        tensor = device.put(array)
        for value in range(3):
            assert_same(borrower.call("swap", tensor[::-2, 1:5], value), array[::-2, 1:5].copy())
            array[::-2, 1:5] = value
            assert_same(tensor.numpy(), array)
        assert_same(borrower.call("echo", tensor[:, 3]).numpy(), array[:, 3].copy())


def test_a_tensor_whose_native_handle_has_been_given_out_stays_where_it_is(device, borrower):
    if "hal_native_memory" not in inner_of(device).hooks.present:
        assert not hasattr(device.empty(1, "u4"), "native")
        return
    tensor = device.zeros(SIZES[-1], "u4")
    native = tensor.native
    for value in range(3):
        assert set(borrower.call("swap", tensor, value + 1)) == {value}
    assert tensor.native == native


def test_a_tensor_arrives_with_its_spec_on_the_same_device(device, borrower):
    values = np.arange(6, dtype="f2").reshape(2, 3)
    specs = [
        hal.TensorSpec((2, 3), "f2", "storage", "C"),
        hal.TensorSpec((2, 3), "f2", "host", "F"),
        hal.TensorSpec((hal.Bounded(5), 3), "f2", order="C"),
    ]
    tensors = device.put([device.put(values), values, values], out=device.allocate(specs))
    for tensor in [*tensors, device.zeros((0, 3), "S2"), device.zeros((), "bfloat16")]:
        expected = device.get(device.put(tensor))
        name, spec, found = borrower.call("describe", tensor)
        assert (name, spec) == (device.info.id, repr(tensor.spec))
        assert_same(found, expected)
        returned = borrower.call("echo", tensor)
        assert (returned.device, returned.spec) == (device, tensor.spec)
        assert_same(device.get(device.put(returned)), expected)


def test_a_repeated_loan_copies_nothing_and_none_passes_through_the_host(device, borrower):
    tensor, between = device.zeros(SIZES[1], "u4"), []

    class Watcher:
        @hal.plugin.hookimpl(wrapper=True)
        def hal_copy(self, source, target):
            between.append((source.view is None, target.view is None))
            return (yield)

    is_unmapped = inner_of(tensor).span().block.memory.view is None
    with hal.plugin.wrap(Watcher()):
        lend_twice(borrower, tensor)
        assert len(between) == 3  # there and back, and then the move
        lend_twice(borrower, tensor)
    assert len(between) == 3
    assert not is_unmapped or set(between) == {(True, True)}


def test_overlapping_tensors_still_overlap_for_the_borrower(device, borrower):
    for count in SIZES:
        tensor = device.zeros(count, "u4")
        for value in (1, 2, 3):
            assert borrower.call("fill_then_read", tensor[4:], tensor[2:6], value).tolist() == [
                0,
                0,
                value,
                value,
            ]


def test_the_lenders_later_commands_wait_for_the_reply(device, borrower, tmp_path):
    for count in SIZES:
        tensor, copy = lend_twice(borrower, device.zeros(count, "u4")), device.empty(count, "u4")
        future = borrower.submit("swap", tensor, 1, str(gate := tmp_path / str(count)))
        copy.copy_from(tensor, stream=(stream := device.stream()))
        tensor.fill(2)
        with pytest.raises(TimeoutError):
            stream.synchronize(0.02)
        gate.touch()
        assert (set(tensor.numpy()), set(copy.numpy()), set(future.result())) == ({2}, {1}, {0})


def test_a_tensor_that_a_capture_holds_is_still_the_one_replayed(device, borrower):
    tensor, stream = device.zeros(SIZES[1], "u4"), device.stream()
    with stream.capture() as capture:
        tensor.fill(5)
    lend_twice(borrower, tensor)
    capture.replay()
    assert set(borrower.call("swap", tensor, 6)) == {5}
    assert set(tensor.numpy()) == {6}


def test_results_are_the_callers_own_and_outlive_the_worker(device, borrower):
    results = [
        borrower.call("doubled", device.put(np.full((2, n), n, "i4"))) for n in (1, 70_000, 3)
    ]
    borrower.close()
    assert [set(each["result"].numpy().ravel()) for each in results] == [{2}, {140_000}, {6}]
    assert results[2]["tied"] is results[2]["result"]
    assert results[2]["row"].numpy().tolist() == [6] * 3


def test_a_loan_ends_with_the_call_and_brings_the_borrowers_failure(device, borrower):
    tensor = device.zeros(4, "u4")
    borrower.call("keep", tensor)
    with pytest.raises(hal.RemoteError, match="only lent"):
        borrower.call("use_kept")
    with pytest.raises(ZeroDivisionError):
        borrower.call("fail_late", tensor)
    borrower.call("swap", tensor, 2)
    assert set(borrower.call("swap", tensor, 3)) == {2}


def test_the_lenders_failure_is_raised_before_the_call(device, borrower):
    tensor, stream = device.zeros(4, "u4"), device.stream()
    stream.callback(lambda: 1 / 0)
    tensor.fill(1, stream=stream)
    with pytest.raises(ZeroDivisionError):
        borrower.call("keep", tensor)
    tensor.free()
    with pytest.raises(hal.ClosedError, match=r"arguments\[0\]"):
        borrower.call("keep", tensor)


def test_a_tensor_outlives_its_borrower_and_goes_to_the_next(device, borrower):
    tensors = [lend_twice(borrower, device.zeros(count, "u4")) for count in SIZES]
    dying = borrower.submit("die", tensors[1])
    waiting = borrower.submit("swap", tensors[0], 4)
    assert isinstance(dying.exception(), hal.WorkerDiedError)
    tensors[1].fill(3)
    assert set(borrower.call("swap", tensors[1], 4)) == {3}
    assert set(waiting.result()) == {0}
    assert [set(tensor.numpy()) for tensor in tensors] == [{4}, {4}]


def test_lent_memory_goes_back_once_the_borrower_has_let_go(device, borrower):
    for count in SIZES:
        lend_twice(borrower, device.zeros(count, "u4")).free()
    deadline = time.monotonic() + 30
    while device.pool.trim() or device.pool.in_use:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_device_may_close_before_its_borrower_does(device, backend, borrower):
    with hal.open(backend) as other:
        lend_twice(borrower, other.zeros(SIZES[1], "u4"))
    assert set(borrower.call("swap", device.zeros(4, "u4"), 1)) == {0}
