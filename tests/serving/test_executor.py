"""The pool, which stands in for ProcessPoolExecutor."""

import asyncio
import collections
import concurrent.futures
import ctypes
import dataclasses
import gc
import itertools
import json
import os
import pickle
import random
import signal
import sys
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

import hal
from hal.serving import cores
from hal.testing.comparing import assert_same
from support.interrupts import interrupted_runs
from support.objects import Colour, Output, PickyError
from support.processes import (
    background_python,
    forked,
    is_running,
    open_descriptors,
    wait_until,
)

PATIENCE = 60


def same(value):
    return value


def block(folder):
    (folder / f"started {os.getpid()}").touch()
    while not (folder / "go").exists():
        time.sleep(0.002)
    return os.getpid()


def note(path, number, crashes):
    with open(path, "a") as file:
        print(number, file=file)
    if crashes:
        os.kill(os.getpid(), signal.SIGKILL)
    return number


@pytest.fixture(scope="module")
def pool():
    with hal.Executor(2) as pool:
        yield pool


@pytest.fixture
def gate(tmp_path):
    yield tmp_path
    (tmp_path / "go").touch()


def occupy(pool, gate, count):
    futures = [pool.submit(block, gate) for _ in range(count)]
    wait_until(lambda: len(list(gate.glob("started *"))) == count)
    return futures


def test_values_arrive_as_pickle_would_deliver_them(pool):
    (cycle := [1]).append(cycle)
    grid = np.arange(6).reshape(2, 3)
    values = [(1,), [2], collections.defaultdict(list, a=[1]), {Colour.RED: 1}, np.float32(1), None]
    for value in values:
        found = pool.submit(same, value).result()
        assert pickle.dumps(found) == pickle.dumps(value)
    assert_same(pool.submit(same, value=grid).result(), grid)
    assert pool.submit(same, grid.T).result().flags.f_contiguous
    assert type(pool.submit(same, grid.view(np.recarray)).result()) is np.recarray
    found = pool.submit(same, cycle).result()
    assert found[1] is found
    assert pool.submit(dict, Output(1), fn=2).result() == {"logits": 1, "fn": 2}


def test_exceptions_arrive_as_themselves(pool):
    error = pool.submit(json.loads, "x").exception()
    assert (type(error), error.pos) == (json.JSONDecodeError, 0)
    assert "in raw_decode" in error.__notes__[-1]
    assert repr(pool.submit(sys.exit, 3).exception()) == "SystemExit(3)"

    def fail():
        raise PickyError(7, colour="red") from ValueError("why")

    error = pool.submit(fail).exception()
    assert (isinstance(error, PickyError), error.code, error.__cause__.args) == (True, 7, ("why",))


def test_what_cannot_be_pickled_fails_its_own_task(pool):
    with pytest.raises(TypeError, match=r"args\[1\], a lock, cannot be pickled"):
        pool.submit(max, 1, threading.Lock()).result()
    with pytest.raises(TypeError, match="result cannot be pickled"):
        pool.submit(lambda: threading.Lock()).result()
    assert pool.submit(abs, -1).result() == 1


@pytest.mark.parametrize("buffersize", [None, 1, 3])
@pytest.mark.parametrize("chunksize", [1, 4, 100])
def test_map_keeps_the_order(pool, chunksize, buffersize):
    offset = 5
    found = pool.map(
        lambda a, b: a * b + offset,
        range(30),
        itertools.count(),
        chunksize=chunksize,
        buffersize=buffersize,
    )
    assert list(found) == [n * n + 5 for n in range(30)]


def test_a_closure_is_sent_as_it_is_at_each_submit_and_shared_arrays_stay_shared(pool):
    items, shared = [], hal.shared_array(3, "i8")
    for index in range(3):
        items.append(index)
        pool.submit(lambda at: shared.put(at, len(items)), index).result()
    assert shared.tolist() == [1, 2, 3]


def test_map_with_a_buffersize_takes_an_endless_input_lazily(pool):
    source = itertools.count()
    results = pool.map(same, source, buffersize=4)
    assert list(itertools.islice(results, 100)) == list(range(100))
    assert next(source) == 104


def test_map_raises_in_order_and_cancels_the_rest(gate):
    with hal.Executor(1) as pool:
        results = pool.map(lambda n: 1 // n, [1, 0, 1])
        assert next(results) == 1
        with pytest.raises(ZeroDivisionError):
            next(results)
        occupy(pool, gate, 1)
        with pytest.raises(TimeoutError):
            list(pool.map(note, [gate / "notes"] * 20, range(20), [False] * 20, timeout=0.05))
        (gate / "go").touch()
    assert not (gate / "notes").exists()


def test_it_works_with_wait_callbacks_and_asyncio(pool):
    futures, called = [pool.submit(same, n) for n in range(200)], threading.Semaphore(0)
    for future in futures:
        future.add_done_callback(lambda _: called.release())
    finished = concurrent.futures.as_completed(futures, PATIENCE)
    assert sorted(future.result() for future in finished) == list(range(200))
    assert all(called.acquire(timeout=PATIENCE) for _ in futures)

    async def gather():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(pool, pow, n, 2) for n in range(5)))

    assert asyncio.run(gather()) == [0, 1, 4, 9, 16]


def test_crashes_fail_their_own_tasks_and_no_task_runs_twice(tmp_path):
    chance, path = random.Random(0), tmp_path / "notes"
    fatal = set(chance.sample(range(600), 6))
    with hal.Executor(2) as pool:
        futures = [pool.submit(note, path, n, n in fatal) for n in range(600)]
        cancelled = {n for n in chance.sample(range(600), 100) if futures[n].cancel()}
    assert sorted(map(int, path.read_text().split())) == sorted({*range(600)} - cancelled)
    for number in {*range(600)} - cancelled:
        if number in fatal:
            error = futures[number].exception()
            assert isinstance(error, hal.WorkerDiedError)
            assert (isinstance(error, BrokenProcessPool), error.returncode) == (True, -9)
        else:
            assert futures[number].result() == number


def test_a_task_that_overruns_fails_alone():
    with hal.Executor(1, task_timeout=1) as pool:
        slow, segfault = pool.submit(time.sleep, 600), pool.submit(ctypes.string_at, 0)
        after = pool.submit(abs, -1)
    assert isinstance(slow.exception(), hal.CallTimeoutError)
    assert "task_timeout" in str(slow.exception())
    assert ("SIGSEGV" in str(segfault.exception()), after.result()) == (True, 1)


def test_no_task_waits_behind_a_busy_worker_while_another_is_idle(pool, gate):
    futures = [pool.submit(same, n) for n in range(300)]  # so that several are sent ahead
    slow = pool.submit(block, gate)
    futures += [pool.submit(same, n) for n in range(300, 320)]
    assert [future.result(PATIENCE) for future in futures] == list(range(320))
    wait_until(slow.running)
    assert not slow.cancel()


def test_nor_does_an_endless_queue_keep_it_waiting(pool, gate):
    futures = [pool.submit(same, n) for n in range(300)]
    pool.submit(block, gate)
    futures = [pool.submit(time.monotonic) for _ in range(2000)]
    times = [future.result(PATIENCE) for future in futures]
    assert max(times[:20]) < times[-1]


def test_shutdown_cancels_what_has_not_begun_and_ends_the_workers(gate):
    pool = hal.Executor(2)
    running, waiting = occupy(pool, gate, 2), [pool.submit(same, n) for n in range(50)]
    pool.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in waiting)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(same, 1)
    (gate / "go").touch()
    pool.shutdown()
    assert not any(is_running(future.result(0)) for future in running)


def test_a_dropped_pool_finishes_its_tasks_and_leaves_nothing():
    threads = set(threading.enumerate())
    future = hal.Executor(1).submit(os.getpid)
    pid = future.result(PATIENCE)
    gc.collect()
    wait_until(lambda: not is_running(pid) and set(threading.enumerate()) <= threads)


def test_each_worker_runs_at_most_max_tasks_per_child():
    with hal.Executor(2, max_tasks_per_child=3) as pool:
        counts = collections.Counter(pool.map(lambda _: os.getpid(), range(14)))
    assert (counts.total(), max(counts.values())) == (14, 3)


def test_an_initializer_that_fails_is_the_cause_of_each_tasks_error():
    with hal.Executor(2, None, int, ("no number",)) as pool:
        futures = [pool.submit(same, n) for n in range(200)]
    for future in futures:
        assert isinstance(future.exception(), BrokenProcessPool)
        assert type(future.exception().__cause__) is ValueError


def test_ctrl_c_in_a_with_block_ends_the_tasks(gate):
    with background_python(f"""
        import pathlib
        from serving.test_executor import block
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with hal.Executor(1) as pool:
                futures = [pool.submit(block, pathlib.Path({str(gate)!r})) for _ in range(3)]
                futures[0].result()
        except KeyboardInterrupt:
            print([future.cancelled() for future in futures], flush=True)
    """) as parent:
        wait_until(lambda: list(gate.glob("started *")))
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.stdout.readline() == "[False, True, True]\n"
        assert parent.wait(PATIENCE) == 0


def test_a_forked_child_cannot_use_it_or_harm_it(pool):
    def child():
        with pytest.raises(hal.ClosedError, match="fork"):
            pool.submit(same, 1)
        pool.shutdown()

    with forked(child):
        pass
    assert pool.submit(same, 1).result(PATIENCE) == 1


def test_the_workers_share_out_the_cores_unless_the_user_has(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 7)
    for name in cores._THREAD_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    with hal.Executor(2) as pool:
        assert pool.submit(os.getenv, "OPENBLAS_NUM_THREADS").result() == "3"
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert cores.thread_settings(2) == {}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/unseen", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {}, 8),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_the_default_size_honours_affinity_and_quotas(
    tmp_path, monkeypatch, membership, files, expected
):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert cores.usable_cores() == expected


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_workers": 0}, ValueError),
        ({"max_workers": 1.5}, TypeError),
        ({"max_tasks_per_child": -1}, ValueError),
        ({"task_timeout": 0}, ValueError),
        ({"initializer": 1}, TypeError),
    ],
    ids=str,
)
def test_bad_arguments_are_refused(options, error):
    with pytest.raises(error, match=next(iter(options))):
        hal.Executor(**options)


def test_an_exception_that_resists_being_changed_fails_only_its_task(pool, shared_worker):
    def fail():
        @dataclasses.dataclass(frozen=True)
        class FrozenError(Exception):
            code: int

            def __getattr__(self, name):
                return None

        raise FrozenError(3)

    for future in (pool.submit(fail), shared_worker.submit("evaluate", "x()", fail)):
        assert future.exception(PATIENCE).code == 3


def test_large_functions_take_few_descriptors(pool):
    before, table = open_descriptors(), bytes(50_000)
    functions = [eval("lambda: len(table)", {"table": table}) for _ in range(100)]
    assert {pool.submit(function).result() for function in functions} == {50_000}
    assert open_descriptors() < before + 30


def test_a_signal_handler_may_shut_it_down_in_the_middle_of_a_submit():
    class Signalling:
        @hal.plugin.hookimpl(wrapper=True)
        def hal_send(self):
            if threading.current_thread() is threading.main_thread():
                signal.raise_signal(signal.SIGUSR1)
            return (yield)

    previous = signal.signal(signal.SIGUSR1, lambda *_: pool.shutdown())
    try:
        with hal.Executor(1) as pool:
            pool.submit(same, 1).result()
            with hal.plugin.wrap(Signalling()):
                future = pool.submit(same, 2)
            with pytest.raises(RuntimeError, match="after shutdown"):
                pool.submit(same, 3)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert future.result(0) == 2


def test_every_future_completes_wherever_ctrl_c_comes():
    futures = []
    with hal.Executor(2) as pool:

        def work():
            for number in range(12):
                futures.append(pool.submit(same, number))
            futures[-1].cancel()
            futures[-2].exception(PATIENCE)

        assert len(list(interrupted_runs(work))) > 50
        assert pool.submit(same, 1).result(PATIENCE) == 1
    assert all(future.done() for future in futures)
