"""ONNX Runtime models, against sessions of the test's own."""

import asyncio
import concurrent.futures
import os
import signal

import numpy as np
import pytest

import hal
from hal.testing.comparing import assert_same
from support.graphs import ENDLESS, PICK, SPLIT, SUMS, WORDS, X, built
from support.pages import code_of
from support.processes import is_running, run_python, slot_sizes, wait_until

pytestmark = pytest.mark.onnx


@pytest.fixture(params=[True, False], ids=["isolated", "in-process"])
def load(request):
    models = []

    def load(graph, **options):
        models.append(hal.OnnxModel(built(graph), request.param, **options))
        return models[-1]

    yield load
    for model in models:
        model.close()


def feeds_for(rows, length):
    ids = np.random.default_rng(length).integers(1000, 20_000, (rows, length))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


@pytest.mark.timeout(600)
def test_minilm_gives_the_bits_that_it_does_in_process_even_after_a_crash():
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    batches = [feeds_for(*shape) for shape in ((1, 16), (8, 128), (3, 5))]
    expected = [{"last_hidden_state": session.run(None, feeds)[0]} for feeds in batches]
    with hal.OnnxModel(path) as model:
        assert model.input_names == list(batches[0])
        assert model.output_specs["last_hidden_state"].shape == (
            "batch_size",
            "sequence_length",
            384,
        )
        assert_same([model.run(feeds) for feeds in batches], expected)
        os.kill(pid := model.pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))
        for name, array in batches[1].items():
            model.input(name, array.shape)[...] = array
        model.forward()
        assert_same(model.output("last_hidden_state"), expected[1]["last_hidden_state"])
        assert model.pid not in (pid, os.getpid())


@pytest.mark.timeout(600)
def test_the_code_in_the_manual_runs(pytestconfig):
    code = code_of(pytestconfig.rootpath / "docs/onnx.md", "py")
    assert "OnnxModel" in code
    exec(code, {})


def test_runs_can_be_submitted_and_awaited(load):
    async def main():
        feeds, futures = {"x": X.copy(), "bias": X[0]}, []
        for number in range(20):
            feeds["x"][...] = number
            futures.append(model.submit(feeds, ["negated"]))
        return await asyncio.gather(*futures)

    model = load(SUMS)
    assert [each["negated"][0, 0] for each in asyncio.run(main())] == list(range(0, -20, -1))
    with pytest.raises(ValueError, match="'bias' is missing"):
        model.submit({"x": X})
    assert isinstance(load(PICK).submit({"x": X[0], "at": np.array(9)}).exception(), ValueError)


def test_a_model_has_replicas_a_limit_on_its_queue_and_statistics():
    endless, brief = ({"count": np.array(count), "x": X[0, 1:2]} for count in (1 << 60, 1))
    with hal.OnnxModel(built(ENDLESS), replicas=2, max_queued=1) as model:
        doomed = model.with_timeout(1).submit(endless)
        assert [model.run(brief)["y"] for _ in range(10)] == [-1] * 10
        stuck, waiting = model.submit(endless), model.submit(brief)
        with pytest.raises(hal.OverloadedError):
            model.run(brief)
        assert model.ping() > 0
        assert isinstance(doomed.exception(), hal.CallTimeoutError)
        assert (waiting.result()["y"], len(set(model.pids))) == (-1, 2)
        stats = model.stats()
        assert (stats.restarts, stats.errors, stats.running, stuck.running()) == (1, 1, 1, True)
        model.close(0)
    with pytest.raises(ValueError, match="isolated"):
        hal.OnnxModel(built(SUMS), isolated=False, replicas=2)


def test_run_takes_any_kind_of_array_and_gives_the_outputs_asked_for(load):
    model, bias = load(SUMS), np.ones(3, "f4")
    assert (model.input_names, model.output_names) == (["x", "bias"], ["sum", "negated"])
    assert model.input_specs["x"] == hal.OnnxSpec("x", "tensor(float)", np.dtype("f4"), ("rows", 3))
    assert [spec.nbytes for spec in model.input_specs.values()] == [None, 12]
    with hal.open("shm") as device:
        for x in (X, X.astype(">f4"), np.asfortranarray(X), X.tolist(), device.put(X)):
            assert_same(model.run({"bias": bias, "x": x}), {"sum": X + 1, "negated": -X})
    assert_same(model.run({"x": X[:0], "bias": bias}, ["negated"]), {"negated": X[:0]})
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: model.run({"x": X, "bias": bias * n})["sum"][0, 0], range(50))
        assert list(sums) == list(range(50))


def test_strings_and_sequences_pass(load):
    words = [["größe", ""], ["模型", "a" * 1000]]
    model = load(WORDS)
    for text in (words, np.array(words), np.array(words, object)):
        turned = model.run({"text": text})["turned"]
        assert (turned.dtype, turned.T.tolist()) == (object, words)
    model.write("text", words)
    model.forward()
    assert model.output("turned").T.tolist() == words
    with pytest.raises(TypeError, match="'text' takes strings, not int"):
        model.run({"text": [[1]]})
    assert_same(load(SPLIT).run({"x": X[0]}), {"parts": list(X[0, :, None])})


def test_step_by_step_with_shapes_that_change(load):
    model, outputs = load(SUMS), []
    with pytest.raises(RuntimeError, match=r"forward\(\) first"):
        model.output("sum")
    with pytest.raises(ValueError, match=r"'x' has the open shape.*shape="):
        model.input("x")
    assert model.input("bias").nbytes == 12
    model.input("bias").fill(1)
    for rows in (2, 100_000, 1):
        model.input("x", (rows, 3))[...] = rows
        model.forward()
        model.wait()
        outputs.append(model.output("sum"))
    model.forward()
    model.write("x", X)  # which waits for that run
    assert set(model.output("sum").ravel()) == {2}
    model.close()
    model.close()
    assert [(len(each), set(each.ravel())) for each in outputs] == [
        (n, {n + 1}) for n in (2, 100_000, 1)
    ]
    with pytest.raises(hal.ClosedError):
        model.forward()


def test_an_input_that_is_filled_in_place_is_not_copied():
    with hal.OnnxModel(built(PICK)) as model:
        model.input("x", 1 << 20)[5] = 7
        model.write("at", np.int64(5))
        model.forward()
        assert model.output("y") == 7
        assert sum(slot_sizes(model.pid)) < 5 << 20


@pytest.mark.parametrize(
    ("feeds", "error", "message"),
    [
        ({"x": X, "bais": X[0]}, ValueError, "no input 'bais'. Did you mean 'bias'"),
        ({"x": X}, ValueError, "'bias' is missing"),
        ({"x": X.astype("f8"), "bias": X[0]}, TypeError, "'x' is float64, but must be float32"),
        ({"x": X.T, "bias": X[0]}, ValueError, r"'x' has the shape \(3, 2\).*\('rows', 3\)"),
        ({"x": X, "bias": X}, ValueError, "'bias' has the shape"),
        ({"x": X, "bias": ["a", "b", "c"]}, TypeError, "'bias' is <U1"),
        ([X, X[0]], TypeError, "must be a dict"),
    ],
)
def test_a_wrong_input_is_named(feeds, error, message):
    with hal.OnnxModel(built(SUMS), isolated=False) as model:
        with pytest.raises(error, match=message) as caught:
            model.run(feeds)
        assert model.last_error is caught.value
        model.run({"x": X, "bias": X[0]})
        assert model.last_error is None


def test_a_failed_run_is_raised_by_wait_and_kept_as_the_last_error(load):
    model = load(PICK, options={"log_severity_level": 4})
    model.write("x", X[0])
    model.write("at", 9)
    model.forward()
    wait_until(lambda: model.last_error is not None)
    for wait in (model.wait, lambda: model.output("y")):
        with pytest.raises(ValueError, match=r"'x': \(3,\).*out of data bounds"):
            wait()
    model.write("at", 2)
    model.forward()
    assert (model.output("y"), model.last_error) == (2, None)


def test_a_crash_or_a_timeout_costs_one_run():
    with hal.OnnxModel(built(ENDLESS), call_timeout=4) as model:
        model.write("count", 1 << 60)
        model.input("x").fill(1)
        model.forward()
        with pytest.raises(TimeoutError, match="runs on"):
            model.wait(1)
        os.kill(model.pid, signal.SIGSEGV)
        with pytest.raises(hal.WorkerDiedError, match="SIGSEGV"):
            model.wait()
        with pytest.raises(hal.CallTimeoutError):
            model.run({"count": 1 << 60, "x": [1]})
        assert model.run({"count": 3, "x": [1]})["y"] == -1


@pytest.mark.parametrize("isolated", [True, False])
def test_a_model_that_cannot_be_loaded_is_named(tmp_path, isolated):
    (tmp_path / "cut.onnx").write_bytes(built(SUMS)[:-20])
    for model, error, message in (
        (tmp_path / "none.onnx", hal.NotFoundError, "none.onnx does not exist"),
        (tmp_path, hal.NotFoundError, "is a folder"),
        (str(tmp_path / "cut.onnx"), hal.CorruptDataError, "cut.onnx is not a model"),
        (b"", hal.CorruptDataError, "0 bytes is not a model"),
    ):
        with pytest.raises(error, match=message):
            hal.OnnxModel(model, isolated)


def test_session_options_are_applied_and_checked(load, tmp_path):
    options = {
        "graph_optimization_level": "ORT_ENABLE_BASIC",
        "optimized_model_filepath": str(tmp_path / "optimized.onnx"),
        "session.intra_op.allow_spinning": False,
    }
    load(SUMS, options=options)
    assert (tmp_path / "optimized.onnx").exists()
    with pytest.raises(ValueError, match="Did you mean 'intra_op_num_threads'"):
        load(SUMS, options={"intra_op_threads": 1})
    with pytest.raises(TypeError, match="takes ORT_SEQUENTIAL or ORT_PARALLEL"):
        load(SUMS, options={"execution_mode": "fast"})
    with pytest.raises(ValueError, match="no provider 'Nothing'"):
        load(SUMS, providers=["Nothing"])


def test_only_the_worker_imports_the_runtime_and_its_absence_is_explained():
    code = f"""
        hal.OnnxModel({built(PICK)!r}).close()
        print("onnxruntime" in sys.modules)
        sys.modules["onnxruntime"] = None
        try:
            hal.OnnxModel(b"", isolated=False)
        except hal.BackendUnavailableError as error:
            print('".[onnx]"' in str(error))
    """
    assert run_python(code) == "False\nTrue\n"


def test_a_file_that_has_changed_is_not_run_as_the_old_one(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(built(SUMS))
    with hal.OnnxModel(path) as model:
        path.write_bytes(
            built(
                SUMS.replace("float[rows, 3] x, float[3] bias", "float[3] bias, float[rows, 3] x")
            )
        )
        os.kill(pid := model.pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))
        with pytest.raises(RuntimeError, match="other inputs or outputs"):
            model.run({"x": X, "bias": X[0]})


def test_a_sequence_of_strings_passes(load):
    model = load("same (seq(string[]) a) => (seq(string[]) b) { b = Identity(a) }")
    found = model.run({"a": [np.array(["x", "y"], object), np.array(["z"])]})["b"]
    assert [each.tolist() for each in found] == [["x", "y"], ["z"]]


def test_what_would_arrive_changed_is_refused(load):
    with pytest.raises(TypeError, match=r"'y' of the type tensor\(bfloat16\)"):
        load("cast (float[1] x) => (bfloat16[1] y) { y = Cast<to = 16>(x) }")
    with pytest.raises(ValueError, match="'x' cannot be made an array of int32"):
        load("neg (int32[1, 1] x) => (int32[1, 1] y) { y = Neg(x) }").run(
            {"x": [np.array([1 << 40])]}
        )


def test_what_a_sequence_or_an_optional_holds_is_checked_as_a_plain_input_is(load):
    joined = load("join (seq(float[]) a) => (float[] b) { b = ConcatFromSequence<axis = 0>(a) }")
    held = load("get (optional(float[]) a) => (float[] b) { b = OptionalGetElement(a) }")
    both = load("get (optional(seq(float[])) a) => (seq(float[]) b) { b = OptionalGetElement(a) }")
    for x in (X, X.astype(">f4"), np.asfortranarray(X), X.tolist()):
        assert_same(joined.run({"a": (x, x)})["b"], np.concatenate([X, X]))
        assert_same(held.run({"a": x})["b"], X)
        assert_same(both.run({"a": [x]})["b"], [X])
    with pytest.raises(TypeError, match=r"'a\[1\]' is float64, but must be float32"):
        joined.run({"a": [X, X.astype("f8")]})
    with pytest.raises(TypeError, match=r"'a' takes a list of tensor\(float\), not int"):
        joined.run({"a": 1})


def test_the_providers_in_use_are_listed(load):
    assert load(SUMS).providers == ["CPUExecutionProvider"]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_fails_to_load_gives_way_only_to_one_that_was_asked_for(monkeypatch):
    import onnxruntime

    cuda, cpu = "CUDAExecutionProvider", "CPUExecutionProvider"
    if cuda in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime may well load its CUDA provider")
    # As a GPU build does where CUDA's libraries are missing.
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda, cpu])
    for providers in (cuda, [(cuda, {"device_id": 0})]):
        with pytest.raises(hal.BackendUnavailableError, match=f"{cuda} failed to load"):
            hal.OnnxModel(built(SUMS), isolated=False, providers=providers)
    with hal.OnnxModel(built(SUMS), isolated=False, providers=[cuda, cpu]) as model:
        assert model.providers == [cpu]
