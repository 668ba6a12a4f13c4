"""The transfer manager: trees, bytes, futures and batching."""

import asyncio
import collections
import concurrent.futures
import importlib
import os
import threading

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.testing.comparing import assert_same
from hal.testing.exports import from_dlpack
from hal.testing.watching import function_calls, hook_calls

PATIENCE = 60
MIB = 1 << 20


def sample(offset=0):
    numbers = np.arange(200_000, dtype="i4") + offset
    small = [numbers[:size].astype(dtype) for size, dtype in ((3, "u1"), (0, "f4"), (70, "f8"))]
    return {"small": small, "large": numbers, "0-d": np.array(offset), "name": "text"}


def test_a_device_has_one_manager_whichever_threads_ask_first(device):
    start = threading.Barrier(8)

    def ask(_):
        start.wait()
        return device.transfers

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        (manager,) = set(pool.map(ask, range(8)))
    assert isinstance(manager, hal.TransferManager)
    assert_same(manager.get(manager.put(sample())), sample())


def test_put_fills_existing_tensors_from_arrays_and_tensors(device):
    tensors, tree = device.put(sample()), sample(5)
    assert device.put({**tree, "large": tree["large"].astype(">i4")}, out=tensors) is tensors
    assert_same(device.get(tensors), tree)
    device.put(device.put(sample(9)), out=tensors)
    assert_same(device.get(tensors), sample(9))


def test_small_leaves_go_to_scattered_slices_and_spare_their_neighbours(device):
    expected = [np.zeros(200, "u1"), np.zeros(200, "u1")]
    tensors = [device.zeros(200, "u1", kind) for kind in ("device", "host")]
    parts = [(i % 2, slice(at, at + i % 7)) for i, at in enumerate(range(190, 0, -9))]
    for number, (which, part) in enumerate(parts):
        expected[which][part] = number + 1
    slices = [tensors[which][part] for which, part in parts]
    device.put([expected[which][part].copy() for which, part in parts], out=slices)
    assert_same(device.get(tensors), expected)
    assert_same(device.get(slices), [expected[which][part] for which, part in parts])


BAD_TARGETS = {
    "d.zeros(4, 'i4')": (ValueError, r"out\['b'\] is int32 \(4,\), but tree\['b'\] is int32 \(3,"),
    "d.zeros(3, 'i8')": (ValueError, r"out\['b'\] is int64 \(3,\), but tree\['b'\] is int32"),
    "[d.zeros(3, 'i4')]": (ValueError, r"out\['b'\] is a list of 1 where an array is needed"),
    "np.zeros(3, 'i4')": (TypeError, r"out\['b'\] must be a Tensor"),
    "d.zeros(3, 'i4', 'storage')": (ValueError, r"out\['b'\] is of kind 'storage'"),
    "freed": (hal.ClosedError, r"out\['b'\].*freed"),
    "whole[:3]": (ValueError, "cannot hold both"),
    "whole[2:5]": (ValueError, r"out\['a'\] and out\['b'\] overlap"),
}


@pytest.mark.parametrize("second", BAD_TARGETS)
def test_a_wrong_target_is_refused_before_anything_is_written(device, second):
    error, message = BAD_TARGETS[second]
    whole, freed = device.zeros(6, "i4"), device.zeros(3, "i4")
    freed.free()
    out = {"a": whole[:3], "b": eval(second, {"np": np, "d": device, **locals()})}
    with pytest.raises(error, match=message):
        device.put({"a": np.ones(3, "i4"), "b": np.ones(3, "i4")}, out=out)
    assert not whole.numpy().any()


def test_raw_bytes_go_into_new_tensors_or_existing_ones_and_come_back(device):
    manager, numbers = device.transfers, np.arange(6, dtype="f4")
    assert_same(manager.put_bytes(b"abc").numpy(), np.frombuffer(b"abc", "u1"))
    assert manager.get_bytes(manager.put_bytes(b"")) == b""
    tensor = manager.put_bytes(numbers.data, out=device.empty((2, 3), "f4"))
    assert_same(tensor.numpy(), numbers.reshape(2, 3))
    assert manager.get_bytes(tensor[1], out=bytearray(12)) == numbers[3:].tobytes()
    with pytest.raises(ValueError, match="out has 24 bytes, but data has 3"):
        manager.put_bytes(b"abc", out=tensor)
    with pytest.raises(ValueError, match="tensor has 24 bytes, but out has 5"):
        manager.get_bytes(tensor, out=bytearray(5))
    with pytest.raises(ValueError, match="read-only"):
        manager.get_bytes(tensor, out=bytes(24))
    with pytest.raises(TypeError, match="bytes or a buffer"):
        manager.put_bytes("text")
    assert manager.get_bytes(tensor) == numbers.tobytes()
    for dtype in (device.empty(0, "bfloat16").dtype, "M8[s]"):
        array = np.arange(6).astype(dtype).reshape(2, 3)
        assert_same(manager.get_bytes(manager.put_bytes(array), np.zeros_like(array)), array)


@pytest.mark.parametrize("nbytes", [40, 3 * MIB])
def test_a_part_of_a_tensors_bytes_is_written_and_read(device, nbytes):
    manager, tensor = device.transfers, device.zeros((nbytes // 4,), "f4")[1:]
    data, expected = np.random.default_rng(0).bytes(nbytes // 2), bytearray(tensor.nbytes)
    assert manager.put_bytes(data, tensor, offset=3) is tensor
    expected[3 : 3 + len(data)] = data
    manager.put_bytes(b"abcdef", tensor, size=2)
    manager.put_bytes(b"uvwxyz", tensor, offset=tensor.nbytes - 5, size=5)
    manager.put_bytes(b"", tensor, offset=tensor.nbytes)
    expected[:2], expected[-5:] = b"ab", b"uvwxy"
    assert manager.get_bytes(tensor) == expected
    assert manager.get_bytes(tensor, offset=7) == expected[7:]
    assert manager.get_bytes(tensor, size=7) == expected[:7]
    assert manager.get_bytes(tensor, bytearray(5), offset=1) == expected[1:6]
    assert manager.get_bytes(tensor, bytearray(b"....."), offset=1, size=2) == b"b\0..."
    assert manager.get_bytes(manager.put_bytes(b"abcdef", size=4)) == b"abcd"


@pytest.mark.parametrize(
    ("part", "error", "message"),
    [
        ({"offset": 5}, ValueError, "4 bytes at offset 5 go past the end of .*, which has 8"),
        ({"offset": 9, "size": 0}, ValueError, "0 bytes at offset 9 go past"),
        ({"size": 5}, ValueError, "size is 5, but .* has only 4 bytes"),
        ({"offset": -1}, ValueError, "offset"),
        ({"size": -1}, ValueError, "size"),
        ({"offset": 1.0}, TypeError, "offset"),
    ],
)
def test_a_part_that_is_not_there_is_refused(device, part, error, message):
    tensor = device.zeros(8, "u1")
    for transfer in (
        lambda: device.transfers.put_bytes(b"abcd", tensor, **part),
        lambda: device.transfers.get_bytes(tensor, bytearray(4), **part),
    ):
        with pytest.raises(error, match=message):
            transfer()
    assert not tensor.numpy().any()


def test_put_async_takes_its_source_at_once_and_completes_after_the_streams_work(device, hold):
    stream, tree = device.stream(), sample()
    release = hold(stream)
    future = device.put_async(tree, stream=stream)
    tree["large"][...] = tree["small"][0][...] = 0
    assert isinstance(future, concurrent.futures.Future)
    assert (future.done(), future.cancel()) == (False, False)
    release()
    assert_same(device.get(future.result(PATIENCE)), sample())


def test_get_async_reads_at_its_place_in_the_order_whatever_happens_next(device, hold):
    stream, tensors = device.stream(), device.put(sample())
    out = sample(-1)
    release = hold(stream)
    device.put(sample(1), out=tensors, stream=stream)
    futures = [
        device.get_async(tensors, stream=stream),
        device.get_async(tensors, out, stream=stream),
    ]
    device.put(sample(2), out=tensors)
    device.free(tensors)
    assert not any(future.done() for future in futures)
    release()
    assert_same(futures[0].result(PATIENCE), sample(1))
    assert futures[1].result(PATIENCE) is out
    assert_same(out, sample(1))


def test_later_work_on_the_stream_does_not_wait_for_get_async(device, hold):
    slow, stream = device.stream(), device.stream()
    tensor, other = device.zeros(4, "u1"), device.zeros(4, "u1")
    release = hold(slow)
    tensor.fill(1, stream=slow)
    future = device.get_async(tensor, stream=stream)
    other.fill(2, stream=stream)
    stream.synchronize(PATIENCE)
    assert not future.done()
    release()
    assert set(future.result(PATIENCE)) == {1}


def test_futures_can_be_awaited(device):
    async def round_trips():
        trees = await asyncio.gather(*(device.put_async(sample(n)) for n in range(3)))
        return [await device.get_async(tree) for tree in trees]

    assert_same(asyncio.run(round_trips()), [sample(n) for n in range(3)])


def test_done_callbacks_get_failures_and_may_use_the_device(device, hold):
    failed, tensor, seen = device.stream(), device.zeros(4, "u1"), []
    done = threading.Semaphore(0)

    def note(future):
        seen.append((type(future.exception()), set(tensor.numpy())))
        done.release()

    release = hold(failed)
    failed.callback(lambda: 1 / 0)
    device.put_async(np.ones(4), stream=failed).add_done_callback(note)
    device.get_async(tensor, stream=failed).add_done_callback(note)
    release()
    assert all(done.acquire(timeout=PATIENCE) for _ in range(2))
    assert seen == [(ZeroDivisionError, {0})] * 2
    assert set(device.get_async(tensor).result(PATIENCE)) == {0}


def test_many_pending_transfers_share_a_substream_and_close_completes_them(device, hold):
    stream, tensor = device.stream(), device.zeros(4, "u4")
    with hook_calls("stream") as streams:
        release, futures = hold(stream), []
        for number in range(50):
            tensor.fill(number, stream=stream)
            futures.append(device.get_async(tensor, stream=stream))
        release()
        futures[-1].result(PATIENCE)
        futures.append(device.get_async(tensor, stream=stream))
        device.close()
    assert [future.result(0)[0] for future in futures] == [*range(50), 49]
    assert len(streams) == 1


def test_transfers_in_a_callback_see_the_work_before_it_and_do_not_deadlock(device, hold):
    stream, tensors, seen = device.stream(), device.put(sample()), []

    def callback():
        seen.extend([device.get(tensors), device.get_async(tensors).result(PATIENCE)])
        seen.append(device.get(device.put_async(sample(7), stream=stream).result(PATIENCE)))

    release = hold(stream)
    device.put(sample(1), out=tensors, stream=stream)
    stream.callback(callback)
    device.put(sample(2), out=tensors, stream=stream)
    release()
    stream.synchronize(PATIENCE)
    assert_same(seen, [sample(1), sample(1), sample(7)])


def test_small_leaves_take_few_copies_and_few_allocations(device):
    tree = [np.full(1000 + index % 3, index, "i4") for index in range(1000)]
    with hook_calls("copy", "alloc") as calls:
        tensors = device.put(tree)
        device.put(tree, out=tensors)
        assert_same(device.get(tensors), tree)
    assert calls.count("copy") <= 16
    assert calls.count("alloc") <= 8


def test_put_and_get_do_work_in_proportion_to_their_leaves(device):
    def calls(leaves):
        tree = {f"leaf {i}": np.ones(4 + i % 3) for i in range(leaves)}
        with function_calls() as counted:
            device.get(device.put(tree, out=device.put(tree)))
        return counted.total()

    assert calls(3000) <= 10.5 * calls(300)


@pytest.mark.parametrize("parts", [np.s_[:, :], np.s_[:-1, :], np.s_[1:, 1:], np.s_[:, 1:]])
def test_put_into_parts_of_small_neighbours_changes_nothing_between_them(device, parts):
    expected = [np.arange(13, dtype="u4"), np.arange(13, dtype="u4")]
    tensors = device.put(expected)
    for array, part in zip(expected, parts):
        array[part] = 99
    targets = [tensor[part] for tensor, part in zip(tensors, parts)]
    device.put([array[part] for array, part in zip(expected, parts)], out=targets)
    assert_same(device.get(tensors), expected)


@pytest.mark.register
def test_a_bundle_is_not_staged_and_may_be_dropped_at_once(device, hold):
    expected = {"odd": np.ones(3, "u1"), "large": np.arange(3 * MIB, dtype="i8")}
    stream, name = device.stream(), f"conformance-{os.getpid()}"
    accepted = []

    class Watcher:
        @hal.plugin.hookimpl(wrapper=True)
        def hal_register(self):
            accepted.append((yield))
            return accepted[-1]

    release = hold(stream)
    with hal.publish(name, expected), hal.plugin.wrap(Watcher()):
        tensors = device.put(hal.attach(name), stream=stream)
    release()
    stream.synchronize(PATIENCE)
    peak, is_mapped = device.pool.peak, inner_of(tensors["large"]).span().block.view is not None
    assert_same(device.get(tensors), expected)
    assert len(accepted) == 1 or is_mapped
    assert peak < 25 * MIB or not any(accepted)  # a driver may decline
    assert name not in [bundle.name for bundle in hal.bundles()]


@pytest.mark.register
def test_a_bundle_is_registered_once_and_only_when_enough_of_it_is_wanted(device):
    expected = [np.full(MIB, index, "u1") for index in range(8)]
    with hal.publish(name := f"conformance-{os.getpid()}", expected):
        arrays = hal.attach(name)
    with hook_calls("register") as calls:
        first = device.put(arrays[0])
        assert not calls
        for _ in range(2):
            assert_same(device.get(device.put(arrays)), expected)
        first.write(arrays[7])
    assert_same(first.numpy(), expected[7])
    assert len(calls) == (inner_of(first).span().block.view is None)
    del arrays
    assert name not in [bundle.name for bundle in hal.bundles()]


@pytest.mark.register
def test_a_reused_slot_is_registered_once_and_may_change_at_once(device):
    tensors = []
    with (
        hal.spawn(importlib.import_module, args=("numpy",)) as worker,
        hook_calls("register") as calls,
    ):
        for value in range(1, 6):
            result = worker.call("full", 4 * MIB, value, "u1")
            tensors.append(device.put(result))
            result[...] = 0
            del result
    assert [set(tensor.numpy()[:: MIB // 2]) for tensor in tensors] == [{1}, {2}, {3}, {4}, {5}]
    assert len(calls) == (inner_of(tensors[0]).span().block.view is None)


def test_a_host_tensor_is_not_staged(device):
    source = device.zeros(8 * MIB, "u1", "host")
    with hook_calls("copy") as copies:
        tensor = device.put(source)
    assert (tensor.kind, len(copies), device.pool.peak) == ("device", 1, 16 * MIB)


def test_a_put_that_does_not_fit_leaves_nothing(device):
    device.pool.limit = 3 * MIB
    with pytest.raises(hal.OutOfMemoryError) as caught:
        device.put([np.ones(5), *(np.ones(MIB, "u1") for _ in range(4))])
    inner_of(device).drain()
    assert (caught.value.__traceback__ is not None, device.pool.in_use) == (True, 0)


def test_mappings_are_matched_by_key_and_an_odd_key_is_named(device):
    tree = {f"layer {n}": {"w": np.full(2, n), "b": np.full(1, -n), "n": n} for n in range(9)}
    flipped = {key: dict(reversed(layer.items())) for key, layer in reversed(tree.items())}
    tensors = device.put(collections.OrderedDict(flipped))
    for layer in tensors.values():
        layer["w"].fill(-1)
    device.put(tree, out=tensors)
    assert_same(dict(device.get(tensors)), flipped)
    tensors["layer 8"]["bias"] = tensors["layer 8"].pop("b")
    with pytest.raises(ValueError, match=r"out\['layer 8'\] lacks the key 'b'"):
        device.put(tree, out=tensors)
    del tree["layer 8"]
    with pytest.raises(ValueError, match="out has the extra key 'layer 8'"):
        device.put(tree, out=tensors)


def test_a_leaf_may_be_another_leafs_target(device):
    a, b = device.put([np.zeros(3), np.ones(3)])
    device.put([a, b], out=[b, a])
    x, y = np.full(3, 7.0), np.empty(3)
    assert_same(device.get([a, x], out=[x, y]), [np.ones(3), np.full(3, 7.0)])
    assert not b.numpy().any()


def test_arrays_of_out_may_interleave_or_be_empty_but_not_overlap(device):
    tensors, whole = device.put([np.ones(3), np.full(3, 2.0)]), np.zeros(6)
    device.get(tensors, out=[whole[::2], whole[1::2]])
    device.get([each[:0] for each in tensors], out=[whole[:0], whole[:0]])
    with pytest.raises(ValueError, match=r"out\[0\] and out\[1\] overlap"):
        device.get(tensors, out=[whole[:3], whole[2:5]])
    assert whole.tolist() == [1, 2] * 3


def test_arrays_of_out_may_not_overlap_across_one_that_lies_between_them(device):
    tensors, whole = device.put([np.full(4, float(number)) for number in range(3)]), np.zeros(12)
    with pytest.raises(ValueError, match=r"out\[0\] and out\[2\] overlap"):
        device.get(tensors, out=[whole[0:8:2], whole[1:9:2], whole[2:10:2]])
    assert not whole.any()
    device.get(tensors, out=list(whole.reshape(4, 3)[::-1].T))
    assert whole.tolist() == [0, 1, 2] * 4


def test_a_bounded_source_is_checked_by_its_real_extent_before_anything_is_written(device):
    bounded, out = device.allocate(hal.TensorSpec(hal.Bounded(5), "f8")), device.put([np.zeros(5)])
    bounded.write(device.put(np.ones(2)))
    with pytest.raises(ValueError, match=r"out\[1\] is float64 \(5,\), but tree\[1\] is .*\(2,\)"):
        device.put([np.ones(5), bounded], out=[*out, device.zeros(5, "f8")])
    assert not out[0].numpy().any()


def test_a_buffer_of_pointers_is_no_place_for_bytes(device):
    with pytest.raises(ValueError, match="plain bytes"):
        device.transfers.get_bytes(device.zeros(2, "i8"), np.zeros(1, [("a", "i8"), ("o", "O")]))


def test_one_failed_read_spoils_no_other(device, hold):
    failed, stream = device.stream(), device.stream()
    bad, good = device.zeros(4, "u1"), device.zeros(4, "u1")
    failed.callback(lambda: 1 / 0)
    bad.fill(1, stream=failed)
    release = hold(stream)
    futures = [device.get_async(tensor, stream=stream) for tensor in (bad, good, bad, good)]
    release()
    assert [type(f.exception(PATIENCE)) for f in futures] == [ZeroDivisionError, type(None)] * 2


@pytest.mark.dlpack
def test_an_export_affects_its_own_leaf_alone(device, hold):
    exported, neighbour = device.allocate([hal.TensorSpec(4, "u1", "host")] * 2)
    array, stream = from_dlpack(exported), device.stream()
    array[...] = 1
    release = hold(stream)
    neighbour.fill(3, stream=stream)
    future = device.get_async(exported, stream=stream)
    array[...] = 2
    release()
    assert set(future.result(PATIENCE)) == {1}


def test_staging_stays_bounded_behind_get_async(device):
    array = np.ones(48 * MIB, "u1")
    tensor = device.put(array)
    future = device.get_async(tensor)
    device.put(array + 1, out=tensor)
    assert (future.result(PATIENCE).max(), tensor.numpy().min()) == (1, 2)
    assert device.pool.peak <= (48 + 24) * MIB
