"""The compiled core and its plain twins in one process, and trees to try on both."""

import collections
import dataclasses
import enum
import os
import runpy
import struct
import types
from unittest import mock

import ml_dtypes
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

from hal import _native
from hal._native.terms import BLOB_BYTES, ENVELOPE_BYTES, LEASE_BYTES, TORCH, DeviceArray
from hal.tree.flatten import Flat
from hal.tree.messages import Interpreter, describer
from hal.tree.records import maker_of
from support.trees import Layer, Point


@dataclasses.dataclass
class Torch:
    """Stands for a torch tensor."""

    array: object


def _unusual(flat, item):
    return (TORCH, None, item.array) if type(item) is Torch else Flat.unusual(flat, item)


class Core:
    """What `hal._native` exports, joined to the parts that are always Python."""

    def __init__(self, exports):
        vars(self).update({name: exports[name] for name in _native.__all__})
        self.Flat = type(
            "Flat", (self.Walk,), {**vars(Flat), "unusual": _unusual, "leaves_process": True}
        )
        self.packer = self.Packer(self.Flat, describer, None, {}, None)
        self.interpreter = Interpreter(allow_pickle=False)
        self.interpreter.torch = Torch

    def rebuild(self, tree):
        flat = self.Flat(tree, "tree")
        return self.build(flat.node, flat.leaves, flat.values, maker_of)

    def write(self, tree):
        """Return a slot that just holds the tree."""
        packed = self.packer.pack(tree, "tree", None)
        slot = np.zeros(ENVELOPE_BYTES + packed.nbytes, np.uint8)
        self.Envelope(slot).put(packed)
        return slot

    def read(self, slot, lends=False):
        lease = (lambda size: slot[:size]) if lends else (lambda size: None)
        return self.Envelope(slot).read(self.interpreter, lease, None)


with mock.patch.dict(os.environ, HAL_COMPILED="0"):
    PLAIN = Core(runpy.run_path(_native.__file__))
COMPILED = Core(vars(_native)) if _native.compiled else None


class Borrowed(DeviceArray):
    """Stands for a tensor."""

    def __init__(self, place):
        super().__init__(types.SimpleNamespace(place=lambda: place, storage=place))


class Foreign:
    """Another library's array."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__

    def __dlpack__(self, **options):
        """Only looked for: each instance has its own."""


GRID = np.arange(12).reshape(3, 4)
PADDED = np.dtype([("id", "u1"), ("at", "<f8", (2,)), ("inner", [("tag", "S3")])], align=True)
WRAPPERS = {
    "list": lambda child: [child],
    "tuple": lambda child: (child, None),
    "dict": lambda child: {"key": child},
    "ordered": lambda child: collections.OrderedDict(key=child),
    "namedtuple": lambda child: Point(child, 0),
    "dataclass": Layer,
}


def nested(wrap, depth, tree=GRID):
    for _ in range(depth):
        tree = wrap(tree)
    return tree


def slot_describing(nodes):
    """A message with no arrays, whose tree is these bytes."""
    description = bytes(4) + nodes
    return np.array(bytearray(ENVELOPE_BYTES) + struct.pack("<Q", len(description)) + description)


_simple_dtypes = np_st.scalar_dtypes() | np_st.byte_string_dtypes() | np_st.unicode_string_dtypes()
_NAMED = [*"?bBhHiIlLqQefdgFDG", "V3", "V0", PADDED, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
dtypes = st.one_of(
    st.sampled_from([np.dtype(name) for name in _NAMED]),
    _simple_dtypes,
    np_st.array_dtypes(_simple_dtypes, max_size=2, allow_subarrays=True),
)
shapes = st.lists(st.sampled_from([2, 1, 3, 4, 0]), max_size=4).map(tuple)


def noise(nbytes):
    return np.frombuffer(bytearray(np.random.default_rng(nbytes).bytes(nbytes)), np.uint8)


@st.composite
def strided_arrays(draw):
    """Any bits, at any offset, with strides that may be negative, zero, odd or overlapping."""
    dtype, shape = draw(dtypes), draw(shapes)
    steps = st.integers(-6, 6).map(dtype.itemsize.__mul__) | st.integers(-9, 9)
    strides = [draw(steps) for _ in shape]
    reach = sum(abs(stride) * size for stride, size in zip(strides, shape))
    data = noise(2 * reach + dtype.itemsize + 8)
    array = np.ndarray(shape, dtype, data, reach + draw(st.integers(0, 7)), strides)
    return array.copy() if draw(st.booleans()) else array


def _near(*edges):
    return st.sampled_from([edge + step for edge in edges for step in (-1, 0, 1)])


_POWERS = [sign << bits for sign in (1, -1) for bits in (*range(7, 72, 8), 8, 32, 64, 900)]
EDGE_INTS = [power + step for power in _POWERS for step in (-1, 0, 1)]
_ints = st.integers() | st.sampled_from(EDGE_INTS)
_floats = st.floats() | st.binary(min_size=8, max_size=8).map(lambda b: struct.unpack("d", b)[0])
_texts = st.text("a\0\x7f\xe9\u20ac\ud800\udc00\U0001f600", max_size=5) | _near(300).map(
    "x".__mul__
)
_SCALARS = [np.float16("nan"), np.float64(1), np.True_, np.str_(""), np.ones(1, PADDED)[0]]
values = st.one_of(
    st.sampled_from([None, True, False, *_SCALARS, np.datetime64(5, "D")]),
    _ints,
    _floats,
    st.builds(complex, _floats, _floats),
    _texts,
    st.binary(max_size=5) | _near(BLOB_BYTES, LEASE_BYTES).map(lambda size: noise(size).tobytes()),
)

_SQUARE = np.arange(16).reshape(4, 4)
# All start at one address. Some are the same view, and the rest differ in one respect.
ALIASES = [_SQUARE, _SQUARE[:], _SQUARE.T, _SQUARE[:2], _SQUARE.ravel(), _SQUARE[:0]]
ALIASES += [_SQUARE.view(dtype) for dtype in ("q", "f8", ">i8", "M8[s]", "M8[ms]")]
ALIASES += [_SQUARE.view(np.dtype("i4,i4", align=align)) for align in (False, True)]
_UNUSUAL = [_SQUARE.view(np.recarray), Foreign(_SQUARE), collections.UserDict(a=_SQUARE)]
leaves = st.one_of(
    values,
    strided_arrays(),
    st.sampled_from(ALIASES + _UNUSUAL),
    _near(LEASE_BYTES).map(noise),
    st.builds(
        lambda array, count: [array.copy() for _ in range(count)], strided_arrays(), _near(5)
    ),
    st.lists(st.sampled_from(ALIASES), min_size=2, max_size=6),
)
keys = st.one_of(
    st.sampled_from(["a", "v", 1, "1", np.int8(2), enum.StrEnum("Split", "train").train]),
    _texts,
    _ints,
)
bad_keys = st.sampled_from([True, None, 1.0, b"a", (1,)])
bad_leaves = st.sampled_from(
    [
        {1},
        bytearray(1),
        Layer,
        enum.IntEnum("Colour", "red").red,
        np.array([None]),
        np.zeros(1, [("inner", object)]),
        np.array(["text"], np.dtypes.StringDType()),
        np.ma.masked_array([1], mask=[1]),
        Foreign(np.zeros(1, "M8[s]")),
        nested(WRAPPERS["list"], 101),
    ]
)


def trees_of(leaves, keys=keys):
    def containers(children):
        lists = st.lists(children, max_size=4)
        dicts = st.dictionaries(keys, children, max_size=4)
        return st.one_of(
            lists,
            lists.map(tuple),
            dicts,
            dicts.map(collections.OrderedDict),
            st.builds(Point, children, children),
            st.builds(Layer, children),
            children.map(lambda child: [child, child]),
        )

    return st.recursive(leaves, containers, max_leaves=8)


trees = trees_of(leaves)
