"""Calls to a healthy worker: arguments, results, futures, exceptions and memory."""

import asyncio
import concurrent.futures
import contextlib
import gc
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hal
from hal.ipc.wire import slots
from hal.testing.comparing import assert_same
from support.processes import forked, mapped_slots, run_python, slot_sizes, wait_until

pytestmark = [pytest.mark.quick, pytest.mark.core]
#: Counts of int64: copied out of the slot, and leased in it.
SIZES = pytest.mark.parametrize("count", [100, 100_000], ids=["small", "large"])


def test_everything_after_the_name_belongs_to_the_method(shared_worker):
    kwargs = {"method": 1, "self": 2, "timeout": np.ones(2), "0": None}
    for call in (
        lambda *args, **kwargs: shared_worker.call("arguments", *args, **kwargs),
        lambda *args, **kwargs: shared_worker.submit("arguments", *args, **kwargs).result(),
        shared_worker.proxy.arguments,
    ):
        assert_same(call(), ((), {}))
        assert_same(call({0: 1}, "b"), (({0: 1}, "b"), {}))
        assert_same(call(3, 4, **kwargs), ((3, 4), kwargs))


def test_a_callable_object_is_called_through_its_proxy(shared_worker):
    assert shared_worker.proxy(1) == 2


def test_only_public_methods_can_be_called(shared_worker):
    with pytest.raises(AttributeError, match="private"):
        shared_worker.call("_private")
    assert not hasattr(shared_worker.proxy, "_private")
    with pytest.raises(AttributeError, match="no attribute 'missing'"):
        shared_worker.call("missing")
    with pytest.raises(TypeError, match="method's name"):
        shared_worker.call(np.ones(2))


def test_the_longest_name_is_carried_whole(spawn):
    worker = spawn()
    with pytest.raises(AttributeError, match=r"no attribute 'x{117}y'"):
        worker.call("x" * 117 + "y", np.ones(100_000))  # a new slot, so its token goes too
    with pytest.raises(ValueError, match="118 bytes"):
        worker.call("x" * 119)


def test_what_cannot_be_carried_is_named(shared_worker):
    with pytest.raises(TypeError, match=r"arguments\['mask'\]\[0\] is a builtins\.generator"):
        shared_worker.call("arguments", 1, mask=[(each for each in ())])
    with pytest.raises(TypeError, match=r"result\['bad'\] is a builtins\.generator"):
        shared_worker.call("evaluate", "{'bad': (each for each in ())}")
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(shared_worker)


@SIZES
def test_arguments_and_results_are_writable_copies(shared_worker, count):
    source = np.zeros(count, np.int64)
    source.flags.writeable = False
    result = shared_worker.call("add_in_place", source, 5)
    result += 1
    assert (source == 0).all()
    assert (result == 6).all()


@SIZES
def test_kept_results_are_unchanged_by_later_calls(shared_worker, count):
    batches = [np.full((size, count), number) for number, size in enumerate([1, 64, 3, 3, 1])]
    assert_same([shared_worker.call("echo", batch) for batch in batches], batches)


@SIZES
def test_a_view_of_a_result_is_enough_to_keep_it(shared_worker, count):
    views = [shared_worker.call("full", count, number)[5:][::2].T for number in range(40)]
    assert [set(view) for view in views] == [{number} for number in range(40)]


@SIZES
def test_kept_arguments_are_unchanged_by_later_calls(spawn, count):
    worker, batches = spawn(), [np.full(count, number) for number in range(40)]
    for batch in batches:
        worker.call("keep", batch)
    assert_same(worker.call("all_kept"), batches)


@SIZES
def test_results_outlive_the_worker(spawn, count):
    worker = spawn()
    result = worker.call("full", count, 7)
    with pytest.raises(hal.WorkerDiedError):
        worker.call("segfault")
    worker.close()
    gc.collect()
    assert (result == 7).all()


@SIZES
def test_submit_takes_its_copy_before_it_returns(shared_worker, tmp_path, count):
    source, futures = np.zeros(count, np.int64), []
    shared_worker.submit("block", str(tmp_path))
    for number in range(30):  # more than can be in flight
        source[:] = number
        futures.append(shared_worker.submit("echo", source))
    source[:] = -1
    (tmp_path / "go").touch()
    assert [set(future.result()) for future in futures] == [{number} for number in range(30)]


def test_a_forked_child_has_its_own_copy_of_a_large_result(shared_worker):
    results = [shared_worker.call("full", 100_000, number) for number in (1, 2)]

    def in_child():
        assert [set(result) for result in results] == [{1}, {2}]
        results[0][:] = -1

    with forked(in_child):
        results.pop()[:] = -2
        for number in range(5):
            shared_worker.call("full", 100_000, number)
    assert set(results[0]) == {1}


def test_2000_results_can_be_kept_with_few_descriptors():
    code = """
        import resource
        from support.service import Service
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with hal.spawn(Service) as worker:
            kept = [worker.call("full", 20_000, number) for number in range(2000)]
        print(all((array == number).all() for number, array in enumerate(kept)))
    """
    assert run_python(code) == "True\n"


def test_a_call_with_no_descriptor_to_spare_fails_alone():
    code = """
        import resource
        from support.service import Service
        worker = hal.spawn(Service)
        worker.call("full", 3, 0)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        for call in (("full", 100_000, 1), ("echo", np.ones(100_000))):
            try:
                worker.call(*call)
            except hal.HalError as error:
                print("ulimit -n" in str(error))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        print(worker.call("full", 100_000, 2).sum())
    """
    assert run_python(code).split() == ["True", "True", "200000"]


def test_large_results_are_leased_within_a_budget_and_then_copied(spawn, monkeypatch):
    monkeypatch.setattr(slots, "LEASE_BUDGET_BYTES", 3 << 20)
    worker = spawn()
    kept = [worker.call("full", 100_000, number) for number in range(6)]
    assert [result.flags.owndata for result in kept] == [False] * 3 + [True] * 3
    kept.clear()
    assert not worker.call("full", 100_000, 0).flags.owndata


def test_slots_are_reused_grow_shrink_and_go(spawn):
    before = mapped_slots()
    worker = spawn()
    for count in range(1000, 400_000, 4000):
        assert len(worker.call("echo", np.ones(count))) == count
    assert len(slot_sizes(besides=before)) <= 8
    assert max(slot_sizes(worker.pid)) > 3_000_000
    for _ in range(2100):
        worker.call("echo", 0)
    assert max(slot_sizes(worker.pid)) == 64 << 10
    worker.close()
    assert slot_sizes(besides=before) == []


def test_a_finished_future_holds_no_slot(spawn):
    before = mapped_slots()
    worker = spawn()
    future = worker.submit("evaluate", "len(x)", np.ones(100_000))
    worker.close()
    assert (future.result(), slot_sizes(besides=before)) == (100_000, [])


def test_threads_share_a_worker(shared_worker):
    def work(thread):
        for turn in range(100):
            sent = np.full(1 + (turn % 7 == 0) * 30_000, thread * 1000 + turn)
            if turn % 3:
                assert_array_equal(shared_worker.call("echo", sent), sent)
            else:
                assert_array_equal(shared_worker.submit("echo", sent).result(), sent)

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))


def test_calls_run_in_the_order_in_which_they_were_made(spawn):
    worker = spawn()
    for number in range(100):
        (worker.submit if number % 30 else worker.call)("keep", number)
    assert worker.call("all_kept") == list(range(100))


def test_a_future_works_with_asyncio(shared_worker):
    async def gather():
        futures = [shared_worker.submit("echo", number) for number in range(20)]
        return await asyncio.gather(*map(asyncio.wrap_future, futures))

    assert asyncio.run(gather()) == list(range(20))


def test_a_queued_call_can_be_cancelled(spawn, tmp_path):
    worker = spawn()
    running = worker.submit("block", str(tmp_path))
    futures = [worker.submit("keep", number) for number in range(20)]
    wait_until((tmp_path / "started").exists)
    assert not running.cancel()
    assert futures[15].cancel()
    (tmp_path / "go").touch()
    assert not concurrent.futures.wait(futures, timeout=60).not_done
    assert worker.call("all_kept") == [number for number in range(20) if number != 15]


def test_a_done_callback_may_call_the_worker(shared_worker, tmp_path):
    answers = []
    future = shared_worker.submit("block", str(tmp_path), 1)
    future.add_done_callback(lambda done: answers.append(shared_worker.call("echo", done.result())))
    behind = shared_worker.submit("echo", 2)
    (tmp_path / "go").touch()
    wait_until(lambda: answers)
    assert (answers, behind.result()) == ([1], 2)


def test_many_callbacks_may_call_each_others_workers(spawn, tmp_path):
    workers, answers = [spawn(), spawn()], []
    for worker, other in (workers, workers[::-1]):
        worker.submit("block", str(tmp_path))
        for number in range(200):
            worker.submit("echo", number).add_done_callback(
                lambda done, other=other: answers.append(other.call("echo", done.result()))
            )
    (tmp_path / "go").touch()
    wait_until(lambda: len(answers) == 400)
    assert sorted(answers) == sorted([*range(200)] * 2)


def test_a_stuck_or_exiting_callback_holds_up_no_call_and_no_timeout(spawn, tmp_path):
    worker, release = spawn(call_timeout=2), threading.Event()
    first = worker.submit("block", str(tmp_path))
    first.add_done_callback(lambda _: (release.wait(), sys.exit()))
    second = worker.submit("echo", 2)
    (tmp_path / "go").touch()
    assert worker.call("echo", 3) == 3
    with pytest.raises(hal.CallTimeoutError):
        worker.call("sleep", 600)
    release.set()
    assert second.result() == 2


def test_an_idle_worker_gives_large_slots_back(spawn, monkeypatch):
    monkeypatch.setattr("hal.ipc.client.supervisor._IDLE_SECONDS", 0.2)
    before = mapped_slots()
    worker = spawn()
    kept = worker.call("full", 100_000, 7)
    worker.call("echo", np.ones(4 << 20))
    wait_until(lambda: max(slot_sizes(worker.pid), default=0) == 64 << 10)
    wait_until(lambda: sum(slot_sizes(besides=before)) < 2 * kept.nbytes)
    assert worker.call("echo", np.ones(4 << 20)).sum() == 4 << 20
    assert set(kept) == {7}


def test_few_large_calls_are_in_flight_at_once(spawn, tmp_path):
    worker, before = spawn(), mapped_slots()
    worker.submit("block", str(tmp_path))
    futures = [worker.submit("evaluate", "len(x)", np.ones(4 << 20)) for _ in range(6)]
    assert sum(slot_sizes(besides=before)) < 100 << 20
    (tmp_path / "go").touch()
    assert {future.result() for future in futures} == {4 << 20}


@pytest.mark.parametrize("queued", [False, True])
def test_a_failed_call_does_not_keep_its_arguments(shared_worker, queued):
    argument = np.ones(3)
    watch = weakref.ref(argument)
    gc.disable()
    try:
        if queued:
            shared_worker.submit("sleep", 0.1)
        with contextlib.suppress(ZeroDivisionError):
            shared_worker.call("evaluate", "1 / 0", argument)
        del argument
        wait_until(lambda: watch() is None)
    finally:
        gc.enable()


def test_a_worker_with_no_slot_for_an_error_still_answers(spawn):
    worker = spawn()
    worker.call("execute", "limits = resource.getrlimit(resource.RLIMIT_NOFILE)")
    statement = (
        "resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1])); raise OSError('x' * 99_999)"
    )
    with pytest.raises(hal.HalError, match="could not reply: OSError: xxx"):
        worker.call("execute", statement)
    assert worker.call("echo", 1) == 1


def test_a_submit_does_not_wait_for_another_threads_call(shared_worker, tmp_path):
    thread = threading.Thread(target=shared_worker.call, args=("block", str(tmp_path)))
    thread.start()
    wait_until((tmp_path / "started").exists)
    future = shared_worker.submit("echo", 1)
    (tmp_path / "go").touch()
    assert future.result() == 1
    thread.join()


@pytest.mark.parametrize(
    "statement",
    [
        "raise ValueError('bad', 3)",
        "{}[1, 'a']",
        "{}[np.int64(3)]",
        "raise ValueError([1, {'a': 2}])",
        "open('/no/such/file')",
        "b'\\xff'.decode()",
        "next(iter([]))",
        "raise TimeoutError",
        "compile('(', 'file', 'exec')",
    ],
)
def test_a_built_in_exception_is_raised_again_as_itself(shared_worker, statement):
    with pytest.raises(Exception) as local:  # noqa: PT011
        exec(statement)
    with pytest.raises(local.type) as remote:
        shared_worker.call("execute", statement)
    assert (remote.type, str(remote.value)) == (local.type, str(local.value))
    assert "in execute" in remote.value.remote_traceback
    assert "in execute" in remote.value.__notes__[0]


def test_an_exception_group_keeps_its_members(shared_worker):
    error = shared_worker.submit("execute", "raise ExceptionGroup('g', [KeyError(1)])").exception()
    assert type(error) is ExceptionGroup
    assert repr(error.exceptions) == "(KeyError(1),)"


def test_an_exception_with_an_odd_argument_keeps_its_type_and_text(shared_worker):
    with pytest.raises(ValueError, match=r"^\{1\}"):
        shared_worker.call("execute", "raise ValueError({1})")
    with pytest.raises(ValueError, match=r"^\[\[\.\.\.\]\]"):
        shared_worker.call("execute", "loop = []; loop.append(loop); raise ValueError(loop)")


@pytest.mark.parametrize(
    ("raised", "name"),
    [
        ("BadBatchError", "support.service.BadBatchError"),
        ("hal.ClosedError", "hal.errors.ClosedError"),
        ("KeyboardInterrupt", "KeyboardInterrupt"),
    ],
)
def test_any_other_exception_is_a_remote_error(shared_worker, raised, name):
    with pytest.raises(hal.RemoteError, match=f"^{name}: too long") as caught:
        shared_worker.call("execute", f"raise {raised}('too long')")
    assert caught.value.remote_type == name
    assert "in execute" in caught.value.remote_traceback
    assert shared_worker.call("echo", 1) == 1
