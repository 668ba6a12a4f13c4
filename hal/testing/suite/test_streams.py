"""Streams, events, callbacks and failures."""

import contextlib
import gc
import threading

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.testing.watching import function_calls

PATIENCE = 60


def values(tensor, stream=None):
    return set(tensor.numpy(stream=stream).tolist())


def test_a_wait_times_out_and_can_be_repeated(device, hold):
    stream = device.stream()
    before = stream.record()
    release = hold(stream)
    tensor = device.zeros(4, "u1", stream=stream)
    after = stream.record()
    before.synchronize(PATIENCE)
    assert (before.done, after.done) == (True, False)
    for wait in (stream.synchronize, after.synchronize):
        with pytest.raises(TimeoutError, match=device.info.id):
            wait(timeout=0.01)
    release()
    after.synchronize(PATIENCE)
    assert after.done
    assert values(tensor) == {0}


def test_an_event_orders_unrelated_work(device, hold):
    first, second, order = device.stream(), device.stream(), []
    release = hold(first)
    first.callback(lambda: order.append("first"))
    second.wait(first.record())
    second.callback(lambda: order.append("second"))
    with pytest.raises(TimeoutError):
        second.synchronize(0.02)
    release()
    second.synchronize(PATIENCE)
    assert order == ["first", "second"]


def test_waiting_for_another_devices_event_does_not_block_the_caller(device, backend, hold):
    source = device.stream()
    with hal.open(backend) as other:
        release, stream = hold(source), other.stream()
        stream.wait(source.record())
        try:
            with pytest.raises(TimeoutError):
                stream.synchronize(0.02)
        finally:
            release()
        stream.synchronize(PATIENCE)


@pytest.mark.parametrize("kind", ["device", "host"])
@pytest.mark.parametrize("count", [8, 3 << 20])
def test_a_callbacks_transfers_come_between_the_work_before_and_after_it(device, hold, kind, count):
    stream, seen = device.stream(), []
    tensor, copy = device.empty(count, "u1", kind), device.empty(count, "u1", kind)

    def callback():
        seen.extend([values(tensor), values(tensor, stream), set(device.get(tensor))])
        tensor.write(np.full(count, 2, "u1"))

    release = hold(stream)
    tensor.fill(1, stream=stream)
    stream.callback(callback)
    copy.copy_from(tensor, stream=stream)
    tensor.write(np.full(count, 3, "u1"), stream=stream)
    release()
    assert (values(copy), values(tensor)) == ({2}, {3})
    assert seen == [{1}] * 3


def test_a_read_on_a_stream_waits_for_its_callbacks(device, hold):
    stream, tensor = device.stream(), device.zeros(4, "u1")
    release = hold(stream)
    stream.callback(lambda: tensor.fill(5))
    threading.Timer(0.02, release).start()
    assert values(tensor, stream) == {5}


def test_a_callback_holds_up_only_the_work_that_depends_on_it(device, hold):
    held, dependent, free = device.stream(), device.stream(), device.stream()
    tensor, copy = device.zeros(8, "u4"), device.zeros(4, "u4")
    release = hold(held)
    tensor[:4].fill(1, stream=held)
    copy.copy_from(tensor[:4], stream=dependent)
    tensor[4:].fill(2, stream=free)
    free.synchronize(PATIENCE)
    assert values(tensor[4:]) == {2}
    with pytest.raises(TimeoutError):
        dependent.synchronize(0.02)
    release()
    assert values(copy) == {1}


def test_a_callback_cannot_wait_for_itself(device, hold):
    stream, later, errors = device.stream(), [], []

    def callback():
        for attempt in (stream.synchronize, later[0].synchronize, device.close):
            with pytest.raises(RuntimeError, match="callback") as caught:
                attempt()
            errors.append(caught.type)
        device.stream().synchronize()

    release = hold(stream)
    stream.callback(callback)
    later.append(stream.record())
    release()
    stream.synchronize(PATIENCE)
    assert len(errors) == 3


def test_the_first_failure_sticks_to_its_stream(device):
    stream, other, ran = device.stream(), device.stream(), []
    early = device.zeros(4, "u1", stream=stream)
    before = stream.record()
    stream.callback(lambda: 1 / 0)
    stream.callback(lambda: ran.append({}["second"]))
    after = stream.record()
    for wait in (stream.synchronize, stream.synchronize, after.synchronize, lambda: after.done):
        with pytest.raises(ZeroDivisionError):
            wait()
    with pytest.raises(ZeroDivisionError):
        early.numpy(stream=stream)
    before.synchronize()
    other.synchronize()
    assert (values(early), ran) == ({0}, [])


def test_a_failure_follows_the_data_until_that_is_overwritten(device):
    failed, reader, waiter = device.stream(), device.stream(), device.stream()
    tensor, copy = device.empty(4, "u1"), device.empty(4, "u1")
    failed.callback(lambda: 1 / 0)
    tensor.fill(1, stream=failed)
    copy.copy_from(tensor, stream=reader)
    waiter.wait(failed.record())
    for wait in (copy.numpy, tensor.numpy, tensor.numpy, reader.synchronize, waiter.synchronize):
        with pytest.raises(ZeroDivisionError):
            wait()
    tensor.write(np.full(4, 2, "u1"))
    copy.fill(3)
    assert (values(tensor), values(copy), values(device.zeros(4, "u1"))) == ({2}, {3}, {0})


def test_a_failure_that_is_known_spares_later_work_on_the_devices_own_stream(device):
    failed, bad, copy = device.stream(), device.empty(4, "u1"), device.empty(4, "u1")
    failed.callback(lambda: 1 / 0)
    bad.fill(1, stream=failed)
    with pytest.raises(ZeroDivisionError):
        failed.synchronize()
    copy.copy_from(bad)
    assert values(device.zeros(4, "u1")) == {0}
    with pytest.raises(ZeroDivisionError):
        copy.numpy()


@pytest.mark.kernels
@pytest.mark.parametrize("captured", [False, True])
def test_neither_a_kernel_nor_a_barrier_makes_a_failed_tensor_good(device, kernels, captured):
    failed, tensors = device.stream(), [device.zeros(4, "u4") for _ in range(2)]
    failed.callback(lambda: 1 / 0)
    for tensor in tensors:
        tensor.fill(1, stream=failed)
    for tensor in tensors:
        stream = device.stream()
        with stream.capture() if captured else contextlib.nullcontext() as capture:
            if tensor is tensors[0]:
                stream.launch(kernels["step"], 4, writes=tensor, scalars=[1])
            else:
                stream.barrier(tensor)
        if captured:
            capture.replay()
        with pytest.raises(ZeroDivisionError):
            tensor.numpy()


def test_a_failure_says_where_it_was_raised_and_keeps_nothing_alive(device):
    class PickyError(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.code = code

    def job():
        stream, tensor = device.stream(), device.empty(1000, "u1")

        def misbehave():
            raise PickyError(code=len([stream, tensor]))

        stream.callback(misbehave)
        tensor.fill(1, stream=stream)
        with pytest.raises(PickyError, match=r"(?s)code 2.*in misbehave") as caught:
            tensor.numpy()
        assert caught.value.code == 2

    job()
    inner_of(device).drain()
    gc.collect()
    assert (device.pool.in_use, len(inner_of(device).timelines)) == (0, 1)


def test_a_callback_has_its_place_in_the_order_of_other_devices_too(device, backend, hold):
    with hal.open(backend) as other:
        here, there = device.stream(), other.stream()
        tensor, copy, seen = other.zeros(4, "u1"), other.zeros(4, "u1"), []
        release = hold(here)
        here.callback(lambda: (seen.append(values(tensor)), tensor.fill(1)))
        there.wait(here.record())
        copy.copy_from(tensor, stream=there)
        tensor.fill(2, stream=there)
        release()
        there.synchronize(PATIENCE)
        assert (seen, values(copy), values(tensor)) == ([{0}], {1}, {2})


def test_holding_commands_back_takes_work_in_proportion_to_their_number(device, hold):
    def calls(count):
        held, other, tensor = device.stream(), device.stream(), device.empty(2 * count, "u4")
        release = hold(held)
        with function_calls() as counted:
            for index in range(count):
                tensor[index].fill(1, stream=held)
                tensor[count + index].fill(2, stream=other)
        release()
        held.synchronize(PATIENCE)
        return counted.total()

    assert calls(800) < 12 * calls(100)


def test_closing_runs_the_callbacks_that_are_queued(device):
    stream, seen = device.stream(), []
    tensor = device.zeros(3 << 20, "u1", stream=stream)
    stream.callback(lambda: seen.append(values(tensor)))
    device.close()
    assert seen == [{0}]


def test_a_dropped_streams_work_and_events_go_on(device, hold):
    stream, tensor = device.stream(), device.zeros(4, "u1")
    release = hold(stream)
    tensor.fill(6, stream=stream)
    event = stream.record()
    del stream
    other = device.stream()
    other.wait(event)
    release()
    other.synchronize(PATIENCE)
    event.synchronize()
    assert values(tensor) == {6}


def test_a_chain_through_many_streams_keeps_its_order(device):
    tensors = [device.zeros(4, "u4") for _ in range(2)]
    tensors[0].fill(7)
    for index in range(300):
        tensors[~index % 2].copy_from(tensors[index % 2], stream=device.stream())
        tensors[index % 2].fill(0)
    assert [values(tensor) for tensor in tensors] == [{7}, {0}]


def test_a_read_never_sees_half_of_another_threads_command(device):
    tensor, stop = device.zeros(1000, "u4"), threading.Event()

    def churn():
        stream = device.stream()
        for number in range(10**9):
            tensor.fill(number, stream=stream)
            stream.synchronize()
            if stop.is_set():
                return

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        assert {len(values(tensor)) for _ in range(30)} == {1}
    finally:
        stop.set()
        thread.join()
