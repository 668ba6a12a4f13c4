"""Scripts that use a pool: their functions, classes and globals in its workers."""

import subprocess
import sys

import pytest

from support.processes import run_python

pytestmark = pytest.mark.core


def test_a_script_needs_no_guard_and_its_initializer_sets_its_globals():
    printed = run_python("""
        model, cache, table, scale = None, {}, np.arange(100_000), 1

        def load(name):
            global model
            model = cache["name"] = name

        class Answer:
            def describe(self):
                return model

        def work(index):
            cache["count"] = cache.get("count", 0) + 1
            return model, cache["name"], cache["count"], table[index] * scale, Answer()

        pool = hal.Executor(1, initializer=load, initargs=("big",))
        results = list(pool.map(work, [5, 6]))
        scale = 10
        results.append(pool.submit(work, index=7).result())
        assert [each[:4] for each in results] == [
            ("big", "big", 1, 5), ("big", "big", 2, 6), ("big", "big", 3, 70)
        ]
        assert (results[0][4].describe(), cache) == (None, {})
        table[5] = -1
        with hal.Executor(1, initializer=load, initargs=("new",)) as other:
            assert other.submit(work, 5).result()[3] == -10
        pool.submit(lambda: (time.sleep(1.5), print("finished")))  # past any other call's grace
    """)
    assert printed == "finished\n"


def test_a_module_can_use_a_pool_as_it_is_imported(tmp_path):
    (tmp_path / "eager.py").write_text(
        "import hal\nprint('imported')\ndef work(n): return n + 1\n"
        "with hal.Executor(1) as pool: print(pool.submit(work, 1).result())"
    )
    assert run_python(f"sys.path.append({str(tmp_path)!r}); import eager") == "imported\n2\n"


def test_a_task_sees_each_assignment_to_a_global():
    run_python("""
        def first(): return mode
        def second(): return mode
        with hal.Executor(1) as pool:
            assert type(pool.submit(first).exception()) is NameError
            for mode, function in [("a", first), ("b", second), ("a", first), (None, second)]:
                assert pool.submit(function).result() == mode
            mode = np.ones(2)
            pool.submit(first).result()
            mode = None
            assert pool.submit(first).result() is None
    """)


def test_an_object_of_a_script_is_one_in_the_worker_however_it_is_reached():
    run_python("""
        class Store:
            def load(self, data):
                self.model = data["k"] = "loaded"

        store, data = Store(), {}
        alias = data
        with hal.Executor(1, initializer=store.load, initargs=(data,)) as pool:
            found = pool.submit(lambda: (store.model, data["k"], alias is data)).result()
        assert found == ("loaded", "loaded", True)
    """)


def test_what_ordinary_scripts_use_works_in_a_task(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import dataclasses, functools, logging, multiprocessing, pickle, sys, threading
import hal

lock = threading.Lock()

@functools.cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)

@dataclasses.dataclass
class Row:
    n: int

    @functools.cached_property
    def twice(self):
        return 2 * self.n

def work(queue):
    with lock:
        queue.put((fib(50), pickle.loads(pickle.dumps(Row(2))).twice, sys.argv[1:]))
    logging.warning("once")
    1 / 0

logging.basicConfig(stream=sys.stdout, format="parent: %(message)s")
with multiprocessing.get_context("fork").Manager() as manager, hal.Executor(1) as pool:
    error = pool.submit(work, queue := manager.Queue()).exception()
    assert "script.py" in error.__notes__[-1] and "1 / 0" in error.__notes__[-1], error.__notes__
    assert queue.get() == (12586269025, 4, ["--flag"])
    assert pool.submit(fib, 10).result() == 55
    assert "connection" in str(pool.submit(id, multiprocessing.Pipe()[0]).exception())
    assert "The global manager" in str(pool.submit(lambda: manager).exception())
""")
    command = [sys.executable, "-W", "ignore", script, "--flag"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (result.stdout, result.stderr) == ("parent: once\n", "")
