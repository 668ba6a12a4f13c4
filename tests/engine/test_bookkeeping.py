"""The byte-range history and the allocator, each against a model that goes byte by byte."""

import itertools
import math
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hal.engine
from hal.engine.allocator import GRAIN, Allocator
from hal.engine.hazards import History
from hal.engine.timeline import Timeline
from hal.plugin import Memory
from hal.testing.watching import function_calls, hook_calls

SIZE = 12
RANGES = st.lists(st.integers(0, SIZE), min_size=2, max_size=2, unique=True).map(sorted)
STEPS = st.tuples(st.sampled_from(["read", "write", "finish"]), st.integers(0, 5), RANGES)


@given(st.lists(STEPS, min_size=30, max_size=150))
def test_the_history_names_exactly_the_unfinished_commands_that_conflict(steps):
    history, timelines = History(SIZE), [Timeline(None, None) for _ in range(6)]
    writers, users = [{} for _ in range(SIZE)], [{} for _ in range(SIZE)]

    def unfinished(*marks):
        pairs = sorted((pair for each in marks for pair in each.items()), key=lambda pair: pair[1])
        return {timeline: command for timeline, command in pairs if command > timeline.finished}

    for verb, index, (start, stop) in steps:
        for writing, model in ((False, writers), (True, users)):
            found = history.conflicts(start, stop, writing)
            assert unfinished(found) == unfinished(*model[start:stop])
        timeline = timelines[index]
        if verb == "finish":
            timeline.settle(timeline.queued, True)
            continue
        timeline.queued += 1
        mark = {timeline: timeline.queued}
        history.note(start, stop, mark, verb == "write")
        for at in range(start, stop):
            users[at] = mark if verb == "write" else users[at] | mark
            writers[at] = mark if verb == "write" else writers[at]


def test_the_history_of_finished_work_does_not_grow():
    history, timeline = History(100_000), Timeline(None, None)
    for at in range(100_000):
        timeline.queued += 1
        history.note(at, at + 1, {timeline: timeline.queued}, True)
        timeline.settle(timeline.queued, True)
    assert len(history.unwritten(0, 100_000)) < 100
    assert sum(stop - start for start, stop in history.unwritten(0, 100_000)) > 99_900


def anywhere(index, count):
    return sorted(random.Random(index).sample(range(count + 1), 2))


#: For a step, and the number of steps: the range that it writes, and the one that it then reads.
PATTERNS = {
    "a growing cache": lambda i, n: ((i, i + 1), (0, i + 1)),
    "a cache that grows downwards": lambda i, n: ((n - i - 1, n - i), (n - i - 1, n)),
    "a sliding window": lambda i, n: ((i, i + 1), (i // 2, i + 1)),
    "rows, and then the whole": lambda i, n: ((i * 7919 % n, i * 7919 % n + 1), (0, n)),
    "nested reads": lambda i, n: ((0, 1), (i // 2, n - (i + 1) // 2 + i % 2)),
    "nested writes": lambda i, n: ((i // 2, n - i // 2), (0, n)),
    "random reads": lambda i, n: ((i, i + 1), anywhere(i, n)),
    "random ranges": lambda i, n: (anywhere(i, n), anywhere(i + n, n)),
}


def work_for_each_step(pattern, count, streams):
    """It runs the module's source, since calls in compiled code cannot be counted."""
    source = runpy.run_path(str(Path(hal.engine.__file__).with_name("hazards.py")))
    history, series = source["History"](count), [source["Progress"]() for _ in range(streams)]
    steps = [pattern(index, count) for index in range(count)]
    with function_calls() as calls:
        for index, ranges in enumerate(steps):
            for (start, stop), writing in zip(ranges, (True, False)):
                history.conflicts(start, stop, writing)
                history.note(start, stop, {series[index % streams]: index + 1}, writing)
    return calls.total() / count


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)
@pytest.mark.slow
def test_ten_times_the_ranges_take_no_more_than_the_logarithm_of_the_work(pattern, streams):
    few, many = (work_for_each_step(pattern, count, streams) for count in (50, 500))
    assert many / few < 1.25 * math.log(500) / math.log(50)


def test_a_growing_cache_takes_as_many_hooks_for_each_step(lazy):
    device, _ = lazy
    stream, cache, total = device.stream(), device.zeros((300, 4), "u4"), device.zeros(1, "u4")
    kernel = device.kernel(python=lambda rows, total: np.add(total, rows.sum(), out=total))
    with hook_calls("barrier", "wait") as calls:
        for index in range(300):
            cache[index].fill(1, stream=stream)
            stream.launch(kernel, 1, reads=cache[: index + 1], writes=total)
    assert total.numpy() == 4 * sum(range(301))
    assert len(calls) <= 302


class Hooks:
    def __init__(self):
        self.live = set()

    def hal_alloc(self, nbytes, kind, exportable):
        self.live.add(memory := Memory(nbytes))
        return memory

    def hal_free(self, memory):
        self.live.remove(memory)


def take(allocator, size):
    if piece := allocator.take(size, "device"):
        return piece
    nbytes = allocator.chunk_size_for(size, "device", False)
    return allocator.add(
        allocator._hooks.hal_alloc(nbytes, "", False), nbytes, "device", size, True
    )


@given(st.lists(st.integers(-20, 20) | st.integers(1, 10_000), min_size=20, max_size=200))
def test_pieces_never_overlap_and_all_join_up_again(steps):
    allocator, pieces = Allocator(hooks := Hooks()), []
    for step in steps:
        if step > 0:
            pieces.append(take(allocator, step * GRAIN))
        elif pieces:
            allocator.give(pieces.pop(step % len(pieces)))
        assert allocator.in_use == sum(size for _, _, size in pieces)
        assert allocator.reserved == sum(memory.nbytes for memory in hooks.live)
    ordered = sorted(pieces, key=lambda piece: (piece[0].serial, piece[1]))
    for (chunk, offset, size), (next_chunk, next_offset, _) in itertools.pairwise(ordered):
        assert offset + size <= (next_offset if next_chunk is chunk else chunk.nbytes)
    for piece in pieces:
        allocator.give(piece)
    allocator.shrink(0)
    assert not hooks.live


def test_80_gib_of_tensors_of_any_size_take_under_4096_allocations_with_little_waste():
    for size in 2 ** np.arange(20, 28):
        for each in (size, size + GRAIN):
            allocator = Allocator(hooks := Hooks())
            while allocator.in_use < 80 << 30:
                take(allocator, int(each))
            assert len(hooks.live) < 4096
            assert allocator.reserved < 1.35 * allocator.in_use
