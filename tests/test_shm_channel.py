"""The shm backend's side of the messaging hooks."""

import os

import pytest

import hal
from hal.plugin import Descriptor, Export
from plughal_shm import ShmBackend, system

shm = ShmBackend()


@pytest.fixture
def ends():
    listener, address = shm.hal_listen(None)
    near = shm.hal_connect(address)
    far = shm.hal_accept(listener, os.getpid(), 10)
    yield near, far
    for endpoint in (near, far, listener):
        shm.hal_hang_up(endpoint)


def test_messages_arrive_whole_and_in_order_and_then_the_hanging_up(ends):
    near, far = ends
    messages = [bytes([size]) * size for size in (0, 1, 250, *range(2, 15))]
    assert shm.hal_recv(far, 0) is None
    for message in messages:
        shm.hal_send(near, message, ())
    shm.hal_hang_up(near)
    assert [shm.hal_recv(far, 0) for _ in messages] == [(message, ()) for message in messages]
    for _ in range(2):
        with pytest.raises(hal.ClosedError):
            shm.hal_recv(far, 10)


def test_exported_memory_is_shared_and_outlives_its_exporter(ends):
    near, far = ends
    memory = shm.hal_alloc(5000, "host", True)
    token, descriptor = shm.hal_export(memory)
    shm.hal_send(near, token, [descriptor])
    token, (descriptor,) = shm.hal_recv(far, 10)
    imported = shm.hal_import(Export(token, descriptor))
    memory.view[:] = 7
    shm.hal_free(memory)
    assert imported.view.tolist() == [7] * 5000


def test_memory_that_could_shrink_is_not_imported(tmp_path):
    unsealed = system.memfd(b"test")
    on_disk = Descriptor(os.open(tmp_path / "file", os.O_CREAT | os.O_RDWR))
    for descriptor in (unsealed, on_disk):
        os.ftruncate(descriptor.fileno(), 4096)
        with pytest.raises(hal.CorruptDataError, match="not sealed"):
            shm.hal_import(Export(b"memfd", descriptor))


def test_only_the_expected_process_is_accepted():
    listener, address = shm.hal_listen(None)
    stranger = shm.hal_connect(address)
    assert shm.hal_accept(listener, os.getppid(), 10) is None
    with pytest.raises(hal.ClosedError):
        shm.hal_recv(stranger, 10)


def test_another_users_listener_is_not_connected_to(monkeypatch):
    _listener, address = shm.hal_listen(None)
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(hal.NotFoundError, match="of this user"):
        shm.hal_connect(address)
