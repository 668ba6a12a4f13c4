"""The stream resource: its workspace, its weights and its operators."""

import concurrent.futures
import copy
import dataclasses
import threading
import time
import typing

import numpy as np
import pytest

import hal
from hal import Bounded, TensorSpec
from hal._facade import inner_of
from hal.testing.comparing import assert_same
from hal.testing.kernels import Kernels
from hal.testing.watching import hook_calls

PATIENCE = 60
MIB = 1 << 20
#: What the operators' methods were called for, which must not be among their attributes.
log = []


@dataclasses.dataclass
class Affine(hal.Operator):
    """x * factor + bias, by way of the workspace."""

    bias: np.ndarray
    factor: int = 2

    def weights(self):
        log.append("weights")
        return {"bias": self.bias}

    def kernels(self, device):
        return Kernels(device)["add"]

    def outputs(self, x):
        return TensorSpec(x.shape, x.dtype)

    def workspace(self, x):
        return TensorSpec(x.shape, x.dtype)

    def run(self, call, x):
        log.append("run")
        call.workspace.copy_from(x)
        reads = [call.workspace, call.weights["bias"][: len(x)]]
        call.stream.launch(
            call.kernels, len(x), reads=reads, writes=call.out, scalars=[self.factor]
        )


class Swap(hal.Operator):
    def __init__(self, tag=None):
        self.tag = tag

    def outputs(self, a, b):
        return {"first": b, "second": a}

    def run(self, call, a, b):
        call.out["first"].copy_from(b)
        call.out["second"].copy_from(a)


def numbers(count, start=0):
    return np.arange(start, start + count, dtype="u4")


def test_the_workspace_starts_as_zeros_and_is_reused_while_it_is_large_enough(device, resource):
    assert resource.current_workspace is None
    device.empty(1000, "u1").fill(9)
    first = resource.workspace(1000)
    assert (first.dtype, first.nbytes, first.numpy().any()) == (np.uint8, 1000, False)
    first.fill(1)
    assert resource.workspace(10) is resource.workspace(1000) is resource.current_workspace is first
    assert first.numpy().all()
    larger = resource.workspace(1001)
    assert (larger is resource.current_workspace, larger.numpy().any()) == (True, False)


def test_the_workspace_grows_without_waiting_and_queued_work_keeps_the_old_one(device, hold):
    stream, saved = device.stream(), device.empty(MIB, "u1")
    stream.resource.workspace(MIB).fill(5, stream=stream)
    release = hold(stream)
    saved.copy_from(stream.resource.workspace(MIB), stream=stream)
    stream.resource.workspace(2 * MIB).fill(6, stream=stream)
    assert not device.zeros(MIB, "u1").numpy().any()
    release()
    stream.synchronize(PATIENCE)
    assert set(saved.numpy()) == {5}
    assert device.pool.in_use == 3 * MIB


def test_the_report_gives_live_bytes_by_purpose(resource):
    weights = resource.put({"w": np.ones(10, "f4"), "b": np.ones(2, "f4")})
    cache = resource.allocate([TensorSpec(100, "u1")] * 2, "keys and values")
    resource.workspace(64)
    assert resource.report() == {"keys and values": 200, "weights": 48, "workspace": 64}
    weights["b"].free()
    del cache
    assert resource.report() == {"weights": 40, "workspace": 64}


def test_the_workspace_counts_towards_the_last_purpose_that_it_was_given(resource):
    resource.workspace(64, "attention")
    assert resource.report() == {"attention": 64}
    resource.workspace(1000)
    assert resource.report() == {"attention": 1000}
    resource.workspace(8, purpose="sorting")
    assert resource.report() == {"sorting": 1000}
    with pytest.raises(TypeError, match="purpose must be a name"):
        resource.workspace(2000, 1)
    assert resource.report() == {"sorting": 1000}


@pytest.mark.kernels
def test_a_static_operator_is_recorded_once_and_its_results_stay_valid(device, resource):
    log.clear()
    affine = resource.build_static(Affine(numbers(8, 100)), TensorSpec(8, "u4"))
    results = [affine(numbers(8)), affine(device.put(numbers(8, 1)))]
    results.append(affine(numbers(8, 2), out=device.empty(8, "u4")))
    affine.inputs[0].write(numbers(8, 3))
    with hook_calls("alloc", "capture") as calls:
        results.append(affine(*affine.inputs, out=affine.outputs))
    assert_same(device.get(results), [numbers(8, n) * 2 + numbers(8, 100) for n in range(4)])
    assert (log, calls) == (["weights", "run"], [])
    assert resource.report() == {"inputs": 32, "outputs": 32, "weights": 32, "workspace": 32}


def test_a_static_operator_checks_every_input_and_may_take_its_own_in_any_order(device, resource):
    swap = resource.build_static(Swap(), numbers(3), numbers(3))
    swap(numbers(3), numbers(3, 5))
    with pytest.raises(ValueError, match=r"Input 1 is uint32 \(4,\).*built for uint32 \(3,\)"):
        swap(numbers(3, 9), numbers(4))
    with pytest.raises(TypeError, match="2 inputs, not 1"):
        swap(numbers(3))
    swapped = device.get(swap(*reversed(swap.inputs)))
    assert_same(swapped, {"first": numbers(3), "second": numbers(3, 5)})


@pytest.mark.kernels
def test_a_static_operator_is_recorded_again_when_the_workspace_moves(device, resource, hold):
    log.clear()
    bias = numbers(MIB // 4)
    small = resource.build_static(Affine(bias), numbers(8))
    release = hold(resource.stream)
    before = small(numbers(8, 1))
    resource.build_static(Affine(bias), bias)
    after = [small(numbers(8, 2)), small(numbers(8, 3))]
    release()
    assert_same(device.get([before, *after]), [numbers(8, n) * 2 + bias[:8] for n in (1, 2, 3)])
    assert log == ["weights", "run", "run", "run"]
    assert_same(resource.current_workspace.view("u4")[:8].numpy(), numbers(8, 3))


@pytest.mark.kernels
def test_a_dynamic_operator_works_out_its_outputs_and_workspace_for_each_call(device, resource):
    affine = resource.build_dynamic(Affine(numbers(5000), 3))
    results = [affine(numbers(count)) for count in (1, 5000, 0, 64)]
    assert_same(device.get(results), [numbers(count) * 4 for count in (1, 5000, 0, 64)])
    assert resource.report() == {"weights": 20_000, "workspace": 20_000}


@pytest.mark.kernels
@pytest.mark.parametrize("static", [True, False])
def test_an_operators_output_may_be_bounded(device, resource, static):
    class KeepOdd(hal.Operator):
        def kernels(self, device):
            return Kernels(device)["keep_odd"]

        def outputs(self, x):
            return TensorSpec(Bounded(x.shape[0]), x.dtype)

        def run(self, call, x):
            call.stream.launch(call.kernels, 1, reads=x, writes=call.out, scalars=[0])

    keep = (
        resource.build_static(KeepOdd(), numbers(4))
        if static
        else resource.build_dynamic(KeepOdd())
    )
    results = [keep(np.array(values, "u4")) for values in ([1, 2, 3, 5], [2, 2, 7, 2])]
    assert [array.tolist() for array in device.get(results)] == [[1, 3, 5], [7]]


@pytest.mark.kernels
def test_operators_call_each_other_and_can_be_captured(device, resource):
    inner = resource.build_static(Affine(numbers(4)), numbers(4))
    dynamic = resource.build_dynamic(Affine(numbers(4), 5))

    class Both(hal.Operator):
        def outputs(self, x):
            return x

        def run(self, call, x):
            inner(dynamic(x), out=call.out)

    class Greedy(Both):
        def workspace(self, x):
            return x

    both, x = resource.build_static(Both(), numbers(4)), device.zeros(4, "u4")
    with resource.stream.capture() as capture:
        result = both(x)
    x.write(numbers(4, 1))
    capture.replay()
    assert_same(result.numpy(), (numbers(4, 1) * 5 + numbers(4)) * 2 + numbers(4))
    with pytest.raises(RuntimeError, match="workspace"):
        resource.build_static(Greedy(), numbers(4))


def test_the_key_is_the_content_and_never_an_address(device, resource):
    array = numbers(6).reshape(2, 3)
    assert resource.find_dynamic(Swap(array)) is None
    built = resource.build_dynamic(operator := Swap(array))
    assert resource.find_dynamic(Swap(np.asfortranarray(array))) is built
    different = [array.reshape(3, 2), array.view("i4"), [array], array.tolist(), 1, 1.0, True, "1"]
    different += [0.0, -0.0, np.dtype("f4"), np.dtype("f8"), np.float32, Swap(1), Swap(2), {1: 1}]
    different += [{"1": 1}, np.float32(1), np.array(1, "f4")]
    builds = {built, *(resource.build_dynamic(Swap(tag)) for tag in different)}
    assert len(builds) == 20
    assert {resource.find_dynamic(Swap(copy.deepcopy(tag))) for tag in different} < builds
    array[0, 0] = 9
    assert resource.find_dynamic(operator) is None
    assert resource.find_dynamic(type("Swap", (Swap,), {})(1)) is None
    static = resource.build_static(Swap(), numbers(2), numbers(2))
    assert resource.find_static(Swap(), TensorSpec(2, "u4"), device.zeros(2, "u4")) is static
    assert resource.find_static(Swap(), numbers(2), numbers(3)) is None
    for tag, message in ((device.zeros(1, "u1"), "is a Tensor"), (print, "no content")):
        with pytest.raises(TypeError, match=rf"Swap\.tag .*{message}"):
            resource.build_dynamic(Swap(tag))


@pytest.mark.kernels
def test_changing_an_operator_afterwards_does_not_change_what_was_built(resource):
    built = resource.build_dynamic(operator := Affine(np.zeros(3, "u4")))
    operator.factor, operator.bias[...] = 9, 9
    assert_same(built(numbers(3)).numpy(), numbers(3) * 2)


def test_threads_that_ask_together_get_one_build(resource):
    class Slow(Swap):
        def weights(self):
            log.append("weights")
            time.sleep(0.02)

    log.clear()
    start = threading.Barrier(6)

    def ask(number):
        start.wait()
        swap = resource.build_static(Slow(), numbers(2), numbers(2))
        assert swap(numbers(2), numbers(2, number))["first"].numpy()[0] == number
        return swap

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(ask, range(6)))) == 1
    assert log == ["weights"]


@pytest.mark.parametrize("method", ["kernels", "outputs", "workspace", "run"])
def test_a_failed_build_leaves_nothing_behind(device, resource, method):
    class Heavy(Swap):
        def weights(self):
            return np.ones(MIB, "u1")

        def workspace(self, a, b):
            return TensorSpec(MIB, "u1")

    broken = type("Broken", (Heavy,), {method: lambda *_: 1 / 0})
    with pytest.raises(ZeroDivisionError) as caught:
        resource.build_static(broken(), numbers(2), numbers(2))
    inner_of(device).drain()
    assert caught.value.__traceback__ is not None
    assert (resource.report(), device.pool.in_use) == ({}, 0)
    assert resource.find_static(broken(), numbers(2), numbers(2)) is None
    delattr(broken, method)
    assert resource.build_static(broken(), numbers(2), numbers(2)).weights.numpy().all()


@pytest.mark.kernels
def test_the_cache_is_bounded_and_eviction_is_safe_under_queued_work(device, resource, hold):
    resource.capacity, x = 2, device.put(numbers(4))
    kept = resource.build_static(Affine(numbers(4, 50)), x)
    release = hold(resource.stream)
    results = [resource.build_static(Affine(numbers(4, n)), x)(x) for n in range(5)]
    found = [
        resource.find_static(Affine(numbers(4, n)), x) is not None for n in (0, 1, 2, 3, 4, 50)
    ]
    assert found == [False, False, False, True, True, False]
    assert resource.report()["weights"] == 3 * 16
    results.append(kept(x))
    release()
    assert_same(device.get(results), [numbers(4) * 2 + numbers(4, n) for n in (*range(5), 50)])


@pytest.mark.kernels
def test_closing_frees_everything_once_queued_work_is_done(device, hold):
    stream, x = device.stream(), device.put(numbers(4))
    release = hold(stream)
    with stream.resource as resource:
        built = [
            resource.build_static(Affine(numbers(4)), x),
            resource.build_dynamic(Affine(numbers(4))),
        ]
        loose = resource.put(np.ones(9))
        results = [each(x) for each in built]
    resource.close()
    release()
    stream.synchronize(PATIENCE)
    assert_same(device.get(results), [numbers(4) * 3] * 2)
    assert (loose.freed, resource.report(), device.pool.in_use) == (True, {}, 3 * 256)
    for attempt in (lambda: built[0](x), lambda: built[1](x), lambda: resource.workspace(1)):
        with pytest.raises(hal.ClosedError, match="resource"):
            attempt()
    assert stream.resource.workspace(4).nbytes == 4


class Chain(hal.Operator):
    """Calls other operators, built on its own resource or on `others[0]`."""

    others: typing.ClassVar[list] = []

    def __init__(self, inner, scratch=False, elsewhere=False):
        self.inner, self.scratch, self.elsewhere = inner, scratch, elsewhere

    def outputs(self, x):
        return x

    def workspace(self, x):
        return x if self.scratch else None

    def run(self, call, x):
        assert call.stream.resource is call.resource
        resource = self.others[0] if self.elsewhere else call.resource
        resource.build_static(self.inner, x)(x, out=call.out)


@pytest.mark.kernels
def test_the_use_of_the_workspace_is_known_through_nested_operators(device, resource):
    middle = Chain(Affine(numbers(8)))
    built = resource.build_static(middle, numbers(8))
    with pytest.raises(RuntimeError, match="workspace"):
        resource.build_static(Chain(middle, scratch=True), numbers(8))
    resource.workspace(MIB)
    assert_same(built(numbers(8, 1)).numpy(), numbers(8, 1) * 2 + numbers(8))
    assert_same(resource.current_workspace.view("u4")[:8].numpy(), numbers(8, 1))
    resource.current_workspace.free()
    built(numbers(8, 2))
    assert_same(resource.current_workspace.view("u4")[:8].numpy(), numbers(8, 2))
    assert resource.report()["weights"] == 32


@pytest.mark.kernels
def test_an_operator_of_another_stream_is_recorded_where_it_is_called(
    device, resource, monkeypatch
):
    monkeypatch.setattr(Chain, "others", [device.stream().resource])
    built = resource.build_static(Chain(Affine(numbers(4)), elsewhere=True), numbers(4))
    for start in (1, 2):
        assert_same(built(numbers(4, start)).numpy(), numbers(4, start) * 2 + numbers(4))


@pytest.mark.parametrize("static", [True, False])
def test_bounded_outputs_start_at_zero_in_every_call(device, resource, static):
    class Peek(hal.Operator):
        def outputs(self, x):
            return TensorSpec(Bounded(4), "u4"), TensorSpec(1, "i4", "host")

        def run(self, call, x):
            call.out[1].copy_from(call.out[0].sizes)
            call.out[0].sizes.fill(3)

    peek = resource.build_static(Peek(), numbers(1)) if static else resource.build_dynamic(Peek())
    first = peek(numbers(1))
    assert peek(numbers(1), out=first) is first
    assert [(len(a.numpy()), b.numpy()[0], b.kind) for a, b in (first, peek(numbers(1)))] == [
        (3, 0, "host")
    ] * 2
    for wrong in (first[0], (first[0], device.empty(2, "i4")), (first[0], np.zeros(1, "i4"))):
        with pytest.raises(ValueError, match="out"):
            peek(numbers(1), out=wrong)


def test_a_static_operator_takes_inputs_of_any_order_byte_order_or_fitting_extent(device, resource):
    matrix = numbers(6).reshape(2, 3)
    fortran, short = device.put(np.asfortranarray(matrix), keep_order=True), device.put(numbers(3))
    swap = resource.build_static(Swap(), fortran, TensorSpec(Bounded(8), "u4"))
    assert swap.inputs[0].spec == fortran.spec
    for a, b in ((fortran, short), (matrix.astype(">u4"), numbers(3))):
        assert_same(device.get(swap(a, b)), {"first": numbers(3), "second": matrix})


def test_a_callback_may_look_at_a_resource_but_not_use_it(device, resource, hold):
    class Reader(Swap):
        def run(self, call, a, b):
            release()
            a.numpy()  # waits for the callback, while this call has its turn

    swap, seen = resource.build_dynamic(Swap()), []

    def callback():
        seen.extend([resource.report(), resource.find_dynamic(Swap())])
        for attempt in (lambda: swap(numbers(1), numbers(1)), lambda: resource.workspace(1)):
            with pytest.raises(RuntimeError, match="callback"):
                attempt()

    release = hold(resource.stream)
    resource.stream.callback(callback)
    resource.build_dynamic(Reader())(numbers(1), numbers(1))
    resource.stream.synchronize(PATIENCE)
    assert seen == [{}, swap]


def test_an_array_that_is_no_weight_is_copied_however_large(resource):
    class Constant(Swap):
        def run(self, call, a, b):
            call.out["first"].fill(self.tag[0])

    built = resource.build_dynamic(Constant(table := np.ones(MIB, "u1")))
    table[0] = 9
    assert built(numbers(1), numbers(1))["first"].numpy()[0] == 1


def test_an_operator_whose_tensors_were_freed_is_built_again(device, resource):
    swap = resource.build_static(Swap(), numbers(1), numbers(1))
    device.free(swap.outputs)
    again = resource.build_static(Swap(), numbers(1), numbers(1))
    assert again(numbers(1), numbers(1, 7))["first"].numpy()[0] == 7


def test_a_full_device_costs_the_cache_but_not_the_workspace(device, resource):
    device.pool.limit = 6 * MIB
    (workspace := resource.workspace(8)).fill(1)
    spec = TensorSpec(MIB, "u1")
    for tag in range(3):
        resource.build_static(Swap(tag), spec, spec)
    with pytest.raises(hal.OutOfMemoryError):
        resource.workspace(8 * MIB)
    assert resource.current_workspace is workspace
    assert workspace.numpy().all()


@pytest.mark.parametrize("method", ["outputs", "workspace", "run"])
def test_a_method_that_returns_the_wrong_thing_is_named(resource, method):
    wrong = type("Wrong", (Swap,), {method: lambda *_: (2, 3)})
    with pytest.raises(TypeError, match=rf"Wrong\.{method}\(\) returned \(2, 3\)"):
        resource.build_static(wrong(), numbers(1), numbers(1))
