"""Starting and ending a worker."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from support.processes import (
    background_python,
    forked,
    is_running,
    open_descriptors,
    run_python,
    wait_until,
)
from support.service import BadBatchError, Service

UNGUARDED = """
    import dataclasses, numpy as np, hal
    print("top level", flush=True)

    @dataclasses.dataclass
    class Answer:
        total: int

    def total(array):
        return int(array.sum())

    class Model:
        def forward(self, array):
            return Answer(total(array))

    with hal.spawn(Model) as worker:
        print(worker.call("forward", np.arange(4)) == Answer(6))
"""


@pytest.mark.parametrize(
    "arguments", [["script.py"], ["-m", "script"], ["-c", "import script"], ["-"]], ids=" ".join
)
def test_a_script_with_no_guard_runs_once(tmp_path, arguments):
    (tmp_path / "script.py").write_text(source := textwrap.dedent(UNGUARDED))
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=tmp_path, input=source, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("top level\nTrue\n", "")


def test_a_class_redefined_as_in_a_notebook_goes_as_it_now_is():
    code = """
        for version in (1, 2):
            exec(f"class Model:\\n def version(self): return {version}")
            with hal.spawn(Model) as worker:
                print(worker.call("version"))
    """
    assert run_python(code).split() == ["1", "2"]


def test_a_file_in_the_working_directory_does_not_shadow_a_module(spawn, tmp_path, monkeypatch):
    (tmp_path / "signal.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    assert spawn().call("evaluate", "os.getcwd()") == str(tmp_path)


def test_the_constructor_gets_its_arguments_which_may_be_any_object(spawn):
    def factory(array, path):
        return Service(array.sum(), path.stem)

    worker = spawn(factory, args=(np.ones(100_000),), kwargs={"path": Path("model.onnx")})
    assert worker.call("constructor_arguments") == ((100_000, "model"), {})
    assert worker.call("pid") == worker.pid != os.getpid()


def test_a_constructors_exception_is_raised_by_spawn():
    def missing():
        open("/no/such/model.onnx")  # noqa: SIM115

    def custom():
        raise BadBatchError("no")

    with pytest.raises(FileNotFoundError, match=r"model\.onnx"):
        hal.spawn(missing)
    with pytest.raises(hal.RemoteError, match="BadBatchError: no"):
        hal.spawn(custom, restart=True)


def test_a_death_while_starting_is_raised_by_spawn(monkeypatch):
    with pytest.raises(hal.WorkerDiedError, match="code 3 while starting"):
        hal.spawn(os._exit, args=(3,), restart=True)
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(hal.WorkerDiedError, match="code 1 while starting"):
        hal.spawn(Service)
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(hal.HalError, match="Could not start"):
        hal.spawn(Service)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"args": "model.onnx"}, TypeError, r"args=\(value,\)"),
        ({"kwargs": [1]}, TypeError, "kwargs must be a dict"),
        ({"args": (threading.Lock(),)}, TypeError, "cannot be sent"),
        ({"call_timeout": 0}, ValueError, "call_timeout"),
        ({"call_timeout": -1}, ValueError, "call_timeout"),
        ({"call_timeout": "5"}, TypeError, "call_timeout"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        hal.spawn(Service, **options)


def test_close_finishes_submitted_calls_and_leaves_nothing(spawn):
    spawn().close()
    descriptors = open_descriptors()
    with spawn() as worker:
        futures = [worker.submit("sleep", 0.01) for _ in range(20)]
    assert [future.result(0) for future in futures] == [0.01] * 20
    assert not Path(f"/proc/{worker.pid}").exists()
    assert open_descriptors() == descriptors
    worker.close()
    for call in (worker.call, worker.submit):
        with pytest.raises(hal.ClosedError):
            call("echo", 1)


def test_close_lets_the_worker_run_its_exit_handlers(spawn, shm_folder):
    worker = spawn()
    worker.call("execute", "hal.publish('from the worker', 1)")
    assert hal.attach("from the worker") == 1
    worker.close()
    assert os.listdir(shm_folder) == []


def test_close_with_a_timeout_kills_and_fails_what_is_left(spawn, tmp_path):
    worker, errors = spawn(restart=True), []

    def call():
        with pytest.raises(hal.ClosedError) as caught:
            worker.call("block", str(tmp_path))
        errors.append(caught.value)

    (thread := threading.Thread(target=call)).start()
    wait_until((tmp_path / "started").exists)
    futures = [worker.submit("echo", number) for number in range(20)]
    worker.close(timeout=0.05)
    thread.join()
    assert {type(error) for error in errors + [f.exception(0) for f in futures]} == {
        hal.ClosedError
    }
    assert len(errors) == 1
    assert not is_running(worker.pid)


def test_an_exception_in_the_block_does_not_wait_for_calls(spawn):
    worker = spawn()
    future = worker.submit("sleep", 600)
    with pytest.raises(ZeroDivisionError), worker:
        _ = 1 / 0
    assert isinstance(future.exception(0), hal.ClosedError)


def test_a_dropped_worker_finishes_its_calls_and_ends():
    worker = hal.spawn(Service)
    pid, future = worker.pid, worker.submit("sleep", 0.1)
    del worker
    gc.collect()
    assert future.result() == 0.1
    wait_until(lambda: not is_running(pid))


def test_the_interpreter_exits_with_a_call_in_flight():
    code = """
        from support.service import Service
        worker = hal.spawn(Service)
        worker.submit("sleep", 600)
        print(worker.pid)
    """
    assert not is_running(int(run_python(code)))


def test_a_busy_worker_ends_when_its_parent_is_killed_though_a_fork_lives_on():
    code = """
        from support.service import Service
        worker = hal.spawn(Service)
        if os.fork() == 0:
            time.sleep(600)
        print(worker.pid, flush=True)
        worker.call("hold_the_interpreter")
    """
    with background_python(code) as parent:
        pid = int(parent.stdout.readline())
        assert parent.stdout.readline() == "holding\n"
        parent.kill()
        wait_until(lambda: not is_running(pid))


def test_a_worker_outlives_the_thread_that_spawned_it(spawn):
    workers = []
    thread = threading.Thread(target=lambda: workers.append(spawn()))
    thread.start()
    thread.join()
    wait_until(lambda: not Path(f"/proc/self/task/{thread.native_id}").exists())
    assert workers[0].call("echo", 1) == 1


def test_a_forked_child_can_neither_use_nor_close_its_parents_worker(spawn, tmp_path):
    worker = spawn()
    future = worker.submit("block", str(tmp_path))

    def in_child():
        with pytest.raises(hal.ClosedError, match="fork"):
            worker.call("echo", 1)
        with pytest.raises(hal.ClosedError, match="process that submitted"):
            future.result()
        worker.close()
        with hal.spawn(Service) as own:
            assert own.call("echo", 2) == 2

    with forked(in_child):
        (tmp_path / "go").touch()
        assert worker.call("echo", 3) == 3
    assert worker.call("echo", 4) == 4


def test_a_worker_may_spawn_a_worker(spawn):
    assert spawn().call("evaluate", "hal.spawn(Service).call('echo', 5)") == 5


def test_ctrl_c_is_for_the_parent_alone(spawn):
    worker = spawn()
    future = worker.submit("sleep", 0.1)
    os.kill(worker.pid, signal.SIGINT)
    assert future.result() == 0.1


def test_an_idle_worker_and_its_caller_never_run(spawn):
    def activity():
        tasks = [f"/proc/{worker.pid}/task/{worker.pid}", f"/proc/self/task/{supervisor}"]
        texts = [Path(task, "status").read_text().splitlines() for task in tasks]
        return [[line for line in text if "ctxt" in line or "State" in line] for text in texts]

    def asleep_throughout():
        before = activity()
        time.sleep(1.5)
        return activity() == before and all("sleeping" in lines[0] for lines in before)

    worker = spawn(call_timeout=60)
    (supervisor,) = (
        t.native_id
        for t in threading.enumerate()
        if t.ident == inner_of(worker).members[0]._start.winner
    )
    for number in range(100):
        worker.call("echo", worker.submit("echo", number).result())
    wait_until(asleep_throughout)
