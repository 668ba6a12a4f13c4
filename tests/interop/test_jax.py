"""Exchanging memory with JAX, whose arrays are immutable, and with NumPy."""

import gc
import weakref

import numpy as np
import pytest

import hal
from hal.testing.comparing import assert_same

pytestmark = pytest.mark.jax
jax = pytest.importorskip("jax", reason="JAX is not installed")
jnp = jax.numpy
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)

DTYPES = ["bool", "int32", "float32", "complex64", "bfloat16", "float8_e4m3fn"]


@pytest.fixture
def shm():
    with hal.open("shm") as device:
        yield device


def grid(dtype="f4"):
    return np.arange(64).reshape(4, 16).astype(dtype)


def address_of(tensor):
    return np.from_dlpack(tensor.view("u1")).ctypes.data


def add_one_in_place_if_allowed(array):
    return jax.jit(lambda x: x + 1, donate_argnums=0)(array).block_until_ready()


def test_jax_arrays_arrive_as_numpy_arrays_with_their_bits_and_ties(carry):
    expected = [grid(dtype) for dtype in (*DTYPES, "int4")] + [np.ones((), "f4"), grid()[:0]]
    tree = jax.device_put(expected)
    *arrived, twin = carry([*tree, tree[0]])
    assert_same(arrived, expected)
    assert twin is arrived[0]


def test_an_array_that_is_spread_over_devices_is_gathered(carry):
    mesh = jax.make_mesh((2,), ("rows",))
    spread = jax.device_put(grid(), jax.NamedSharding(mesh, jax.P("rows")))
    assert_same(carry(spread), grid())


def test_an_array_with_no_values_is_refused_by_its_path():
    deleted = jnp.ones(3)
    deleted.delete()
    for leaf in (deleted, jax.random.key(0)):
        with pytest.raises(TypeError, match=r"tree\['w'\] is a"):
            hal.publish("model", {"w": leaf})
    with pytest.raises(TypeError, match=r"tree\['w'\] is a .*Tracer"):
        jax.jit(lambda x: hal.publish("model", {"w": x}))(1.0)


def test_nothing_writes_through_to_a_jax_array(shm, shared_worker):
    array = jnp.asarray(grid())
    for source in (array, np.from_dlpack(array)):
        with pytest.raises(BufferError, match="read-only"):
            shm.from_dlpack(source)
    tensor = shm.put(array)
    tensor.fill(0)
    with pytest.raises(TypeError, match="NumPy array"):
        shm.get(tensor, out=array)
    assert_same(shared_worker.call("add_in_place", array, 1), grid() + 1)
    assert_same(np.asarray(array), grid())


@pytest.mark.parametrize("dtype", DTYPES)
def test_jax_shares_a_tensors_memory_after_its_queued_work(shm, dtype):
    tensor = shm.zeros((4, 16), dtype)
    tensor.copy_from(shm.put(grid(dtype)), stream=shm.stream())
    array = jnp.from_dlpack(tensor)
    assert_same(np.asarray(array), grid(dtype))
    assert array.unsafe_buffer_pointer() == address_of(tensor)


def test_a_freed_tensors_memory_is_jaxs_until_it_lets_go(shm):
    tensor = shm.put(grid())
    array = jnp.from_dlpack(tensor)
    tensor.free()
    shm.zeros((4, 16), "f4").free()
    assert_same(np.asarray(array), grid())
    assert shm.pool.in_use
    del array
    gc.collect()  # at which JAX drops what it has borrowed
    assert not shm.pool.in_use
    array = jnp.from_dlpack(shm.put(grid()))
    shm.close()
    gc.collect()
    assert_same(np.asarray(array + 1), grid() + 1)


def test_jax_copies_what_is_not_aligned_or_is_64_bits_wide(shm):
    tensor = shm.put(grid().ravel())[1:]
    array = jnp.from_dlpack(tensor)
    tensor.fill(0)
    assert_same(np.asarray(array), grid().ravel()[1:])
    with pytest.raises(ValueError, match="not aligned"):
        jnp.from_dlpack(tensor, copy=False)
    assert_same(np.asarray(jnp.from_dlpack(shm.put(grid("f8")))), grid())


@pytest.mark.parametrize("copy", [None, True])
def test_only_a_snapshot_does_not_follow_its_tensor(shm, copy):
    tensor = shm.put(grid())
    shared, snapshot = jnp.from_dlpack(tensor, copy=copy), jax.device_put(tensor.numpy())
    tensor.fill(0)
    assert (np.asarray(shared).sum(), np.asarray(snapshot).sum()) == (0, grid().sum())


def test_donating_shared_memory_does_not_change_it(shm):
    tensor, attached = shm.put(grid()), hal.publish("model", grid()).attach()
    for array in (jnp.from_dlpack(tensor), jax.device_put(attached)):
        assert_same(np.asarray(add_one_in_place_if_allowed(array)), grid() + 1)
    assert_same([tensor.numpy(), attached], [grid(), grid()])


@pytest.mark.parametrize("dtype", DTYPES)
def test_device_put_shares_an_attached_array_and_is_its_reader(dtype):
    with hal.publish("model", [np.ones(3, "u1"), grid(dtype)]) as bundle:
        attached = bundle.attach()[1]
    array = jax.device_put(attached)
    assert array.unsafe_buffer_pointer() == attached.ctypes.data
    del attached
    gc.collect()
    assert [info.name for info in hal.bundles()] == ["model"]
    assert_same(np.asarray(array), grid(dtype))
    del array
    gc.collect()
    assert hal.bundles() == []


def test_an_attached_array_stays_read_only_through_dlpack_or_is_refused(shm):
    with hal.publish("model", grid()) as bundle:
        attached = bundle.attach()
    with pytest.raises(BufferError, match="readonly"):
        jnp.from_dlpack(attached)
    with pytest.raises(BufferError, match="read-only"):
        shm.from_dlpack(attached)
    view = np.from_dlpack(attached)
    assert (view.ctypes.data, view.flags.writeable) == (attached.ctypes.data, False)
    del attached
    assert len(hal.bundles()) == 1
    assert_same(view, grid())
    del view
    assert hal.bundles() == []


def test_numpy_and_a_tensor_write_to_each_other_and_keep_each_other_alive(shm):
    tensor = shm.from_dlpack(source := grid())
    view = np.from_dlpack(tensor)
    tensor[0] = 7
    view[1] = 8
    assert (source[:2, 0].tolist(), tensor.numpy()[1, 0]) == ([7, 8], 8)
    owner = weakref.ref(source)
    del source
    tensor.free()
    assert owner() is not None
    del view
    shm.close()
    assert owner() is None
