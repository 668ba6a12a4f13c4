"""Past a stated limit, the refusal names it, and nothing large is made first."""

import os
import struct
import tracemalloc

import numpy as np
import pytest

import hal
from hal._native.terms import MAX_ITEMS, MAX_METADATA_BYTES
from support.forging import forge, store
from support.service import Service

pytestmark = pytest.mark.core
MIB = 1 << 20
ROW = [np.zeros(1)] * 4096


@pytest.mark.parametrize("tree", [lambda: [0] * (MAX_ITEMS + 1), lambda: [[ROW] * 4096] * 4096])
def test_too_many_leaves_are_refused_on_every_path(carry, tree):
    with pytest.raises(ValueError, match="limit of 4,194,304 leaves"):
        carry(tree())
    assert carry([1]) == [1]


@pytest.mark.parametrize("tree", [[b"x" * MIB] * 2048, [{"k" * MIB: None}] * 2048])
def test_too_much_metadata_is_refused_before_it_is_gathered(shared_worker, tree):
    tracemalloc.start()
    try:
        for send in (lambda: hal.publish("large", tree), lambda: shared_worker.proxy(tree)):
            with pytest.raises(ValueError, match="over 1,073,741,824 bytes, the limit"):
                send()
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()


def test_a_record_that_would_take_a_bundle_past_a_limit_is_refused_and_the_rest_kept(monkeypatch):
    monkeypatch.setattr("hal._native.terms.MAX_METADATA_BYTES", 1000)
    monkeypatch.setattr("hal.shared.records.MAX_ITEMS", 50)
    with hal.BundleWriter("records") as writer:
        writer.write_metadata(kept := [b"x" * 500, *[None] * 30])
        with pytest.raises(ValueError, match="over 1,000 bytes"):
            writer.write_metadata(b"x" * 500)
        with pytest.raises(ValueError, match="limit of 50 leaves"):
            writer.write_metadata([[]] * 30)
        writer.flush()
        assert hal.attach("records") == [("metadata", kept)]


def test_a_stored_bundle_is_held_to_the_same_limits(shm_folder):
    many = MAX_ITEMS + 1
    store(shm_folder, forge({"tree": ["list", None, "a" * many]}, [[["|u1", [0]]], [0], [many]]))
    with pytest.raises(hal.CorruptDataError, match="limit of 4,194,304 leaves"):
        hal.attach("stored")
    header = b"\x89plughal" + struct.pack("<II4Q16x", 1, 0, 0, 0, 0, MAX_METADATA_BYTES + 1)
    os.truncate(store(shm_folder, header), len(header) + MAX_METADATA_BYTES + 1)
    with pytest.raises(hal.CorruptDataError, match="limit of 1,073,741,824 bytes"):
        hal.attach("stored")


def test_a_server_refuses_a_call_that_is_larger_than_its_pool_and_goes_on():
    with hal.Server(Service(), "small", pool_bytes=MIB).start(), hal.connect("small") as client:
        futures = [client.submit("keep", np.zeros(size, "u1")) for size in (2 * MIB, 9, 2 * MIB)]
        for future in futures[::2]:
            with pytest.raises(hal.OutOfMemoryError, match=r"takes 1,048,576 .* pool_bytes"):
                future.result()
        client.call("keep", np.zeros(MIB // 2, "u1"))
        assert [array.size for array in client.call("all_kept")] == [9, MIB // 2]


@pytest.mark.parametrize("shape", [(1,) * 65, (0, 1 << 62)])
def test_a_tensor_that_could_not_come_back_as_an_array_is_refused(shape):
    with hal.open("shm") as device:
        same_size = device.empty(min(shape), "f4")
        for make in (device.empty, hal.TensorSpec, lambda shape, _: same_size.reshape(shape)):
            with pytest.raises(ValueError, match="No array can have the shape"):
                make(shape, "f4")
