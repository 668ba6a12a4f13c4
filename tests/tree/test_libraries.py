"""Real libraries' objects, many of which look like a mapping, a dataclass or an array."""

import importlib
import inspect

import numpy as np
import pytest

import hal
from hal.testing.comparing import assert_same
from hal.tree import kinds
from hal.tree.mappings import mapping_of
from support.pages import code_of
from support.processes import TESTS, run_python

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
pd, pa, xr = map(pytest.importorskip, ("pandas", "pyarrow", "xarray"))


@pytest.fixture(params=["worker", "bundle", "executor"])
def send(request):
    if request.param == "worker":
        return request.getfixturevalue("shared_worker").proxy.echo
    if request.param == "executor":
        pool = request.getfixturevalue("pool")
        return lambda value: pool.submit(lambda same: same, value).result()

    def through_bundle(tree):
        with hal.publish("carried", tree, allow_pickle=True):
            return hal.attach("carried", allow_pickle=True)

    return through_bundle


@pytest.fixture(scope="module")
def pool():
    with hal.Executor(1) as pool:
        yield pool


def test_a_data_frame_arrives_whole_with_its_columns_in_shared_memory(send):
    count = 50_000
    frame = pd.DataFrame(
        {
            "x": np.arange(count, dtype="f8"),
            "when": pd.date_range("2020", periods=count, freq="s", tz="UTC"),
            "name": ["a", None] * (count // 2),
            "kind": pd.Categorical(["u", "v"] * (count // 2)),
            "maybe": pd.array([1, None] * (count // 2), "Int64"),
        }
    )
    frame.attrs["source"] = "test"
    pd.testing.assert_frame_equal(arrived := send(frame), frame)
    assert arrived.attrs == frame.attrs
    assert mapping_of(arrived["x"].to_numpy()) is not None
    pd.testing.assert_series_equal(send(frame["maybe"]), frame["maybe"])


@pytest.mark.filterwarnings("ignore:Exporting an unversioned DLPack")
def test_arrow_tables_and_arrays_with_gaps_arrive_whole(send):
    table = pa.table({"x": np.arange(50_000), "s": ["a", None] * 25_000})
    assert send(table).equals(table)
    assert send(pa.array([1, None])).to_pylist() == [1, None]


def test_an_arrow_array_is_a_numpy_one_unless_it_is_registered(shared_worker):
    assert_same(shared_worker.call("echo", pa.array([1, 2])), np.array([1, 2]))
    hal.register(pa.Array)
    try:
        assert shared_worker.call("evaluate", "type(x).__name__", pa.array([1, 2])) == "Int64Array"
    finally:
        kinds.kept_whole.clear()


def test_labelled_arrays_keep_their_labels(send):
    array = xr.DataArray(np.ones((2, 3)), {"y": [5, 6]}, ("y", "x"), attrs={"unit": "m"})
    for value in (array, xr.Dataset({"a": array}, attrs={"title": "t"})):
        xr.testing.assert_identical(send(value), value)
    quantity = importlib.import_module("pint").Quantity(np.ones(2), "km")
    assert send(quantity).to("m").magnitude.tolist() == [1000, 1000]
    matrix = importlib.import_module("scipy.sparse").dok_array(np.eye(2))
    assert type(send(matrix)) is type(matrix)


def model_classes():
    import attrs
    import pydantic

    @attrs.frozen
    class Point:
        x: int

    class User(pydantic.BaseModel):
        name: str
        age: int = 3

    @pydantic.dataclasses.dataclass
    class Pet:
        name: str

    return Point, User, Pet


def test_attrs_and_pydantic_models_arrive_usable(send):
    Point, User, Pet = model_classes()  # noqa: N806
    point, user, pet = send([Point(1), User(name="a"), Pet("b")])
    assert (point, user, pet) == (Point(1), User(name="a"), Pet("b"))
    assert user.model_dump(exclude_unset=True) == {"name": "a"}


def test_what_a_tensordict_holds_besides_tensors_is_kept_or_refused(shared_worker):
    tensordict = importlib.import_module("tensordict")
    names = tensordict.NonTensorStack("u1", "u2")
    batch = tensordict.TensorDict({"x": torch.ones(2), "names": names}, batch_size=[2])
    with pytest.raises(TypeError, match=r"tree\['names'\] is a .*NonTensorStack"):
        hal.publish("batch", batch)
    assert shared_worker.call("echo", batch)["names"].tolist() == ["u1", "u2"]


def test_torch_results_and_modules_arrive_usable(send):
    best = send(torch.arange(5.0).topk(2))
    assert (best.values.tolist(), best.indices.tolist()) == ([4, 3], [4, 3])
    layer, x = torch.nn.Linear(3, 2).bfloat16(), torch.ones(3).bfloat16()
    arrived = send(layer)
    assert torch.equal(arrived(x), layer(x))
    arrived(x).sum().backward()
    torch.optim.SGD(arrived.parameters(), 1).step()
    assert not torch.equal(arrived.bias, layer.bias)
    assert torch.equal(send(torch.eye(2).to_sparse()).to_dense(), torch.eye(2))


def test_objects_in_a_bundle_stay_as_they_were_when_it_is_attached_for_torch():
    frame = pd.DataFrame({"x": np.arange(3.0)})
    with hal.publish("mixed", {"frame": frame, "w": np.ones(2)}, allow_pickle=True) as bundle:
        tree = bundle.attach(framework="torch", allow_pickle=True)
        part = bundle.attach(key="frame", framework="torch", allow_pickle=True)
    assert (tree["frame"].equals(frame), part.equals(frame)) == (True, True)
    assert type(tree["w"]) is torch.Tensor


def load_gpt2():
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


@pytest.mark.timeout(600)
def test_a_language_models_output_arrives_with_its_logits_and_its_cache(spawn):
    transformers = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = tokenizer("The capital of France is", return_tensors="pt")
    model, worker = load_gpt2(), spawn(load_gpt2)
    expected, output = model(**tokens), worker.proxy(**tokens)
    assert type(output) is type(expected)
    torch.testing.assert_close(output.logits, expected.logits)
    step = output.logits[:, -1:].argmax(-1)
    takes = inspect.signature(model.forward).parameters
    name = "cache" if "cache" in takes else "past_key_values"  # transformers has renamed it
    found, wanted = worker.proxy(step, **{name: output[1]}), model(step, **{name: expected[1]})
    torch.testing.assert_close(found.logits, wanted.logits)


def test_an_executor_serves_dask_and_joblib_as_the_docs_say():
    run_python(code_of(TESTS.parent / "docs/executor.md", "py"))


def test_a_tensorclass_arrives_usable_or_is_refused(shared_worker):
    from support.batches import Batch

    batch = Batch(x=torch.arange(3), batch_size=[3])
    arrived = shared_worker.call("echo", batch)
    assert (arrived.batch_size, arrived[1].x) == ((3,), 1)
    with pytest.raises(TypeError, match="allow_pickle=True"):
        hal.publish("batch", batch)
