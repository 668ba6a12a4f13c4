"""The conformance suite on every variant, and proof that it can fail."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

from hal._facade import inner_of
from hal.testing import model, suite
from support.hosts import host_backend  # noqa: F401 (for the tests of channels and the store)
from support.processes import run_python

#: The project's own markers, for the suite's files. The suite itself has only capabilities.
MARKERS = {
    "test_capture": "moves_data core",
    "test_device_bundles": "sharing",
    "test_exchange": "moves_data sharing",
    "test_hazards": "hazards core quick",
    "test_kernels": "core flushes in_kernels quick",
    "test_lending": "hazards sharing",
    "test_model": "moves_data core",
    "test_pool": "core",
    "test_specs": "in_kernels",
    "test_streams": "moves_data",
    "test_tensors": "moves_data flushes in_kernels quick",
    "test_timing": "moves_data",
    "test_transfers": "moves_data core",
    "test_views": "moves_data in_kernels",
}

for _found in pkgutil.iter_modules(suite.__path__):
    _members = vars(importlib.import_module(f"{suite.__name__}.{_found.name}"))
    _tests = {name: staticmethod(test) for name, test in _members.items() if name[:5] == "test_"}
    _marks = [getattr(pytest.mark, name) for name in MARKERS.get(_found.name, "").split()]
    _marks += [_members["pytestmark"]] if "pytestmark" in _members else []
    _name = _found.name.title().replace("_", "")
    globals()[_name] = type(_name, (), {**_tests, "pytestmark": [pytest.mark.suite, *_marks]})


def nothing(*arguments):
    return {}


SABOTAGE = {
    "no hazard tracking": "queue.order = nothing",
    "no barriers": "timeline.Timeline.barrier = nothing",
    "no memory of reads": "hazards._read = lambda node, readers: node",
    "frees that do not wait": (
        "blocks.Block.__del__ = lambda b: b._owner and b._owner.retire(b.piece, {})"
    ),
}


@pytest.mark.parametrize("fault", SABOTAGE)
def test_random_programs_on_the_simulated_device_notice(lazy, monkeypatch, fault):
    monkeypatch.setenv("HAL_COMPILED", "0")  # compiled code cannot be patched
    run_python(f"""
        from hal.engine import blocks, hazards, queue, timeline
        from hal.testing import model
        __import__("logging").disable()
        nothing = lambda *arguments: None
        {SABOTAGE[fault]}
        for seed in (11, 12, 13):
            try:
                model.Program(hal.open("lazy"), seed, launches=True, callbacks=False).run(1000)
            except AssertionError as error:
                assert "differs from NumPy" in str(error)
            else:
                raise SystemExit("it went unnoticed")
    """)


def test_random_programs_on_the_simulated_device_notice_missing_waits(lazy, monkeypatch):
    device, _ = lazy
    monkeypatch.setattr(inner_of(device).hooks, "hal_wait", nothing)
    with pytest.raises(AssertionError, match="differs from NumPy"):
        model.Program(device, 11, launches=True, callbacks=False).run(1000)


def conform(*arguments, cwd):
    command = [sys.executable, "-m", "hal.testing", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=100)


OUTSIDE = """
from support.lazy_backend import PlainBackend
from hal.plugin import hookimpl
class Plugin(PlainBackend):
    name, kernel_forms = "outside", ()
    hal_kernel = hal_launch = None
"""


@pytest.fixture
def outside(install_backend, monkeypatch, tmp_path, pytestconfig):
    def install(body=""):
        install_backend("outside", source=OUTSIDE + body)
        monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath / "tests"), prepend=":")
        (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")

    return install


def test_one_command_runs_the_suite_on_an_outside_backend(outside, tmp_path):
    outside()
    result = conform("outside", "-q", "-k", "hazards or three_axes", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "18 passed, 1 skipped" in result.stdout
    assert "lacks the capability 'kernels'" in result.stdout


def test_the_command_fails_a_backend_whose_barrier_does_nothing(outside, tmp_path):
    outside("    hal_barrier = hookimpl(lambda self, stream: None)")
    result = conform("outside", "-x", "-k", "random", cwd=tmp_path)
    assert result.returncode == 1
    assert "differs from NumPy" in result.stdout


def test_the_command_explains_a_backend_that_is_not_there(tmp_path):
    result = conform("nothing", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "'nothing'" in result.stderr


SCRAMBLING = """
import dataclasses
import numpy as np
from hal.plugin import Binding, Program, hookimpl
from plughal_shm import ShmBackend

class Plugin(ShmBackend):
    '''Bytes that have been handed over are garbage until they are taken over.'''

    @hookimpl
    def hal_devices(self):
        return [dataclasses.replace(info, backend="scrambling") for info in super().hal_devices()]

    def _add(self, amount, stream, memory, offset, nbytes):
        add = lambda data: np.add(data, np.uint8(amount), out=data)
        kernel = self.hal_kernel(Program(form="python", code=add))
        data = Binding(memory, offset, nbytes, np.dtype("u1"), (nbytes,), None, True)
        self.hal_launch(stream, kernel, (1, 1, 1), [data], ())

    @hookimpl
    def hal_hand_over(self, stream, memory, offset, nbytes):
        self._add(1, stream, memory, offset, nbytes)

    @hookimpl
    def hal_take_over(self, stream, memory, offset, nbytes):
        self._add(255, stream, memory, offset, nbytes)
"""


def test_memory_is_handed_over_and_taken_over_whenever_it_changes_process(
    install_backend, tmp_path
):
    install_backend("scrambling", source=SCRAMBLING)
    result = conform("scrambling", "-q", "-k", "lending or device_bundles", cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


OWN_FORM = """
    kernel_forms = ("toy",)
    hal_kernel, hal_launch = PlainBackend.hal_kernel, PlainBackend.hal_launch
"""
SUPPLIED = """
    from hal.testing import kernels
    conformance_kernels = {name: {"toy": f} for name, f in vars(kernels).items() if callable(f)}
"""
RAISING = """
    @hookimpl
    def hal_kernel(self, program):
        raise __import__("hal").BackendUnavailableError("No compiler.")
"""


@pytest.mark.parametrize(
    ("body", "failure"),
    [(SUPPLIED, None), ("", "UNTESTED"), (SUPPLIED + RAISING, "No compiler")],
    ids=["supplied", "not supplied", "raising"],
)
def test_a_backend_with_a_form_of_its_own_passes_only_by_running_kernels(
    outside, tmp_path, body, failure
):
    outside(OWN_FORM + body)
    result = conform("outside", "-q", "-x", "-k", "three_axes or programs and 10", cwd=tmp_path)
    assert result.returncode == bool(failure), result.stdout
    assert (failure or "2 passed") in result.stdout
