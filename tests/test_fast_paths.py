"""Each fast path gives what its plain twin does."""

import os

import numpy as np
import pytest
from hal.ipc.message import Message

from hal.testing.comparing import assert_same
from hal.tree import copying, outline, ties
from hal.tree.flatten import Flat
from hal.tree.layout import Layout, views_of
from support.trees import Point

GRID = np.arange(12).reshape(3, 4)


def test_quick_addresses_are_numpys_and_are_in_use():
    for array in (
        GRID,
        GRID[1:],
        GRID[::-1],
        np.empty(0),
        np.frombuffer(b"abc", "u1"),
        GRID[0, 0, ...],
    ):
        assert ties.quick_addresses([array]) == ties.plain_addresses([array])
    assert ties._addresses is ties.quick_addresses


LONE = [GRID, GRID.T, GRID[0], {"a": GRID, 1: GRID[1:]}, {"a": GRID, "b": GRID}, {"a": GRID[:1]}]


@pytest.mark.parametrize("tree", [*LONE, *zip(LONE), ((GRID,),), (GRID, GRID), {"a": 1}, {}])
def test_a_message_is_the_same_whether_its_tree_is_walked_or_not(tree, monkeypatch):
    quick = Message(tree, "tree"), Message(tree, "tree")
    monkeypatch.setattr("hal.ipc.message._ndarray", None)
    monkeypatch.setattr("hal.ipc.message._ONLY_ARRAYS", None)
    walked = Message(tree, "tree")
    for message in quick:
        assert (message.shaped.text, message.values) == (walked.shaped.text, walked.values)
        assert_same(message.arrays, walked.arrays)


def test_a_dict_that_changes_as_it_is_sent_does_not_spoil_later_ones(monkeypatch):
    tree = {"first name": GRID}

    def change_and_walk(*arguments):
        tree["second name"] = tree.pop("first name")
        return Flat(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("hal.ipc.message.Flat", change_and_walk)
        Message(tree, "tree")
    assert b"first name" in Message({"first name": GRID}, "tree").shaped.text


def test_a_key_that_only_equals_a_plain_one_is_refused_though_that_was_sent_before():
    Message({1: GRID}, "tree")
    with pytest.raises(TypeError, match="has the key True"):
        Message({True: GRID}, "tree")


@pytest.mark.parametrize("tree", [GRID, [], (GRID,), {"a": GRID, 1: GRID.T}, Point(GRID, GRID.T)])
def test_the_short_way_to_build_a_tree_equals_the_long_one(tree):
    flat = Flat(tree, "tree")
    assert_same(outline._shortcut(flat.node)(flat.arrays, ()), tree)
    assert_same(outline._assembler(flat.node, None, ())(flat.arrays, ()), tree)


def test_a_wide_container_has_the_structure_that_a_loop_gives():
    arrays = [GRID + i for i in range(9)]
    subclassed = [array.view(np.recarray) for array in arrays]
    assert Flat(arrays, "tree").node == Flat(subclassed, "tree").node


def test_runs_are_the_arrays_that_one_by_one_gives():
    shapes = [shape for shape in [(3,), (), (2, 5), (0,), (32,)] for _ in range(6)] + [(3,), (3,)]
    layout = Layout.of([(np.dtype("i2"), shape) for shape in shapes])
    buffer = np.arange(layout.nbytes // 2, dtype="i2").view("u1")
    plain = [np.ndarray(shape, "i2", buffer, at) for shape, at in zip(shapes, layout.offsets())]
    views = layout.views(buffer)
    assert_same(views, plain)
    assert all(view.flags.c_contiguous for view in views)
    few = [(np.dtype("i2"), shape) for shape in shapes[::8]]
    assert_same(views_of(few, buffer), Layout.of(few).views(buffer))


@pytest.mark.parametrize("shape", [(9_000_001,), (1, 3, 3_000_001), (3001, 3003)])
@pytest.mark.parametrize("transpose", [False, True])
def test_a_copy_by_several_threads_equals_one_by_a_single_thread(monkeypatch, shape, transpose):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    source = np.random.default_rng(0).integers(256, size=shape, dtype="u1")
    source = source.T if transpose else source
    assert_same(copying.copy_of(source), source.copy())


@pytest.mark.parametrize("fast", [True, False])
def test_small_transfers_give_the_same_with_the_tray_and_without(lazy, monkeypatch, fast):
    device, _ = lazy
    if not fast:
        monkeypatch.setattr("hal.device.staging._SMALL_BYTES", 0)
    streams, chance = [device.stream(), device.stream()], np.random.default_rng(0)
    arrays = [chance.integers(0, 99, (size, 3), "i2")[::-1] for size in range(1, 5000, 40)]
    tensors = [device.empty(array.shape, array.dtype) for array in arrays]
    trays = set()
    for index, (tensor, array) in enumerate(zip(tensors, arrays)):
        tensor.write(array, stream=streams[index % 2])
        trays.add(device._context.tray)
    assert len(trays - {None}) > 1 if fast else trays == {None}
    assert_same([tensor.numpy() for tensor in tensors], arrays)


def test_a_small_read_is_done_again_if_the_tray_was_reused_meanwhile(lazy):
    device, _ = lazy
    tensor, other = device.put(np.arange(9)), device.empty(32 << 10, "u1")
    wait = device._context.wait

    def wait_and_interfere(*arguments):
        monkeypatch.undo()
        wait(*arguments)
        for _ in range(9):
            other.write(np.ones(32 << 10, "u1"))
            other[:1].numpy()

    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(device._context, "wait", wait_and_interfere)
    assert_same(tensor.numpy(), np.arange(9))


def test_put_lays_small_leaves_out_the_same_in_one_go_and_leaf_by_leaf(lazy):
    device, _ = lazy
    tree = [np.arange(size).astype(dtype) for size in (0, 1, 7, 999) for dtype in ("u1", ">f4")] * 2
    tree = [array.copy() for array in tree * 300]
    fast, plain = device.put(tree), device.put(tree, keep_order=True)
    assert [(t._offset, t.spec) for t in fast] == [(t._offset, t.spec) for t in plain]
    assert_same(device.get(fast), device.get(plain))


@pytest.mark.parametrize("count", range(1, 8))
def test_a_call_whose_shapes_change_gives_its_arrays_however_they_are_read(shared_worker, count):
    for rows in (3, 1, 0, 3, 3, 20_000, 2):
        arrays = [np.full((rows, 1 + n % 2), n, "i2f8"[n // 6 * 2 :][:2]) for n in range(count)]
        for tree in (arrays, dict(enumerate(arrays)), arrays[0]):
            assert_same(shared_worker.call("echo", tree), tree)
