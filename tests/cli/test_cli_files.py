"""`hal publish` and `hal save`, against what NumPy and safetensors themselves read and write."""

import errno
import json
import os
import signal
import struct
import tracemalloc
from collections import namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import hal
from hal.contrib.files import saving
from hal.testing.comparing import assert_same
from support.commands import invoke, printed, refusal, reported
from support.processes import run_python

pytestmark = pytest.mark.usefixtures("in_a_folder")

GRID = np.arange(12, dtype="f4").reshape(3, 4)
COMMON = {
    "odd": np.arange(3, dtype="u1"),
    **{name: GRID.astype(name) for name in ("?", "i1", "u2", "i2", "u4", "i4", "u8", "i8")},
    **{name: GRID.astype(name) for name in ("f2", "f4", "f8", "c8")},
    "scalar": np.array(-0.0),
    "empty": np.zeros((3, 0, 2), "i4"),
    "a/größe.模型": np.arange(300_001),  # in several pieces
    "": np.array([np.nan]),
}
PADDED = np.dtype([("größe", "u1"), ("位", ">f8", (2,)), ("in", [("t", "M8[s]")])], align=True)
NUMPY_ONLY = {
    "big-endian": np.array([1, 256], ">i4"),
    "dates": np.array(["2024-02-29"], "M8[ns]"),
    "bytes": np.array([b"ab", b"cdefg"]),
    "text": np.array(["größe"]),
    "complex": GRID.astype("c16"),
    "records": np.frombuffer(bytes(range(2 * PADDED.itemsize)), PADDED),
}
SMALL_FLOATS = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def published(path, *options):
    printed("publish", path, "--name", "loaded", "--replace", *options)
    return hal.attach("loaded")


def by_name(tree):
    return dict(sorted(tree.items()))


def loaded_npz(path):
    with np.load(path) as archive:
        return dict(archive)


def write_shards(folder, shards, **index):
    folder.mkdir(exist_ok=True)
    for name, (arrays, metadata) in shards.items():
        save_file(arrays, folder / name, metadata)
    places = {key: name for name, (arrays, _) in shards.items() for key in arrays}
    path = folder / "model.safetensors.index.json"
    path.write_text(json.dumps({"weight_map": places, **index}))
    return path


class TestPublish:
    def test_safetensors_arrives_bit_for_bit(self):
        small = {code: (GRID + 1).astype(dtype) for code, dtype in SMALL_FLOATS.items()}
        save_file(COMMON | small, "model.safetensors")
        assert_same(by_name(published("model.safetensors")), by_name(COMMON | small))

    @pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
    @pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
    def test_npz_arrives_bit_for_bit(self, write):
        arrays = COMMON | NUMPY_ONLY
        write("arrays.npz", **arrays)
        assert_same(published("arrays.npz"), arrays)

    @pytest.mark.parametrize("shape", [(3, 4, 5), (700, 500), (300_000, 2)])
    def test_fortran_order_keeps_its_values(self, shape):
        array = np.arange(np.prod(shape), dtype=">i4").reshape(shape, order="F")
        np.save("array.npy", array)
        np.savez("array.npz", before=GRID, array=array)
        assert np.array_equal(published("array.npy"), array)
        assert np.array_equal(published("array.npz")["array"], array)

    def test_a_header_from_python_2_is_read(self):
        text = b"{'descr': '<f4', 'fortran_order': False, 'shape': (3L, 4L), }\n"
        Path("old.npy").write_bytes(b"\x93NUMPY\1\0%c\0" % len(text) + text + GRID.tobytes())
        assert_same(published("old.npy"), GRID)

    def test_a_file_is_known_by_its_contents_and_may_be_empty_of_arrays(self):
        save_file({}, "blob")
        np.savez("none.npz")
        assert published("blob") == published("none.npz") == {}

    def test_a_name_is_taken_until_it_is_replaced(self):
        np.save("old.npy", GRID)
        np.save("new.npy", -GRID)
        report = reported("publish", "old.npy", "--name", "grid")
        [info] = hal.bundles()
        assert report == {"name": "grid", "arrays": 1, "nbytes": info.nbytes, "metadata": {}}
        assert (info.persists, info.in_use) == (True, False)
        old = hal.attach("grid")
        assert "Pass --replace" in refusal("publish", "new.npy", "--name", "grid")
        printed("publish", "new.npy", "--name", "grid", "--replace")
        assert_same([old, hal.attach("grid")], [GRID, -GRID])

    def test_metadata_is_left_out_aloud_or_kept_and_saved_again(self):
        save_file({"w": GRID}, "model.safetensors", metadata := {"format": "pt"})
        result = invoke("publish", "model.safetensors", "--name", "plain", "--json")
        assert "Left out the metadata {'format': 'pt'}" in result.stderr
        assert json.loads(result.stdout)["metadata"] == metadata
        assert list(hal.attach("plain")) == ["w"]
        assert published("model.safetensors", "--metadata")["__metadata__"] == metadata
        printed("save", "loaded", "again.safetensors")
        with safetensors.safe_open("again.safetensors", "numpy") as file:
            assert (file.metadata(), file.keys()) == (metadata, ["w"])
        assert "tree['__metadata__']['format']" in refusal("save", "loaded", "again.npz")

    def test_shards_are_joined_by_their_index_or_their_folder(self, tmp_path):
        shards = {
            "one.safetensors": ({"b": GRID}, {"format": "pt", "part": "1"}),
            "two.safetensors": ({"a": -GRID}, {"format": "pt", "part": "2"}),
        }
        index = write_shards(tmp_path / "model", shards, metadata={"total_size": 96, "step": 7})
        Path("model/pytorch_model.bin.index.json").write_text("{}")
        os.rename("model/two.safetensors", "blob")  # as in Hugging Face's cache
        os.symlink("../blob", "model/two.safetensors")
        assert_same(published(index), {"b": GRID, "a": -GRID})
        assert published("model", "--metadata")["__metadata__"] == {
            "step": "7",
            "format": "pt",
            "part": "1",
            "two.safetensors/part": "2",
        }

    def test_names_may_have_any_case_and_an_index_any_encoding(self, tmp_path):
        index = write_shards(tmp_path / "model", {"ONE.SAFETENSORS": ({"w": GRID}, None)})
        text, index = index.read_text(), index.rename(index.with_suffix(".JSON"))
        for encoding in ("utf-16", "utf-8-sig"):
            index.write_text(text, encoding)
            assert_same([published(index), published("model")], [{"w": GRID}] * 2)
        assert_same(published(index.rename("model/index")), {"w": GRID})
        assert_same(published("model"), {"w": GRID})

    @pytest.mark.filterwarnings("ignore:Stored array in format 2.0")
    def test_thousands_of_fields_go_both_ways_and_the_limit_is_named(self):
        def records(count):
            return np.arange(count, dtype="i4").view([(f"field {n}", "i4") for n in range(count)])

        np.save("wide.npy", wide := records(4000))
        assert_same(published("wide.npy"), wide)
        printed("save", "loaded", "again.npy")
        assert_same(np.load("again.npy", max_header_size=1 << 20), wide)
        np.save("wider.npy", records(50_000))
        assert "and the limit is 1,048,576" in refusal("publish", "wider.npy", "--name", "n")

    def test_a_header_or_an_index_past_its_limit_is_not_called_damaged(self):
        Path("large.safetensors").write_bytes((200 << 20).to_bytes(8, "little") + b"{")
        Path("large.json").write_text("{")
        for file in os.listdir():
            os.truncate(file, 300 << 20)
            assert "is 100,000,000" in refusal("publish", file, "--name", "n")

    def test_a_folder_must_hold_one_whole_model(self):
        assert "has no *.index.json" in refusal("publish", ".", "--name", "n")
        save_file({"w": GRID}, "m-00001-of-00002.safetensors")
        assert "has shards, but not their" in refusal("publish", ".", "--name", "n")
        os.rename("m-00001-of-00002.safetensors", "a.safetensors")
        assert_same(published("."), {"w": GRID})
        save_file({"w": GRID}, "b.safetensors")
        assert "a.safetensors, b.safetensors" in refusal("publish", ".", "--name", "n")

    def test_it_makes_no_second_copy(self):
        array = np.zeros(48 << 20, "u1")
        save_file({"w": array}, "large.safetensors")
        np.save("large.npy", array)
        np.savez("stored.npz", w=array)
        np.savez_compressed("compressed.npz", w=array)
        code = """
            from hal.cli.main import main
            from support.processes import status_bytes

            before = status_bytes("VmRSS")
            for file in os.listdir():
                main(["publish", file, "--name", "large", "--replace"], standalone_mode=False)
                assert status_bytes("VmHWM") - before < 16 << 20, file
                os.remove(file)
        """
        assert run_python(code).count("1 array, 48.0 MiB") == 4

    def test_neither_transposing_nor_swapping_bytes_makes_one(self):
        np.save("columns.npy", np.zeros((2048, 1024), ">f8", order="F"))
        # Resident memory would count the bundle itself, which these two map.
        tracemalloc.start()
        try:
            published("columns.npy")
            printed("save", "loaded", "rows.safetensors")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 8 << 20 < os.path.getsize("rows.safetensors")


class TestSave:
    def test_safetensors_reads_what_is_saved(self):
        hal.publish("model", COMMON | {"big-endian": NUMPY_ONLY["big-endian"]})
        report = reported("save", "model", "model.safetensors")
        assert report["nbytes"] == os.path.getsize("model.safetensors")
        expected = COMMON | {"big-endian": np.array([1, 256], "<i4")}
        assert_same(by_name(load_file("model.safetensors")), by_name(expected))
        assert list(published("model.safetensors")) == list(expected)

    def test_small_floats_get_their_own_codes_and_every_array_is_aligned(self):
        arrays = {code: np.ones(3, dtype) for code, dtype in reversed(SMALL_FLOATS.items())}
        hal.publish("model", arrays)
        printed("save", "model", "model.safetensors")
        data = Path("model.safetensors").read_bytes()
        found = {name: (e["dtype"], bytes(e["data"])) for name, e in safetensors.deserialize(data)}
        assert found == {code: (code, array.tobytes()) for code, array in arrays.items()}
        assert data.rindex(arrays["BF16"].tobytes()) % 8 == 0

    def test_numpy_reads_what_is_saved(self):
        arrays = COMMON | NUMPY_ONLY
        hal.publish("arrays", arrays)
        printed("save", "arrays", "arrays.npz")
        assert_same(loaded_npz("arrays.npz"), arrays)

    def test_a_bare_array_takes_the_bundles_name_where_it_needs_one(self):
        hal.publish("grid", GRID)
        assert invoke("save", "grid", "grid.npy").stderr == ""
        printed("save", "grid", "grid.npz")
        assert_same([np.load("grid.npy"), loaded_npz("grid.npz")], [GRID, {"grid": GRID}])

    def test_a_bare_array_is_not_said_to_be_flattened(self):
        hal.publish("bare", np.arange(3))
        assert invoke("save", "bare", "bare.npz").stderr == ""

    def test_a_nested_tree_is_flattened_aloud(self):
        pair = namedtuple("Pair", "w b")
        hal.publish("nested", {"layers": [pair(GRID, -GRID)], 7: GRID})
        assert "joined with dots" in invoke("save", "nested", "flat.npz").stderr
        assert_same(loaded_npz("flat.npz"), {"layers.0.w": GRID, "layers.0.b": -GRID, "7": GRID})

    def test_other_leaves_are_left_out_only_on_request(self):
        hal.publish("mixed", {"w": GRID, "step": 3, "hooks": []})
        assert "tree['step'] of bundle 'mixed' is 3" in refusal("save", "mixed", "w.npz")
        result = invoke("save", "mixed", "w.npz", "--arrays-only", "--json")
        assert json.loads(result.stdout)["left_out"] == ["tree['step']", "tree['hooks']"]
        assert "tree['step'] and 1 more" in result.stderr
        assert_same(loaded_npz("w.npz"), {"w": GRID})

    @pytest.mark.parametrize(
        ("tree", "file", "words"),
        [
            ({"a.b": GRID, "a": {"b": GRID}}, "f.npz", "tree['a.b'] and tree['a']['b']"),
            ({7: GRID, "7": GRID}, "f.safetensors", "both be saved as '7'"),
            ({"a": GRID, "a.npy": GRID}, "f.npz", "would take 'a.npy' for 'a'"),
            ({"a\0b": GRID}, "f.npz", "No name in a .npz file"),
            ({"\ud800": GRID}, "f.safetensors", "not valid Unicode"),
            ({"__metadata__": GRID}, "f.safetensors", "keeps the name"),
            ({"a": GRID, "b": GRID}, "f.npy", "holds one array, and there are 2"),
            ({"w": np.ones(2, ml_dtypes.bfloat16)}, "f.npz", "'w' has dtype bfloat16"),
            (np.ones(2, ml_dtypes.float8_e5m2), "f.npy", "has dtype float8_e5m2"),
            (np.ones(2, [("w", ml_dtypes.bfloat16)]), "f.npy", "its fields apart"),
            ({"w": np.ones(2, "c16")}, "f.safetensors", "'w' has dtype complex128"),
            (GRID, "f.pt", "End it with one of .safetensors, .npz, .npy"),
            (GRID, "nowhere/f.npy", "nowhere/f.npy: cannot be written: No such file"),
        ],
    )
    def test_what_a_format_cannot_hold_is_refused(self, tree, file, words):
        hal.publish("tree", tree)
        assert words in refusal("save", "tree", file)
        assert os.listdir() == []

    def test_a_file_is_overwritten_only_on_request(self):
        hal.publish("grid", GRID)
        (path := Path("grid.npy")).write_text("mine")
        assert "Pass --replace" in refusal("save", "grid", path)
        assert path.read_text() == "mine"
        printed("save", "grid", path, "--replace")
        assert_same(np.load(path), GRID)

    @pytest.mark.parametrize("mode", [0o600, 0o664, 0o400], ids=oct)
    def test_a_replaced_file_keeps_its_mode_and_is_never_more_open(self, mode):
        def look(*_):
            modes.update(each.stat().st_mode & 0o777 for each in Path().iterdir())

        hal.publish("grid", GRID)
        (path := Path("grid.npy")).touch()
        path.chmod(mode)
        modes = set()
        saving.save_bundle("grid", path, replace=True, arrays_only=False, progress=look)
        look()
        assert modes == {mode}

    @pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
    def test_and_its_owner_or_else_grants_nothing_to_another_group(self, monkeypatch):
        def refuse(*_):
            raise PermissionError

        def saved():
            printed("save", "grid", path, "--replace")
            return path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777

        hal.publish("grid", GRID)
        (path := Path("grid.npy")).touch()
        path.chmod(0o640)
        os.chown(path, 1234, 5678)
        assert saved() == (1234, 5678, 0o640)
        monkeypatch.setattr(os, "fchown", refuse)
        assert saved() == (0, os.getegid(), 0o600)

    def test_and_its_access_list(self):
        hal.publish("grid", GRID)
        (path := Path("grid.npy")).touch()
        # The owner, one other user, the group, the mask and the rest.
        entries = (1, 6, -1), (2, 4, os.getuid()), (4, 0, -1), (16, 4, -1), (32, 0, -1)
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
        try:
            os.setxattr(path, "system.posix_acl_access", acl)
        except OSError:
            pytest.skip("this file system has no access lists")
        printed("save", "grid", path, "--replace")
        assert os.getxattr(path, "system.posix_acl_access") == acl

    @pytest.mark.parametrize("has_links", [True, False])
    def test_nor_is_one_that_appears_meanwhile(self, has_links, monkeypatch):
        def refuse(*_):
            raise OSError(errno.EPERM, "no links")

        hal.publish("grid", GRID)
        if not has_links:
            monkeypatch.setattr(os, "link", refuse)
        printed("save", "grid", "first.npy")
        path, options = Path("second.npy"), {"replace": False, "arrays_only": False}
        with pytest.raises(hal.AlreadyExistsError):
            saving.save_bundle("grid", path, **options, progress=lambda *_: path.write_text("mine"))
        assert (path.read_text(), sorted(os.listdir())) == ("mine", ["first.npy", "second.npy"])

    @pytest.mark.parametrize("file", ["f.npz", "f.safetensors"])
    @pytest.mark.parametrize("code", [1, 130, 143], ids=["full disk", "Ctrl-C", "SIGTERM"])
    def test_an_interrupted_save_leaves_the_old_file_and_no_other(self, file, code, monkeypatch):
        def interrupted(array):
            yield np.zeros(8, "u1")
            if code == 143:
                assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
                signal.raise_signal(signal.SIGTERM)
            raise OSError(errno.ENOSPC, "No space") if code == 1 else KeyboardInterrupt

        hal.publish("grid", GRID)
        Path(file).write_text("old")
        monkeypatch.setattr(saving, "byte_pieces", interrupted)
        assert invoke("save", "grid", file, "--replace").exit_code == code
        assert (os.listdir(), Path(file).read_text()) == ([file], "old")
