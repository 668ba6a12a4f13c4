"""A bundle's handle, passed to other libraries' workers."""

import copy
import pickle

import numpy as np
import pytest

import hal
from support.processes import forked, run_python
from support.trees import Layer

#: Each is given `bundle`, and maps `read` over two copies of it in other processes.
POOLS = {
    "multiprocessing": """
        with multiprocessing.get_context(method).Pool(1) as pool:
            results = pool.map(read, [bundle] * 2, chunksize=1)
    """,
    "futures": """
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            results = list(pool.map(read, [bundle] * 2))
    """,
    "joblib": """
        from joblib import Parallel, delayed
        results = Parallel(2)(delayed(read)(bundle) for _ in range(2))
    """,
}


def test_a_handle_pickles_as_its_name_and_what_arrives_holds_nothing():
    with hal.publish("model", np.ones(1 << 20)) as bundle:
        data = pickle.dumps(bundle)
        assert len(data) < 100
        for arrived in (pickle.loads(data), copy.deepcopy(bundle)):
            assert (arrived.name, arrived.nbytes) == ("model", bundle.nbytes)
            assert "not held" in repr(arrived)
            arrived.close()
            with pytest.raises(hal.AlreadyExistsError, match="its publisher holds it"):
                hal.publish("model", None)
        kept = pickle.loads(data)
    assert hal.bundles() == []
    with pytest.raises(hal.NotFoundError, match="no bundle 'model'"):
        kept.attach()


@pytest.mark.parametrize("attach", [hal.attach, hal.Bundle.attach])
def test_a_handle_attaches_whatever_has_its_name_with_the_usual_options(attach):
    bundle = hal.publish("model", 1)
    hal.publish("model", Layer(2), replace=True)
    assert attach(bundle) == Layer(2)
    code = f"""
        import pickle
        bundle = pickle.loads({pickle.dumps(bundle)!r})
        print(hal.{attach.__qualname__}(bundle, allow_pickle=True))
    """
    assert run_python(code) == f"{Layer(2)}\n"
    with pytest.raises(ValueError, match="framework"):
        attach(bundle, framework="other")
    hal.unlink("model")
    with pytest.raises(hal.NotFoundError, match=r"after 0\.01 s"):
        attach(bundle, timeout=0.01)


def test_a_forked_child_that_closes_the_handle_it_inherited_harms_nobody():
    with hal.publish("model", 1) as bundle:
        with forked(bundle.close):
            pass
        assert bundle.attach() == 1


@pytest.mark.parametrize(
    ("pool", "method"),
    [
        *(
            (pool, method)
            for pool in ("multiprocessing", "futures")
            for method in ("fork", "spawn")
        ),
        pytest.param("joblib", None, marks=pytest.mark.dask),
    ],
)
def test_a_pools_workers_read_the_bundle_in_place(pool, method, shm_folder):
    if pool == "joblib":
        pytest.importorskip("joblib")
    code = f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        from support.readers import read
        method, bundle = {method!r}, hal.publish("model", {{"w": np.arange(1000)}})
        {POOLS[pool].strip()}
        print([(pid == os.getpid(), *found) for pid, *found in results])
        print(bundle.attach()["w"].sum())
    """
    expected = [(False, 499500, str(shm_folder / "model.bundle"))] * 2
    assert run_python(code) == f"{expected}\n499500\n"
    assert list(shm_folder.iterdir()) == []
