"""Commands that conflict get a barrier or a wait. Others get neither."""

import pytest

from hal.testing.watching import hook_calls


def orderings():
    return hook_calls("barrier", "wait")


#: Two accesses to ranges of one tensor, and whether they conflict.
ACCESSES = {
    "read after write": (("write", 0, 8), ("read", 7, 9), True),
    "write after read": (("read", 4, 8), ("write", 0, 5), True),
    "write after write": (("write", 0, 16), ("write", 3, 4), True),
    "read after read": (("read", 0, 8), ("read", 0, 8), False),
    "read beside write": (("write", 0, 8), ("read", 8, 16), False),
    "write beside read": (("read", 5, 9), ("write", 0, 5), False),
    "write beside write": (("write", 0, 3), ("write", 3, 7), False),
}


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize("case", ACCESSES)
def test_only_overlapping_bytes_with_a_write_are_ordered(device, case, streams):
    *accesses, conflict = ACCESSES[case]
    tensor, *others = (device.empty(16, "u1") for _ in range(3))
    queues = [device.stream() for _ in range(streams)] * 2
    with orderings() as seen:
        for (verb, start, stop), other, stream in zip(accesses, others, queues):
            pair = tensor[start:stop], other[start:stop]
            target, source = pair if verb == "write" else reversed(pair)
            target.copy_from(source, stream=stream)
    assert seen == (["barrier" if streams == 1 else "wait"] if conflict else [])


def test_one_barrier_serves_all_that_came_before_it(device):
    stream, tensors = device.stream(), [device.empty(4, "u4") for _ in range(5)]
    with orderings() as seen:
        for value in (1, 2):
            for tensor in tensors:
                tensor.fill(value, stream=stream)
    assert seen == ["barrier"]


def test_finished_work_needs_no_ordering(device):
    stream, tensor = device.stream(), device.empty(4, "u4")
    with orderings() as seen:
        tensor.fill(1, stream=stream)
        stream.synchronize()
        tensor.fill(2, stream=device.stream())
    assert seen == []


def test_work_that_a_finished_stream_waited_for_is_known_to_have_finished(device):
    first, second, tensor = device.stream(), device.stream(), device.empty(8, "u4")
    tensor.fill(1, stream=first)
    tensor[:4].fill(2, stream=second)
    second.synchronize()
    with orderings() as seen:
        tensor.fill(3, stream=device.stream())
    assert seen == []


def test_a_barrier_by_hand_takes_the_place_of_the_automatic_ones(device):
    stream, other = device.stream(), device.stream()
    mine, theirs = device.empty(4, "u4"), device.empty(4, "u4")
    mine.fill(1, stream=stream)
    theirs.fill(2, stream=other)
    with orderings() as by_hand:
        stream.barrier(theirs)
    with orderings() as automatic:
        mine.copy_from(theirs, stream=stream)
    assert (sorted(by_hand), automatic) == (["barrier", "wait"], [])
    assert set(mine.numpy()) == {2}
