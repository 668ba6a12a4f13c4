"""Timed events. They are held to the host's clock only by what is certain on any machine."""

import time

import numpy as np
import pytest

import hal

pytestmark = pytest.mark.timing


def test_the_times_between_events_add_up_and_lie_within_the_hosts(device):
    stream, tensor = device.stream(), device.empty(1 << 20, "u4")
    before = time.monotonic()
    first = stream.record(timing=True)
    tensor.fill(1, stream=stream)
    second = stream.record(timing=True)
    tensor.fill(2, stream=stream)
    third = stream.record(timing=True)
    whole = third.elapsed_since(first)
    parts = second.elapsed_since(first), third.elapsed_since(second)
    assert 0 < min(parts) <= whole <= time.monotonic() - before + 1e-3
    assert sum(parts) == pytest.approx(whole, rel=1e-3, abs=2e-6)
    assert (first.elapsed_since(first), third.done) == (0, True)
    assert first.elapsed_since(third) == -whole


def test_an_event_is_timed_when_its_stream_gets_there(device, hold):
    stream = device.stream()
    (first := stream.record(timing=True)).synchronize()
    release = hold(stream)
    second = stream.record(timing=True)
    time.sleep(0.05)
    assert not second.done
    with pytest.raises(TimeoutError):
        second.elapsed_since(first, timeout=0)
    release()
    assert second.elapsed_since(first) >= 0.045


def test_an_event_that_has_been_waited_for_has_been_timed(device):
    stream = device.stream()
    (first := stream.record(timing=True)).synchronize()
    time.sleep(0.05)
    assert stream.record(timing=True).elapsed_since(first) >= 0.045


def test_a_timed_event_does_not_wait_for_later_work_and_orders_other_streams(device, hold):
    stream, other = device.stream(), device.stream()
    tensor = device.zeros(4, "u4", stream=stream)
    first, second = stream.record(timing=True), stream.record(timing=True)
    hold(stream)
    other.wait(second)
    other.synchronize(60)
    assert 0 <= second.elapsed_since(first, timeout=60) < 60
    assert not tensor.numpy(stream=other).any()


def test_events_that_are_kept_hold_their_times_while_thousands_come_and_go(device):
    stream, tensor = device.stream(), device.empty(64, "u4")

    def event():
        tensor.fill(1, stream=stream)
        return stream.record(timing=True)

    kept = [event() for _ in range(300)]
    times = [each.elapsed_since(kept[0]) for each in kept]
    assert (np.diff(times) >= 0).all()
    for _ in range(1000):
        last = event()
    assert last.elapsed_since(kept[0]) >= times[-1]
    assert [each.elapsed_since(kept[0]) for each in kept] == times


def test_only_timed_events_of_one_stream_can_be_compared(device):
    stream = device.stream()
    timed, plain = stream.record(timing=True), stream.record()
    for later, earlier in (timed, plain), (plain, timed):
        with pytest.raises(ValueError, match="timing=True"):
            later.elapsed_since(earlier)
    with pytest.raises(ValueError, match="one stream"):
        device.stream().record(timing=True).elapsed_since(timed)
    with pytest.raises(TypeError, match="an event"):
        timed.elapsed_since(0.0)
    with stream.capture(), pytest.raises(RuntimeError, match="captured"):
        stream.record(timing=True)


def test_a_failure_is_raised_and_so_is_the_closing_of_the_device(device):
    stream = device.stream()
    first, second = stream.record(timing=True), stream.record(timing=True)
    stream.callback(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stream.record(timing=True).elapsed_since(first)
    assert second.elapsed_since(first) >= 0
    device.close()
    with pytest.raises(hal.ClosedError):
        second.elapsed_since(first)
