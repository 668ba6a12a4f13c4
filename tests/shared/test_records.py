"""Bundles that are written and read a record at a time."""

import concurrent.futures
import functools

import numpy as np
import pytest

import hal
from hal.testing.comparing import assert_same
from support.processes import background_python, forked, run_python

GRID = np.arange(12, dtype="i2").reshape(3, 4)
RECORDS = [
    ("array", GRID.T),
    ("metadata", {"types": ["user", "item"], "offsets": np.arange(3), "count": 7}),
    ("array", None),
    ("dict", {"a": GRID[::-1], 7: np.zeros((0, 2)), "c": np.array(1.5)}),
    ("dict", None),
    ("metadata", None),
    ("dict", {}),
]


def write(name="graph", records=RECORDS, **options):
    writer = hal.BundleWriter(name, **options)
    for kind, content in records:
        getattr(writer, f"write_{kind}")(content)
    return writer


def read_all(reader):
    return [
        (kind, getattr(reader, f"read_{kind}")()) for kind in iter(lambda: reader.next_kind, None)
    ]


def test_records_come_back_in_order_here_and_elsewhere_and_again_after_rewind():
    with write() as writer:
        assert not hal.bundles()
        bundle = writer.flush()
        reader = hal.BundleReader("graph")
        first = read_all(reader)
        assert_same(first, RECORDS)
        first[3][1].clear()
        reader.rewind()
        again = read_all(reader)
        assert_same(again, RECORDS)
        assert again[0][1].ctypes.data == first[0][1].ctypes.data
        assert not again[0][1].flags.writeable
        assert run_python("print(hal.BundleReader('graph').read_array()[1])") == "[1 5 9]\n"
        assert hal.bundles() == [hal.BundleInfo("graph", bundle.nbytes)]


def test_the_file_is_what_publish_would_write(shm_folder):
    records = [*RECORDS, ("dict", {"embed": GRID, "head": GRID})]
    with write(records=records).flush(), hal.publish("whole", records):
        assert (shm_folder / "graph.bundle").read_bytes() == (
            shm_folder / "whole.bundle"
        ).read_bytes()


def test_a_record_is_copied_at_once():
    source, writer = np.zeros(4), hal.BundleWriter("graph")
    for value in (1, 2):
        source[...] = value
        writer.write_array(source)
    with writer.flush():
        assert [array[0] for _, array in read_all(hal.BundleReader("graph"))] == [1, 2]


def test_the_wrong_kind_or_the_end_says_what_is_there():
    with write(records=RECORDS[:1]).flush(), hal.BundleReader("graph") as reader:
        with pytest.raises(TypeError, match=r"Record 0 .* is an array, not a dict.*read_array\(\)"):
            reader.read_dict()
        kept = reader.read_array()
        with pytest.raises(EOFError, match=r"has 1 records.*rewind"):
            reader.read_metadata()
    assert_same(kept, GRID.T)
    with pytest.raises(hal.ClosedError):
        reader.read_array()
    with hal.publish("plain", [GRID]), pytest.raises(ValueError, match="not written in records"):
        hal.BundleReader("plain")


def test_a_reserved_array_is_filled_in_place_and_cannot_change_the_bundle_afterwards():
    with hal.BundleWriter("graph") as writer:
        writer.write_array(np.ones(3, "u1"))
        array = writer.reserve_array((3, 4), "i2")
        features = writer.reserve_dict({"a": (5000, "f4"), "b": (5000, "f4"), "none": (0, "u1")})
        row = array[1]
        with forked(lambda: features["b"].fill(2)):
            array[...] = GRID
        writer.flush()
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
        row[...] = -1
        expected = {
            "a": np.zeros(5000, "f4"),
            "b": np.full(5000, 2, "f4"),
            "none": np.zeros(0, "u1"),
        }
        assert_same(hal.attach("graph")[1:], [("array", GRID), ("dict", expected)])
    assert not hal.bundles()
    assert_same(array[0], GRID[0])


def test_building_in_place_takes_no_second_copy():
    code = """
        from support.processes import status_bytes
        before = status_bytes("VmHWM")
        with hal.BundleWriter("graph") as writer:
            writer.reserve_array(96 << 20, "u1")[...] = 1
            writer.flush()
            print(status_bytes("VmHWM") - before >> 20, hal.BundleReader("graph").read_array()[-1])
    """
    grown, last = map(int, run_python(code).split())
    assert (96 <= grown < 110, last) == (True, 1)


@pytest.mark.parametrize(
    ("method", "arguments", "error"),
    [
        ("write_array", [[1, 2]], TypeError),
        ("write_array", [np.array([None])], TypeError),
        ("write_dict", [{"a": {"b": GRID}}], TypeError),
        ("write_dict", [GRID], TypeError),
        ("write_metadata", [{"a": set()}], TypeError),
        ("reserve_array", [-1, "u1"], ValueError),
        ("reserve_array", [3, object], TypeError),
        ("reserve_array", [1 << 50, "u1"], hal.OutOfMemoryError),
    ],
)
def test_a_bad_record_is_refused_and_the_rest_are_kept(method, arguments, error):
    writer = write(records=RECORDS[:1])
    with pytest.raises(error):
        getattr(writer, method)(*arguments)
    writer.write_dict(None)
    with writer.flush():
        assert_same(hal.attach("graph"), [RECORDS[0], ("dict", None)])


def test_a_writer_flushes_once_and_keeps_its_records_if_the_name_is_taken():
    writer = write()
    with hal.publish("graph", 1), pytest.raises(hal.AlreadyExistsError):
        writer.flush()
    writer.reserve_array(GRID.shape, GRID.dtype)[...] += GRID
    with writer.flush():
        assert_same(hal.attach("graph"), [*RECORDS, ("array", GRID)])
        for late in (writer.flush, lambda: writer.write_array(None)):
            with pytest.raises(hal.ClosedError, match="flushed"):
                late()
    assert not hal.bundles()


def test_a_writer_that_does_not_flush_leaves_nothing(shm_folder):
    with pytest.raises(RuntimeError, match="never flushed"), write():
        pass
    write().close()
    code = "(w := hal.BundleWriter('g')).reserve_array(9, 'u1'); print(flush=True); time.sleep(600)"
    with background_python(code) as process:
        process.stdout.readline()
    assert not list(shm_folder.iterdir())


def test_threads_may_share_a_writer():
    with hal.BundleWriter("graph") as writer:
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda n: writer.write_array(np.full(100_000, n)), range(30)))
        writer.flush()
        found = sorted(tuple(set(array)) for _, array in hal.attach("graph"))
    assert found == [(n,) for n in range(30)]


def test_a_record_that_no_reader_could_take_is_refused():
    tree = functools.reduce(lambda inner, _: [inner], range(98), 1)
    with write(records=[("metadata", tree)]) as writer:
        with pytest.raises(ValueError, match="98 deep"):
            writer.write_metadata([tree])
        writer.flush()
        assert hal.BundleReader("graph").read_metadata() == tree
