"""torch tensors, on every path."""

import copy
import re

import ml_dtypes
import numpy as np
import pytest

import hal
from hal._native.terms import MalformedError
from hal.tree.messages import Interpreter
from support.pages import code_of
from support.processes import run_python
from support.variants import without_pickles

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch", reason="PyTorch is not installed; `tox -e frameworks` has it")

from support.networks import Network, Rows, Served, hollow_network, whole_state  # noqa: E402

DTYPES = [
    torch.bool,
    torch.uint16,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.cdouble,
]


def as_bytes(leaf):
    if isinstance(leaf, np.ndarray):
        return leaf.tobytes()
    return leaf.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(1000, 64), torch.nn.Linear(64, 1000, bias=False))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tensors_keep_their_bits(carry, dtype):
    tensor = torch.arange(12.0).reshape(3, 4).to(dtype)
    tree = [tensor, tensor.T, tensor[1, 2], tensor[:0]]
    for arrived, sent in zip(carry(tree), tree, strict=True):
        assert str(arrived.dtype).removeprefix("torch.") == str(dtype).removeprefix("torch.")
        assert (tuple(arrived.shape), as_bytes(arrived)) == (sent.shape, as_bytes(sent))


def test_tensors_that_require_grad_or_are_lazily_conjugated_are_accepted(carry):
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    number = torch.tensor([1 + 2j])
    arrived = carry([weight, weight * 2, number, number.conj(), number.conj().imag])
    assert [complex(leaf[0].item()) for leaf in arrived] == [1, 2, 1 + 2j, 1 - 2j, -2]


def test_a_state_dicts_tied_weights_arrive_as_one(carry):
    arrived = carry(tied_model().state_dict())
    assert arrived["0.weight"] is arrived["1.weight"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.eye(2).to_sparse_csr(),
        lambda: torch.empty(2, device="meta"),
        lambda: torch.empty(2, dtype=torch.complex32),
        lambda: torch.nn.LazyLinear(3).weight,
    ],
    ids=["coo", "csr", "meta", "complex32", "lazy"],
)
@without_pickles
def test_a_tensor_with_no_plain_values_is_refused_by_its_path(carry, make):
    with pytest.raises(TypeError, match=r"\['weight'\] is a"):
        carry({"weight": make()})


@pytest.mark.parametrize("count", [4, 100_000])
def test_in_a_call_each_leaf_keeps_its_framework(shared_worker, count):
    tensor = torch.ones(count, requires_grad=True)
    tree = [tensor, np.ones(count, "f4"), tensor.detach().numpy()]
    names = shared_worker.call("evaluate", "[type(leaf).__name__ for leaf in x]", tree)
    assert names == ["Tensor", "ndarray", "ndarray"]
    kept = [shared_worker.call("add_in_place", tensor, amount) for amount in range(4)]
    assert [(t.requires_grad, t.unique().item()) for t in kept] == [
        (False, i + 1) for i in range(4)
    ]
    assert type(shared_worker.call("echo", tree[1])) is np.ndarray


def test_a_model_loads_from_a_bundle_with_no_copy():
    model, tokens = tied_model(), torch.tensor([1, 2, 3])
    assert hal.publish("model", model.state_dict()).nbytes < 1.1 * model[0].weight.nbytes
    state, loaded = hal.attach("model", framework="torch"), tied_model()
    loaded.load_state_dict(state, assign=True)
    assert loaded[1].weight.data_ptr() == state["0.weight"].data_ptr()
    assert torch.equal(loaded(tokens), model(tokens))


def attached(state):
    with hal.publish("state", state, replace=True) as bundle:
        return bundle.attach(framework="torch")


def test_a_worker_runs_a_bfloat16_model_whose_every_tensor_is_in_the_bundle(spawn, shm_folder):
    network, tokens = Network().bfloat16(), torch.tensor([1, 2, 3])
    worker = spawn(Served, args=(hal.publish("model", whole_state(network)),))
    logits = worker.call("forward", tokens)
    assert logits.dtype == torch.bfloat16
    assert torch.equal(logits, network(tokens))
    assert worker.call("places") == [(str(shm_folder / "model.bundle"), 0)]
    assert worker.call("is_tied")


def test_torch_alone_splits_ties_and_leaves_buffers_on_the_meta_device():
    network = hollow_network()
    network.load_state_dict(attached(Network().state_dict()), assign=True)
    assert network.head.weight is not network.embed.weight
    assert network.norm.shift.is_meta


@pytest.mark.parametrize("form", ["tied", "stored once", "stored twice", "not tied in the module"])
def test_tied_weights_load_as_one_parameter(form):
    state, network = whole_state(Network()), hollow_network()
    if form == "stored once":
        del state["embed.weight"]
    elif form == "stored twice":
        state["head.weight"] = state["head.weight"].clone()
    elif form == "not tied in the module":
        network.head = torch.nn.Linear(64, 1000, bias=False)
    keys = list(state := attached(state))
    hal.load_state_dict(network, state)
    assert network.head.weight is network.embed.weight
    assert network.head.weight.data_ptr() in {tensor.data_ptr() for tensor in state.values()}
    assert [each.requires_grad for each in network.parameters()] == [True, False, False]
    assert (list(state), set(map(type, state.values()))) == (keys, {torch.Tensor})


def test_empty_parameters_are_not_taken_for_tied_ones():
    module = torch.nn.ParameterList([torch.empty(0), torch.empty(0)])
    hal.load_state_dict(module, attached(module.state_dict()))
    assert module[0] is not module[1]


def test_training_a_loaded_model_matches_the_original_and_leaves_the_bundle_alone():
    original, loaded = Network(), hollow_network()
    bundle, before = hal.publish("model", whole_state(original)), original.head.weight.clone()
    hal.load_state_dict(loaded, bundle.attach(framework="torch"))
    for network in (original, loaded):
        network(torch.tensor([1, 2])).sum().backward()
        with torch.no_grad():
            network.head.weight -= network.head.weight.grad
    torch.testing.assert_close(loaded.embed.weight, original.embed.weight)
    assert torch.equal(bundle.attach(framework="torch")["head.weight"], before)


def test_a_layer_is_told_its_version_though_a_tree_does_not_carry_it():
    from torch.ao.quantization import MinMaxObserver

    state = attached(MinMaxObserver(eps=0.5).state_dict())
    plain, observer = MinMaxObserver(), MinMaxObserver()
    plain.load_state_dict(state, assign=True)
    hal.load_state_dict(observer, state)
    assert (plain.eps == 0.5, observer.eps == 0.5) == (False, True)


def test_a_state_that_does_not_fit_its_module_is_refused():
    network = Network()
    with pytest.raises(ValueError, match=r"'norm\.shift' is still on the meta device"):
        hal.load_state_dict(hollow_network(), attached(network.state_dict()))
    with pytest.raises(ValueError, match=r"ties 'head\.weight' to 'embed\.weight'"):
        hal.load_state_dict(network, network.state_dict() | {"head.weight": torch.ones(1000, 64)})
    with pytest.raises(TypeError, match="framework='torch'"):
        hal.load_state_dict(network, hal.attach(hal.publish("model", network.state_dict())))
    with pytest.raises(TypeError, match="not a Network and a str"):
        hal.load_state_dict(network, "model")
    with pytest.raises(RuntimeError, match=r"size mismatch for norm\.shift"):
        hal.load_state_dict(network, whole_state(network) | {"norm.shift": torch.ones(1)})
    with pytest.raises(RuntimeError, match="Missing key"):
        hal.load_state_dict(network, {})
    result = hal.load_state_dict(hollow_network(), {"other": torch.ones(1)}, strict=False)
    assert (result.unexpected_keys, result.missing_keys[0]) == (["other"], "embed.weight")


def test_whatever_stays_on_the_meta_device_is_among_the_missing_keys():
    state = Network().state_dict()
    result = hal.load_state_dict(hollow_network(), state, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["norm.shift"], [])
    hollow = whole_state(Network()) | {"norm.bias": torch.empty(64, device="meta")}
    assert hal.load_state_dict(Network(), hollow, strict=False).missing_keys == ["norm.bias"]
    with pytest.raises(ValueError, match=r"no values for 'norm\.bias'"):
        hal.load_state_dict(Network(), hollow)


def test_a_plain_attribute_that_no_state_can_replace_is_reported():
    def build():
        layer = torch.nn.Linear(2, 2)
        layer.mask, layer.views = torch.ones(2), [layer.weight.detach().T]
        return layer

    state = build().state_dict()
    assert hal.load_state_dict(build(), state, strict=False).missing_keys == ["views[0]"]
    with torch.device("meta"):
        layer = build()
    with pytest.warns(UserWarning, match=r"No state can replace 'mask', 'views\[0\]'"):
        hal.load_state_dict(layer, state)


def test_attributes_that_torch_renews_itself_are_not():
    def build():
        normed = torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2))
        return torch.nn.ModuleList([torch.nn.LSTM(2, 2), normed])

    with torch.device("meta"):
        hollow = build()
    for module in (build(), hollow):
        assert hal.load_state_dict(module, build().state_dict()).missing_keys == []


def test_the_callers_state_is_untouched():
    state = whole_state(Network())
    state._metadata = Network().state_dict()._metadata
    keys, versions = list(state), copy.deepcopy(state._metadata)
    hal.load_state_dict(hollow_network(), state)
    assert (list(state), state._metadata) == (keys, versions)
    (other := Network()).load_state_dict(state, strict=False)
    assert other.norm.weight.data_ptr() != state["norm.weight"].data_ptr()


def test_a_batch_norm_from_before_they_counted_batches_loads():
    state, network = whole_state(Network()), hollow_network()
    del state["norm.num_batches_tracked"]
    hal.load_state_dict(network, state)
    assert network.norm.num_batches_tracked == 0


def test_a_state_under_other_names_is_refused_with_the_way_out():
    state = whole_state(Network())
    for module, given, words in (
        (Network(), {"model": state, "epoch": 3}, "attach with key='model'"),
        (Network(), {f"module.{k}": v for k, v in state.items()}, "removeprefix('module.')"),
        (torch.nn.ModuleDict({"body": Network()}), state, "Load it into 'body'"),
        (Network(), state | {"other": torch.ones(1)}, "pass strict=False"),
    ):
        with pytest.raises(RuntimeError, match=re.escape(words)):
            hal.load_state_dict(module, given)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")  # on one core
@pytest.mark.parametrize(("method", "count"), [("fork", 2), ("spawn", 1)])
def test_data_loader_workers_read_a_bundle_in_place(method, count, shm_folder):
    rows = torch.arange(32.0).reshape(8, 4).bfloat16()
    with hal.publish("data", {"rows": rows}) as bundle:
        loader = torch.utils.data.DataLoader(
            Rows(bundle, len(rows)), 2, num_workers=count, multiprocessing_context=method
        )
        batches, files, workers = zip(*loader)
        assert torch.equal(bundle.attach(framework="torch")["rows"], rows)
    assert torch.equal(torch.cat(batches), rows)
    assert {file for batch in files for file in batch} == {str(shm_folder / "data.bundle")}
    assert set(torch.cat(workers).tolist()) == set(range(count))
    assert hal.bundles() == []


@pytest.mark.jax
def test_the_code_in_the_manual_runs(pytestconfig, capsys):
    pytest.importorskip("jax")
    exec(code_of(pytestconfig.rootpath / "docs/frameworks.md", "py"), {})
    assert capsys.readouterr().out == "True\n[2, 2]\n6.0\n"


def test_attached_tensors_are_copy_on_write_and_outlive_the_bundle():
    with hal.publish("model", np.ones(10_000, ml_dtypes.bfloat16)):
        changed, other = (hal.attach("model", framework="torch") for _ in range(2))
        changed.mul_(3)
        assert run_python("print(hal.attach('model').max())") == "1\n"
    hal.unlink("model")
    assert (changed.dtype, changed.max(), other.max()) == (torch.bfloat16, 3, 1)


def test_big_endian_arrays_attach_with_their_values():
    hal.publish("model", np.array([1, 256], ">i4"))
    assert hal.attach("model", framework="torch").tolist() == [1, 256]


def test_a_dtype_that_torch_lacks_is_named_by_its_path():
    hal.publish("model", {"fine": np.ones(2), "dates": np.zeros(2, "M8[s]")})
    with pytest.raises(TypeError, match=r"tree\['dates'\] has dtype datetime64"):
        hal.attach("model", framework="torch")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_torch_shares_a_tensors_memory_through_dlpack(dtype):
    with hal.open("shm") as device:
        tensor = device.empty((2, 3), dtype)
        tensor.fill(1.5)
        for shared in (torch.from_dlpack(tensor), torch.from_dlpack(tensor.__dlpack__())):
            assert (shared.dtype, shared.shape) == (getattr(torch, dtype), (2, 3))
            tensor[0] = -2
            assert shared.float().tolist() == [[-2] * 3, [1.5] * 3]
    assert shared.float().sum() == -1.5


def test_a_damaged_message_cannot_make_a_tensor_of_read_only_memory():
    with hal.publish("weights", np.arange(8)), pytest.raises(MalformedError, match="read-only"):
        Interpreter(allow_pickle=False).torch(hal.attach("weights"))
    with pytest.raises(MalformedError, match="no array"):
        Interpreter(allow_pickle=False).torch(hal.remote(1))
