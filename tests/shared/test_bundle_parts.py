"""Attaching a part of a bundle, and the index that makes it quick."""

import random
import struct

import numpy as np
import pytest

import hal
from hal.testing.comparing import assert_same
from support.forging import store
from support.processes import TESTS
from support.trees import Layer, Point

pytestmark = pytest.mark.core
GOLDEN = TESTS / "golden/version-2.bundle"
_TIED = np.arange(6, dtype="<f4").reshape(2, 3)
PARTS = {
    "embed": _TIED,
    "größe": {7: np.array([1, 256], ">i4"), "7": np.array(7, "<i2"), "": _TIED, "n": None},
    "classes": Point(Layer(np.ones(2, [("a b", "u1")])), [np.empty((3, 0)), "text"]),
}
INDEXED = {**PARTS, "rows": [np.array([number % 3], "u1") for number in range(2)] * 512}
PATHS = {
    "embed": _TIED,
    ("größe", 7): PARTS["größe"][7],
    ("größe", "7"): PARTS["größe"]["7"],
    ("größe", ""): _TIED,
    ("größe", "n"): None,
    "größe": PARTS["größe"],
    ("classes", "x", "weight"): np.ones(2, [("a b", "u1")]),
    ("classes", "y", np.int64(0)): np.empty((3, 0)),
    ("classes", "y", 1): "text",
}


@pytest.mark.parametrize(
    "tree", [PARTS, INDEXED, {**INDEXED, "a\0b": 1}, {**INDEXED, "\ud800": _TIED}]
)
def test_a_part_is_what_the_whole_tree_has_there(tree):
    bundle = hal.publish("model", tree)
    for key, expected in PATHS.items():
        assert_same(bundle.attach(key=key), expected)
    assert not hal.attach("model", key="embed").flags.writeable
    assert_same(hal.attach("model", key=()), tree)


@pytest.mark.parametrize("tree", [PARTS, INDEXED])
@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("embd", r"tree is a dict .* no 'embd'\. Did you mean 'embed'"),
        (("embed", 0), r"tree\['embed'\] is an array, so it has no 0"),
        (("classes", "y", 2), r"\.y is a list of 2, with no 2"),
        (("classes", "y", "0"), "with no '0'"),
        ("größe\0", "with no"),
        (("größe", "\0017"), "with no"),
    ],
)
def test_a_key_that_leads_nowhere_is_named(tree, key, message):
    with hal.publish("model", tree), pytest.raises(hal.NotFoundError, match=message):
        hal.attach("model", key=key)


@pytest.mark.parametrize("key", [None, 1.5, True, ["embed"], ("embed", ("a",))])
def test_a_key_of_the_wrong_type_is_refused(key):
    with pytest.raises(TypeError, match="key must be"):
        hal.attach("model", key=key)


def test_every_array_of_a_large_tree_is_found_without_reading_the_outline(monkeypatch):
    wide = {f"row {n}": np.full(n % 7, n, "if"[n % 2]) for n in range(1500)}
    with hal.BundleWriter("records") as writer:
        writer.write_dict(wide)
        writer.flush()
        hal.publish("model", {"deep": [wide]})
        monkeypatch.delattr("hal.shared.reading.parse")
        for key, array in wide.items():
            assert_same(hal.attach("model", key=("deep", 0, key)), array)
        assert_same(hal.attach("records", key=(0, 1, "row 13")), wide["row 13"])


def test_one_array_goes_by_reference(shared_worker):
    hal.publish("model", INDEXED)
    assert not shared_worker.call("evaluate", "x.flags.writeable", hal.attach("model", key="embed"))


def test_the_golden_file_with_an_index_opens_whole_and_in_parts(shm_folder):
    store(shm_folder, GOLDEN.read_bytes())
    assert_same(hal.attach("stored"), INDEXED)
    assert_same(hal.attach("stored", key=("rows", 1023)), INDEXED["rows"][-1])
    hal.publish("fresh", INDEXED)
    assert (shm_folder / "fresh.bundle").read_bytes() == GOLDEN.read_bytes()


def test_a_damaged_index_gives_the_right_array_all_the_same(shm_folder):
    data, chance = GOLDEN.read_bytes(), random.Random(0)
    start = len(data) - struct.unpack_from("<Q", data, 48)[0]
    rows = start + 8 + 4 * struct.unpack_from("<Q", data, start)[0]
    text = data.rindex(b"embed")
    for at in [
        *range(start, start + 12),
        *range(rows, rows + 28),
        *range(text, text + 5),
        *range(data.rindex(b'["<f4"'), len(data)),
    ]:
        damaged = bytearray(data)
        damaged[at] ^= chance.randrange(1, 256)
        store(shm_folder, damaged)
        assert_same(hal.attach("stored", key="embed"), _TIED)
