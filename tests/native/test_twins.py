"""The compiled core and its plain twins give the same results, and both keep to their limits."""

import collections
import contextlib
import gc
import re
import struct
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hal import _native
from hal._locks import WITH_HAS_A_GAP
from hal._native.terms import (
    ENVELOPE_BYTES,
    LEASE_BYTES,
    MAX_DEPTH,
    MAX_ITEMS,
    MAX_METADATA_BYTES,
    MalformedError,
)
from hal._threads import FREE_THREADED
from hal.testing.comparing import assert_same
from hal.tree.layout import Layout
from hal.tree.records import maker_of
from hal.tree.values import decode_scalar, encode_scalar
from support import twins
from support.processes import forked
from support.trees import Layer, Point
from support.twins import COMPILED, GRID, PADDED, PLAIN, WRAPPERS, Torch, nested, noise

needs_core = pytest.mark.skipif(COMPILED is None, reason=f"no compiled core: {_native.why_plain}")
BOTH = COMPILED, PLAIN
PICKLES = re.compile(rb'(?<="pickle":")[^"]*')
VARIED = {
    "arrays": [GRID, GRID, GRID.T, np.ones(2, PADDED), *np.ones((6, 3), ">f4")],
    "values": (None, True, -300, 1 << 70, 1.5, 2j, "größe", b"few", b"many" * 300, np.int8(3)),
    7: [Point(1, Layer([])), Point(2, 3), collections.OrderedDict(a=1, b=2), {"a": 3, "b": 4}],
}
#: Each is much like the one before, and there are more keys than the core remembers.
RECORDS = [
    *({"a": a, "b": b} for a in (1, GRID, [2]) for b in (1, 2.0, GRID, GRID.T, np.int8(1), 1)),
    *({"a": 1}, {"a": 1}, {"b": 1}, collections.OrderedDict(b=1), {"b": 1}, {}, {}),
    {f"{start}{number}": 0 for number in range(600) for start in ("a", "é", "k" * 62)},
]


@pytest.fixture(params=[pytest.param("COMPILED", marks=needs_core), "PLAIN"])
def core(request):
    return getattr(twins, request.param)


def assert_agree(attempt, refusals=(), words=str):
    """Both give the same result, or the same one of `refusals` in the same words."""
    outcomes = []
    for core in BOTH:
        try:
            outcomes.append(attempt(core))
        except refusals as error:
            outcomes.append((type(error), words(error)))
    assert_same(*outcomes)


def place(leaf):
    if isinstance(leaf, twins.Borrowed):
        return id(leaf)
    return leaf.ctypes.data, str(leaf.dtype), leaf.shape, leaf.strides


def parts(core, tree):
    flat = core.Flat(tree, "tree")
    arrays = [list(map(place, each)) for each in (flat.leaves, flat.arrays)]
    flags = flat.has_tensors, flat.has_views, flat.has_foreign
    return flat.node, flat.values, arrays, flat.ties, flat.items, flags


def sharing(tree):
    """For each array leaf, the first that is the same object."""
    identities = list(map(id, PLAIN.Flat(tree, "tree").leaves))
    return list(map(identities.index, identities))


# The same results


@needs_core
def test_the_two_cores_share_no_function():
    names = [name for name in _native.__all__ if callable(getattr(_native, name))]
    shared = [name for name in names if getattr(COMPILED, name) is getattr(PLAIN, name)]
    assert shared == (["Lock"] if FREE_THREADED or WITH_HAS_A_GAP else [])


@needs_core
@given(twins.trees_of(twins.leaves | st.builds(twins.Borrowed, st.integers(0, 2))))
@example(VARIED)
@example(RECORDS)
@example(twins.ALIASES)
def test_a_tree_is_taken_apart_and_built_alike(tree):
    assert_agree(lambda core: parts(core, tree))
    assert_agree(lambda core: core.rebuild(tree))
    assert parts(PLAIN, COMPILED.rebuild(tree))[0] == parts(PLAIN, tree)[0]


@needs_core
@settings(max_examples=150)
@given(twins.trees, st.booleans())
@example(VARIED, False)
@example(RECORDS, False)
@example([*twins.ALIASES, noise(LEASE_BYTES), noise(LEASE_BYTES - 1)], True)
def test_what_either_packs_both_read(tree, lends):
    flat = PLAIN.Flat(tree, "tree")
    tied = list(flat.leaf_indices())
    slots = [writer.write(tree) for writer in BOTH]
    assert len(slots[0]) == len(slots[1])
    for slot in slots:
        for reader in BOTH:
            arrived = reader.read(slot, lends)
            assert_same(arrived, PLAIN.rebuild(tree))
            assert sharing(arrived) == list(map(tied.index, tied))
            for array in PLAIN.Flat(arrived, "tree").leaves:
                assert (array.flags.c_contiguous, array.flags.writeable) == (True, True)
                assert np.may_share_memory(array, slot) == (lends and array.nbytes >= LEASE_BYTES)


def test_the_fields_that_a_view_leaves_out_are_not_sent(core):
    view = np.array([(1, b"private")] * 3, [("id", "u1"), ("note", "S7")])[["id"]]
    slot = core.write(view)
    assert b"private" not in slot.tobytes()
    assert_same(core.read(slot), view)


@needs_core
def test_torch_tensors_are_marked_alike():
    tree = [GRID.T, Torch(GRID), {"same memory": GRID, "again": Torch(GRID)}]
    for writer in BOTH:
        assert list(writer.Flat(tree, "tree").torch) == [1, 3]
        for reader in BOTH:
            assert_same(arrived := reader.read(writer.write(tree)), tree)
            assert arrived[1] is arrived[2]["again"]


@needs_core
@given(st.lists(twins.values, max_size=6))
@example([*twins.EDGE_INTS, complex(-0.0, np.nan), "\ud800\udc00"])
def test_values_have_the_same_bytes(values):
    data = PLAIN.encode_values(values, encode_scalar)
    assert COMPILED.encode_values(values, encode_scalar) == data
    for core in BOTH:
        assert_same(core.decode_values(data, decode_scalar), values)


@needs_core
@given(twins.strided_arrays(), st.sampled_from("CF"))
def test_an_array_is_found_and_copied_alike(source, order):
    for core in BOTH:
        assert core.address_of(source) == source.ctypes.data
        core.copy_array(target := np.zeros(source.shape, source.dtype, order), source)
        assert_same(target, source)


@pytest.mark.parametrize("dtype", ["u1", "S3", "c16"])
def test_an_array_large_enough_for_several_threads_is_copied_whole(core, dtype):
    data = noise(3 * 48 * 173 * 347).view(dtype).reshape(3, -1, 347)
    for source in (data, data.T, data[::-1, :, 1:], np.broadcast_to(data[1], data.shape)):
        core.copy_array(target := np.zeros(source.shape, dtype), source)
        assert_same(target, source)
    assert_same(core.read(core.write(data[:, ::-1])), data[:, ::-1])


@pytest.mark.parametrize("part", [np.s_[1:], np.s_[:0:-1], np.s_[-2::-1]], ids=str)
def test_a_copy_may_overlap_its_source(core, part):
    data = np.arange(1000)
    core.copy_array(data[:-1], data[part])
    assert_same(data[:-1], np.arange(1000)[part])


@needs_core
@given(st.lists(st.tuples(st.tuples(twins.dtypes, twins.shapes), st.integers(1, 6)), max_size=3))
def test_a_layout_gives_the_same_views(runs):
    layout = Layout(runs)
    buffer = noise(layout.nbytes + 1)
    expected = [
        np.ndarray(shape, dtype, buffer, at)
        for (dtype, shape), at in zip(layout.spread([run[0] for run in runs]), layout.offsets())
    ]
    for core in BOTH:
        views = core.views_of(layout.runs, buffer)
        assert_same(views, expected)
        assert [view.ctypes.data for view in views] == [view.ctypes.data for view in expected]
        assert all(view.flags.c_contiguous for view in views)


SIGNAL_FIELDS = {
    **dict.fromkeys(["flags", "kind", "index"], st.integers(0, 255)),
    "epoch": st.integers(0, 2**32 - 1),
    **dict.fromkeys(["number", "sequence", "seen"], st.integers(0, 2**64 - 1)),
    **dict.fromkeys(["masks", "token", "name"], st.binary(max_size=3) | st.just(b"x" * 255)),
}


@needs_core
@settings(max_examples=30)
@given(st.lists(st.fixed_dictionaries(SIGNAL_FIELDS), min_size=2, max_size=2), st.integers(0, 40))
def test_signals_have_the_same_bytes_and_are_cut_short_alike(series, size):
    signals = [core.Signal() for core in BOTH]

    def decode(data):
        return [
            (signal.decode(data), {name: getattr(signal, name) for name in SIGNAL_FIELDS})
            for signal in signals
        ]

    for fields in series:
        for signal in signals:
            for name, value in fields.items():
                setattr(signal, name, value)
        data = signals[0].encode()
        assert signals[1].encode() == data
        assert_same(*decode(data[:size]))
        assert decode(data) == [(True, fields)] * 2


@needs_core
@pytest.mark.parametrize("cores", [BOTH, BOTH[::-1]], ids=["compiled first", "plain first"])
def test_a_ticket_is_taken_once(cores):
    slot = cores[0].write(None)
    first, second = (core.Envelope(slot) for core in cores)
    assert [first.has_ticket(), second.has_ticket(), second.take_ticket()] == [True] * 3
    assert [first.has_ticket(), first.take_ticket(), second.take_ticket()] == [False] * 3


@needs_core
@pytest.mark.parametrize("cores", [BOTH, BOTH[::-1]], ids=["compiled first", "plain first"])
def test_one_reads_the_notes_that_the_other_wrote_until_the_next_message(cores):
    def notes():
        return reader.since, reader.badge, reader.is_given_up, reader.is_gentle, reader.taken

    slot = cores[0].write(None)
    writer, reader = (core.Envelope(slot) for core in cores)
    writer.note_start(1.5), writer.note_badge(2**32 - 1), writer.note_taken(255)
    writer.note_gentle(True)
    assert notes() == (1.5, 2**32 - 1, False, True, 255)
    writer.note_giving_up(), writer.note_gentle(False)
    assert (notes(), reader.has_ticket()) == ((1.5, 2**32 - 1, True, False, 255), True)
    writer.put(cores[0].packer.pack(None, "tree", ()))
    assert notes() == (0, 0, False, False, 0)


@needs_core
@given(
    st.lists(st.tuples(st.sampled_from(["put", "add"]), st.integers(0, 9), st.integers(-99, 99))),
    st.integers(0, 12),
)
def test_words_change_alike(changes, stop):
    def outcome(core):
        words = core.Words(view := np.zeros(64, np.uint8))
        for change, index, value in changes:
            with contextlib.nullcontext() if index < 8 else pytest.raises(IndexError):
                getattr(words, change)(index, value)
        words.move_to(view.copy())
        words.add(0, 1)
        return view.tobytes(), list(map(words.get, range(8))), words.total(1, stop)

    assert_same(*map(outcome, BOTH))


# The same refusals


@needs_core
@given(twins.trees_of(twins.bad_leaves | st.sampled_from([0, GRID]), twins.keys | twins.bad_keys))
def test_a_bad_tree_is_refused_in_the_same_words(tree):
    assert_agree(lambda core: parts(core, tree), (TypeError, ValueError))
    assert_agree(lambda core: core.read(core.write(tree)), (TypeError, ValueError))


@needs_core
def test_a_message_with_any_byte_changed_or_cut_short_is_read_or_refused_alike():
    intact = PLAIN.write(VARIED)
    (size,) = struct.unpack_from("<Q", intact, ENVELOPE_BYTES)
    text = intact.tobytes()
    # A class's pickle is long, and is not looked at.
    skipped = {at for found in PICKLES.finditer(text) for at in range(*found.span())}
    for at in set(range(ENVELOPE_BYTES, ENVELOPE_BYTES + 8 + size)) - skipped:
        for byte in (text[at] ^ 1, 0xFF, b"LTDORatBgis"[at % 11]):
            slot = intact.copy()
            slot[at] = byte
            # One byte can make several faults, and the twins need not come upon the same one first.
            assert_agree(lambda core, slot=slot: core.read(slot), MalformedError, type)
    for end in range(ENVELOPE_BYTES, len(intact), 29):
        assert_agree(lambda core, end=end: core.read(intact[:end]), MalformedError)


@needs_core
@given(
    st.sampled_from(b"n?ifcsbx"), st.binary(max_size=17), st.sampled_from([0, 0, -1, 1, 1 << 63])
)
def test_any_record_is_read_or_refused_alike(tag, payload, excess):
    data = struct.pack("<BQ", tag, (len(payload) + excess) % 2**64) + payload
    assert_agree(lambda core: core.decode_values(data, decode_scalar), MalformedError)


def test_a_buffer_that_is_short_or_read_only_is_not_written(core):
    packed = core.packer.pack(GRID, "tree", None)
    buffer = np.zeros(packed.nbytes, np.uint8)
    for target, at in ((buffer[:-1], 0), (buffer, 64), (buffer, -64)):
        with pytest.raises(ValueError, match="no room"):
            packed.write(target, at)
    buffer.flags.writeable = False
    with pytest.raises(ValueError, match=r"no room|read-only"):
        packed.write(buffer, 0)
    assert not buffer.any()
    with pytest.raises(TypeError, match="too small"):
        core.views_of(Layout([((GRID.dtype, GRID.shape), 2)]).runs, buffer)


@pytest.mark.parametrize("size", [1, 1000])
def test_an_array_that_is_resized_after_packing_is_refused(core, size):
    array = np.ones(100)
    packed = core.packer.pack(array, "tree", None)
    array.resize(size, refcheck=False)
    with pytest.raises(RuntimeError, match="changed its size"):
        packed.write(buffer := np.zeros(10_000, np.uint8), 0)
    assert not buffer[packed.nbytes :].any()


# Limits


def test_arrays_that_no_memory_could_hold_are_refused(core):
    with pytest.raises(MemoryError, match="larger than any memory"):
        core.write([np.broadcast_to(np.uint8(n), 1 << 62) for n in range(4)])


def test_depth_is_limited_before_a_small_stack_runs_out(core):
    deepest = [nested(wrap, MAX_DEPTH) for wrap in WRAPPERS.values()]
    too_deep = [nested(wrap, MAX_DEPTH + 1) for wrap in WRAPPERS.values()]
    too_deep += [nested(WRAPPERS["list"], 100_000), cycle := {}]
    cycle["self"] = [cycle]
    arrived = []

    def work():
        for function in (core.rebuild, core.write):
            for tree in too_deep:
                with pytest.raises(ValueError, match="deep, or contains itself"):
                    function(tree)
        for depth in (MAX_DEPTH + 1, 100_000):
            with pytest.raises(MalformedError, match="too deep"):
                core.read(twins.slot_describing(b"L\1\0\0\0" * (depth - 1) + b"L\0\0\0\0"))
        arrived.extend([[core.rebuild(tree), core.read(core.write(tree))] for tree in deepest])

    def work_on_a_small_stack():
        threading.stack_size(128 << 10)  # musl's default
        (thread := threading.Thread(target=work)).start()
        thread.join()
        assert_same(arrived, [[tree, tree] for tree in deepest])

    with forked(work_on_a_small_stack):  # so that an overflow fails this test alone
        pass


def test_items_are_counted_across_containers(core):
    with pytest.raises(ValueError, match=r"tree\[1\] takes the tree past its limit"):
        core.write([[None], [None] * (MAX_ITEMS - 2)])
    nodes = b"L\1\0\0\0L" + struct.pack("<I", MAX_ITEMS) + bytes(MAX_ITEMS)
    with pytest.raises(MalformedError, match="too many items"):
        core.read(twins.slot_describing(nodes))


@needs_core
def test_a_tree_may_have_as_many_items_as_the_limit():
    assert COMPILED.Flat([[None], [None] * (MAX_ITEMS - 3)], "tree").items == MAX_ITEMS


def test_metadata_past_the_limit_is_refused(core):
    text = "x" * (MAX_METADATA_BYTES >> 10)
    with pytest.raises(ValueError, match="The keys, dtypes and shapes take over"):
        core.write([{text: None}] * 1025)
    for attempt in (core.write, lambda values: core.encode_values(values, encode_scalar)):
        with pytest.raises(ValueError, match="The leaves that are not arrays take over"):
            attempt([text] * 1025)


# Leaks


def test_nothing_leaks_on_success_or_failure(core):
    large, key, blob = noise(LEASE_BYTES), "key" * 100, bytes(2000)
    tree = {key: [large, blob, GRID[0]], "rest": VARIED}
    bad_trees = [[tree, bad] for bad in ({1}, {frozenset(): 1}, np.array([None]))]
    bad_trees.append([tree, nested(WRAPPERS["dict"], MAX_DEPTH)])
    slot, values = core.write(tree), list(VARIED["values"]) * 4
    data, runs = core.encode_values(values, encode_scalar), Layout([((PADDED, (2,)), 3)]).runs
    bad_slots = [slot[:end] for end in (100, len(slot) // 2, len(slot) - 1000)]
    for old, new in ((b"gr\xc3", b"gr\xff"), (b'">f4"', b'">f3"'), (b"namedtuple", b"named_list")):
        bad_slots.append(np.array(bytearray(slot.tobytes().replace(old, new))))
    flat = core.Flat(tree, "tree")

    def exercise():
        core.rebuild(tree)
        core.read(core.write(tree))
        core.read(slot, lends=True)
        core.decode_values(core.encode_values(values, encode_scalar), decode_scalar)
        core.views_of(runs, large)
        for error, function, *arguments in [
            *[((TypeError, ValueError), core.write, bad) for bad in bad_trees],
            *[(MalformedError, core.read, bad, True) for bad in bad_slots],
            (StopIteration, core.build, flat.node, flat.leaves[:-1], flat.values, maker_of),
            (TypeError, core.encode_values, values * 9 + [{1}], encode_scalar),
            (MalformedError, core.decode_values, data[:-1], decode_scalar),
            (TypeError, core.views_of, runs, large[:100]),
        ]:
            with pytest.raises(error):
                function(*arguments)

    watched = [tree, large, key, blob, slot, data, GRID, PADDED, Point, Layer, core.interpreter]
    watched += [*map(np.dtype, ("u1", "i8")), *VARIED.values(), *VARIED["values"][2:], *bad_slots]

    def measure(rounds, references):
        for _ in range(rounds):
            exercise()
        gc.collect()
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        references[:] = list(map(sys.getrefcount, watched))
        return tracemalloc.get_traced_memory()[0]

    rounds, (before, after) = 100 if core.compiled else 20, np.zeros((2, len(watched)), int)
    tracemalloc.start()
    try:
        nbytes = measure(5, before)
        growth = measure(rounds, after) - nbytes
    finally:
        tracemalloc.stop()
    assert after.tolist() == before.tolist()
    assert growth < 16 * rounds  # less than the smallest object each round


@pytest.mark.parametrize("nbytes", [(256 << 10) + 1, (1 << 20) + 63, (9 << 20) + 17])
@pytest.mark.parametrize("start", [0, 1, 16, 63])
def test_a_copy_that_bypasses_the_cache_writes_its_target_and_no_more(core, start, nbytes):
    source = np.random.default_rng(0).integers(1, 256, nbytes + 3, np.uint8)[3:]
    room = np.zeros(nbytes + 128, np.uint8)
    core.copy_array(room[start : start + nbytes], source, True)
    assert np.array_equal(room, np.pad(source, (start, 128 - start)))
