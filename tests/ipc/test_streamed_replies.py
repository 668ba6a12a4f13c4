"""Generators and async generators, whose callers get iterators."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import os
import pickle
import time

import numpy as np
import pytest

import hal
from support.models import Model, endpoint_of, served
from support.processes import background_python, forked, holdings, wait_for_holdings, wait_until

BOTH_KINDS = pytest.mark.parametrize("kind", ["", "a"], ids=["def", "async def"])
MIB = 1 << 20


@pytest.fixture(params=["worker", "local", "threads"])
def model(request):
    with endpoint_of(request.param) as endpoint:
        yield endpoint


def settled(model, name):
    """An attribute's value, once it has stopped changing."""
    wait_until(lambda: (before := model.get(name), time.sleep(0.05)) and model.get(name) == before)
    return model.get(name)


@BOTH_KINDS
@pytest.mark.core
def test_items_come_whole_and_in_order_to_for_and_to_async_for(model, kind):
    async def collect(stop):
        return [item async for item in await model.submit(kind + "count", stop)]

    async def main():
        return await asyncio.gather(*map(collect, (0, 1, 300)))

    assert asyncio.run(main(), debug=True) == [[], [0], list(range(300))]
    assert list(model.call(kind + "count", 1000)) == list(range(1000))
    kept = list(getattr(model.proxy, kind + "count")(40, size=MIB // 8))
    assert [set(array) for array in kept] == [{number} for number in range(40)]
    assert model.get("ended") == 5


@BOTH_KINDS
@pytest.mark.parametrize(("size", "most_ahead"), [(None, 17), (5 * MIB, 2)])
def test_it_runs_only_a_little_ahead_of_its_reader(model, kind, size, most_ahead):
    with model.call(kind + "count", size=size) as items:
        for taken in (1, 2, 3):
            next(items)
            assert taken <= settled(model, "made") <= taken + most_ahead


@BOTH_KINDS
def test_an_exception_comes_after_the_items_before_it(model, kind, tmp_path):
    for line, error in ("1 / 0", ZeroDivisionError), ("[(n for n in ())]", TypeError):
        items = model.call(kind + "recite", str(tmp_path), ["1", "2", line, "3"])
        wait_until((tmp_path / "finally").exists)
        (tmp_path / "finally").unlink()
        assert (next(items), next(items)) == (1, 2)
        with pytest.raises(error):
            next(items)
        assert list(items) == []


@BOTH_KINDS
@pytest.mark.parametrize("way", ["worker", "server", "fleet"])
def test_a_death_comes_after_the_items_before_it(way, kind, tmp_path):
    with endpoint_of(way) as model:
        lines = [*map(str, range(40)), "self.die()"]
        items = model.call(kind + "recite", str(tmp_path), lines)
        assert list(itertools.islice(items, 40)) == list(range(40))
        with pytest.raises(hal.WorkerDiedError, match="during the call to") as caught:
            next(items)
        assert caught.value.started


@BOTH_KINDS
def test_closing_or_dropping_it_runs_the_generators_finally(model, kind):
    items = model.call(kind + "count")
    assert next(items) == 0
    items.close()
    assert list(items) == []
    wait_until(lambda: model.get("ended") == 1)
    for _ in model.call(kind + "count"):
        break
    wait_until(lambda: model.get("ended") == 2)
    wait_until(lambda: model.stats().running == 0)


def test_a_stream_is_not_held_up_by_the_unread_items_of_one_that_was_closed(model):
    for _ in range(100):
        model.call("count").close()
        assert list(model.call("count", 20)) == list(range(20))


def test_a_workers_generator_has_ended_before_the_next_call_begins(spawn):
    model = spawn(Model)
    for count in range(1, 200):
        for item in model.call("count"):
            if item == count % 20:
                break
        assert model.get("ended") == count


@BOTH_KINDS
def test_closing_it_stops_a_generator_in_the_middle_of_an_item(model, kind, tmp_path):
    line = "self.forever(folder)" if kind else "self.until_cancelled(folder)"
    with model.call(kind + "recite", str(tmp_path), [line]):
        wait_until((tmp_path / "started").exists)
    wait_until(lambda: model.stats().running == 0)
    assert (tmp_path / "finally").exists()


@BOTH_KINDS
def test_the_clients_death_runs_the_generators_finally(kind):
    code = (
        f"items = hal.connect('model').call('{kind}count'); print(next(items)); sys.stdout.flush()"
    )
    with endpoint_of("local") as model:
        with background_python(code + "; time.sleep(600)") as process:
            assert process.stdout.readline() == "0\n"
            assert model.get("ended") == 0
        wait_until(lambda: model.get("ended") == 1)


@BOTH_KINDS
def test_closing_the_worker_ends_its_open_iterators(spawn, kind, tmp_path):
    model = spawn(Model)
    items = model.call(kind + "recite", str(tmp_path), ["1"] * 100)
    assert next(items) == 1
    model.close()
    assert (tmp_path / "finally").exists()
    with pytest.raises(hal.ClosedError):
        list(items)


def test_an_iterator_keeps_its_worker():
    assert list(hal.spawn(Model).call("count", 100)) == list(range(100))


@BOTH_KINDS
def test_call_timeout_is_for_each_item(model, kind, tmp_path):
    pause = "asyncio.sleep" if kind else "time.sleep"
    stuck = "self.forever(folder)" if kind else "self.until_cancelled(folder)"
    lines = [f"{pause}(0.1)"] * 6 + [stuck]
    model.call("acount", 0).close()  # which imports asyncio
    items = model.with_timeout(0.5).call(kind + "recite", str(tmp_path), lines)
    assert list(itertools.islice(items, 6)) == [None] * 6
    with pytest.raises(hal.CallTimeoutError, match=r"0\.5 s"):
        next(items)


def test_a_slow_reader_is_not_timed(model):
    items = model.with_timeout(0.3).call("count", 100)
    assert next(items) == 0
    time.sleep(0.7)
    assert list(items) == list(range(1, 100))


@BOTH_KINDS
def test_calls_are_served_between_items_however_many_streams_are_open(model, kind):
    streams = [model.call(kind + "count") for _ in range(300)]
    for number in range(20):
        assert [next(items) for items in streams] == [number] * 300
        assert model.call("echo", number) == number
    del streams
    wait_until(lambda: model.get("ended") == 300)


def test_threads_that_share_an_iterator_get_each_item_once(model):
    items = model.call("count", 3000)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(list, [items] * 3))
    assert sorted(itertools.chain(*shares)) == list(range(3000))


def test_cancelling_the_wait_for_an_item_ends_the_stream_and_says_so(model, tmp_path):
    async def main():
        items = model.call("recite", str(tmp_path), ["1", "self.until_cancelled(folder)"])
        assert await anext(items) == 1
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(items), 0.05)
        wait_until((tmp_path / "finally").exists)
        with pytest.raises(hal.ClosedError, match="was cancelled"):
            await anext(items)
        assert [item async for item in model.submit("count", 3)] == [0, 1, 2]

    asyncio.run(main(), debug=True)


def test_a_loop_that_is_late_to_take_its_items_is_not_timed(model, tmp_path):
    async def main():
        lines = ["time.sleep(0.05)"] + ["1"] * 40
        asyncio.get_running_loop().call_later(0.01, time.sleep, 1)
        items = model.with_timeout(0.4).call("recite", str(tmp_path), lines)
        return len([item async for item in items])

    assert asyncio.run(main()) == 41


@BOTH_KINDS
@pytest.mark.parametrize("way", ["worker", "threads"])
def test_a_slow_finally_runs_to_its_end(way, kind, tmp_path, monkeypatch):
    monkeypatch.setattr("hal.ipc.server.reception._STREAM_GRACE_SECONDS", 0)
    with contextlib.ExitStack() as stack:
        if way == "worker":
            closing = model = stack.enter_context(hal.spawn(Model))
        else:
            closing = stack.enter_context(hal.Server(Model(), "model", threads=3).start())
            model = stack.enter_context(hal.connect("model"))
        with model.call(kind + "tidy", str(tmp_path)) as items:
            next(items)
        wait_until((tmp_path / "finally").exists)
        (tmp_path / "finally").unlink()
        next(items := model.call(kind + "tidy", str(tmp_path)))
        closing.close()
        assert (tmp_path / "finally").exists()


def test_a_handle_is_released_while_an_idle_stream_is_open(model, tmp_path):
    with model.call("count"):
        with model.call("tallies", 1)["tallies"][0] as tally:
            tally.call("touch_at_death", str(tmp_path / "freed"))
            settled(model, "made")
        wait_until((tmp_path / "freed").exists)


def test_what_a_generator_returns_and_what_a_coroutine_returns(model):
    def outer():
        yield (yield from model.call("returns"))

    assert list(outer()) == [1, "done"]
    for _ in range(50):
        assert list(model.call("count_later", 20)) == list(range(20))


def test_a_tensor_is_lent_for_the_whole_stream(model):
    with hal.open("shm") as device:
        tensor = device.put(np.ones(1000))
        found = [item.numpy()[-1] for item in model.call("doubles", tensor, 30)]
        assert (found, tensor.numpy()[0]) == ([2**n for n in range(1, 31)], 2**30)


def test_large_items_fit_a_small_pool():
    with endpoint_of("local", pool_bytes=10 * MIB) as model:
        for size in (MIB // 16, MIB // 4, MIB // 2):
            items = model.call("count", 12, size)
            settled(model, "made")
            assert [item[-1] for item in items] == list(range(12))


def test_a_server_that_is_stopped_lets_a_stream_finish_but_not_for_ever(monkeypatch):
    monkeypatch.setattr("hal.ipc.server.reception._STREAM_GRACE_SECONDS", 1)
    with hal.Server(Model(), "model").start() as server, hal.connect("model") as client:
        short, endless = client.call("count", 100), client.call("count")
        server.stop()
        assert list(short) == list(range(100))
        server.close()
        with pytest.raises(hal.WorkerDiedError, match="stopped during"):
            list(endless)


def test_an_iterator_is_of_no_use_in_another_process_and_is_safe_from_it():
    def in_child():
        with pytest.raises(hal.ClosedError, match="fork"):
            next(items)
        items.close()

    with served() as (_, client):
        items = client.call("count", 100)
        with pytest.raises(TypeError, match="yield from"):
            pickle.dumps(items)
        with forked(in_child):
            assert next(items) == 0
        assert list(items) == list(range(1, 100))


def test_many_streams_leave_nothing_behind(spawn):
    def use(count):
        streams = [model.call("count") for _ in range(count)]
        assert [next(items) for items in streams] == [0] * count
        streams.clear()
        wait_until(lambda: model.stats().running == 0)

    model = spawn(Model)
    use(40)
    most = {pid: holdings(pid) for pid in (model.pid, os.getpid())}
    for _ in range(10):
        use(40)
    for pid, held in most.items():
        wait_for_holdings({**held, "mappings": held["mappings"] + 30}, pid)
