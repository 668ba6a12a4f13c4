"""Bundles on a device: who holds their memory, for how long, and what else can read them."""

import gc
import glob
import json
import os
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import hal
from hal._threads import start_daemon
from hal.engine.blocks import shares_of
from hal.testing.comparing import assert_same
from support.forging import store
from support.processes import (
    TESTS,
    background_python,
    forked,
    holdings,
    is_running,
    open_descriptors,
    run_python,
    wait_for_holdings,
    wait_until,
)
from support.variants import parameters, prepare

pytestmark = pytest.mark.sharing
TREE = {"w": np.arange(50_000.0), "b": np.ones(3, "f4"), "step": 3}
PUBLISH = "{'w': np.arange(50_000.0), 'b': np.ones(3, 'f4'), 'step': 3}"
MORTAL = """
import dataclasses
from hal.plugin import hookimpl
from plughal_shm import ShmBackend
class Plugin(ShmBackend):
    exports_outlive = False

    @hookimpl
    def hal_devices(self):
        return [dataclasses.replace(info, backend="mortal") for info in super().hal_devices()]
"""


@pytest.fixture(params=[*parameters(["shm", "vulkan", "cuda-sim", "cuda"]), "mortal"])
def backend(request, install_backend):
    if request.param == "mortal":
        install_backend("mortal", source=MORTAL)
        return "mortal"
    return prepare(request, request.param)


on_mortals = pytest.mark.parametrize(
    "backend", [*parameters(["cuda-sim", "cuda"]), "mortal"], indirect=True
)
on_the_others = pytest.mark.parametrize("backend", parameters(["shm", "vulkan"]), indirect=True)


@pytest.fixture
def shm():
    with hal.open("shm") as device:
        yield device


def holder():
    (info,) = hal.bundles()
    return info.pid


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    # Its main thread shows as ended while the others still have its descriptors.
    wait_until(lambda: not is_running(pid) and len(glob.glob(f"/proc/{pid}/task/*")) <= 1)


def test_a_bundle_that_persists_has_a_holder_until_it_is_removed(device, backend):
    run_python(f"hal.publish('model', {PUBLISH}, device=hal.open({backend!r}), persist=True)")
    pid = holder()
    assert is_running(pid)
    tree = hal.attach("model", device=device)
    hal.unlink("model")
    assert_same(device.get(tree), TREE)
    del tree
    wait_until(lambda: not is_running(pid))


@on_the_others
def test_exports_that_last_need_no_holder_and_any_reader_passes_them_on(device, backend):
    code = (
        f"hal.publish('model', {PUBLISH}, device=hal.open({backend!r})); print(flush=True); input()"
    )
    with background_python(code) as publisher:
        publisher.stdout.readline()
        assert holder() is None
        tree = hal.attach("model", device=device)
        publisher.kill()
        publisher.wait()
    assert run_python("print(hal.attach('model')['w'].sum())") == f"{TREE['w'].sum()}\n"
    assert_same(device.get(tree), TREE)
    del tree
    with pytest.raises(hal.NotFoundError, match="no bundle 'model'"):
        hal.attach("model", device=device)


@on_the_others
def test_a_stopped_publisher_is_passed_over(device, backend):
    code = (
        f"hal.publish('model', {PUBLISH}, device=hal.open({backend!r})); print(flush=True); input()"
    )
    with background_python(code) as publisher:
        publisher.stdout.readline()
        tree = hal.attach("model", device=device)
        publisher.send_signal(signal.SIGSTOP)
        assert run_python("print(hal.attach('model', key='b').sum())") == "3.0\n"
    assert tree["step"] == 3


@on_mortals
def test_a_holder_stays_for_the_last_reader_and_no_longer(device):
    with hal.publish("model", TREE, device=device):
        pid, tree = holder(), hal.attach("model", device=device)
    assert run_python("print(hal.attach('model', key='b').sum())") == "3.0\n"
    assert_same(device.get(tree), TREE)
    del tree
    wait_until(lambda: not is_running(pid))
    assert hal.bundles() == []
    assert device.put(np.ones(2)).numpy().sum() == 2


@on_mortals
@pytest.mark.parametrize("drops_first", [False, True])
def test_readers_are_told_of_a_holders_death(device, backend, drops_first):
    with hal.publish("model", TREE, device=device):
        tensor = hal.attach("model", device=device, key="w")
        copy = tensor.copy()
        device.synchronize()
        kill(holder())
        if drops_first:
            del tensor
        with pytest.raises(hal.DeviceLostError, match="'model' is lost"):
            copy.numpy()
        with hal.open(backend) as again:
            with pytest.raises(hal.DeviceLostError, match="Publish it again"):
                hal.attach("model", device=again)
            with hal.publish("model", TREE, device=again, replace=True):
                assert_same(again.get(hal.attach("model", device=again)), TREE)


@on_the_others
def test_a_holders_death_costs_only_those_who_come_after_the_last_reader(device):
    hal.publish("model", TREE, device=device, persist=True)
    tree = hal.attach("model", device=device)
    kill(holder())
    assert_same(device.get(tree), TREE)
    del tree
    with pytest.raises(hal.DeviceLostError, match="'model' is lost"):
        hal.attach("model", device=device)


def test_replacing_lets_go_of_each_version_and_a_watch_follows(device):
    gc.collect()
    device.put(TREE)
    before, pids = holdings(), []
    with hal.watch("model", device=device) as watch:
        for step in range(3):
            hal.publish("model", np.full(1000, step), device=device, replace=True)
            pids.append(holder())
            assert watch.next(timeout=30).numpy().tolist() == [step] * 1000
    hal.unlink("model")
    wait_until(lambda: not any(map(is_running, filter(None, pids))))
    wait_for_holdings(before | {"threads": before["threads"] + 4})  # a device starts its own


def test_a_failure_leaves_no_bundle_and_the_old_one_stays(device, monkeypatch, shm_folder):
    with hal.publish("model", TREE, device=device):
        files = set(os.listdir(shm_folder))
        with pytest.raises(hal.AlreadyExistsError):
            hal.publish("model", TREE, device=device)
        with pytest.raises(TypeError, match=r"tree\['bad'\]"):
            hal.publish("model", {"bad": object()}, device=device, replace=True)
        with pytest.raises(hal.OutOfMemoryError, match="'model'"):
            hal.publish("model", np.broadcast_to(0.0, 1 << 44), device=device, replace=True)
        with monkeypatch.context() as patch:
            patch.setattr(hal.Device, "put", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                hal.publish("model", TREE, device=device, replace=True)
        wait_until(lambda: set(os.listdir(shm_folder)) == files)
        assert_same(device.get(hal.attach("model", device=device)), TREE)


def test_a_tree_takes_several_allocations_and_few_descriptors(device, monkeypatch):
    monkeypatch.setattr("hal.shared.resident.placement._ALLOCATION_BYTES", 300_000)
    tree = {f"w{n}": np.full(n % 70, n, "i4") for n in range(3000)} | {"big": np.arange(100_000)}
    gc.collect()
    before = open_descriptors()
    with hal.publish("model", tree, device=device):
        found = hal.attach("model", device=device)
        assert open_descriptors() < before + 30
        assert_same(device.get(found), tree)
        assert hal.attach("model", device=device, key="w2999").numpy().tolist() == [2999] * 59


def test_another_device_or_none_gets_a_copy(device, lazy):
    with hal.publish("model", TREE, device=device):
        tree, arrays = hal.attach("model", device=lazy[0]), hal.attach("model")
    assert (tree["w"].device, tree["w"].read_only) == (lazy[0], True)
    assert not arrays["w"].flags.writeable
    assert_same(lazy[0].get(tree), TREE)
    assert_same(arrays, TREE)
    wait_until(lambda: hal.bundles() == [])


def test_a_device_that_cannot_share_says_what_to_do(lazy):
    with pytest.raises(TypeError, match=r"lazy:0 cannot share.*attach it with one"):
        hal.publish("model", TREE, device=lazy[0])
    for call in (
        lambda: hal.publish("model", TREE, device="shm"),
        lambda: hal.watch("m", device=0),
    ):
        with pytest.raises(TypeError, match=r"device must come from hal.open\(\)"):
            call()


@pytest.mark.parametrize("is_resident", [False, True])
def test_objects_keep_their_arrays_on_the_host(shm, is_resident):
    tied = np.arange(4)
    tree = {"w": tied, "config": types.SimpleNamespace(mask=tied), (1, 2): {"x": np.ones(2, ">f4")}}
    with hal.publish("model", tree, device=shm if is_resident else None, allow_pickle=True):
        found = hal.attach("model", device=shm, allow_pickle=True)
        assert hal.attach("model", device=shm, allow_pickle=True, key="w").shape == (4,)
    assert (type(found["w"]), type(found["config"].mask)) == (hal.Tensor, np.ndarray)
    assert found["config"].mask.tolist() == found["w"].numpy().tolist() == [0, 1, 2, 3]
    assert found[1, 2]["x"].numpy().tolist() == [1, 1]


@pytest.mark.parametrize("persist", [False, True])
def test_a_tree_with_no_arrays_needs_no_process(device, persist):
    with hal.publish("model", {"step": 1}, device=device, persist=persist):
        assert (hal.attach("model", device=device), holder()) == ({"step": 1}, None)


def test_a_forked_child_keeps_its_tensors_and_can_attach(shm):
    def child():
        assert_same(shm.get(tree), TREE)
        assert_same(shm.get(hal.attach("model", device=shm)), TREE)

    with hal.publish("model", TREE, device=shm):
        tree = hal.attach("model", device=shm)
        with forked(child):
            pass
        assert run_python("print(hal.attach('model', key='b').sum())") == "3.0\n"


def test_dlpack_says_that_it_is_read_only(shm):
    with hal.publish("model", TREE, device=shm):
        tensor = hal.attach("model", device=shm, key="w")
    assert not np.from_dlpack(tensor).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__()


@pytest.mark.torch
def test_torch_gets_the_memory_and_a_write_reaches_no_other_reader(shm):
    import ml_dtypes
    import torch

    tree = {"w": (w := torch.arange(5000.0)), "tied": w, "none": torch.empty(0)}
    with hal.publish("model", tree | {"half": np.ones(2, ml_dtypes.bfloat16)}, device=shm):
        found, other = (hal.attach("model", device=shm, framework="torch") for _ in range(2))
        assert found["w"] is found["tied"]
        assert (found["half"].dtype, found["none"].shape) == (torch.bfloat16, (0,))
        found["w"] += 1
        assert (found["w"][0], other["w"][0]) == (1, 0)
        assert torch.equal(hal.attach("model", framework="torch")["w"], w)
    with (
        hal.publish("dates", {"d": np.zeros(2, "M8[s]")}, device=shm),
        pytest.raises(TypeError, match=r"tree\['d'\] cannot be a torch tensor"),
    ):
        hal.attach("dates", device=shm, framework="torch")


def test_a_file_is_streamed_to_the_device(device, tmp_path):
    arrays = {
        "large": np.arange(700_000, dtype=">f4").reshape(-1, 7),
        "records": np.arange(3 * 400_000, dtype="u1").view("S3"),  # which pieces cut in two
        "fortran": np.asfortranarray(np.arange(12).reshape(3, 4)),
        "scalar": np.array(2.5),
        "empty": np.empty((0, 3), "i2"),
    }
    np.savez(tmp_path / "model.npz", **arrays)
    with hal.publish_file("model", tmp_path / "model.npz", device=device):
        found = device.get(hal.attach("model", device=device))
    assert_same(found, arrays | {"large": arrays["large"].astype("f4")})


@on_the_others
def test_the_commands_handle_a_bundle_on_a_device(backend, tmp_path):
    def command(*arguments):
        program = [sys.executable, "-m", "hal", *arguments]
        return subprocess.check_output(program, cwd=tmp_path, text=True, timeout=100)

    np.savez(tmp_path / "in.npz", w=TREE["w"], b=TREE["b"])
    try:
        assert f"on {backend}:0" in command("publish", "in.npz", "--name", "m", "--device", backend)
        assert f"bundle on {backend}:0  391.3 KiB" in command("ls")
        shown = json.loads(command("show", "m", "--json"))
        assert (shown["device"], shown["pid"]) == (f"{backend}:0", holder())
        assert [(leaf["name"], leaf["shape"], leaf["tied_to"]) for leaf in shown["leaves"]] == [
            ("w", [50_000], None),
            ("b", [3], None),
        ]
        command("save", "m", "out.npz")
        with np.load(tmp_path / "out.npz") as saved:
            assert_same(saved["w"], TREE["w"])
    finally:
        command("rm", "m")
    wait_until(lambda: not is_running(shown["pid"]))


GOLDEN = TESTS / "golden" / "version-4.bundle"


def test_the_golden_file_is_understood_though_its_memory_has_gone(shm, shm_folder):
    store(shm_folder, GOLDEN.read_bytes())
    (info,) = hal.bundles()
    assert (info.device, info.nbytes) == ("shm:0", GOLDEN.stat().st_size + 400_384)
    assert hal.attach("stored", key="step") == 3
    with pytest.raises(hal.DeviceLostError, match="'stored' is lost"):
        hal.attach("stored", device=shm)


def test_publishing_writes_the_golden_file_but_for_its_ids(shm, shm_folder):
    def parts(data):
        end = 64 + int.from_bytes(data[16:24], "little")
        placement = json.loads(data[64:end]) | {"id": "", "holder": 0, "namespace": 0}
        return data[:12], data[24:64], placement, data[end:]

    with hal.publish("model", TREE, device=shm):
        assert parts(Path(shm_folder, "model.bundle").read_bytes()) == parts(GOLDEN.read_bytes())


def test_every_damaged_byte_is_refused(shm_folder):
    for position in range(GOLDEN.stat().st_size):
        (data := bytearray(GOLDEN.read_bytes()))[position] ^= 0x10
        store(shm_folder, data)
        assert len(hal.bundles()) == 1
        with pytest.raises(hal.CorruptDataError):
            hal.attach("stored")


def test_an_interrupt_as_a_desk_starts_leaves_its_listener_to_one_thread(shm, monkeypatch):
    hooks, threads, hung_up = hal.plugin.discovery.host_hooks(), [], []
    is_serving, hang_up, ready = threading.Event(), hooks.hal_hang_up, hooks.hal_ready

    def interrupted(*arguments):
        threads.append(start_daemon(*arguments))
        assert is_serving.wait(30)
        raise KeyboardInterrupt

    monkeypatch.setattr(hooks, "hal_ready", lambda *given: is_serving.set() or ready(*given))
    monkeypatch.setattr(hooks, "hal_hang_up", lambda each: (hung_up.append(each), hang_up(each)))
    monkeypatch.setattr("hal.shared.resident.desk.start_daemon", interrupted)
    monkeypatch.setattr("hal.shared.resident.desk._SLEEP_SECONDS", 600)
    with pytest.raises(KeyboardInterrupt):
        hal.publish("model", TREE, device=shm)
    threads[0].join(20)
    assert not threads[0].is_alive()
    assert len(hung_up) == len(set(map(id, hung_up)))


@pytest.mark.parametrize("backend", ["mortal"], indirect=True)
def test_a_tensor_may_be_collected_while_its_holder_is_being_checked(backend):
    code = f"""
        import faulthandler
        faulthandler.dump_traceback_later(20, exit=True)
        device, hooks = hal.open({backend!r}), hal.plugin.discovery.host_hooks()
        hal.publish("model", np.ones(3), device=device)
        dropped, receive = [hal.attach("model", device=device)], hooks.hal_recv
        hooks.hal_recv = lambda *arguments: dropped.clear() or receive(*arguments)
        print(hal.attach("model", device=device).numpy().sum(), dropped)
    """
    assert run_python(code) == "3.0 []\n"


@pytest.mark.torch
def test_torch_tensors_are_made_without_each_looking_at_all_the_others(shm, monkeypatch):
    looked_at = []

    def counted(spans):
        looked_at.extend(share for span in spans for share in span.block.shares or ())
        return shares_of(spans)

    with hal.publish("model", [np.full(2, n) for n in range(200)], device=shm):
        monkeypatch.setattr("hal.engine.queue.shares_of", counted)
        found = hal.attach("model", device=shm, framework="torch")
    assert [tensor[1].item() for tensor in found] == list(range(200))
    assert len(looked_at) <= 200


@pytest.mark.parametrize("way", ["file", "writer"])
def test_any_way_of_replacing_it_gives_the_memory_back(shm, shm_folder, tmp_path, way):
    hal.publish("model", TREE, device=shm)
    if way == "file":
        np.save(tmp_path / "w.npy", TREE["b"])
        hal.publish_file("model", tmp_path / "w.npy", replace=True)
    else:
        hal.BundleWriter("model", replace=True).flush()
    assert list(shm_folder.glob("*.board")) == []  # where its memory was offered


def test_attach_waits_past_a_bundle_whose_memory_has_gone(shm):
    watch = hal.watch("model")
    with hal.publish("model", TREE, device=shm):
        watch.latest()  # a copy, so the watch keeps only the description
    with pytest.raises(hal.NotFoundError, match="has gone from shm:0"):
        hal.attach("model", timeout=0.01)
    (timer := threading.Timer(0.2, hal.publish, ["model", 7])).start()
    try:
        assert hal.attach("model", timeout=30) == 7
    finally:
        timer.join()


def test_a_reader_needs_no_room_in_the_folder(shm):
    code = """
        import errno
        def full(*arguments):
            raise OSError(errno.ENOSPC, "No space left on device")
        os.pwritev = full
        print(hal.attach("model", key="b").sum())
    """
    with hal.publish("model", TREE, device=shm):
        assert run_python(code) == "3.0\n"
