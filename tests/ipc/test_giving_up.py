"""Calls whose callers stop waiting: asyncio's ways to wait, cancelling, and timeouts."""

import asyncio
import concurrent.futures
import gc
import tracemalloc

import numpy as np
import pytest

import hal
from support.processes import mapped_slots, slot_sizes, wait_until
from support.service import Service

pytestmark = pytest.mark.core
MIB = 1 << 20


@pytest.fixture(params=["worker", "server"])
def client(request, spawn):
    if request.param == "worker":
        yield spawn()
    else:
        with hal.Server(Service(), "service").start(), hal.connect("service") as connection:
            yield connection


@pytest.fixture
def go(tmp_path):
    """Lets `block` return, at the end of a failed test too."""
    yield (tmp_path / "go").touch
    (tmp_path / "go").touch()


def blocked(client, folder, result=None):
    future = client.submit("block", str(folder), result)
    wait_until((folder / "started").exists)
    return future


async def by_wait(futures):
    done, pending = await asyncio.wait(futures)
    assert not pending
    return [future.result() for future in done]


async def by_gather(futures):
    return await asyncio.gather(*futures)


async def by_wait_for(futures):
    return [await asyncio.wait_for(future, 60) for future in futures]


async def by_as_completed(futures):
    return [await each for each in asyncio.as_completed(futures)]


async def by_shield(futures):
    return [await asyncio.shield(future) for future in futures]


@pytest.mark.parametrize("wait", [by_wait, by_gather, by_wait_for, by_as_completed, by_shield])
def test_each_of_asyncios_waits_takes_futures(shared_worker, wait):
    async def main():
        return await wait([shared_worker.submit("sleep", n / 1000) for n in range(12)])

    # In debug mode, asyncio raises for a callback that runs on the wrong thread.
    assert sorted(asyncio.run(main(), debug=True)) == [n / 1000 for n in range(12)]


def test_an_asyncio_wait_that_times_out_or_is_shielded_leaves_its_call_alone(spawn, tmp_path, go):
    worker = spawn()

    async def main():
        first, slow = worker.submit("echo", 1), worker.submit("block", str(tmp_path), 2)
        behind = worker.submit("echo", 3)
        found = await asyncio.wait([first, slow], return_when=asyncio.FIRST_COMPLETED)
        assert found == ({first}, {slow})
        assert await asyncio.wait([behind], timeout=0.01) == (set(), {behind})
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(behind), 0.01)
        go()
        return await slow, await behind

    assert asyncio.run(main(), debug=True) == (2, 3)


def test_a_call_that_was_sent_and_has_not_begun_can_be_cancelled(client, go, tmp_path):
    slow = blocked(client, tmp_path, "slow")
    futures = [client.submit("keep", number) for number in range(5)]
    assert (slow.running(), slow.cancel()) == (True, False)
    assert [(future.running(), future.cancel()) for future in futures] == [(False, True)] * 5
    assert not concurrent.futures.wait(futures, timeout=60).not_done
    client.submit("keep", "later")
    go()
    assert (slow.result(), client.call("all_kept")) == ("slow", ["later"])


def test_a_call_that_waits_for_one_of_a_servers_threads_can_be_cancelled(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    with hal.Server(Service(), "service", threads=2).start(), hal.connect("service") as client:
        for folder in folders:
            folder.mkdir()
            blocked(client, folder)
        futures = [client.submit("keep", number) for number in range(5)]
        cancelled = [future.cancel() for future in futures]
        for folder in folders:
            (folder / "go").touch()
        assert (cancelled, client.call("all_kept")) == ([True] * 5, [])


def test_a_call_is_cancelled_or_runs_and_never_both(client):
    futures = []
    for number in range(2000):
        futures.append(client.submit("keep", number))
        futures[-1 - number % min(3, len(futures))].cancel()
    ran = [number for number, future in enumerate(futures) if not future.cancelled()]
    assert client.call("all_kept") == ran


def test_an_await_that_times_out_frees_its_arguments_at_once(spawn, tmp_path, go):
    worker, argument = spawn(), np.ones(MIB, "u1")
    slow, before = blocked(worker, tmp_path), mapped_slots()

    async def time_out():
        futures = []
        for _ in range(900):
            futures.append(worker.submit("keep", argument))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(futures[-1], 1e-4)
        return futures

    gc.disable()
    tracemalloc.start()
    try:
        futures = asyncio.run(time_out())
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sum(slot_sizes(besides=before)) < 16 * MIB
    assert all(future.cancelled() for future in futures)
    go()
    assert (slow.result(), worker.call("all_kept")) == (None, [])


def test_calls_that_are_stuck_on_some_threads_leave_the_connection_the_rest(tmp_path):
    with hal.Server(Service(), "service", threads=32).start():
        client = hal.connect("service", call_timeout=0.5)
        try:
            for _ in range(2):
                stuck = [client.submit("block", str(tmp_path)) for _ in range(8)]
                assert {type(future.exception()) for future in stuck} == {hal.CallTimeoutError}
            patient = client.with_timeout(60)
            assert [patient.call("echo", number) for number in range(50)] == list(range(50))
        finally:
            (tmp_path / "go").touch()
            client.close()


def test_a_call_that_times_out_before_it_begins_never_runs(tmp_path):
    with hal.Server(Service(), "service").start(), hal.connect("service") as patient:
        slow = blocked(patient, tmp_path)
        try:
            with (
                hal.connect("service", call_timeout=0.05) as hasty,
                pytest.raises(hal.CallTimeoutError),
            ):
                hasty.call("keep", 1)
        finally:
            (tmp_path / "go").touch()
        assert (slow.result(), patient.call("all_kept")) == (None, [])


@pytest.mark.parametrize("method", ["call", "submit"])
def test_the_wait_for_a_busy_tensor_counts_toward_a_timeout(tmp_path, method):
    folder = str(tmp_path)
    with (
        hal.open("shm") as device,
        hal.Server(service := Service(), "service").start(),
        hal.connect("service", call_timeout=0.2) as client,
    ):
        tensor, kernel = (
            device.zeros(4, "u1"),
            device.kernel(python=lambda _: service.block(folder)),
        )
        device.stream().launch(kernel, 1, writes=tensor)
        try:
            with pytest.raises(hal.CallTimeoutError):
                getattr(client, method)("keep", tensor).result()
        finally:
            (tmp_path / "go").touch()
        tensor.fill(3)
        assert (tensor.numpy().tolist(), service.kept) == ([3] * 4, [])
