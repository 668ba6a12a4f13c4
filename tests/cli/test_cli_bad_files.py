"""`hal publish`, given files that are truncated, foreign, damaged or made up."""

import io
import json
import os
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

import hal
from hal.contrib.files.publishing import publish_path
from hal.testing.comparing import assert_same
from support.archives import zipped
from support.commands import refusal
from support.processes import open_descriptors

ARRAYS = {"a": np.arange(6, dtype="f4").reshape(2, 3), "b": np.arange(3, dtype="u1")}


def written(write, *arrays, **named):
    write(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def tensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(first, end, shape=None, dtype="U8"):
    shape = [end - first] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, end]}


def npy(descr="|u1", shape=(0,), data=b"", text=None):
    text = (text or repr({"descr": descr, "fortran_order": False, "shape": shape})).encode()
    return b"\x93NUMPY\3\0" + struct.pack("<I", len(text)) + text + data


def publish(path, progress=lambda done, total: None):
    publish_path("bad", path, replace=True, persist=True, metadata=True, progress=progress)
    return hal.attach("bad")


GOOD = {
    "safetensors": save(ARRAYS, {"format": "pt"}),
    "npy": written(np.save, ARRAYS["a"]),
    "npz": zipped(*((f"{k}.npy", written(np.save, a)) for k, a in ARRAYS.items())),
    "deflated": zipped(("a.npy", written(np.save, ARRAYS["a"])), method=zipfile.ZIP_DEFLATED),
}
HUGE = npy(shape=(1 << 50,))
LONG = ("a.npy", npy(shape=(9000,), data=bytes(9000)))
BAD = [
    (b"", "is truncated: it has only 0 bytes"),
    (b"just some words in a file", "is not a safetensors, PyTorch, GGUF, .npz or .npy file"),
    (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    (b"\n<!DOCTYPE html><title>404</title>", "is a web page"),
    (b"GGUF\x09\0\0\0" + bytes(20), "is a GGUF file"),
    (b"tjgg\3\0\0\0" + bytes(20), "is a GGML file"),
    (pickle.dumps(ARRAYS), "is a pickle"),
    (zipped(("model/data.pkl", b"")), "is a PyTorch checkpoint"),
    (zipped(("notes.txt", b"")), "not a .npz file: it holds 'notes.txt'"),
    (struct.pack("<Q", 1 << 62) + b"{}", "header claims to take"),
    (tensors(b"{" + b'"a":[' * 100_000), "JSON is cut short or not valid"),
    (tensors(b'{"a":{},"a":{}}'), "the key 'a' twice"),
    (tensors({"__metadata__": {"step": 1}}), "not a map of strings"),
    (tensors({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), "'b' overlaps"),
    (tensors({"a": entry(0, 4), "b": entry(5, 6)}, bytes(6)), "'b' comes after a gap"),
    (tensors({"a": entry(-4, 0)}), "is not a dtype, a shape and two offsets"),
    (tensors({"a": entry(0, 4, [4], "F32")}, bytes(4)), "needs 16 bytes, and its offsets give 4"),
    (tensors({"a": entry(0, 1 << 50)}), "is truncated"),
    (tensors({"a": entry(0, 4)}, bytes(5)), "is too long"),
    (tensors({"a": entry(0, 4, [-2, -2])}, bytes(4)), "no array has the shape"),
    (tensors({"a": entry(0, 0, [0, 1 << 62, 4])}), "no array has the shape"),
    (tensors({"a": entry(0, 1, [1] * 65)}, b"x"), "no array has the shape"),
    (tensors({"a": entry(0, 1, [2], "F4")}, b"x"), "'F4', which is packed or unknown"),
    (HUGE, "is truncated"),
    (GOOD["npy"] * 2, "is too long"),
    (b"\x93NUMPY\x09\0" + bytes(9), "unknown .npy version 9.0"),
    (b"\x93NUMPY\2\0\xff\xff\xff\xff", "header claims to take"),
    (npy(text="print('run')"), "describes no array"),
    (npy(text="-" * 60_000 + "1"), "describes no array"),
    (npy("<M8[s/0]"), "describes no array"),
    (npy([("a", "<i8", "M8[s/0]")]), "describes no array"),
    (npy(("<f4", (2,))), "describes no array"),
    (written(np.save, np.array([{}])), "pickled Python objects"),
    (written(np.savez, a=np.zeros(1, [("f", "O")])), "pickled Python objects"),
    (zipped(("a.npy", b"not an array")), "is not a .npy file"),
    (zipped(("a.npy", npy()), ("a.npy", npy())), "holds 'a.npy' twice"),
    (zipped(("a.npy", npy()), ("b.npy", npy()), header_offset=0), "overlaps another array"),
    (zipped(("a.npy", npy()), flag_bits=1), "is encrypted"),
    (zipped(("a.npy", npy()), compress_type=zipfile.ZIP_BZIP2), "compressed as NumPy does not"),
    (zipped(("a.npy", HUGE), method=8, file_size=len(HUGE) + (1 << 50)), "claims to hold"),
    (zipped(LONG, CRC=0), "Bad CRC-32"),
]


@pytest.mark.parametrize(("data", "words"), BAD, ids=[words for _, words in BAD])
def test_a_bad_file_is_named_as_such_and_leaves_nothing(data, words, tmp_path, shm_folder):
    (path := tmp_path / "model.safetensors").write_bytes(data)
    line = refusal("publish", path, "--name", "bad")
    assert words in line
    assert str(path) in line
    assert not list(shm_folder.glob("*"))


@pytest.mark.parametrize("kind", GOOD)
def test_a_file_that_is_cut_anywhere_is_called_truncated(kind, tmp_path):
    (path := tmp_path / "file").write_bytes(GOOD[kind])
    for size in reversed(range(len(GOOD[kind]))):
        os.truncate(path, size)
        with pytest.raises(hal.CorruptDataError, match="is truncated"):
            publish(path)


def test_a_file_that_is_cut_while_it_is_read_leaves_the_old_bundle(tmp_path, shm_folder):
    np.save(path := tmp_path / "large.npy", np.zeros(3 << 20, "u1"))
    hal.publish("bad", "old", persist=True)
    descriptors = open_descriptors()
    with pytest.raises(hal.CorruptDataError, match="is truncated") as caught:
        publish(path, lambda done, total: os.truncate(path, 1 << 20))
    assert open_descriptors() <= descriptors, caught
    assert (hal.attach("bad"), os.listdir(shm_folder)) == ("old", ["bad.bundle"])


def test_only_a_regular_file_is_read(tmp_path):
    assert "There is no file" in refusal("publish", tmp_path / "pipe", "--name", "bad")
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal("publish", tmp_path / "pipe", "--name", "bad")


@pytest.mark.parametrize(
    ("places", "words"),
    [
        ({"a": "../outside"}, "not a file in its own folder"),
        ({"a": "FOLDER/outside"}, "not a file in its own folder"),
        ({"a": "one\0"}, "not a file in its own folder"),
        ({"a": "three"}, "'three', which is missing"),
        ({"a": "one", "c": "one"}, "it puts 'c' in one, which lacks that"),
        ({"a": "one", "b": "two"}, "is in both one and two"),
        ({"a": "cut"}, "model/cut is truncated"),
        ({"a": "array"}, "model/array is not a safetensors file"),
        ({"a": 1}, "not the index of a sharded model"),
        (None, "not the index of a sharded model"),
    ],
)
def test_a_bad_index_is_refused(places, words, tmp_path):
    (folder := tmp_path / "model").mkdir()
    whole = GOOD["safetensors"]
    files = {"one": whole, "two": whole, "../outside": whole, "cut": whole[:-1], "array": npy()}
    for name, data in files.items():
        Path(folder, name).write_bytes(data)
    text = json.dumps({"weight_map": places}).replace("FOLDER", str(tmp_path))
    (folder / "model.index.json").write_text(text)
    assert words in refusal("publish", folder, "--name", "bad")
    assert not hal.bundles()


def outcome(path, data):
    """The tree, or None if the file is refused by name. Any other failure is a fault."""
    path.write_bytes(data)
    try:
        return publish(path)
    except (hal.CorruptDataError, ValueError) as error:
        if str(path) not in str(error):
            raise
        return None


def assert_as_safetensors_reads(tree, data):
    tree.pop("__metadata__", None)
    theirs = {name: (e["shape"], bytes(e["data"])) for name, e in safetensors.deserialize(data)}
    assert {name: (list(a.shape), a.tobytes()) for name, a in tree.items()} == theirs


@pytest.mark.parametrize("kind", GOOD)
@settings(max_examples=150)
@given(
    edits=st.lists(st.tuples(st.integers(0, 600), st.binary(min_size=1, max_size=4)), max_size=3)
)
def test_a_changed_file_is_refused_or_read_as_its_own_library_reads_it(kind, edits, tmp_path):
    data = bytearray(GOOD[kind])
    for place, new in edits:
        place %= len(data)
        data[place : place + len(new)] = new
    if (tree := outcome(path := tmp_path / "file", data := bytes(data))) is None:
        assert data != GOOD[kind]
    elif kind == "safetensors":
        assert_as_safetensors_reads(tree, data)
    elif kind == "npy":
        assert_same(tree, np.load(path).copy())
    else:
        with np.load(path) as archive:
            assert_same(tree, dict(archive))


SIZES = st.integers(0, 2) | st.sampled_from([-1, 1 << 31, 1 << 63, 1 << 64, True, 1.0, None, "1"])
SHAPES = st.lists(SIZES, max_size=3) | SIZES
ENTRIES = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["U8", "BF16", "F4", None, []]),
        "shape": SHAPES,
        "data_offsets": st.tuples(SIZES, SIZES) | SHAPES,
    }
)
DESCRS = st.recursive(
    st.sampled_from(["|u1", ">i2", "u1", "|S0", "|V0", "|V1", "<U0", "<M8", "|O", "<f1", "", 1]),
    lambda inner: st.lists(
        st.tuples(st.sampled_from(["", "a", ("t", "b"), (1, "c"), 2]), inner)
        | st.tuples(st.just("d"), inner, SIZES | st.tuples(SIZES)),
        max_size=2,
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(header=st.dictionaries(st.sampled_from("ab"), ENTRIES | SHAPES), size=st.integers(0, 2))
def test_a_made_up_safetensors_header_is_refused_or_read_rightly(header, size, tmp_path):
    data = tensors(header, b"\1\2"[:size])
    if (tree := outcome(tmp_path / "file", data)) is not None:
        assert_as_safetensors_reads(tree, data)


@settings(max_examples=150)
@given(descr=DESCRS, shape=st.lists(SIZES, max_size=2).map(tuple), size=st.integers(0, 2))
def test_a_made_up_npy_header_is_refused_or_read_rightly(descr, shape, size, tmp_path):
    data = b"\1\2"[:size]
    if (array := outcome(tmp_path / "file", npy(descr, shape, data))) is not None:
        assert (array.dtype, array.shape) == (np.lib.format.descr_to_dtype(descr), shape)
        assert np.ndarray(array.nbytes, "u1", array).tobytes() == data
