"""Ctrl-C: it ends every wait, and wherever it comes, all stays usable."""

import ast
import contextlib
import dis
import gc
import inspect
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import hal
from hal.testing.kernels import Kernels
from support import programs
from support.interrupts import interrupted_runs, on_another_thread
from support.processes import TESTS, wait_until
from support.service import Service
from support.variants import parameters, prepare, validation_messages

# What an interrupt drops on its way from the kernel is closed by its finalizer, with a warning.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def survives_every_interrupt(work, places=100):
    work()
    count = 0
    for place in interrupted_runs(work):
        on_another_thread(work, place)
        count += 1
    assert count > places


@pytest.mark.hazards
@pytest.mark.parametrize("variant", parameters(["shm", "vulkan-staged", "cuda"]))
def test_a_device_survives_an_interrupt_at_each_step(request, variant):
    """A driver's object may leak, if the interrupt comes as it is made or destroyed."""
    backend = prepare(request, variant)
    with validation_messages() as messages, hal.open(backend) as device:
        kernels = Kernels(device)
        survives_every_interrupt(lambda: programs.use_device(device, kernels))
    assert [message for message in messages if "has not been destroyed" not in message] == []


@pytest.mark.cupy
@pytest.mark.timeout(300)
def test_an_interrupt_leaks_at_most_the_one_object_that_was_being_made_or_freed(machine):
    """Each interrupt has a device of its own, so it also comes while the first of each is made."""

    def start():
        kernels = Kernels(device := hal.open("cuda"))
        kernels["step"]
        return device, lambda: programs.use_device(device, kernels)

    def leaks_of(device):
        device.close()
        if machine.leaks():
            gc.collect()
        return machine.write_off()

    device, work = start()
    work()
    assert leaks_of(device) == []
    gc.freeze()  # or each collection would go over all of CuPy
    device, work = start()
    counts = []
    for place in interrupted_runs(lambda: work()):  # noqa: B023 (it is the latest device's)
        on_another_thread(work, place)
        counts.append(len(leaks := leaks_of(device)))
        assert len(leaks) <= 1, f"{leaks} leak after an interrupt at:\n{place}"
        device, work = start()
    assert leaks_of(device) == []
    assert counts.count(0) > max(100, 10 * counts.count(1))  # few steps make or free anything


def test_callbacks_and_futures_survive_an_interrupt_at_each_step():
    with hal.open("shm") as device:
        survives_every_interrupt(lambda: programs.use_device_in_background(device))


def test_bundles_survive_an_interrupt_at_each_step():
    survives_every_interrupt(programs.use_bundles)


def test_calls_and_futures_survive_an_interrupt_at_each_step(spawn):
    worker = spawn()
    places = 25 if hal.compiled else 100  # compiled code runs no signal handler
    survives_every_interrupt(lambda: programs.use_client(worker), places)


def test_streams_survive_an_interrupt_at_each_step(spawn):
    worker = spawn()
    survives_every_interrupt(lambda: programs.use_streams(worker), 25)
    gc.collect()
    wait_until(lambda: worker.stats().running == 0)


@pytest.mark.soak
def test_references_survive_an_interrupt_at_each_step(spawn):
    worker = spawn()
    with hal.open("shm") as device:
        survives_every_interrupt(lambda: programs.use_references(worker, device))


def test_connecting_survives_an_interrupt_at_each_step():
    with hal.Server(Service(), "service").start() as server:
        survives_every_interrupt(lambda: programs.use_connection("service"))
        gc.collect()
        assert server.clients < 20  # an interrupted finalizer may leave its socket open


def test_a_server_that_is_interrupted_at_any_step_gives_its_name_back():
    def serve():
        try:
            programs.use_server("service")
        except hal.AlreadyExistsError:  # by a server that was dropped half made
            gc.collect()
            programs.use_server("service")

    survives_every_interrupt(serve)


class Waits:
    """Each public method makes a call that would block until the test ends."""

    def __init__(self, stack, folder):
        self._stack, self._folder = stack, str(folder)
        self.go = (folder / "go").touch

    def _block(self, *tensors):
        Service.block(None, self._folder)

    def _busy(self, isolated=False):
        self.device = device = self._stack.enter_context(hal.open("shm", isolated=isolated))
        self.stream, self.tensor, folder = device.stream(), device.zeros(4, "u1"), self._folder
        kernel = device.kernel(python=lambda _: Service.block(None, folder))
        self.stream.launch(kernel, 1, writes=self.tensor)
        return self

    def _worker(self):
        return self._stack.enter_context(hal.spawn(Service))

    def _connection(self):
        self._stack.enter_context(hal.Server(Service(), "service").start())
        return self._stack.enter_context(hal.connect("service"))

    def _pending(self):
        self.client = self._connection()
        return self.client.submit("block", self._folder)

    def attach(self):
        return lambda: hal.attach("absent", timeout=None)

    def connect(self):
        return lambda: hal.connect("absent", timeout=None)

    def spawn(self):
        return lambda: hal.spawn(time.sleep, (600,))

    def call(self):
        worker = self._worker()
        return lambda: worker.call("block", self._folder)

    def call_behind_another(self):
        self._pending()
        return lambda: self.client.call("pid")

    def call_with_a_busy_tensor(self):
        client = self._connection()
        self._busy()
        return lambda: client.call("echo", self.tensor)

    def read_a_lent_tensor(self):
        tensor = self._stack.enter_context(hal.open("shm")).zeros(4, "u1")
        self._worker().submit("block", self._folder, tensor)
        return tensor.numpy

    def next_item(self):
        generator = f"(Service.block(None, {self._folder!r}) for _ in range(1))"
        return self._worker().call("evaluate", generator).__next__

    def future(self):
        return self._pending().result

    def close_client(self):
        self._pending()
        return self.client.close

    def run_server(self):
        return self._stack.enter_context(hal.Server(Service(), "service")).run

    def close_server(self):
        server = self._stack.enter_context(hal.Server(Service(), "service").start())
        self._stack.enter_context(client := hal.connect("service"))
        client.submit("block", self._folder)
        return server.close

    def stream(self):
        return self._busy().stream.synchronize

    def event(self):
        return self._busy().stream.record().synchronize

    def read(self):
        return self._busy().tensor.numpy

    def export(self):
        self._busy()
        return lambda: np.from_dlpack(self.tensor)

    def get_async(self):
        return self._busy().device.get_async(self.tensor).result

    def callback(self):
        stream = self._stack.enter_context(hal.open("shm")).stream()
        stream.callback(self._block)
        return stream.synchronize

    def close_device(self):
        return self._busy().device.close

    def isolated_device(self):
        return self._busy(isolated=True).tensor.numpy


@pytest.mark.parametrize("name", [name for name in vars(Waits) if name[0] != "_"])
def test_ctrl_c_ends_a_wait_and_all_then_closes(name, tmp_path, assert_ctrl_c_ends):
    before = set(threading.enumerate())
    with contextlib.ExitStack() as stack:
        waits = Waits(stack, tmp_path)
        try:
            wait = getattr(Waits, name)(waits)
            assert_ctrl_c_ends(wait)
        finally:
            waits.go()
    wait_until(lambda: set(threading.enumerate()) <= before)


#: Python runs signal handlers on the main thread alone, and these run on threads of plughal's own.
NEVER_INTERRUPTED = {"Balancer._share", "Inlet._run", "_look", "fail", "overdue"}
if sys.version_info < (3, 14):  # which leaves no gap in these
    NEVER_INTERRUPTED |= {"Parent._construct", "Parent._open", "Supervisor._run"}
    NEVER_INTERRUPTED |= {"Desk._admit", "Desk._answer", "Desk._serve"}


def unguarded_jumps(source):
    """The functions that jump back in a `with` or `try`, by an instruction that is outside it."""
    guarded = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.With | ast.Try) and "suppress" not in ast.unparse(node)[:30]:
            last = node.finalbody[0].lineno if getattr(node, "finalbody", None) else None
            guarded.update(range(node.body[0].lineno, last or node.body[-1].end_lineno + 1))
    codes = [compile(source, "", "exec")]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        steps = dis.Bytecode(code)
        covered = {at for entry in steps.exception_entries for at in range(entry.start, entry.end)}
        for step in steps if code.co_name != "<genexpr>" else ():
            is_bare = step.opname == "JUMP_BACKWARD" and step.offset not in covered
            if is_bare and step.argval in covered and step.positions.lineno in guarded:
                yield code.co_qualname


@pytest.mark.skipif(sys.version_info < (3, 13), reason="earlier compilers leave no such gap")
@pytest.mark.quick
def test_no_loop_lets_ctrl_c_skip_a_cleanup():
    """Python 3.13 does that to a loop's conditional jump. Give such a loop its own function.

    From 3.14 on, `any` or `all` of a generator expression is such a loop too.
    """
    root = TESTS.parent
    files = [*root.glob("hal/**/*.py"), *root.glob("plugins/*/plughal_*/*.py")]
    sources = [Path.read_text(file) for file in files if "testing" not in file.parts]
    assert {name for source in sources for name in unguarded_jumps(source)} == NEVER_INTERRUPTED
