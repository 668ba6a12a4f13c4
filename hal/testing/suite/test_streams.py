"""Streams, events, callbacks and failures."""

import threading

import numpy as np
import pytest

import hal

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
