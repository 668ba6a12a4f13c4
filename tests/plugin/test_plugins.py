"""Finding backends, dispatching hooks, and wrapping them."""

import dataclasses
import sys

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.plugin import HookSpecs, hookimpl
from hal.plugin.discovery import host_hooks
from plughal_shm import ShmBackend
from support.processes import TESTS, run_python
from support.service import Service

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("only_these_backends")]
HOOKS = {name for name in dir(HookSpecs) if name.startswith("hal_")}


def backend(name, body="", software=False, priority=0, version=1):
    """The source of a backend that lists one device, and leaves the rest to the host."""
    return f"""
import hal
from hal.plugin import Backend, DeviceInfo, hookimpl
class Plugin(Backend):
    api_version, priority = {version}, {priority}
    @hookimpl
    def hal_devices(self):
        return [DeviceInfo(backend={name!r}, index=0, name="Toy", memory=1, software={software})]
{body}
"""


def opened(name=None):
    with hal.open(name) as device:
        return device.info.id


def test_the_host_is_the_default():
    assert [(info.id, info.backend) for info in hal.devices()] == [("shm:0", "shm")]
    assert opened() == "shm:0"


def test_the_best_real_device_wins(install_backend):
    install_backend("slow", source=backend("slow", priority=-1))
    install_backend("fast", source=backend("fast", priority=2))
    install_backend("soft", source=backend("soft", priority=3, software=True))
    assert [info.backend for info in hal.devices()] == ["soft", "fast", "slow", "shm"]
    assert opened() == "fast:0"


def test_a_software_device_is_used_only_when_asked_for(install_backend):
    install_backend("soft", source=backend("soft", software=True))
    assert (opened(), opened("soft")) == ("shm:0", "soft:0")


def _raising(exception):
    return backend("bad").replace("return [", f"raise {exception}  # [")


BROKEN = {
    "import fails": ("import no_such_driver", "No module named 'no_such_driver'"),
    "import exits": ("raise SystemExit(1)", "SystemExit"),
    "not a backend": ("Plugin = 3", "not a subclass"),
    "other version": (backend("bad", version=99), "version 99.*version 1"),
    "no driver": (_raising("hal.BackendUnavailableError('Install it.')"), "Install it"),
    "listing fails": (_raising("OSError('on fire')"), "on fire"),
    "no device": (backend("bad").replace("return [", "return []  # ["), "finds no device"),
    "misspelt hook": (backend("bad", "    @hookimpl\n    def hal_aloc(self): ..."), "hal_aloc"),
    "wrong argument": (backend("bad", "    @hookimpl\n    def hal_open(self, x): ..."), "hal_open"),
    "kernels, no memory": (backend("bad", "    kernel_forms = ('python',)"), "lacks hal_kernel"),
    "export, no memory": (
        backend("bad", "    hal_export = hal_import = hookimpl(lambda self: None)"),
        "lacks hal_alloc",
    ),
    "half a set": (backend("bad", "    @hookimpl\n    def hal_alloc(self): ..."), "needs hal_free"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_backend_affects_only_those_who_ask_for_it(install_backend, fault):
    source, reason = BROKEN[fault]
    install_backend("bad", source=source)
    with pytest.raises(hal.BackendUnavailableError, match=reason):
        hal.open("bad")
    assert [info.id for info in hal.devices()] == ["shm:0"]
    assert opened() == "shm:0"


def test_a_backend_is_imported_only_when_it_is_needed(install_backend):
    install_backend("aaa", source="print('imported aaa')")
    code = """
        print([name for name in sys.modules if name.startswith("plughal")])
        from support.service import Service
        hal.open("shm").put(np.ones(2))
        hal.publish("model", 1)
        hal.spawn(Service).call("evaluate", "hal.attach('model')")
    """
    assert run_python(code) == "[]\n"


def test_a_missing_backend_or_device_is_never_a_fallback():
    with pytest.raises(hal.BackendUnavailableError, match=r"'gpu'.*not installed.*shm"):
        hal.open("gpu")
    with pytest.raises(hal.BackendUnavailableError, match=r"no device 3.*shm:0"):
        hal.open("shm:3")


def test_another_operating_system_gets_a_clear_error(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    for name in (None, "shm"):
        with pytest.raises(hal.BackendUnavailableError, match="Linux only"):
            hal.open(name)


def test_hooks_left_out_fall_through_to_the_host_and_the_rest_do_not(install_backend, monkeypatch):
    body = "    @hookimpl\n    def hal_open(self):\n        pass"
    install_backend("toy", source=backend("toy", body))
    host_opens = []
    monkeypatch.setattr(
        "plughal_shm.device.DeviceHooks.hal_open",
        hookimpl(lambda self, info: host_opens.append(info)),
    )
    with hal.open("toy") as device:
        assert device.put(np.arange(3)).numpy().tolist() == [0, 1, 2]
    assert host_opens == []
    opened("shm")
    assert len(host_opens) == 1


def test_a_backend_with_no_hal_open_is_not_given_the_hosts_abilities(install_backend, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "examples/disk_backend")
    install_backend("disk", "plughal_disk:DiskBackend")
    with hal.open("disk") as device:
        assert (device.features, device.limits.item_types) == (set(), set())
        assert device.put(np.eye(2, 3)).T.astype("i4").numpy().tolist() == [[1, 0], [0, 1], [0, 0]]
        assert np.from_dlpack(device.full(2, 7), device="cpu").tolist() == [7, 7]
        with pytest.raises(BufferError, match="no other library can use"):
            np.from_dlpack(device.full(2, 7))


def test_a_wrapper_sees_every_hook(install_backend):
    seen = set()

    def watch(name):
        def wrapper(self):
            seen.add(name)
            return (yield)

        return hookimpl(wrapper=True)(wrapper)

    install_backend("lazy", "support.lazy_backend:LazyBackend")
    with hal.plugin.wrap(type("Watcher", (), {name: watch(name) for name in HOOKS})()):
        with hal.open("lazy:1") as device:
            tensor, stream = device.put(np.zeros(3, "f4")), device.stream()
            with stream.capture() as capture:
                tensor.fill(1)
                stream.launch(device.kernel(python=np.negative), 3, reads=tensor, writes=tensor)
            capture.replay()
            assert tensor.numpy().sum() == -3
        assert host_hooks().hal_register(np.zeros(8, "u1")).nbytes == 8
        assert hal.open("shm").from_dlpack(ones := np.ones(3)).native == ones.ctypes.data
        with hal.publish("model", 1), hal.spawn(Service) as worker:
            assert worker.call("full", 100_000, hal.attach("model")).sum() == 100_000
        (writer := hal.BundleWriter("records")).reserve_array(3, "u1")[...] = 2
        server = hal.Server(Service(), "name", threads=2, replace=True)
        with writer.flush(), server.start(), hal.connect("name") as client:
            assert client.call("echo", hal.BundleReader("records").read_array()).sum() == 6
            assert client.stats().calls == 1
        with hal.open("shm", isolated=True) as device:
            (event := device.stream().record(timing=True)).elapsed_since(event)
            device.stream().launch(device.kernel(python=dict), groups=device.zeros(4, "u4")[::2])
        with hal.open("shm") as device, hal.publish("model", np.ones(2), device=device):
            assert hal.watch("model", device=device).latest().numpy().sum() == 2
        hal.unlink("model", missing_ok=True)
        assert (hal.bundles(), hal.gc()) == ([], 0)
        with pytest.raises(hal.NotFoundError):
            host_hooks().hal_connect("plughal-test-nobody")
    # Neither backend has these.
    absent = "layout", "outside", "export_event", "import_event", "native_stream", "borrow_stream"
    absent += "hand_over", "take_over"
    assert seen == HOOKS - {f"hal_{name}" for name in absent}


def test_a_backend_without_the_timing_hooks_refuses_a_timed_event(lazy):
    with pytest.raises(TypeError, match=r"lazy:0 cannot time its work.*host's clock"):
        lazy[0].stream().record(timing=True)


def test_wrapping_reaches_an_open_device_and_then_costs_nothing():
    class Full:
        @hookimpl
        def hal_alloc(self, nbytes):
            raise hal.OutOfMemoryError(f"no room for {nbytes}")

    with hal.open("shm") as device:
        direct = inner_of(device).hooks.hal_alloc
        assert isinstance(direct.__self__, hal.plugin.Backend)
        with hal.plugin.wrap(Full()), pytest.raises(hal.OutOfMemoryError, match="room for 256"):
            device.empty(3, "f4")
        assert inner_of(device).hooks.hal_alloc == direct


def test_a_misspelt_wrapper_is_refused():
    class Misspelt:
        @hookimpl
        def hal_aloc(self): ...

    with pytest.raises(ValueError, match="hal_aloc"), hal.plugin.wrap(Misspelt()):
        pass


def test_errors_have_their_documented_bases():
    assert all(issubclass(getattr(hal, name), hal.HalError) for name in hal.errors.__all__)
    assert issubclass(hal.OutOfMemoryError, MemoryError)
    assert issubclass(hal.NotFoundError, LookupError)
    assert issubclass(hal.CallTimeoutError, TimeoutError)


def test_wrappers_that_are_equal_nest():
    @dataclasses.dataclass
    class Count:
        opened: int = 0

        @hookimpl
        def hal_open(self):
            self.opened += 1

    outer, inner = Count(), Count()
    with hal.plugin.wrap(outer), hal.plugin.wrap(inner):
        opened("shm")
    opened("shm")
    assert outer == inner == Count(1)


def test_a_child_forked_while_a_thread_first_uses_a_name_can_use_it():
    code = """
        import threading, warnings
        warnings.simplefilter("ignore")

        class Slow:
            def find_spec(self, name, *_):
                if name == "hal.shared.format":
                    threading.Timer(0.2, started.release).start()
                    inside.release()
                    started.acquire()

        started, inside = threading.Semaphore(0), threading.Semaphore(0)
        hal.DeviceInfo
        sys.meta_path.insert(0, Slow())
        threading.Thread(target=lambda: hal.attach).start()
        inside.acquire()
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(len(hal.bundles()))
        print(os.wait()[1])
    """
    assert run_python(code) == "0\n"


def test_the_errors_can_be_named_as_the_interpreter_ends():
    code = """
        class Last:
            def __del__(self, hal=hal, write=os.write):
                write(1, hal.ClosedError.__name__.encode())

        last = Last()
    """
    assert run_python(code) == "ClosedError"


def test_a_mixin_that_replaces_a_hook_of_shm_replaces_what_goes_with_it():
    class Store:
        def hal_attach(self, name, private): ...

    class Memory:
        def hal_import(self, export): ...

    class Mixed(Store, Memory, ShmBackend): ...

    class Lasting(Mixed):
        exports_outlive = True

    class Further(Lasting): ...

    assert (Mixed.hal_watch, Mixed.hal_mark, Mixed.hal_import_private) == (None, None, None)
    assert (Mixed.exports_outlive, Further.exports_outlive) == (False, True)
