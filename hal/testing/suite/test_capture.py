"""Capture and replay."""

import numpy as np
import pytest

import hal


def test_captured_commands_run_only_when_replayed_and_see_the_tensors_of_that_time(device):
    stream = device.stream()
    source, middle, target = (device.zeros(6, "u8") for _ in range(3))
    with stream.capture() as capture:
        middle.copy_from(source, stream=stream)
        middle[:2] = 1 << 40  # given no stream, so captured too
        stream.barrier()
        target[1:].copy_from(middle[:-1])
    assert not middle.numpy().any()
    for value, other in ((5, None), (6, device.stream())):
        source.fill(value)
        capture.replay(other)
        source.fill(0)
        assert target.numpy().tolist() == [0, 1 << 40, 1 << 40, value, value, value]


@pytest.mark.kernels
def test_replays_of_dependent_launches_add_up(device, kernels):
    stream, tensor, expected = device.stream(), device.zeros(70, "u4"), 0
    with stream.capture() as capture:
        for increment in range(100):
            stream.launch(kernels["step"], 69, writes=tensor[1:], scalars=[increment])
    kernels["step"].free()
    for other in (None, None, device.stream(), None):
        capture.replay(other)
        for increment in range(100):
            expected = (expected * 3 + increment) % 2**32
    capture.free()
    assert tensor.numpy().tolist() == [0] + [expected] * 69


def test_a_capture_keeps_its_tensors_alive_until_it_is_freed(device):
    stream, source, target = device.stream(), device.put(np.arange(64)), device.zeros(64, np.int64)
    with stream.capture() as capture:
        target.copy_from(source)
    source.free()
    successors = [device.zeros(64, np.int64) for _ in range(3)]
    capture.replay()
    assert target.numpy().tolist() == list(range(64))
    assert not any(each.numpy().any() for each in successors)
    held = device.pool.in_use
    capture.free()
    capture.free()
    assert device.pool.in_use == held - 512
    with pytest.raises(hal.ClosedError, match="capture"):
        capture.replay()


def test_a_replay_can_be_captured(device):
    stream, tensor = device.stream(), device.put(np.arange(5))
    with stream.capture() as shift:
        tensor[1:].copy_from(tensor[:-1])
    with stream.capture() as twice:
        shift.replay()
        shift.replay()
    with stream.capture() as nothing:
        pass
    shift.free()
    nothing.replay()
    twice.replay()
    assert tensor.numpy().tolist() == [0, 0, 0, 1, 2]


REFUSED = [
    "t.numpy()",
    "t.numpy(stream=s)",
    "t.write(np.ones(4, 'u1'))",
    "d.put(np.ones(4))",
    "d.get([t])",
    "s.synchronize()",
    "s.record()",
    "s.wait(event)",
    "s.callback(print)",
    "s.capture().__enter__()",
    "capture.replay()",
]


@pytest.mark.parametrize("expression", REFUSED)
def test_a_capture_refuses_what_involves_the_host(device, expression):
    stream, tensor = device.stream(), device.zeros(4, "u1")
    names = {"np": np, "d": device, "s": stream, "t": tensor, "event": stream.record()}
    with stream.capture() as capture:
        with pytest.raises(RuntimeError, match="capture"):
            eval(expression, {**names, "capture": capture})
        tensor[:2] = 3
        assert not tensor.numpy(stream=device.stream()).any()
    capture.replay()
    assert tensor.numpy().tolist() == [3, 3, 0, 0]


def test_a_capture_that_ends_in_an_error_cannot_be_replayed(device):
    stream, tensor = device.stream(), device.zeros(4, "u1")
    with pytest.raises(IndexError), stream.capture() as capture:  # noqa: PT012
        tensor.fill(1)
        tensor[4] = 1
    with pytest.raises(RuntimeError, match="ended well"):
        capture.replay()
    assert not tensor.numpy(stream=stream).any()


def test_a_replay_on_a_new_stream_recovers_from_a_failed_one(device):
    failed, middle, target = device.stream(), device.empty(4, "u4"), device.empty(4, "u4")
    with failed.capture() as capture:
        middle.fill(4)
        target.copy_from(middle)
    failed.callback(lambda: 1 / 0)
    capture.replay()
    with pytest.raises(ZeroDivisionError):
        target.numpy()
    capture.replay(device.stream())
    assert set(target.numpy()) == {4}
