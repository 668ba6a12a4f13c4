"""The compiled decoders and the ring, given bad bytes and a peer that rewrites them meanwhile.

Each outcome must be a value or a typed error. scripts/sanitize runs these under AddressSanitizer
and UBSan, and `-m soak` runs them fifty times as long.
"""

import collections
import contextlib
import io
import itertools
import operator
import os
import random
import struct
import types

import ml_dtypes
import numpy as np
import pytest

import hal
from hal import _native
from hal._native import envelopes, signals, values
from hal._native.terms import ENVELOPE_BYTES, LEASE_BYTES, MalformedError
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.references.leaves import packers
from hal.ipc.wire.signals import CALL, FAILED, HAS_PARCEL, VERSION, WITHDRAWN, trace_notice
from hal.plugin.discovery import host_hooks
from hal.tree.arrays import as_numpy
from hal.tree.messages import Interpreter, pack
from hal.tree.values import encode_values
from support import fuzzing
from support.fences import fenced_bytes, fenced_memory, meddler
from support.fuzzing import bytes_of, damage_bytes, damage_field, damage_message, each_round
from support.trees import Layer, Point

pytestmark = [pytest.mark.core, pytest.mark.fuzz]
needs_ring = pytest.mark.skipif(not hal.compiled, reason="only the compiled core has a ring")

VALUES = [None, True, 0, -129, 2**63 - 1, -(2**63), 1 << 80, 1.5, 2j, "", "größe\ud800", b"bytes"]
SCALARS = [np.float32(1), np.str_("ab"), np.datetime64(1, "s"), ml_dtypes.bfloat16(1)]
STRUCTURE = np.dtype([("a", "<i2"), ("b", "<f4", (2,))])
TREES = [
    *([value] for value in VALUES[3:]),
    (np.arange(5),),
    VALUES + SCALARS,
    [{"x": 1, 2: ()}, {"x": [], 2: "b"}, collections.OrderedDict(y=None)],
    [Point(Layer(np.ones(2)), 1), Point(2, 3)],
    [np.zeros(2, dtype) for dtype in (">i4", "U2", "S3", "m8[ns]", STRUCTURE, ml_dtypes.int4)],
    [np.empty((0, 3)), np.array(1.0), np.ndarray(3, "U0"), np.zeros((2, 2), np.dtype([]))],
    [np.full(16, number, "i4") for number in range(9)] * 2,  # a run, and ties
    [np.ones(LEASE_BYTES, "u1"), np.ones(3), np.ones((2, LEASE_BYTES), "u1")],
    [b"a" * 1024, np.ones(1), b"b" * 2048],
]
#: The ring's layout. Each direction has two counters, and then its cells.
ASLEEP_AT, TAKEN_AT, CELLS_AT, CELL_BYTES, CELLS = 0, 128, 256, 256, 256
TRACK_BYTES = CELLS_AT + CELLS * CELL_BYTES


def in_little_memory(function):
    fuzzing.in_little_memory(function, room=256 << 20)


def messages():
    """Only a description of over 256 bytes is copied to a block of its own, which has guards."""
    trees = TREES + [(np.zeros((1,) * 64), tree) for tree in TREES]
    return [bytes_of(pack(tree, "tree")) for tree in trees]


def summary(tree):
    """What a tree holds, to the bit. It reads all of every array."""
    if type(tree).__module__ == "torch":  # if another test has imported it
        return type(tree), summary(as_numpy(tree, {}))
    if isinstance(tree, np.ndarray | np.generic):
        # Not the bytes between a structure's fields, which a copy may leave out.
        data = tree.tobytes() if tree.nbytes else b""
        return type(tree), tree.dtype, tree.shape, len(data) if tree.dtype.names else data
    if isinstance(tree, Layer):
        tree = {name: getattr(tree, name, None) for name in Layer.__slots__}
    if isinstance(tree, dict | list | tuple):
        children = tree.items() if isinstance(tree, dict) else tree
        return type(tree), [summary(child) for child in children]
    if isinstance(tree, float | complex):
        return type(tree), struct.pack("<2d", tree.real, tree.imag)
    return type(tree), tree


def outcome_of(function, *arguments):
    """None if the bytes are refused. A link and a bundle report that as a CorruptDataError."""
    try:
        return summary(function(*arguments))
    except MalformedError:
        return None


def read(envelope, lends):
    def lease(nbytes):
        assert nbytes <= len(envelope.view)
        return envelope.view[:nbytes] if lends else None

    return envelope.read(Interpreter(allow_pickle=False), lease, None)


def assert_both_happened(outcomes, rounds):
    assert min(outcomes[True], outcomes[False]) > rounds // 50, outcomes


@fuzzing.rounds(10_000)
def test_a_damaged_message_is_read_as_the_twin_reads_it_or_refused(rounds):
    chance, outcomes = random.Random(0), collections.Counter()

    def fuzz():
        seeds = messages()
        for _ in each_round(rounds):
            data = chance.randbytes(ENVELOPE_BYTES) + damage_message(chance.choice(seeds), chance)
            slot, lends = np.frombuffer(data, np.uint8).copy(), chance.random() < 0.5
            found = outcome_of(read, envelope := _native.Envelope(slot), lends)
            assert found == outcome_of(read, envelopes.Envelope(slot), lends), data[64:2000]
            assert envelope.has_ticket() <= envelope.take_ticket()
            outcomes[found is not None] += 1
        assert_both_happened(outcomes, rounds)

    in_little_memory(fuzz)


def test_a_message_cut_short_anywhere_is_refused():
    def fuzz():
        for data in messages():
            size = int.from_bytes(data[:8], "little")
            for cut in each_round(size):
                for short in (data[: 8 + cut], struct.pack("<Q", cut) + data[8:]):
                    slot = np.frombuffer(bytes(ENVELOPE_BYTES) + short, np.uint8).copy()
                    assert outcome_of(read, _native.Envelope(slot), False) is None

    in_little_memory(fuzz)


@pytest.mark.parametrize(
    "description",
    [
        struct.pack("<I", 0) + b"L\1\0\0\0" * 200_000,
        struct.pack("<I", 0) + struct.pack("<cI", b"L", 1 << 21) * 100 + bytes(1 << 21),
        struct.pack("<IcQ", 0, b"B", 1 << 40),
        struct.pack("<IcQ", 0, b"s", (1 << 64) - 1),
        struct.pack("<IBB65Q", 1, 2, 65, *[1] * 65) + b"a\0\0\0\0",
        struct.pack("<IBB2Q", 1, 2, 2, 1 << 32, 1 << 32) + b"a\0\0\0\0",
        struct.pack("<IBBQ", 1, 2, 1, (1 << 63) - 1) + b"a\0\0\0\0",
        struct.pack("<IBB", 1, np.dtype(object).num, 0) + b"a\0\0\0\0",
    ],
    ids=["depth", "items", "blob", "text", "axes", "product", "size", "pointers"],
)
def test_a_message_past_a_limit_is_refused(description):
    def attempt():
        data = struct.pack(f"<{ENVELOPE_BYTES}xQ", len(description)) + description + bytes(256)
        with pytest.raises(MalformedError):
            read(_native.Envelope(np.frombuffer(data, np.uint8).copy()), False)

    in_little_memory(attempt)


@pytest.mark.parametrize("dtype", ["S0", "U0", "V0"])
def test_any_number_of_empty_items_take_no_memory_or_time(dtype):
    def echo():
        data = bytes_of(pack(np.ndarray(77, dtype), "tree"))
        data = data.replace(struct.pack("<Q", 77), struct.pack("<Q", 1 << 50))
        slot = np.frombuffer(bytes(ENVELOPE_BYTES) + data, np.uint8).copy()
        for _, kind in zip(each_round(2), (_native.Envelope, envelopes.Envelope)):
            assert bytes_of(pack(read(kind(slot), False), "tree")) == data

    in_little_memory(echo)


@fuzzing.rounds(10_000)
def test_damaged_values_are_read_as_the_twin_reads_them_or_refused(rounds):
    chance, outcomes, scalar = random.Random(0), collections.Counter(), Interpreter(False).scalar

    def fuzz():
        for _ in each_round(rounds):
            data = encode_values(chance.sample(VALUES + SCALARS, chance.randint(1, 3)))
            with fenced_bytes(chance.choice((damage_bytes, damage_field))(data, chance)) as data:
                found = outcome_of(_native.decode_values, data, scalar)
            assert found == outcome_of(values.decode_values, data, scalar), data
            outcomes[found is not None] += 1
        assert_both_happened(outcomes, rounds)

    in_little_memory(fuzz)


@fuzzing.rounds(10_000)
def test_a_damaged_signal_is_read_as_the_twin_reads_it_or_refused(rounds):
    chance, outcomes = random.Random(0), collections.Counter()
    told, heard, twin = _native.Signal(), _native.Signal(), signals.Signal()
    told.flags, told.kind, told.number, told.sequence = VERSION, CALL, 5, 6

    def fuzz():
        for _ in each_round(rounds):
            told.masks, told.token, told.name = chance.choices((b"", b"ab", bytes(70)), k=3)
            damage = chance.choice((damage_bytes, damage_field))
            with fenced_bytes(damage(told.encode(), chance)) as data:
                is_whole = heard.decode(data)
            assert is_whole == twin.decode(data)
            assert {name: getattr(heard, name) for name in vars(twin)} == vars(twin)
            assert not is_whole or heard.encode() == data
            outcomes[is_whole] += 1
        assert_both_happened(outcomes, rounds)

    in_little_memory(fuzz)


def test_a_flood_of_signals_that_announce_nothing_does_not_overflow_the_stack():
    flood = itertools.repeat((trace_notice(1), ()), 500_000)
    hooks = types.SimpleNamespace(hal_recv=lambda channel, timeout: next(flood, None))

    def receive():
        link = ReferenceLink(hooks, None, "a client", is_server=True)
        while operator.length_hint(flood):
            assert link.receive(0) is None

    in_little_memory(receive)


@fuzzing.rounds(300)
def test_a_message_that_is_rewritten_as_it_is_read_is_read_or_refused(rounds):
    chance = random.Random(0)

    def fuzz(data):
        outcomes, end = collections.Counter(), 8 + int.from_bytes(data[:8], "little")
        with fenced_memory(ENVELOPE_BYTES + len(data)) as slot:
            # The size has forms of its own, since it alone is read before the rest is copied.
            forms = [struct.pack("<Q", size) for size in (len(data), 1 << 30, (1 << 64) - 8) * 10]
            forms += [damage_field(data[:end], chance) for _ in range(30)]
            message, envelope, whole = (
                slot.data[ENVELOPE_BYTES:],
                _native.Envelope(slot),
                data[:end],
            )
            message[:] = data

            def rewrite():
                slot.data[:ENVELOPE_BYTES] = chance.randbytes(ENVELOPE_BYTES)
                for form in forms:
                    message[: len(form)] = form
                    message[: len(form)] = whole[: len(form)]

            with meddler(rewrite):
                for number in fuzzing.until_both_happen(rounds, outcomes):
                    envelope.take_ticket()
                    outcomes[outcome_of(read, envelope, number % 2) is not None] += 1

    in_little_memory(lambda: [fuzz(data) for data in messages()[8:]])


@fuzzing.rounds(2000)
def test_a_link_whose_slot_is_rewritten_as_it_is_read_gives_a_tree_or_a_typed_error(rounds):
    chance, outcomes, hooks = random.Random(0), collections.Counter(), host_hooks()

    def fuzz():
        listener, address = hooks.hal_listen(None)
        client = ReferenceLink(hooks, hooks.hal_connect(address), "a server", False)
        server = ReferenceLink(hooks, hooks.hal_accept(listener, None, 60), "a client", True, False)
        server.begins_at_once = False  # so that a ticket which has gone does not spare the reading
        packed = packers[False].pack(
            (shared := hal.shared_array(4, "f4"), shared[::-1], TREES[10:14]), "", ()
        )
        packed.references.hand_over(is_loan=False)
        for _ in range(2):  # the first shares the slot and the array, which the second relies on
            client.send(CALL, 1, b"read", slot := client.write(packed, packed.references, ()))
            assert server.receive(60).kind == CALL
            server.send_bare(WITHDRAWN, 1, "")
            assert client.receive(60).kind == WITHDRAWN
        view = slot.envelope.view.data
        whole = bytes(view[: sum(struct.unpack_from("<2Q", view, 48))])
        forms = [damage_field(whole, chance) for _ in range(200)]
        forms += [damage_field(whole[:72], chance) for _ in range(50)]

        def rewrite():
            for form in forms:
                view[: len(form)] = form
                view[: len(whole)] = whole

        signal = _native.Signal()
        signal.flags, signal.kind, signal.index = VERSION | HAS_PARCEL, CALL, slot.index
        signal.masks = bytes([1 << slot.index, 0])
        with meddler(rewrite):
            for _ in fuzzing.until_both_happen(rounds, outcomes):
                hooks.hal_send(client.channel, signal.encode(), ())
                request = server.receive(60)
                if request.kind == FAILED:
                    assert isinstance(request.tree, hal.HalError), repr(request.tree)
                else:
                    summary(request.tree)
                outcomes[request.kind == CALL] += 1

    in_little_memory(fuzz)


@contextlib.contextmanager
def rings():
    """Yield some memory, and a function that makes a new end of a ring in it."""
    from plughal_shm import _ring

    assert _ring.NBYTES == 2 * TRACK_BYTES
    with fenced_memory(_ring.NBYTES) as memory, io.FileIO(os.devnull, "r+") as bell:
        yield memory, lambda is_first: _ring.Ring(memory, is_first, bell, bell)


def scribble(memory, cell, chance):
    """Overwrite a counter, or the stamp, count of descriptors or size of that cell."""
    track = chance.choice((0, TRACK_BYTES))
    if chance.random() < 0.2:
        count = chance.choice((0, 1, cell, cell - CELLS, cell + 1, -1, chance.getrandbits(32)))
        struct.pack_into("<I", memory, track + chance.choice((ASLEEP_AT, TAKEN_AT)), count % 2**32)
        return
    at = track + CELLS_AT + cell % CELLS * CELL_BYTES
    stamp = chance.choice((cell + 1,) * 6 + (cell, cell + 1 - CELLS))
    size = chance.choice((0, 250, 251, 255, 256, 506, 507, 512, 0xFFFF, chance.getrandbits(9)))
    struct.pack_into("<3H", memory, at, stamp % 2**16, chance.getrandbits(16), size)


def exercise(ring, chance, outcomes):
    """Do one of each thing that a channel does with a ring. Say whether a message was taken."""
    from plughal_shm._ring import with_messages

    with contextlib.suppress(hal.ClosedError), fenced_bytes(bytes(chance.choice((2, 250)))) as data:
        ring.put(data, chance.getrandbits(16))
    ring.doze()
    ring.wake()
    seconds = 1e-6 * (chance.random() < 0.02)  # seldom, since a poll may yield the core
    assert with_messages([ring] * 2, seconds, ring.is_crowded) in ([], [0], [1], [0, 1])
    try:
        if (record := ring.take(seconds)) is None:
            return False
    except hal.CorruptDataError:
        outcomes[False] += 1
        return False
    assert len(record[0]) <= 250
    outcomes[True] += 1
    return True


@needs_ring
@fuzzing.rounds(10_000)
def test_a_damaged_ring_gives_a_message_or_a_typed_error(rounds):
    chance, outcomes = random.Random(0), collections.Counter()

    def fuzz():
        with rings() as (memory, make):
            memory.data[:] = chance.randbytes(len(memory))
            ends, taken = [make(False), make(True)], [0, 0]
            for number in each_round(rounds):
                side = number % 2
                ends[side].patience = chance.choice((0, 1))
                scribble(memory, taken[side], chance)
                taken[side] += exercise(ends[side], chance, outcomes)
        assert min(taken) > 2 * CELLS
        assert_both_happened(outcomes, rounds)

    in_little_memory(fuzz)


@needs_ring
@fuzzing.rounds(20_000)
@pytest.mark.parametrize("is_first", [False, True])
def test_a_ring_that_is_rewritten_as_it_is_read_gives_a_message_or_a_typed_error(rounds, is_first):
    chance, outcomes = random.Random(0), collections.Counter()

    def fuzz():
        with rings() as (memory, make):
            ring, incoming = make(is_first), memory.reshape(2, -1)[int(not is_first)]
            cells = incoming[CELLS_AT:].view("<u2").reshape(CELLS, -1)
            taken = incoming[TAKEN_AT : TAKEN_AT + 4].view("<u4")

            def rewrite():
                """Keep a lap of messages ahead of the reader, and flip their sizes."""
                ahead = int(taken[0]) + np.arange(CELLS)
                cells[ahead % CELLS, 0] = ahead + 1
                scribble(memory, chance.randrange(CELLS), chance)
                for size in (0xFEFF, 250) * 20:
                    cells[:, 2] = size

            with meddler(rewrite):
                count = 0
                for _ in fuzzing.until_both_happen(rounds, outcomes):
                    count += exercise(ring, chance, outcomes)
                    taken[0] = count

    in_little_memory(fuzz)


@needs_ring
def test_too_little_memory_for_a_ring_is_refused():
    from plughal_shm import _ring

    with pytest.raises(hal.CorruptDataError, match="too little memory"):
        _ring.Ring(bytearray(_ring.NBYTES - 1), True, io.BytesIO(), io.BytesIO())
