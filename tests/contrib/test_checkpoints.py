"""PyTorch's and GGUF's files, against what their own libraries write and read."""

import argparse
import collections
import json
import os
import re
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hal
from hal.testing.comparing import assert_same
from support.commands import printed, refusal, reported
from support.processes import open_descriptors

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch", reason="PyTorch is not installed; `tox -e frameworks` has it")
gguf = pytest.importorskip("gguf", reason="gguf is not installed; `tox -e frameworks` has it")

from support.networks import Network, hollow_network, whole_state  # noqa: E402

GRID = np.linspace(-1, 1, 4 * 64, dtype="f4").reshape(4, 64)
Q8 = gguf.GGMLQuantizationType.Q8_0
either_format = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def published(source, framework="numpy", **options):
    with hal.publish_file("model", source, **options) as bundle:
        return bundle.attach(framework=framework)


def assert_every_cut_is_refused(path, step):
    descriptors = open_descriptors()
    for size in range(os.path.getsize(path) - 1, 0, -step):
        os.truncate(path, size)
        with pytest.raises(hal.CorruptDataError, match=f"{path} is"):
            hal.publish_file("cut", path)
    assert (hal.bundles(), open_descriptors() <= descriptors) == ([], True)


class TestTorch:
    @either_format
    def test_a_training_checkpoint_keeps_its_nesting_its_ties_and_its_bits(self, is_zip):
        network, tokens = Network().bfloat16(), torch.tensor([1, 2, 3])
        rest = {"epoch": 3, "groups": [{"betas": (0.9, 0.99), "fused": None}], "steps": {0: 7}}
        settings = {"dtype": torch.half, "on": torch.device("cpu"), "size": torch.Size([2, 3])}
        checkpoint = {"model": whole_state(network), "settings": settings, **rest}
        torch.save(checkpoint, "last.ckpt", _use_new_zipfile_serialization=is_zip)
        tree = published("last.ckpt", "torch")
        assert tree.pop("settings") == {"dtype": "torch.float16", "on": "cpu", "size": (2, 3)}
        state = tree.pop("model")
        assert (tree, state["head.weight"] is state["embed.weight"]) == (rest, True)
        hal.load_state_dict(loaded := hollow_network(), state)
        assert torch.equal(loaded(tokens), network(tokens))

    @either_format
    def test_views_arrive_with_their_values(self, is_zip):
        large = torch.arange(600_000.0).reshape(600, 1000)  # in several pieces
        views = [large, large.T, large[5:9, ::3], large[1, 2], large[:0], large[0].expand(3, -1)]
        views += [large.bfloat16().T, torch.nn.Parameter(large[0]), large[0] > 3]
        torch.save(views, "views.pt", _use_new_zipfile_serialization=is_zip)
        torch.testing.assert_close(published("views.pt", "torch"), views, rtol=0, atol=0)

    def test_it_is_mapped_and_not_loaded(self):
        def anonymous_bytes():
            return (
                int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
            )

        from hal.contrib.files.publishing import publish_path

        torch.save({"w": torch.ones(16 << 20)}, "large.pt")
        options, used = {"replace": False, "persist": False, "metadata": False}, []
        before = anonymous_bytes()
        publish_path(
            "large", Path("large.pt"), **options, progress=lambda *_: used.append(anonymous_bytes())
        ).bundle.close()
        assert max(used) - before < 16 << 20

    def test_an_archive_that_was_compressed_or_misnamed_keeps_its_values(self):
        torch.save(torch.from_numpy(GRID), "grid.pt")
        with (
            zipfile.ZipFile("grid.pt") as old,
            zipfile.ZipFile("grid.safetensors", "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))
        assert_same(published("grid.safetensors"), GRID)

    def test_shards_are_joined(self):
        places = {"a": "pytorch_model-1-of-2.bin", "b": "pytorch_model-2-of-2.bin"}
        for sign, (key, shard) in zip((1, -1), places.items()):
            state = collections.OrderedDict({key: torch.from_numpy(sign * GRID)})
            torch.save(state, shard, _use_new_zipfile_serialization=sign > 0)
        torch.save(argparse.Namespace(), "training_args.bin")
        assert "has shards, but not their" in refusal("publish", ".", "--name", "n")
        Path("pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
        assert_same(published("."), {"a": GRID, "b": -GRID})
        torch.save([], places["b"])
        assert "holds no dict of arrays" in refusal("publish", ".", "--name", "n")

    @either_format
    def test_no_code_in_a_file_is_run(self, is_zip, monkeypatch):
        class Maker:
            def __reduce__(self):
                return os.mkdir, ("made",)

        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
        for item, name in ((Maker(), "mkdir"), (torch.nn.Linear(1, 1), "linear.Linear")):
            torch.save({"item": item}, "model.pt", _use_new_zipfile_serialization=is_zip)
            with pytest.raises(ValueError, match=rf"model\.pt .* refers to \S*{name}.*state_dict"):
                hal.publish_file("model", "model.pt")
        assert os.listdir() == ["model.pt"]

    @pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
    def test_what_is_not_plain_weights_is_named(self, monkeypatch):
        torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save("script.pt")
        assert "is a TorchScript program" in refusal("publish", "script.pt", "--name", "n")
        torch.save({"w": torch.eye(2).to_sparse()}, "odd.pt")
        assert "In odd.pt, tree['w'] is a sparse" in refusal("publish", "odd.pt", "--name", "n")
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
        assert "2.5.1 cannot load safely" in refusal("publish", "odd.pt", "--name", "n")

    @either_format
    def test_a_file_that_is_cut_is_refused(self, is_zip):
        torch.save({"w": torch.ones(40)}, "cut.pt", _use_new_zipfile_serialization=is_zip)
        assert_every_cut_is_refused("cut.pt", 7)


def write_gguf(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(2)
    writer.add_token_list(["größe", b"\xff"])
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class TestGguf:
    def test_plain_tensors_are_arrays_and_quantized_ones_are_bytes_under_their_type(self):
        plain = {name: GRID.astype(name) for name in ("f2", "f4", "f8", "i1", "i4")}
        brief, blocks = GRID.astype(ml_dtypes.bfloat16), gguf.quantize(GRID, Q8)
        tensors = {name: (array, None) for name, array in plain.items()}
        tensors |= {"brief": (brief.view("u1"), gguf.GGMLQuantizationType.BF16), "q": (blocks, Q8)}
        write_gguf("model.gguf", tensors)
        assert_same(published("model.gguf"), plain | {"brief": brief, "q": {"Q8_0": blocks}})
        assert published("model.gguf", "torch")["q"]["Q8_0"].shape == (4, 68)

    def test_its_bundle_is_shown_and_saved_with_its_metadata(self):
        write_gguf("model.gguf", {"q": (blocks := gguf.quantize(GRID, Q8), Q8)})
        notes = reported("publish", "model.gguf", "--name", "m", "--metadata")["metadata"]
        assert (notes["general.architecture"], notes["llama.block_count"]) == ("llama", "2")
        assert json.loads(notes["tokenizer.ggml.tokens"]) == ["größe", r"\xff"]
        assert re.search(r"q\.Q8_0 +uint8 +\(4, 68\)", printed("show", "m"))
        printed("save", "m", "m.safetensors")
        saved = published("m.safetensors", metadata=True)
        assert_same(saved, {"q.Q8_0": blocks, "__metadata__": notes})

    def test_a_split_model_is_joined_or_refused(self):
        arrays = {"a": GRID, "b": -GRID}
        write_gguf(Path("m.gguf"), {k: (v, None) for k, v in arrays.items()}, split_max_tensors=1)
        first, second = sorted(os.listdir())
        assert_same([published("."), published(second)], [arrays] * 2)
        os.rename(second, "other.gguf")
        assert f"needs the part {second}" in refusal("publish", first, "--name", "n")
        assert "is one of 2 parts" in refusal("publish", "other.gguf", "--name", "n")

    def test_another_byte_order_keeps_its_values_or_is_refused(self):
        write_gguf("big.gguf", {"w": (GRID.copy(), None)}, endianess=gguf.GGUFEndian.BIG)
        assert np.array_equal(published("big.gguf")["w"], GRID)
        write_gguf("big.gguf", {"q": (gguf.quantize(GRID, Q8), Q8)}, endianess=gguf.GGUFEndian.BIG)
        assert "another machine's byte order" in refusal("publish", "big.gguf", "--name", "n")

    def test_a_file_that_is_cut_or_claims_endless_items_is_refused(self):
        write_gguf("cut.gguf", {"w": (GRID[0], None)})
        assert_every_cut_is_refused("cut.gguf", 3)
        fields = (3, 4), (0, 8), (1, 8), (1, 8), (ord("k"), 1), (9, 4), (0, 4), (1 << 60, 8)
        numbers = b"".join(number.to_bytes(size, "little") for number, size in fields)
        Path("long.gguf").write_bytes(b"GGUF" + numbers)
        assert "is truncated" in refusal("publish", "long.gguf", "--name", "n")
