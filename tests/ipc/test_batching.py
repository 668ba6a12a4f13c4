"""`hal.batched`."""

import asyncio
import concurrent.futures
import contextlib
import functools

import numpy as np
import pytest

import hal
from support.models import Model, endpoint_of, started
from support.processes import run_python, wait_until


@pytest.fixture(params=["worker", "local", "threads"])
def model(request):
    with endpoint_of(request.param) as endpoint:
        yield endpoint


def results(futures):
    return [future.result() for future in futures]


@pytest.mark.core
def test_a_full_batch_runs_at_once_and_each_caller_gets_its_own_result(model):
    futures = [
        model.submit("by_four", 1),
        model.submit("by_four", 2, 10),
        model.submit("by_four", values=3, offset=100),
        model.submit("by_four", 4, offset=1000, scale=2),
    ]
    assert results(futures) == [1, 20, 103, 1008]
    assert results([model.submit("by_four", n) for n in range(8)]) == list(range(8))
    assert sorted(model.get("batches")) == [[0, 1, 2, 3], [1, 2, 3, 4], [4, 5, 6, 7]]


def test_one_client_can_fill_a_large_batch_from_threads_or_from_asyncio(model):
    async def main():
        return await asyncio.gather(*(model.submit("by_hundred", n) for n in range(100)))

    assert asyncio.run(main()) == [100] * 100
    with concurrent.futures.ThreadPoolExecutor(100) as pool:
        assert list(pool.map(model.proxy.by_hundred, range(100))) == [100] * 100


def test_a_batch_that_does_not_fill_runs_after_its_wait(model):
    assert (model.call("soon", np.arange(3)).tolist(), model.get("batches")) == ([0, 1, 2], [1])


def test_calls_that_came_during_another_method_make_one_batch(spawn, tmp_path):
    model = spawn(Model)
    started(model, "block", tmp_path)
    futures = [model.submit("soon", n) for n in range(6)]
    (tmp_path / "go").touch()
    assert (results(futures), model.get("batches")) == (list(range(6)), [6])


@pytest.mark.parametrize("way", ["local", "threads"])
def test_a_batch_is_gathered_across_clients(way):
    with endpoint_of(way) as model, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(hal.connect("model")) for _ in range(4)]
        futures = [client.submit("by_four", n) for n, client in enumerate(clients)]
        assert (results(futures), len(model.get("batches"))) == ([0, 1, 2, 3], 1)


@pytest.mark.parametrize(
    ("line", "error", "words"),
    [
        ("1 / 0", ZeroDivisionError, "division"),
        ("[1]", ValueError, "1 results for a batch of 2"),
        ("{0: 1, 1: 2}", TypeError, "not a dict"),
        ("[1, 2], np.ones(2)", TypeError, "columns"),
        ("'ab'", TypeError, "not a str"),
        ("None", TypeError, "not a NoneType"),
    ],
)
def test_a_failure_is_its_own_batchs_alone(line, error, words):
    with endpoint_of("local") as model:
        futures = [model.submit("by_two", each) for each in (line, "", "lines", "b")]
        for future in futures[:2]:
            with pytest.raises(error, match=words):
                future.result()
        assert (results(futures[2:]), model.stats().errors) == (["lines", "b"], 2)


def test_wrong_arguments_or_a_result_that_cannot_go_fail_one_call(model):
    with pytest.raises(TypeError, match=r"by_two\(\): too many"):
        model.call("by_two", 1, 2)
    bad, good = model.submit("by_two", "[(n for n in ()), 2]"), model.submit("by_two", "")
    assert (type(bad.exception()), good.result()) == (TypeError, 2)


def test_a_cancelled_call_is_left_out(model):
    futures = [model.submit("by_four", n) for n in range(3)]
    assert model.call("echo", 1) == 1  # so they have been read
    assert (model.stats().queued, futures[1].running(), futures[1].cancel()) == (3, False, True)
    futures += [model.submit("by_four", n) for n in (3, 4)]
    assert (futures[-1].result(), model.get("batches")) == (4, [[0, 2, 3, 4]])


def test_a_call_that_times_out_while_it_is_gathered_is_left_out_and_kills_nothing(model):
    with pytest.raises(hal.CallTimeoutError):
        model.with_timeout(0.1).call("by_two", "1 / 0")
    assert results([model.submit("by_two", "lines") for _ in range(2)]) == ["lines"] * 2


def test_withdrawn_calls_leave_room_and_those_behind_them_kill_nothing(spawn):
    model = spawn(Model)
    futures = [model.with_timeout(0.3).submit("never_full", n) for n in range(400)]
    assert {type(future.exception()) for future in futures} == {hal.CallTimeoutError}
    assert model.call("pid") == model.pid


def test_one_callers_timeout_leaves_an_async_batch_to_the_others(spawn, monkeypatch):
    monkeypatch.setattr("hal.ipc.client.deadlines.GRACE_SECONDS", 0.7)
    model = spawn(Model)
    model.call("aevaluate", "0")  # which imports asyncio
    patient, hasty = model.submit("nap_together", 1.3), model.with_timeout(0.2)
    with pytest.raises(hal.CallTimeoutError):
        hasty.call("nap_together", 0)
    assert patient.result() == 1.3


def test_a_server_that_is_stopped_runs_what_it_has_gathered():
    with hal.Server(Model(), "model").start() as server, hal.connect("model") as client:
        future = client.submit("never_full", 1)
        client.call("pid")
        server.close()
        assert future.result() == 1


def test_a_batch_is_cancelled_once_all_its_callers_have_given_up(model, tmp_path):
    line = f"[self.until_cancelled({str(tmp_path)!r})] * 2"
    first, second = model.submit("by_two", line), model.submit("by_two", line)
    wait_until((tmp_path / "started").exists)
    first.cancel()
    assert not concurrent.futures.wait([second], 0.1).done
    second.cancel()
    assert second.result() == "stopped"


def test_calls_that_were_being_gathered_survive_a_death(spawn):
    model = spawn(Model, restart=True)
    futures = [model.submit("by_four", n) for n in range(3)]
    with pytest.raises(hal.WorkerDiedError):
        model.call("die")
    assert results([*futures, model.submit("by_four", 3)]) == [0, 1, 2, 3]


def test_a_coroutine_and_a_remote_objects_method_can_be_batched(model):
    assert results([model.submit("aby_two", n) for n in "ab"]) == ["b", "a"]
    other = model.call("evaluate", "hal.remote(__import__('support.models').models.Model())")
    futures = [each.submit("by_four", n) for n in range(4) for each in (model, other)]
    assert results(futures) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert other.get("batches") == model.get("batches") == [[0, 1, 2, 3]]


def test_called_directly_it_is_a_batch_of_one():
    class Derived(Model):
        def by_four(self, value):
            return Model.by_four(self, value, 2) + super().by_four(value)

    assert (Derived().by_four(5), asyncio.run(Model().aby_two("a"))) == (15, "a")
    assert Model.by_four.__name__ == "by_four"


def test_a_class_in_a_script_can_have_one():
    code = """
        class Doubler:
            @hal.batched
            def double(self, values):
                return np.array(values) * 2

        with hal.spawn(Doubler) as worker:
            print(worker.call("double", 21))
    """
    assert run_python(code) == "42\n"


def test_a_decorator_that_hides_it_is_refused():
    def logged(function):
        return functools.wraps(function)(lambda *args: function(*args))

    class Hidden:
        embed = logged(hal.batched(lambda self, texts: texts))

    with pytest.raises(TypeError, match=r"@hal\.batched above"):
        hal.Server(Hidden(), "model")


def generator(self, values):
    yield


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: hal.batched(32), TypeError, "by name"),
        (lambda: hal.batched(max_size=0), ValueError, "max_size"),
        (lambda: hal.batched(wait=-1), ValueError, "wait"),
        (lambda: hal.batched(wait=None), ValueError, "for ever"),
        (lambda: hal.batched(generator), TypeError, "generator"),
        (lambda: hal.batched(lambda *values: values), TypeError, r"\*args"),
        (lambda: hal.batched(staticmethod(len)), TypeError, "@staticmethod above"),
    ],
)
def test_what_cannot_be_batched_is_refused(make, error, words):
    with pytest.raises(error, match=words):
        make()
