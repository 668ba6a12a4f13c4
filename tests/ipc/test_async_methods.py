"""Coroutines on the serving side, and `hal.cancelled`."""

import asyncio
import concurrent.futures
import contextvars
import threading

import numpy as np
import pytest

import hal
from support.models import Model, endpoint_of, started
from support.processes import background_python, mapped_slots, slot_sizes, wait_until

POLLERS = pytest.mark.parametrize("method", ["until_cancelled", "auntil_cancelled"])


@pytest.fixture(params=["worker", "local", "threads"])
def model(request):
    with endpoint_of(request.param) as endpoint:
        yield endpoint


def test_coroutines_run_together_on_one_loop(model):
    futures = [model.submit("meet", 150) for _ in range(150)]
    assert sorted(future.result() for future in futures) == list(range(150))
    assert len({model.call("aevaluate", "id(asyncio.get_running_loop())") for _ in range(3)}) == 1


def test_a_coroutines_exception_arrives_as_a_methods_does(model):
    with pytest.raises(ZeroDivisionError):
        model.call("aevaluate", "1 / 0")
    with pytest.raises(hal.RemoteError, match="CancelledError"):
        model.call("aevaluate", "exec('raise asyncio.CancelledError')")
    assert model.call("aevaluate", "hal.remote([1])").call("index", 1) == 0


def test_plain_methods_are_served_while_a_coroutine_waits(model, tmp_path):
    waiting = started(model, "forever", tmp_path)
    assert (model.call("echo", 1), waiting.running()) == (1, True)


@pytest.mark.parametrize("way", ["worker", "server"])
def test_a_coroutine_that_exits_ends_its_process(way):
    with endpoint_of(way) as model, pytest.raises(hal.WorkerDiedError):
        model.call("aevaluate", "exec('raise SystemExit(3)')")


@POLLERS
def test_a_method_hears_that_its_future_was_cancelled(model, method, tmp_path):
    future = started(model, method, tmp_path)
    assert not future.cancel()  # as for any future that is running
    wait_until((tmp_path / "cancelled").exists)
    assert model.call("evaluate", "hal.cancelled()") is hal.cancelled() is False


@POLLERS
def test_a_method_hears_that_its_await_was_cancelled(model, method, tmp_path):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(started(model, method, tmp_path), 0.01)

    asyncio.run(main())
    wait_until((tmp_path / "cancelled").exists)


@POLLERS
def test_a_method_hears_of_a_timeout_and_of_a_close(method, tmp_path):
    with endpoint_of("local") as model:
        with pytest.raises(hal.CallTimeoutError):
            started(model.with_timeout(0.5), method, tmp_path).result()
        wait_until((tmp_path / "cancelled").exists)
        started(model, method, tmp_path / "second")
        model.close(0)
        wait_until((tmp_path / "second/cancelled").exists)


def test_a_method_hears_of_ctrl_c(model, tmp_path, assert_ctrl_c_ends):
    model.ping()
    assert_ctrl_c_ends(model.call, "until_cancelled", str(tmp_path))
    assert model.call("echo", 1) == 1
    wait_until(lambda: model.stats().running == 0)


@POLLERS
@pytest.mark.parametrize("way", ["local", "threads", "fleet"])
def test_a_method_hears_of_its_clients_death(way, method, tmp_path):
    with endpoint_of(way):
        with background_python(f"hal.connect('model').call({method!r}, {str(tmp_path)!r})"):
            wait_until((tmp_path / "started").exists)
        with hal.connect("model"):  # which takes the dead one's seat
            wait_until((tmp_path / "cancelled").exists)


def test_a_coroutine_that_does_not_ask_is_cancelled(model, tmp_path):
    (future := started(model, "forever", tmp_path)).cancel()
    with pytest.raises(concurrent.futures.CancelledError):
        future.result()
    assert ((tmp_path / "finally").exists(), model.stats().errors) == (True, 1)


def test_coroutines_leave_the_bound_on_the_bytes_in_flight(spawn, tmp_path):
    model, before = spawn(Model), mapped_slots()
    model.call("aevaluate", "0")
    started(model, "block", tmp_path)
    for _ in range(40):
        model.submit("echo", np.zeros(1 << 20))
    assert sum(slot_sizes(besides=before)) < 128 << 20


def test_an_async_factory_is_refused():
    async def make():
        return Model()

    with pytest.raises(TypeError, match="async function"):
        hal.spawn(make)


def test_a_coroutine_that_overruns_costs_no_other_call(spawn, tmp_path):
    model = spawn(Model)
    pid, other = model.pid, started(model, "forever", tmp_path / "other")
    with pytest.raises(hal.CallTimeoutError, match="told to stop"):
        model.with_timeout(0.2).call("forever", str(tmp_path))
    wait_until((tmp_path / "finally").exists)
    assert (model.call("pid"), other.running()) == (pid, True)


def test_a_coroutine_that_blocks_its_loop_gets_its_worker_killed(spawn):
    model = spawn(Model, restart=True)
    pid = model.pid
    with pytest.raises(hal.CallTimeoutError):
        model.with_timeout(0.2).call("aevaluate", "time.sleep(600)")
    wait_until(lambda: model.pid != pid)
    assert model.call("aevaluate", "1") == 1


def test_a_thread_with_the_calls_context_hears_too(tmp_path):
    class Threaded(Model):
        def delegate(self, folder):
            run = contextvars.copy_context().run
            (thread := threading.Thread(target=run, args=(self.until_cancelled, folder))).start()
            thread.join()

    with hal.Server(Threaded(), "model").start(), hal.connect("model") as model:
        (future := started(model, "delegate", tmp_path)).cancel()
        assert future.result() is None


def test_an_executors_task_hears_too(tmp_path):
    with hal.Executor(1) as pool:
        future = pool.submit(Model.until_cancelled, None, str(tmp_path))
        wait_until((tmp_path / "started").exists)
        assert (future.cancel(), future.result()) == (False, "stopped")
