"""Sandboxes that block system calls, and builds of Python that lack some names."""

import errno
import os
import platform
import re
import subprocess
import sys

import pytest

from support import seccomp
from support.processes import TESTS, run_python

pytestmark = pytest.mark.skipif(
    platform.machine() not in seccomp.MACHINES, reason="its system calls' numbers are not listed"
)

EVERYTHING = """
    from support.service import Service
    def everything():
        watch, device = hal.watch("model"), hal.open("shm")
        for step in range(3):
            bundle = hal.publish("model", {"w": np.full(100_000, step)}, replace=True)
            assert watch.next(30)["w"][-1] == step
        try:
            watch.next(0.03)
        except TimeoutError:
            pass
        with hal.BundleWriter("records") as writer:
            writer.reserve_array(3, "u1")[...] = 2
            writer.flush()
        with hal.Server(Service(), "name").start(), hal.connect("name", timeout=5) as client:
            assert client.call("echo", hal.attach("model"))["w"][0] == 2
        with hal.spawn(Service) as worker, hal.publish("device", np.ones(9), device=device):
            assert worker.call("evaluate", "hal.attach('device').sum()") == 9
        assert len(hal.bundles()) == 1
        bundle.close()
"""


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("O_TMPFILE", errno.EOPNOTSUPP),
        ("O_TMPFILE", errno.EISDIR),
        ("pidfd_open", errno.ENOSYS),
        ("pidfd_open", errno.EPERM),
        ("inotify_init1", errno.EPERM),
    ],
)
def test_all_works_without_a_call_that_has_a_substitute(call, code, shm_folder):
    run_python(f"""
    from support.seccomp import block
    block({call!r}, {code})
    {EVERYTHING}
    everything()
    """)
    assert os.listdir(shm_folder) == []


OPTIONAL_NAMES = "O_TMPFILE", "O_PATH", "pidfd_open", "memfd_create", "eventfd"


def test_all_works_on_a_python_that_lacks_some_names(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        f"import os\nfor name in {OPTIONAL_NAMES}:\n    vars(os).pop(name, None)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    run_python(f"""
    {EVERYTHING}
    assert not hasattr(os, "O_PATH")
    with hal.trace({str(tmp_path / "trace.json")!r}):
        everything()
    """)


def test_no_code_uses_those_names():
    """conda-forge's Python lacks some. The test above cannot reach every use."""
    sources = [*TESTS.parent.glob("hal/**/*.py"), *TESTS.parent.glob("plugins/*/plughal_*/*.py")]
    pattern = re.compile(rf"\bos\.({'|'.join(OPTIONAL_NAMES)})\b")
    assert [path.name for path in sources if pattern.search(path.read_text())] == []


@pytest.mark.parametrize(
    "call",
    [
        *("memfd_create", "fallocate", "ftruncate", "linkat", "renameat", "utimensat", "fchmod"),
        *("fstatfs", "pwritev", "socket", "bind", "listen", "accept4", "connect", "sendmsg"),
        *("recvmsg", "getsockopt", "sched_getaffinity"),
    ],
)
@pytest.mark.slow
def test_any_other_blocked_call_is_named(call):
    printed = run_python(f"""
    from support.seccomp import block
    block({call!r}, {errno.EPERM})
    try:
        for step in range(2):
            hal.publish("model", step, replace=True)
        hal.shared_array(3, "u1")
        hooks = hal.plugin.discovery.host_hooks()
        listener, address = hooks.hal_listen(None)
        hooks.hal_connect(address)
        hal.spawn(dict).call("get", 1)
    except hal.HalError as error:
        print(error)
    """)
    assert f"it has blocked the system call {call}" in printed


#: Of deaths at each step, of kills at random, and of a dead peer whose child has its socket.
FAULTS = [
    ("faults/test_deaths.py", "a_publisher or a_reader"),
    ("faults/test_endurance.py", "storm and (sharing or versions)"),
    ("plugins/shm/test_shm_channel.py", "fork"),
    ("ipc/test_worker_faults.py", "fork"),
]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(FAULTS, id="some"),
        pytest.param(
            [("faults/test_deaths.py", "test"), ("faults/test_endurance.py", "storm")],
            id="all",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_the_fault_tests_pass_as_on_gvisor(selection):
    files = [str(TESTS / file) for file, _ in selection]
    words = " or ".join(f"({os.path.basename(file)} and ({words}))" for file, words in selection)
    command = [sys.executable, seccomp.__file__, sys.executable, "-m", "pytest", "-q", "-k", words]
    result = subprocess.run([*command, *files], capture_output=True, text=True, cwd=TESTS.parent)
    assert result.returncode == 0, result.stdout + result.stderr
