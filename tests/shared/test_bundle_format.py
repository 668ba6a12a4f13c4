"""The stored format: the golden file, and files that are not what they should be."""

import base64
import collections
import os
import struct

import ml_dtypes
import numpy as np
import pytest

import hal
from hal.testing.comparing import assert_same
from support.forging import forge, store
from support.processes import TESTS
from support.trees import Layer, Point

pytestmark = [pytest.mark.quick, pytest.mark.core]
GOLDEN = (TESTS / "golden" / "version-1.bundle").read_bytes()
_TIED = np.arange(6, dtype="<f4").reshape(2, 3)
GOLDEN_TREE = {
    "embed": _TIED,
    "head": _TIED,
    7: collections.OrderedDict(run=[np.full(3, i, "u1") for i in range(3)], empty=np.empty((3, 0))),
    "größe": (np.array([1, 256], ">i4"), np.array(1.5, ml_dtypes.bfloat16)),
    "record": np.array([(1, [2.0, 3.0])], [("id", "<u2"), ("at", "<f8", (2,))]),
    "classes": Point(Layer(np.array(["2020-01-02"], "<M8[D]")), None),
    "values": [True, -(2**70), -0.0, 1 + 2j, "text", b"\0", np.float16(0.5)],
}


@pytest.fixture
def attach_bytes(shm_folder):
    def attach(data):
        store(shm_folder, data)
        return hal.attach("stored")

    return attach


def test_the_golden_file_opens_whole(attach_bytes):
    tree = attach_bytes(GOLDEN)
    assert_same(tree, GOLDEN_TREE)
    assert tree["embed"] is tree["head"]


def test_publishing_writes_the_golden_file(shm_folder):
    hal.publish("golden", GOLDEN_TREE)
    assert (shm_folder / "golden.bundle").read_bytes() == GOLDEN


def test_a_file_written_from_the_documentation_opens(attach_bytes):
    data = forge(
        {"tree": ["dict", ["w", "step"], "av"]},
        [[["<i2", [2]]], [0], [1]],
        struct.pack("<2h60x", 5, 6),
        b"i" + struct.pack("<Qb", 1, -3),
    )
    assert_same(attach_bytes(data), {"w": np.array([5, 6], "<i2"), "step": -3})


def test_every_truncation_is_refused(attach_bytes):
    for size in range(len(GOLDEN)):
        with pytest.raises(hal.CorruptDataError, match="'stored' is truncated"):
            attach_bytes(GOLDEN[:size])


def test_every_damaged_byte_of_metadata_is_refused(attach_bytes):
    (arrays_size,) = struct.unpack_from("<Q", GOLDEN, 16)
    for position in [*range(64), *range(64 + arrays_size, len(GOLDEN))]:
        data = bytearray(GOLDEN)
        data[position] ^= 0x10
        with pytest.raises(hal.CorruptDataError):
            attach_bytes(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x93NUMPY" + bytes(200), "not a plughal bundle"),
        (b"hi", "not a plughal bundle"),
        (GOLDEN + b"\0", "too long"),
        (GOLDEN[:8] + b"\5" + GOLDEN[9:], "format version 5.*Upgrade"),
    ],
    ids=["npy", "text", "trailing", "newer"],
)
def test_a_foreign_file_is_named_as_such(attach_bytes, data, message):
    with pytest.raises(hal.CorruptDataError, match=message):
        attach_bytes(data)


def test_something_that_is_no_file_is_refused_and_left_alone(shm_folder, tmp_path):
    hal.publish("real", 0)
    (shm_folder / "folder.bundle").mkdir()
    (shm_folder / "link.bundle").symlink_to(shm_folder / "real.bundle")
    for name in ("folder", "link"):
        with pytest.raises(hal.CorruptDataError, match="not a bundle"):
            hal.attach(name)
    assert (hal.gc(), len(hal.bundles()), len(os.listdir(shm_folder))) == (0, 1, 3)


ONE = {"tree": "a"}
NONE = [[], [], []]
FLOATS = [[["<f8", [8]]], [0], [1]]
POINT = {"module": "support.trees", "name": "Point", "form": "namedtuple", "fields": ["x", "y"]}
LAYER = {**POINT, "name": "Layer", "form": "dataclass", "fields": ["weight", "name"]}
POINTERS = {"names": ["p"], "formats": ["|O"], "offsets": [0], "itemsize": 8}
FORGERIES = {
    "array past the end": (ONE, [[["<f8", [9]]], [0], [1]], bytes(64)),
    "huge array": (ONE, [[["<f8", [2**61]]], [0], [1]], bytes(64)),
    "negative size": (ONE, [[["<f8", [-8, -1]]], [0], [1]], bytes(64)),
    "fractional size": (ONE, [[["<f8", [8.0]]], [0], [1]], bytes(64)),
    "absurd empty array": (ONE, [[["<f8", [0, 2**80]]], [0], [1]]),
    "endless run": (ONE, [[["<f8", [0]]], [0], [2**60]]),
    "negative run": (ONE, [[["<f8", [8]]], [0, 0], [-1, 2]], bytes(64)),
    "missing spec": (ONE, [[["<f8", [8]]], [1], [1]], bytes(64)),
    "pointers": (ONE, [[["|O", [8]]], [0], [1]], bytes(64)),
    "pointers in a field": (ONE, [[[POINTERS, [8]]], [0], [1]], bytes(64)),
    "unknown extension": (ONE, [[["ml_dtypes.finfo", [8]]], [0], [1]], bytes(64)),
    "dtype with a shape": (ONE, [[[["<f8", [8]], []]], [0], [1]], bytes(64)),
    "too few arrays": ({"tree": ["list", None, "aa"]}, FLOATS, bytes(64)),
    "too many arrays": ({"tree": ["list", None, ""]}, FLOATS, bytes(64)),
    "tie out of range": ({"tree": ["list", None, "aa"], "ties": [3, 3]}, FLOATS, bytes(64)),
    "asks for torch": ({"tree": "a", "torch": [0]}, FLOATS, bytes(64)),
    "too few keys": ({"tree": ["dict", [], "a"]}, FLOATS, bytes(64)),
    "repeated key": ({"tree": ["dict", ["k", "k"], "aa"], "ties": [0, 0]}, FLOATS, bytes(64)),
    "bad key": ({"tree": ["dict", [[]], "a"]}, FLOATS, bytes(64)),
    "unknown container": ({"tree": ["set", [], ""]}, NONE),
    "unknown leaf": ({"tree": ["list", None, "z"]}, NONE),
    "short namedtuple": ({"tree": [0, ["x"], "a"], "classes": [POINT]}, FLOATS, bytes(64)),
    "stray field": ({"tree": [0, ["other"], "a"], "classes": [LAYER]}, FLOATS, bytes(64)),
    "missing value": ({"tree": "v"}, NONE),
    "value past the end": ({"tree": "v"}, NONE, b"", b"b" + struct.pack("<Q", 2**60)),
    "unknown value": ({"tree": "v"}, NONE, b"", b"!" + bytes(8)),
    "endless nesting": (b"[" * 100_000, NONE),
    "not json": (b"\xff", b"\xff"),
    "not an object": ([], NONE),
}


@pytest.mark.parametrize("fault", FORGERIES)
def test_a_wrong_description_is_refused_though_its_checksum_is_right(attach_bytes, fault):
    with pytest.raises(hal.CorruptDataError, match="not valid"):
        attach_bytes(forge(*FORGERIES[fault]))


def test_a_pickle_in_a_bundle_is_not_loaded(attach_bytes, capfd):
    hostile = base64.b64encode(b"cbuiltins\nprint\n(S'ran'\ntR.").decode()
    classes = [{**POINT, "module": "absent", "pickle": hostile}]
    data = forge(
        {"tree": [0, ["x", "y"], "aa"], "classes": classes, "ties": [0, 0]}, FLOATS, bytes(64)
    )
    assert attach_bytes(data)._fields == ("x", "y")
    assert capfd.readouterr().out == ""
