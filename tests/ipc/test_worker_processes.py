"""A worker among other processes: its start, its children, its logs, and signals."""

import logging
import os
import signal
import sys
import time

import numpy as np
import pytest

import hal
from support.processes import background_python, is_running, run_python, wait_until
from support.service import Service

START_CHILD = "__import__('subprocess').Popen(['sleep', '600']).pid"


class Filler:
    def __init__(self, *targets):
        self.flags = [isinstance(each, np.ndarray) and each.flags.writeable for each in targets]
        for each in targets[:2]:
            each.fill(os.getpid())

    def crash(self):
        os._exit(1)


def test_the_arguments_of_spawn_carry_references_to_each_fresh_worker(spawn):
    shared, own = hal.shared_array(2, "i8"), np.zeros(2)
    with hal.open("shm") as device, hal.publish("weights", np.ones(3)):
        tensor = device.zeros(2, "i8")
        worker = spawn(Filler, args=(shared, tensor, hal.attach("weights"), own), restart=True)
        for _ in range(2):
            assert worker.get("flags") == [True, False, False, True]
            assert [*shared, *tensor.numpy()] == [worker.pid] * 4
            with pytest.raises(hal.WorkerDiedError):
                worker.call("crash")
        worker.close(0)


def test_more_shared_arrays_than_a_call_can_carry_still_arrive(spawn):
    arrays = [hal.shared_array(1, "i8") for _ in range(70)]
    assert spawn(Filler, args=arrays).get("flags") == [True] * 70


def test_get_reads_a_public_attribute(spawn):
    worker = spawn()
    worker.call("keep", 5)
    assert worker.get("kept") == [5]
    assert worker.call("evaluate", "hal.remote(range(3))").get("stop") == 3
    with pytest.raises(TypeError, match=r"Use get\('kept'\)"):
        bool(worker.proxy.kept)
    with pytest.raises(TypeError, match=r"Use get\('kept'\)"):
        worker.proxy.kept()
    assert worker.proxy.echo
    with pytest.raises(TypeError, match=r"Use call\('echo'\)"):
        worker.get("echo")
    for attempt in (lambda: worker.get("__dict__"), lambda: worker.call("<get>", "__dict__")):
        with pytest.raises(AttributeError, match="private"):
            attempt()
    with pytest.raises(AttributeError, match="absent"):
        worker.get("absent")


def test_env_changes_the_workers_environment_alone(spawn, monkeypatch):
    monkeypatch.setenv("GOES", "1")
    worker = spawn(env={"COMES": "2", "GOES": None})
    names = "[os.getenv(name) for name in ('COMES', 'GOES', 'PATH')]"
    assert worker.call("evaluate", names) == ["2", None, os.environ["PATH"]]
    assert "COMES" not in os.environ
    for env, error in (({"N": 1}, TypeError), (["N"], TypeError), ({"A=": ""}, ValueError)):
        with pytest.raises(error, match="env"):
            spawn(env=env)


def test_a_start_that_takes_too_long_is_ended(spawn):
    with pytest.raises(hal.CallTimeoutError, match="start_timeout") as caught:
        spawn(time.sleep, args=(600,), start_timeout=0.3)
    assert not is_running(int(str(caught.value).split()[1]))


def test_a_worker_restarts_although_its_folder_has_gone(spawn, tmp_path, monkeypatch):
    (folder := tmp_path / "gone").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        worker = spawn(restart=True)
    folder.rmdir()
    with pytest.raises(hal.WorkerDiedError):
        worker.call("segfault")
    assert worker.call("echo", 1) == 1


def test_a_frozen_program_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(hal.HalError, match="frozen program"):
        hal.spawn(Service)


@pytest.mark.parametrize("end", ["timeout", "crash", "close"])
def test_a_workers_children_end_with_it(spawn, end):
    worker = spawn(call_timeout=2 if end == "timeout" else None)
    child = worker.call("evaluate", START_CHILD)
    if end == "close":
        worker.close()
    else:
        with pytest.raises((hal.CallTimeoutError, hal.WorkerDiedError)):
            worker.call(*(("sleep", 600) if end == "timeout" else ("segfault",)))
    wait_until(lambda: not is_running(child))


def test_they_end_if_its_parent_is_killed_but_not_if_a_fork_of_that_exits():
    with background_python(f"""
        from support.service import Service
        worker = hal.spawn(Service)
        child = worker.call("evaluate", {START_CHILD!r})
        if (pid := os.fork()) == 0:
            sys.exit()
        os.waitpid(pid, 0)
        print(worker.call("echo", child), flush=True)
        time.sleep(600)
    """) as parent:
        child = int(parent.stdout.readline())
        assert is_running(child)
        parent.kill()
        wait_until(lambda: not is_running(child))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGSTOP])
def test_a_signal_to_the_group_lets_a_call_finish(tmp_path, number):
    with background_python(f"""
        from support.service import Service
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        with hal.spawn(Service, call_timeout=2) as worker:
            print(worker.call("block", {str(tmp_path)!r}, "finished"), flush=True)
    """) as parent:
        wait_until((tmp_path / "started").exists)
        os.killpg(parent.pid, number)
        (tmp_path / "go").touch()
        time.sleep(2.2 if number == signal.SIGSTOP else 0)
        os.killpg(parent.pid, signal.SIGCONT)
        assert parent.stdout.readline() == "finished\n"


def test_a_child_that_was_forked_during_a_spawn_can_spawn():
    run_python("""
        import threading, warnings
        warnings.simplefilter("ignore")
        is_inside, may_go = threading.Event(), threading.Event()

        class Slow:
            def __reduce__(self):
                is_inside.set()
                may_go.wait()
                return dict, ()

        thread = threading.Thread(target=lambda: hal.spawn(dict, (Slow(),)).close())
        thread.start()
        is_inside.wait()
        if (pid := os.fork()) == 0:
            hal.spawn(dict).close()
            os._exit(0)
        may_go.set()
        thread.join()
        assert os.waitpid(pid, 0)[1] == 0
    """)


def test_log_records_reach_the_parents_handlers_at_the_parents_levels(spawn, caplog):
    caplog.set_level(logging.INFO, "model")
    worker = spawn()
    worker.call("execute", "import logging; log = logging.getLogger('model.layer')")
    worker.call("execute", "log.debug('no'); log.info('%d ünï\\n', 7, extra={'step': {1}})")
    worker.call("execute", "try: 1 / 0\nexcept Exception: log.exception('x' * 100_000)")
    with pytest.raises(hal.WorkerDiedError):
        worker.call("execute", "log.warning('last words'); os._exit(1)")
    wait_until(lambda: "last words" in caplog.messages)
    first, second, _ = [each for each in caplog.records if each.name == "model.layer"]
    assert (first.getMessage(), first.step, first.process) == ("7 ünï\n", "{1}", worker.pid)
    assert (len(second.getMessage()), "ZeroDivisionError" in second.exc_text) == (100_000, True)


def test_a_workers_own_logging_still_works_and_no_line_is_shown_twice(tmp_path):
    printed = run_python(f"""
        import logging
        logging.basicConfig(stream=sys.stdout, format="parent: %(message)s")

        def work(**settings):
            logging.basicConfig(format="worker: %(message)s", **settings)
            logging.warning("hello")

        hal.spawn(work, kwargs={{"filename": {str(tmp_path / "log")!r}}}).close()
        sys.stdout.flush()
        hal.spawn(lambda: work(stream=sys.stdout)).close()
    """)
    assert printed == "parent: hello\nworker: hello\n"
    assert (tmp_path / "log").read_text() == "worker: hello\n"


def test_a_module_that_sets_up_a_log_file_gets_each_line_once(tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import logging\nlog = logging.getLogger('chatty')\nif not log.hasHandlers():\n"
        "    log.addHandler(logging.FileHandler(__file__ + '.log'))\n"
        "def work(): log.warning('hello'); return len(log.handlers)"
    )
    run_python(f"""
        sys.path.append({str(tmp_path)!r})
        import chatty
        with hal.spawn(chatty.work) as worker:
            assert worker.get("real") == 1
    """)
    assert (tmp_path / "chatty.py.log").read_text() == "hello\n"
