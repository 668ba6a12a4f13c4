"""Publishing and attaching: a real model, and many small arrays."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download

import hal
from benchmarks.memory import Reader, status_bytes
from benchmarks.stores import STORES, Arrays, Floor, Store
from benchmarks.timing import (
    Contender,
    check_equal,
    expect_faster,
    expect_within,
    race,
    report,
    verdict,
)

Times = dict[str, list[float]]
_MIB = 1 << 20


def model(rounds: int) -> None:
    path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    weights = safetensors.numpy.load_file(path)
    size = sum(array.nbytes for array in weights.values())
    publishing, attaching = _race_stores(weights, rounds)

    report(f"Publish gpt2 ({size / 1e6:.0f} MB, {len(weights)} arrays)", publishing)
    expect_within(publishing, 1.15, Floor.name)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmHWM")
    with hal.publish(f"benchmark-{os.getpid()}", weights) as bundle:
        extra = (status_bytes("VmHWM") - before) / _MIB
        verdict(extra < 5, f"the peak grew by {extra:.1f} MiB", "no second copy")

        report("Attach gpt2", attaching)
        expect_faster(attaching, 2, "safetensors", "tensordict")
        with hal.spawn(Reader) as reader:
            private = reader.call("private_bytes", bundle.name) / _MIB
        verdict(private < 5, f"{private:.1f} MiB private, with all of it read", "under 5 MiB")


def small_arrays(rounds: int) -> None:
    random = np.random.default_rng(0)
    arrays = {f"feature_{i}": random.random(64, np.float32) for i in range(10_000)}
    for verb, times in zip(("Publish", "Attach"), _race_stores(arrays, rounds)):
        report(f"{verb} 10,000 arrays of 64 floats", times)
        expect_faster(times, 2, "pickle", "safetensors", "tensordict")


def one_of_many(rounds: int) -> None:
    random, name = np.random.default_rng(0), f"benchmark-{os.getpid()}"
    arrays = {f"feature_{i}": random.random(64, np.float32) for i in range(100_000)}
    keys = iter(random.choice(list(arrays), 10_000).tolist())

    def one() -> tuple[str, Any]:
        return (key := next(keys)), hal.attach(name, key=key)

    def out_of_all() -> tuple[str, Any]:
        return (key := next(keys)), hal.attach(name)[key]

    def check(found: tuple[str, Any]) -> None:
        check_equal(found[1], arrays[found[0]])

    with hal.publish(name, arrays):
        contenders = [
            Contender("plughal", one, check),
            Contender("attaching all", out_of_all, check),
        ]
        times = race(contenders, rounds, 3)
    report("Attach one array out of 100,000", times)
    expect_faster(times, 50, "attaching all")


def _race_stores(arrays: Arrays, rounds: int) -> tuple[Times, Times]:
    def publisher(store: Store) -> Contender:
        def finish(_: None) -> None:
            check_equal(store.attach(), arrays)
            store.remove()

        return Contender(store.name, store.publish, finish)

    def reader(store: Store) -> Contender:
        store.publish()
        return Contender(store.name, store.attach, lambda tree: check_equal(tree, arrays))

    with tempfile.TemporaryDirectory(dir=os.environ.get("HAL_SHM_DIR") or "/dev/shm") as folder:
        stores = [kind(f"{folder}/{kind.__name__}", arrays) for kind in STORES]
        try:
            publishing = race([publisher(store) for store in stores], rounds)
            return publishing, race([reader(store) for store in stores], rounds)
        finally:
            for store in stores:
                store.remove()
