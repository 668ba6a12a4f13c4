"""Which core a process runs on, and that the two kinds work together."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import hal
import plughal_shm
from hal._threads import FREE_THREADED
from hal.testing.comparing import assert_same
from support.processes import background_python, run_python

pytestmark = pytest.mark.quick
SERVE = "from support.service import Service; hal.serve(Service(), 'service', threads={})"
TREES = [
    None,
    {"ids": [list(range(128))] * 32, "text": ["größe", b"\0" * 5000], 3: (1.5, 2j, 1 << 80)},
    [np.arange(12.0).reshape(3, 4).T, np.arange(100_000), np.float16(3), np.zeros(2, "M8[s]")],
]


def is_built():
    return run_python("print(hal.compiled)", ["env", "-u", "HAL_COMPILED"]) == "True\n"


@pytest.fixture(scope="module")
def built():
    if not is_built():
        assert not os.environ.get("CI"), "CI must test the compiled core, which was not built."
        pytest.skip("the compiled core is not built")


def test_the_setting_chooses_the_core(built, monkeypatch):
    assert hal.compiled is (os.environ.get("HAL_COMPILED") != "0")
    code = """
        import hal.ipc.client.dispatcher, hal.ipc.server.child, plughal_shm
        ours = [each for name, each in sys.modules.items() if name.startswith(("hal", "plughal"))]
        print(hal.compiled, sum(each.__file__.endswith(".so") for each in ours))
    """
    count = 2 if FREE_THREADED else 13  # the core and the ring, and then the typed modules
    for setting, printed in (("0", "False 0\n"), ("1", f"True {count}\n")):
        monkeypatch.setenv("HAL_COMPILED", setting)
        assert run_python(code) == printed


def remove_the_core(root):
    next(root.glob("hal/_native/core.*.so")).unlink()


def make_it_a_clone(root):
    remove_the_core(root)
    (root / "setup.py").touch()


def change_a_source(root):
    """A typed module, if this build compiles those."""
    (root / ("hal/_native/walking.pxi" if FREE_THREADED else "hal/ipc/wire/link.py")).write_text(
        "\n"
    )


def rename_a_term(root):
    for path in root.glob("hal/**/*.py"):
        path.write_text(path.read_text().replace("BLOB_BYTES", "LARGE_BYTES"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (remove_the_core, "Install a C compiler"),
        (make_it_a_clone, "Start Python in another folder"),
        (change_a_source, f"{'walking.pxi' if FREE_THREADED else 'link.py'} has changed"),
        (rename_a_term, "sources have changed"),
    ],
    ids=["missing", "clone", "stale", "renamed"],
)
def test_a_core_that_is_missing_or_stale_is_not_used(built, tmp_path, monkeypatch, change, reason):
    for package in (hal, plughal_shm):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)
    change(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("HAL_COMPILED", raising=False)
    printed = run_python("import hal._native; print(hal.compiled, hal._native.why_plain)")
    assert printed.startswith("False")
    assert reason in printed


@pytest.fixture(params=["worker", "server", "threaded server"])
def other_kind(request, built, spawn, monkeypatch):
    """A client of a process that is plain if this one is compiled, and the other way round."""
    monkeypatch.setenv("HAL_COMPILED", "0" if hal.compiled else "1")
    if request.param == "worker":
        yield spawn()
        return
    code = SERVE.format(1 if request.param == "server" else 2)
    with background_python(code), hal.connect("service", timeout=60) as connection:
        yield connection


def test_compiled_and_plain_processes_call_each_other(other_kind):
    assert other_kind.call("evaluate", "hal.compiled") is not hal.compiled
    futures = [other_kind.submit("echo", tree) for tree in TREES * 10]
    assert_same([future.result() for future in futures], TREES * 10)
    with pytest.raises(ZeroDivisionError):
        other_kind.call("evaluate", "1 / 0")
    shared = hal.shared_array(3, "i8")
    other_kind.call("add_in_place", shared, amount=2)
    assert shared.tolist() == [2, 2, 2]
    with pytest.raises(hal.WorkerDiedError):
        other_kind.call("segfault")


def test_compiled_and_plain_processes_agree_on_who_has_a_calls_ticket(other_kind):
    futures = [other_kind.submit("keep", number) for number in range(8)]
    for number in range(8, 1000):
        futures[-1 - number % 3].cancel()
        futures.append(other_kind.submit("keep", number))
    ran = [number for number, future in enumerate(futures) if not future.cancelled()]
    assert [futures[number].result() for number in ran] == [None] * len(ran)
    assert sorted(other_kind.call("all_kept")) == ran
