"""What goes in comes out, on every path: each device, a bundle, and a call."""

import collections
import dataclasses
import enum
import struct
import types

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st
from numpy.testing import assert_array_equal

from hal.testing.comparing import assert_same
from support.trees import Layer, Point
from support.variants import without_pickles

pytestmark = pytest.mark.core
GRID = np.arange(12).reshape(3, 4)
LARGE = np.arange(1200 * 1000, dtype=np.int64).reshape(1200, 1000)


@pytest.mark.parametrize("base", [GRID, LARGE], ids=["small", "large"])
def test_any_memory_layout_keeps_its_values_and_shape(carry, base):
    views = [base.T, base[::-1], base[:, ::2], np.broadcast_to(base, (2, *base.shape)), base]
    assert_same(carry(views), views)


def test_big_endian_keeps_its_values(carry):
    assert carry(np.array([1, 256], ">i4")).tolist() == [1, 256]
    assert_array_equal(carry(LARGE.astype(">i8")), LARGE)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 64])
def test_odd_shapes_survive(carry, shape):
    arrays = [np.full(shape, number, np.float32) for number in range(5)]
    assert_same(carry(arrays[1]), arrays[1])
    assert_same(carry(arrays), arrays)


@pytest.mark.parametrize("tree", [None, 7, {}, [], (), {"a": [(), {}], "b": "text"}], ids=repr)
def test_a_tree_may_have_no_arrays(carry, tree):
    assert_same(carry(tree), tree)


@pytest.mark.parametrize("size", [1, 3, 7])
def test_a_few_bytes_at_odd_offsets_are_exact(carry, size):
    data = np.arange(64, dtype=np.uint8)
    tree = [data[start : start + size] for start in (1, 5, 11, 33)]
    assert_same(carry(tree), tree)


STRUCTURED = np.dtype([("id", "<u2"), ("at", "<f8", (2,)), ("inner", [("tag", "S3")])], align=True)
TITLED = np.dtype([(("The title", "field"), ">i4"), ("half", ml_dtypes.bfloat16)])
DTYPES = [
    *("?", "f2", "f4", "c16", "g", "M8[ns]", "m8[25s]", "S5", "U3", "V3", "u8"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, STRUCTURED, TITLED),
]


@pytest.mark.parametrize("dtype", [np.dtype(dtype) for dtype in DTYPES], ids=str)
def test_every_fixed_size_dtype_keeps_its_bits(carry, dtype):
    limit = 2 if dtype.kind == "b" else 256
    array = (
        np.random.default_rng(0).integers(limit, size=24 * dtype.itemsize, dtype="u1").view(dtype)
    )
    tree = [array, array[::2], array[1::2], array[3, ...]]
    assert_same(carry(tree), tree)


def test_nan_payloads_and_negative_zero_keep_their_bits(carry):
    bits = np.array([0x7FC00123, 0xFF800001, 0x80000000], np.uint32)
    nan = struct.unpack("<d", struct.pack("<Q", 0x7FF8000000000ABC))[0]
    tree = [bits.view(np.float32), nan, -0.0, np.float32(-0.0)]
    assert_same(carry(tree), tree)


def test_plain_values_pass_through(carry):
    tree = [None, True, False, 0, -128, 255, -(10**5000), 1.0, float("inf"), 1 + 2j]
    tree += ["", "größe\0\ud800", b"", b"\0\xff"]
    tree += [
        np.int8(-3),
        np.float64(2.5),
        np.bool_(True),
        np.str_("né"),
        np.str_(""),
        np.bytes_(b""),
    ]
    tree += [np.datetime64("2020-01-02"), ml_dtypes.bfloat16(1.5), np.ones(1, STRUCTURED)[0]]
    assert_same(carry(tree), tree)


def test_equal_values_of_different_types_are_not_confused(carry):
    for value in (1, True, 1.0, np.int64(1), 0.0, -0.0):
        assert_same(carry({"value": value}), {"value": value})


def test_keys_are_kept_apart_and_in_order(carry):
    keys = ["a/b", "a.b", "", "größe", 7, "7", -(2**70), "\ud800", "a", "v"]
    tree = {key: np.full(2, index) for index, key in enumerate(keys)}
    assert_same(carry(tree), tree)


def test_keys_that_stand_for_a_str_or_int_become_one(carry):
    split = enum.StrEnum("Split", "train")
    assert_same(carry({split.train: 1, np.int64(3): 2}), {"train": 1, 3: 2})


def test_containers_keep_their_types(carry):
    ordered = collections.OrderedDict(z=GRID, a=None)
    tree = Point(ordered, [None, "text", [GRID.T], (1,), Layer(Point(1, np.ones(2)))])
    assert_same(carry(tree), tree)


def test_local_classes_keep_their_types(carry):
    pair = collections.namedtuple("Pair", "left right")

    @dataclasses.dataclass
    class Scaled:
        value: object
        factor: dataclasses.InitVar[int]

        def __post_init__(self, factor):
            self.value = self.value * factor
            self.note = "set later"

    method = Scaled.__post_init__
    tree = pair(Scaled(GRID, 2), 0)
    arrived = carry(tree)
    assert_same(arrived, tree)
    assert arrived.left.note == "set later"
    assert Scaled.__post_init__ is method


@pytest.mark.parametrize(
    "kind", [collections.UserDict, types.MappingProxyType, collections.ChainMap]
)
def test_other_mappings_become_dicts(carry, kind):
    tree = {"input_ids": GRID, "attention_mask": GRID > 3}
    assert_same(carry(kind(tree)), tree)


@pytest.mark.parametrize("weight", [GRID, LARGE], ids=["small", "large"])
def test_tied_arrays_arrive_as_one_object(carry, weight):
    tree = {"embed": weight, "head": weight, "view": weight[:], "copy": weight.copy()}
    arrived = carry(tree)
    assert_same(arrived, tree)
    assert arrived["embed"] is arrived["head"] is arrived["view"]
    assert arrived["copy"] is not arrived["embed"]


def test_views_that_only_start_at_the_same_address_are_not_tied(carry):
    square = np.arange(16).reshape(4, 4)
    tree = [square, square.T, square[:2], square.view(np.float64), square.ravel()]
    assert_same(carry(tree), tree)


def test_the_same_shapes_may_be_tied_one_time_and_not_the_next(carry):
    assert_same(carry([GRID, GRID]), [GRID, GRID])
    assert_same(carry([GRID, GRID + 1]), [GRID, GRID + 1])


@pytest.mark.parametrize("count", range(1, 8))
def test_a_call_whose_shapes_change_gives_its_arrays_however_they_are_read(shared_worker, count):
    for rows in (3, 1, 0, 3, 3, 20_000, 2):
        arrays = [np.full((rows, 1 + n % 2), n, "i2f8"[n // 6 * 2 :][:2]) for n in range(count)]
        for tree in (arrays, dict(enumerate(arrays)), arrays[0]):
            assert_same(shared_worker.call("echo", tree), tree)


def test_read_only_and_file_backed_arrays_are_accepted(carry, tmp_path):
    np.save(tmp_path / "grid.npy", GRID)
    mapped = np.load(tmp_path / "grid.npy", mmap_mode="r")
    assert_same(carry([mapped, np.frombuffer(b"abc", "u1")]), [GRID, np.array([97, 98, 99], "u1")])


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class WithMissingValues(OnlyDLPack):
    def __array__(self, dtype=None, copy=None):
        return np.array([1.0, np.nan])


class FitResult(Point):
    def __init__(self, x, y):
        self.error = 0.5


def test_dlpack_with_a_dtype_that_numpy_cannot_take_falls_back_on_its_owner(carry):
    class Brain(OnlyDLPack):
        def __array__(self, dtype=None, copy=None):
            return self.array

    array = np.ones(3, ml_dtypes.bfloat16)
    assert_same(carry(Brain(array)), array)


def test_a_mapping_that_does_not_iterate_over_its_keys_is_read_by_its_items(carry):
    class Batch(collections.UserDict):
        def __iter__(self):
            return iter(GRID)

        def items(self):
            return self.data.items()

    assert_same(carry(Batch(x=GRID)), {"x": GRID})


def test_a_dataclass_whose_new_takes_arguments_survives(carry):
    @dataclasses.dataclass
    class Interned:
        value: int

        def __new__(cls, value):
            return super().__new__(cls)

    assert_same(carry(Interned(1)), Interned(1))


def test_anything_with_dlpack_arrives_as_numpy(carry):
    assert_same(carry({"x": OnlyDLPack(GRID.T)}), {"x": GRID.T})


@pytest.mark.parametrize(
    "leaf",
    [
        np.array([{}, 1], object),
        np.zeros(2, [("inner", object)]),
        np.array(["any length"], np.dtypes.StringDType()),
        np.ma.masked_array([1, 2], mask=[0, 1]),
        {1, 2},
        enum.IntEnum("Colour", "red").red,
        Layer,
        OnlyDLPack(np.zeros(2, "M8[s]")),
        WithMissingValues(np.zeros(2, "M8[s]")),
        GRID.view(type("Measured", (np.ndarray,), {"__slots__": ("unit",)})),
        type("dok_array", (dict,), {"__module__": "scipy.sparse._dok"})(),
        dataclasses.make_dataclass("Output", ["logits"], bases=(dict,))(GRID),
        FitResult(1, 2),
    ],
    ids=[
        "object",
        "object field",
        "strings",
        "masked",
        "set",
        "enum",
        "class",
        "bad dlpack",
        "refused dlpack",
        "slots",
        "sparse",
        "dataclass dict",
        "namedtuple with state",
    ],
)
@without_pickles
def test_an_unsupported_leaf_is_refused_by_its_path(carry, leaf):
    with pytest.raises(TypeError, match=r"\['outer'\]\[2\]\.y "):
        carry({"first": GRID, "outer": [GRID, None, Point(0, leaf)]})
    assert_same(carry(GRID), GRID)


@pytest.mark.parametrize("carry", ["bundle", "record", "server"], indirect=True)
def test_a_key_that_is_no_tree_is_refused_by_its_path(carry):
    with pytest.raises(TypeError, match=r"\['inner'\]\.keys\[1\] is a builtins\.frozenset"):
        carry({"inner": {1: GRID, frozenset(): GRID}})


def test_a_tree_that_contains_itself_is_refused(carry):
    tree = [GRID]
    tree += [tree, tree]
    with pytest.raises(ValueError, match="contains itself"):
        carry(tree)


def test_deep_and_wide_trees_survive(carry):
    deep = GRID
    for _ in range(90):
        deep = [deep]
    wide = {f"key {i}": np.full(i // 1000 + i % 2, i, np.int32) for i in range(5000)}
    wide |= {i: np.full((2, 3), i, np.int16) for i in range(5000)}
    assert_same(carry([deep, wide]), [deep, wide])


_simple_dtypes = np_st.scalar_dtypes() | np_st.byte_string_dtypes() | np_st.unicode_string_dtypes()
_dtypes = (_simple_dtypes | np_st.array_dtypes(_simple_dtypes, allow_subarrays=True)).map(
    lambda dtype: dtype.newbyteorder("=")  # as a device would make it
) | st.sampled_from([np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)])


@st.composite
def _strided_arrays(draw):
    """Any bits, at any offset, with strides that may be negative, zero, odd or overlapping."""
    dtype, shape = draw(_dtypes), draw(np_st.array_shapes(min_dims=0, min_side=0, max_side=4))
    steps = st.integers(-6, 6).map(dtype.itemsize.__mul__) | st.integers(-9, 9)
    strides = [draw(steps) for _ in shape]
    reach = sum(abs(stride) * size for stride, size in zip(strides, shape))
    data = np.random.default_rng(draw(st.integers(0, 99))).bytes(2 * reach + dtype.itemsize + 7)
    return np.ndarray(shape, dtype, data, reach + draw(st.integers(0, 7)), strides)


_arrays = _strided_arrays()
_trees = st.recursive(
    _arrays | st.none() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda children: (
        st.lists(children)
        | st.lists(children).map(tuple)
        | st.dictionaries(st.text() | st.integers(), children)
        | st.builds(Point, children, children)
    ),
    max_leaves=12,
)


@settings(max_examples=60)
@given(_trees)
def test_random_trees_survive(carry, tree):
    assert_same(carry(tree), tree)


@settings(max_examples=60)
@given(_arrays)
def test_any_dtype_shape_and_strides_survive(carry, array):
    assert_same(carry(array), array)
