"""`hal.publish_file`, and how it finds what it is told to publish."""

import json
import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import hal
from hal.contrib.files.choosing import choose
from hal.testing.comparing import assert_same
from support.archives import zipped
from support.commands import refusal
from support.processes import run_python

GRID = np.arange(12, dtype="f4").reshape(3, 4)
COMMIT = "c0ffee"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)


def published(source):
    with hal.publish_file("model", source) as bundle:
        return bundle.attach()


def test_its_bundle_lives_as_any_other_does():
    save_file({"w": GRID}, "model.safetensors", {"format": "pt"})
    with hal.publish_file("model", Path("model.safetensors")) as bundle:
        assert hal.bundles() == [hal.BundleInfo("model", bundle.nbytes)]
        assert run_python("print(list(hal.attach('model')))") == "['w']\n"
        with pytest.raises(hal.AlreadyExistsError):
            hal.publish_file("model", ".")
    assert hal.bundles() == []
    hal.publish("model", "old", persist=True)
    hal.publish_file("model", ".", replace=True, persist=True, metadata=True).close()
    assert_same(hal.attach("model"), {"w": GRID, "__metadata__": {"format": "pt"}})


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.save("grid.npy", GRID)
    assert_same(published("~/grid.npy"), GRID)


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        ("models/gtp2", hal.NotFoundError, "Did you mean 'gpt2'.*write hf://models/gtp2"),
        ("./modles/gpt2", hal.NotFoundError, "There is no file modles/gpt2. Name a file"),
        ("modles/gpt2.safetensors", hal.NotFoundError, "There is no file modles/gpt2.safetensors"),
        (Path("owner/name"), hal.NotFoundError, "There is no file owner/name"),
        ("gpt2", hal.NotFoundError, "as OWNER/NAME"),
        ("link", hal.NotFoundError, "a link to gone, which is missing"),
        ("", ValueError, "is empty"),
        ({"w": GRID}, TypeError, "hal.publish takes a tree"),
        ("owner/name", ImportError, r'There is no file owner/name.*pip install "\.\[hub\]"'),
    ],
)
def test_a_source_that_is_not_there_is_explained(source, error, words):
    os.makedirs("models/gpt2")
    os.symlink("gone", "link")
    with pytest.raises(error, match=words):
        hal.publish_file("model", source)


@pytest.mark.parametrize(
    ("extra", "data"), [("torch", zipped(("m/data.pkl", b""))), ("gguf", b"GGUF" + bytes(20))]
)
def test_a_missing_extra_is_named(extra, data, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    Path("model").write_bytes(data)
    assert f'pip install ".[{extra}]"' in refusal("publish", "model", "--name", "n")


@pytest.mark.parametrize(
    "names",
    [
        "model.safetensors model.fp16.safetensors pytorch_model.bin tf_model.h5 model.gguf",
        "model.safetensors.index.json consolidated.safetensors pytorch_model.bin.index.json",
        "pytorch_model.bin.index.json flax_model.msgpack.index.json pytorch_model-1-of-2.bin",
        "pytorch_model.bin training_args.bin optimizer.pt model.gguf",
        "m-00001-of-00002.gguf m-00002-of-00002.gguf training_args.bin",
        "Best.PTH ._Best.PTH config.json",
    ],
)
def test_the_best_of_a_folders_files_is_chosen(names):
    assert choose(reversed(names.split()), "folder") == names.split()[0]


class TestRepository:
    """Against a stand-in for the hub's client, which can have any layout and any fault."""

    @pytest.fixture
    def hub(self, tmp_path, monkeypatch):
        (snapshot := tmp_path / "cache" / COMMIT / "encoder").mkdir(parents=True)
        snapshot = snapshot.parent
        for folder, sign in ((snapshot, 1), (snapshot / "encoder", -1)):
            places = {"a": "one.safetensors", "b": "two.safetensors"}
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
            (folder / "pytorch_model.bin").touch()
            for key, shard in places.items():
                save_file({key: sign * GRID}, folder / shard)

        def list_repo_files(repository, revision):
            if hub.fault is not None:
                raise hub.fault
            return [str(each.relative_to(snapshot)) for each in snapshot.rglob("*.*")]

        def hf_hub_download(repository, name, revision):
            hub.fetched.append((repository, name, revision))
            return str(snapshot / name)

        def snapshot_download(repository, **options):
            raise FileNotFoundError

        kinds = "GatedRepoError", "RepositoryNotFoundError", "RevisionNotFoundError"
        errors = types.SimpleNamespace(**{kind: type(kind, (OSError,), {}) for kind in kinds})
        calls = {
            each.__name__: each for each in (list_repo_files, hf_hub_download, snapshot_download)
        }
        hub = types.SimpleNamespace(fault=None, fetched=[], errors=errors, **calls)
        monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
        monkeypatch.setitem(sys.modules, "huggingface_hub.errors", errors)
        return hub

    def test_only_one_model_is_fetched_and_all_from_one_commit(self, hub):
        assert_same(published("owner/name"), {"a": GRID, "b": GRID})
        assert hub.fetched == [
            ("owner/name", "model.safetensors.index.json", None),
            ("owner/name", "one.safetensors", COMMIT),
            ("owner/name", "two.safetensors", COMMIT),
        ]

    @pytest.mark.parametrize(
        ("source", "revision", "tree"),
        [
            ("owner/name@v1.0/two.safetensors", "v1.0", {"b": GRID}),
            ("owner/name@refs/pr/7/encoder/", "refs/pr/7", {"a": -GRID, "b": -GRID}),
            ("hf://owner/name@a%2Fb/encoder/one.safetensors", "a/b", {"a": -GRID}),
        ],
    )
    def test_a_revision_and_a_file_or_a_folder_may_be_named(self, hub, source, revision, tree):
        assert_same(published(source), tree)
        assert hub.fetched[0][::2] == ("owner/name", revision)
        assert {each[2] for each in hub.fetched[1:]} <= {COMMIT}

    def test_a_local_path_wins_unless_the_scheme_is_given(self, hub):
        os.makedirs("owner/name")
        save_file({"local": GRID}, "owner/name/model.safetensors")
        assert (list(published("owner/name")), hub.fetched) == (["local"], [])
        assert list(published("hf://owner/name")) == ["a", "b"]

    def test_each_failure_is_explained(self, hub):
        def explanation(source):
            return refusal("publish", source, "--name", "n")

        assert "Did you mean 'one.safetensors'?" in explanation("owner/name/on.safetensors")
        for fault, words in (
            (hub.errors.GatedRepoError(), "owner/name is gated"),
            (hub.errors.RevisionNotFoundError(), "has no revision 'v2'"),
            (hub.errors.RepositoryNotFoundError(), "no file owner/name@v2, and Hugging Face shows"),
            (ConnectionError("no route"), "could not be fetched from Hugging Face (no route)"),
        ):
            hub.fault = fault
            assert words in explanation("owner/name@v2")
        assert hub.fetched == []
