"""The quicker ways in which small arrays reach a device give what the general way does."""

import numpy as np
import pytest

from hal._facade import inner_of
from hal.testing.comparing import assert_same


@pytest.mark.parametrize("fast", [True, False])
def test_small_transfers_give_the_same_with_the_staging_buffer_and_without(lazy, monkeypatch, fast):
    device, _ = lazy
    if not fast:
        monkeypatch.setattr("hal.engine.staging._SMALL_BYTES", 0)
    streams, chance = [device.stream(), device.stream()], np.random.default_rng(0)
    arrays = [chance.integers(0, 99, (size, 3), "i2")[::-1] for size in range(1, 5000, 40)]
    tensors = [device.empty(array.shape, array.dtype) for array in arrays]
    buffers = set()
    for index, (tensor, array) in enumerate(zip(tensors, arrays)):
        tensor.write(array, stream=streams[index % 2])
        buffers.add(inner_of(device).staging)
    assert len(buffers - {None}) > 1 if fast else buffers == {None}
    assert_same([tensor.numpy() for tensor in tensors], arrays)


def test_a_small_read_is_done_again_if_the_staging_buffer_was_reused_meanwhile(lazy):
    device, _ = lazy
    tensor, other = device.put(np.arange(9)), device.empty(32 << 10, "u1")
    wait = inner_of(device).wait

    def wait_and_interfere(*arguments):
        monkeypatch.undo()
        wait(*arguments)
        for _ in range(9):
            other.write(np.ones(32 << 10, "u1"))
            other[:1].numpy()

    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(inner_of(device), "wait", wait_and_interfere)
    assert_same(tensor.numpy(), np.arange(9))


def test_put_lays_small_leaves_out_the_same_in_one_go_and_leaf_by_leaf(lazy):
    device, _ = lazy
    tree = [np.arange(size).astype(dtype) for size in (0, 1, 7, 999) for dtype in ("u1", ">f4")] * 2
    tree = [array.copy() for array in tree * 300]
    fast, plain = device.put(tree), device.put(tree, keep_order=True)
    assert [(inner_of(t).offset, t.spec) for t in fast] == [
        (inner_of(t).offset, t.spec) for t in plain
    ]
    assert_same(device.get(fast), device.get(plain))
