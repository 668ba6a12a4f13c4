import gc
import itertools
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from queue import SimpleQueue

import pytest
from hypothesis import HealthCheck, settings

import hal
from hal._facade import inner_of
from hal.plugin import discovery

pytest.register_assert_rewrite("support", "hal.testing")
pytest_plugins = ["hal.testing.plugin"]

from support.matrix import COLLECTED, is_unasked  # noqa: E402
from support.processes import state_of, wait_until  # noqa: E402
from support.service import Service  # noqa: E402
from support.variants import VARIANTS, parameters, prepare  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The tests start thousands of processes. In each, OpenBLAS's idle threads would spin for 0.1 s.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

_numbers = itertools.count()


@pytest.hookimpl(tryfirst=True)  # before `-m` has had its turn
def pytest_collection_modifyitems(config, items):
    """Leave out what runs only if asked for, and what a variant lacks, so that a skip is news."""

    def is_lacking(item):
        name = getattr(getattr(item, "callspec", None), "params", {}).get("backend")
        return name in VARIANTS and any(map(item.get_closest_marker, VARIANTS[name].lacks))

    collected = config.stash[COLLECTED] = {}
    kept, left_out = [], []
    for item in items:
        markers = frozenset(mark.name for mark in item.iter_markers())
        if not (is_left_out := is_lacking(item)):
            collected[markers] = item.nodeid
            is_left_out = is_unasked(markers, config.option.markexpr)
        (left_out if is_left_out else kept).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def pytest_collection_finish():
    """Many tests collect garbage, and would each time go over all that pytest has loaded."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_required = "backend" in item.fixturenames or any(
        map(item.get_closest_marker, ("vulkan", "cupy", "cuda", "onnx", "torch", "jax", "dask"))
    )
    if report.skipped and os.environ.get("CI") and is_required:
        report.outcome, report.longrepr = "failed", f"In CI a skip is a failure: {report.longrepr}"
    return report


@pytest.fixture(autouse=True, scope="session")
def kernel_cache(tmp_path_factory):
    """Keep compiled kernels for the whole run, and out of the user's own cache."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HAL_CACHE_DIR", str(shared / "kernels"))
        patch.delenv("HAL_CUDA_CACHE", raising=False)
        yield


@pytest.fixture(autouse=True)
def shm_folder(monkeypatch):
    """The folder of this test's bundles, which no other test or program sees."""
    parent = tempfile.mkdtemp(prefix="plughal-test-", dir="/dev/shm")
    monkeypatch.setenv("HAL_SHM_DIR", parent)
    monkeypatch.delenv("HAL_BACKEND", raising=False)
    monkeypatch.delenv("HAL_HOST_BACKEND", raising=False)
    monkeypatch.delenv("HAL_ISOLATED", raising=False)
    yield Path(parent, f"plughal-{os.geteuid()}")
    monkeypatch.undo()
    with monkeypatch.context() as patch:
        patch.setenv("HAL_SHM_DIR", parent)
        shutil.rmtree(parent)
        hal.gc()  # lets go of what the test left published
        shutil.rmtree(parent)


@pytest.fixture
def assert_ctrl_c_ends():
    """Make a call, and press Ctrl-C once it sleeps. A shell's background jobs would ignore that."""

    def press_soon(cue, press):
        cue.get()
        time.sleep(0.05)
        try:
            wait_until(lambda: state_of(os.getpid()) == "S")
        finally:
            press()

    def check(wait, *arguments, press=lambda: os.kill(os.getpid(), signal.SIGINT)):
        cue = SimpleQueue()
        (thread := threading.Thread(target=press_soon, args=(cue, press), daemon=True)).start()
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            cue.put(None)
            wait(*arguments)
        thread.join()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield check
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def install_backend(tmp_path, monkeypatch):
    """Install a backend by entry point, as pip would, for this process and its children."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    modules = []

    def install(name, reference=None, source=None):
        if source is not None:
            modules.append(module := f"backend_{name}_{next(_numbers)}")
            (site / f"{module}.py").write_text(source)
            reference = f"{module}:Plugin"
        info = site / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[plughal.backends]\n{name} = {reference}\n")
        os.utime(site, (0, next(_numbers)))  # the import system caches a folder by its time

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def only_these_backends(monkeypatch):
    """Hide the backends that are installed beside the project, but for those that a test adds."""
    found = discovery._entry_points
    monkeypatch.setattr(
        discovery,
        "_entry_points",
        lambda: [entry for entry in found() if not entry.dist.name.startswith("plughal-")],
    )


@pytest.fixture
def lazy(install_backend):
    """The simulated device, and its backend instance."""
    install_backend("lazy", "support.lazy_backend:LazyBackend")
    with hal.open("lazy") as device:
        yield device, inner_of(device).hooks.owner


@pytest.fixture
def machine(request, monkeypatch):
    """Simulated GPUs under the cuda backend, here and in child processes. Nothing may leak."""
    pytest.importorskip("cupy")
    pytest.importorskip("plughal_cuda")
    if not shutil.which("g++"):
        pytest.skip("the simulator needs g++ to run kernels")
    from support import cuda_sim

    tests = Path(__file__).parent
    monkeypatch.setenv("PYTHONPATH", f"{tests}/support/cuda_sim/site:{tests}", prepend=":")
    machine = cuda_sim.install(monkeypatch.setattr, seed=request.node.name)
    yield machine
    if machine.leaks():
        gc.collect()
    assert (machine.violations, machine.leaks()) == ([], [])


VARIANT_PARAMETERS = parameters(VARIANTS)


@pytest.fixture(params=VARIANT_PARAMETERS)
def backend(request):
    """What to give `hal.open` for each variant. The `device` fixture opens it."""
    return prepare(request, request.param)


@pytest.fixture(scope="module")
def shared_worker():
    with hal.spawn(Service) as worker:
        yield worker


@pytest.fixture
def spawn():
    """Spawn workers that are ended with the test."""
    workers = []

    def start(factory=Service, **options):
        workers.append(hal.spawn(factory, **options))
        return workers[-1]

    gc.collect()  # earlier tests' leftovers, which would upset counts of slots and descriptors
    yield start
    for worker in workers:
        worker.close(timeout=0)


@pytest.fixture(params=[*VARIANT_PARAMETERS, "bundle", "record", "call", "submit", "server"])
def carry(request):
    """Send a tree along one of the paths that there are, and return what arrives."""
    if request.param == "bundle":

        def through_bundle(tree):
            with hal.publish("carried", tree):
                return hal.attach("carried")

        yield through_bundle
    elif request.param == "record":

        def through_record(tree):
            with hal.BundleWriter("carried") as writer:
                writer.write_metadata(tree)
                writer.flush()
                return hal.BundleReader("carried").read_metadata()

        yield through_record
    elif request.param == "server":
        with hal.Server(Service(), "carrier").start(), hal.connect("carrier") as client:
            yield client.proxy.echo
    elif request.param == "call":
        yield request.getfixturevalue("shared_worker").proxy.echo
    elif request.param == "submit":
        worker = request.getfixturevalue("shared_worker")
        yield lambda tree: worker.submit("echo", tree).result()
    else:
        with hal.open(prepare(request, request.param)) as device:
            yield lambda tree: device.get(device.put(tree))
